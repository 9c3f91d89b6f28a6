"""Every scalar operation, in every type that it takes, compiled against interpreted."""

import numpy as np
import pytest
from devices import COMPILED, on_each_device, runner

import jitnet.lang as jl
from jitnet.compiler.ir.dtypes import SHORT_NAMES, as_dtype, is_float, is_half, limits
from jitnet.compiler.ir.primitives import PRIMITIVES, Accepts
from jitnet.lang.scalars import operate

BINARY = {"add", "sub", "mul", "div", "floordiv", "mod", "truncdiv", "fmod", "pow", "minimum"}
BINARY |= {"maximum", "lt", "le", "eq", "ne", "and", "or", "xor", "shl", "shr", "copysign"}
BINARY |= {"nextafter", "hypot", "atan2", "mul_no_nan", "straight_through"}
ARITY = dict.fromkeys(PRIMITIVES, 1) | dict.fromkeys(BINARY, 2) | {"fma": 3, "where": 3}
ELSEWHERE = {"cast", "bitcast", "index_div", "index_mod", "nonnegative"}
KINDS = {
    Accepts.ANY: "biuf",
    Accepts.NUMBER: "iuf",
    Accepts.FLOAT: "f",
    Accepts.BITS: "biu",
    Accepts.INTEGER: "iu",
}
ULPS = 8  # for the costly functions, and `fma`, which numpy lacks; the others must be equal

FLOATS = [0.0, 1.0, 0.5, 1.5, 2.0, 2.5, 3.0, 0.1, 0.75, 7.25, 30.5, 127.5, 256.0, 65504.0, 1e-7]
FLOATS += [1e-40, 5e-324, 2.0**24 + 2, 2.0**31, 2.0**32, 2.0**63, 2.0**64, 3e38, 1e308, np.inf]
INTEGERS = [0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 63, 64, 100, 2049, 2**24 + 1, 2**53 + 1]


def edge_values(dtype):
    if is_float(dtype):
        with np.errstate(over="ignore"):
            return np.array([np.nan, *FLOATS, *np.negative(FLOATS)]).astype(dtype)
    low, high = limits(dtype)
    numbers = {low, low + 1, high // 2 + 1, high - 1, high, *INTEGERS, *(-n for n in INTEGERS)}
    return np.array(sorted(n for n in numbers if low <= n <= high), dtype)


def operations_on(dtype):
    kind = "f" if is_float(dtype) else dtype.kind
    found = [op for op, row in PRIMITIVES.items() if kind in KINDS[row.accepts]]
    return [op for op in found if op not in ELSEWHERE]


def tabulated(formulas, dtype):
    """One compiled kernel for all of `formulas`: row `r` of its result is formula `r`."""

    def table(*operands):
        def process(row, i):
            element = jl.cast(0, dtype)
            for number, formula in enumerate(formulas):
                result = jl.cast(formula(*(x[i] for x in operands)), dtype)
                element = jl.where(row == number, result, element)
            return element

        return jl.compute((len(formulas), operands[0].shape[0]), process)

    return table


def differences(formulas, dtype, operands, ulps=lambda name: 0):
    """For each formula on which the devices differ, a few operands with both answers."""
    table, found = tabulated(list(formulas.values()), dtype), {}
    compiled, interpreted = (runner(table, device)(*operands) for device in (COMPILED, "reference"))
    for name, actual, expected in zip(formulas, compiled, interpreted, strict=True):
        same = actual == expected
        if is_float(dtype):
            a, b = actual.astype(float), expected.astype(float)
            with np.errstate(all="ignore"):
                # Near its zeros, Python's lgamma is accurate only in absolute terms.
                size = np.maximum(abs(b), name == "lgamma").astype(dtype)
                same |= abs(a - b) <= ulps(name) * np.spacing(size).astype(float)
            same &= (np.signbit(a) == np.signbit(b)) | (name in ("minimum", "maximum"))
            same |= np.isnan(a) & np.isnan(b)
        if wrong := np.flatnonzero(~same)[:3].tolist():
            found[name] = [[x[i].item() for x in (*operands, actual, expected)] for i in wrong]
    return found


def all_pairs(dtype):
    x, y = (part.ravel() for part in np.meshgrid(*[edge_values(dtype)] * 2))
    return x, y, np.random.default_rng(0).permutation(x)


@pytest.mark.parametrize("name", SHORT_NAMES)
def test_every_operation_on_edge_values(name):
    dtype = as_dtype(name)

    def ulps(op):
        return (PRIMITIVES[op].costly or op == "fma") * (1 if is_half(dtype) else ULPS)

    formulas = {op: lambda *xs, op=op: operate(op, *xs[: ARITY[op]]) for op in operations_on(dtype)}
    assert differences(formulas, dtype, all_pairs(dtype), ulps) == {}


@pytest.mark.parametrize("name", ["bool", "int8", "uint64", "int64", "float32"])
def test_a_literal_may_stand_on_either_side(name):
    dtype = as_dtype(name)
    formulas, values = {}, edge_values(dtype)
    for op in sorted(BINARY.intersection(operations_on(dtype)) - {"minimum", "maximum"}):
        if not PRIMITIVES[op].costly:
            formulas[f"{op}, left"] = lambda x, op=op: operate(op, values[-1].item(), x)
            formulas[f"{op}, right"] = lambda x, op=op: operate(op, x, values[0].item())
    assert differences(formulas, dtype, [values]) == {}


@pytest.mark.parametrize("target", SHORT_NAMES)
def test_casts_from_every_type(target):
    operands = [np.resize(edge_values(as_dtype(name)), 53) for name in SHORT_NAMES]
    formulas = {name: lambda *xs, n=n: xs[n] for n, name in enumerate(SHORT_NAMES)}
    assert differences(formulas, as_dtype(target), operands) == {}


@on_each_device
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_every_16_bit_float_widens_exactly_and_rounds_to_nearest_even(device, name):
    cast, dtype = runner(jl.cast, device), as_dtype(name)
    patterns = np.arange(1 << 16, dtype="uint16").view(dtype)
    with np.errstate(all="ignore"):
        wide = patterns.astype("float32")
        ties = wide[:-1] + (wide[1:] - wide[:-1]) / 2
        near = np.concatenate([wide, ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)])
        rounded = near.astype(dtype).astype("float32")
    np.testing.assert_array_equal(cast(patterns, "float32"), wide)
    np.testing.assert_array_equal(cast(near, name).astype("float32"), rounded)


@on_each_device
@pytest.mark.parametrize("pair", ["float16 int16", "float32 uint32", "int64 float64", "int8 uint8"])
def test_bitcast_keeps_the_bits(device, pair):
    source, target = map(as_dtype, pair.split())
    result = runner(jl.bitcast, device)(edge_values(source), target)
    assert (result.dtype, result.tobytes()) == (target, edge_values(source).tobytes())


@on_each_device
def test_what_c_leaves_undefined_has_one_answer(device):
    def answers(x, y, huge):
        return x // y, x % y, x << 40, x >> 40, jl.cast(huge, "int32")

    low, high = limits(as_dtype("int32"))
    results = runner(answers, device)(
        np.int32([7, low, -7]), np.int32([0, -1, 2]), np.float32([np.nan, 1e20, -np.inf])
    )
    expected = [[0, low, -4], [0, 0, 1], [0, 0, 0], [0, -1, -1], [0, high, low]]
    assert [result.tolist() for result in results] == expected
