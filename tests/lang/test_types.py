"""The type rules: numpy 2's, except that float64 appears only when it is asked for."""

import itertools
import operator

import numpy as np
import pytest
from devices import counted, on_each_device, runner, whole
from properties import assert_close, assert_equal

import jitnet as jn
import jitnet.lang as jl

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "float32", "float64"]


def type_of(formula, *dtypes):
    """The type of `formula(index, size, *elements)`, which is the same once sizes are symbolic."""

    def op(*xs):
        return jl.compute(xs[0].shape, lambda i: formula(i, xs[0].shape[0], *(x[i] for x in xs)))

    run = runner(op, "reference")
    [name] = {run(*(np.ones(n, jl.as_dtype(d)) for d in dtypes)).dtype.name for n in (2, 3)}
    return name


def test_two_tensors_meet_as_in_numpy_but_never_invent_float64():
    for pair in itertools.product(["bool", *INTEGERS, *FLOATS], repeat=2):
        floats = [name for name in pair if name in FLOATS]
        expected = np.result_type(*floats or pair).name
        expected = "float32" if expected == "float64" and not floats else expected
        assert type_of(lambda i, n, x, y: x * y, *pair) == expected, pair


@pytest.mark.parametrize("dtype", [*INTEGERS, *FLOATS, "bfloat16"])
def test_indices_sizes_and_python_numbers_never_widen(dtype):
    inexact = "float32" if dtype in INTEGERS else dtype
    assert type_of(lambda i, n, x: jl.where(x > 0, x * i + n - 1, 2), dtype) == dtype
    assert type_of(lambda i, n, x: x * 0.5 + i / n, dtype) == inexact
    assert type_of(lambda i, n, x: x / n, dtype) == inexact
    assert type_of(lambda i, n, x: jl.exp(x) / jl.sqrt(n), dtype) == inexact


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda i, n, x: i, "int64"),
        (lambda i, n, x: n, "int64"),
        (lambda i, n, x: 1.5, "float32"),
        (lambda i, n, x: i / n, "float32"),
        (lambda i, n, x: jl.sin(i), "float32"),
        (lambda i, n, x: i < n, "bool"),
        (lambda i, n, x: ~x | (i > 0), "bool"),
        (lambda i, n, x: x + 1, "int64"),
        (lambda i, n, x: x * 2.0, "float32"),
        (lambda i, n, x: jl.cast(i, "float64") * 0.1, "float64"),
        (lambda i, n, x: jl.cast(x, float), "float32"),
        (lambda i, n, x: jl.floor(i), "int64"),
    ],
)
def test_types_without_a_number_tensor(formula, expected):
    assert type_of(formula, "bool") == expected


def test_float16_and_bfloat16_promote_to_float32():
    assert type_of(lambda i, n, x, y: x + y, "float16", "bfloat16") == "float32"


@on_each_device
def test_python_floats_keep_their_digits_beside_float64(device):
    def scaled(x):
        return jl.compute(x.shape, lambda i: x[i] * 0.1 + (i + 0.3) / x.shape[0])

    run = runner(scaled, device)
    for x in whole(3, dtype="float64"), whole(7, dtype="float64"):
        assert_close(run(x), x * 0.1 + (np.arange(len(x)) + 0.3) / len(x), "float64")


@on_each_device
def test_a_float16_is_rounded_only_where_process_ends(device):
    def both(x):
        return jl.compute(1, lambda i: x[i] + 1 - x[i]), (x + 1) - x

    assert [y.item() for y in runner(both, device)(np.float16([2048]))] == [1, 0]


@on_each_device
def test_integers_compare_exactly_whatever_their_types(device):
    def compared(signed, unsigned, small):
        pairs = [(signed, unsigned), (unsigned, signed), (small, unsigned)]
        pairs += itertools.product([signed, unsigned, small], [-1, 300, 2**63])
        return [compare(*pair) for pair in pairs for compare in (operator.lt, operator.eq)]

    def as_bits(*xs):
        def process(i):
            flags = compared(*(x[i] for x in xs))
            return sum(jl.cast(flag, "int32") << bit for bit, flag in enumerate(flags))

        return jl.compute(xs[0].shape, process)

    arrays = (
        np.int64([-1, 2**62 + 1, 2**63 - 1, -(2**63), 300]),
        np.uint64([2**64 - 1, 2**62, 2**63, 2**63, 300]),
        np.int8([-1, 44, 127, -128, 0]),
    )
    expected = sum(np.int32(flag) << bit for bit, flag in enumerate(compared(*arrays)))
    assert_equal(runner(as_bits, device)(*arrays), expected)


@on_each_device
def test_index_arithmetic_wraps_as_int64_does(device):
    def formulas(i):
        return [
            i * 2**39 * (2**39 + 1),
            (i * 2654435761 * 2654435761) % 1000,
            (i * (2**39 + 7) * (i * (2**30 + 1))) // 1000,
            (i * 6364136223846793005 + 1) >> 33,
        ]

    def hashes(x):
        return [jl.compute(x.shape, lambda i, k=k: formulas(i)[k]) for k in range(4)]

    np.testing.assert_equal(runner(hashes, device)(whole(19)), formulas(np.arange(19)))


@on_each_device
def test_a_size_used_as_a_number_stays_symbolic(device):
    def scaled(x):
        n = x.shape[0]
        return x / n + jl.sqrt(n) * 0.5 + n**-0.5 + n % 3 + jl.minimum(n, 4)

    run = runner(scaled, device)
    with counted() as cost:
        for n in range(2, 12):
            expected = whole(n) / n + n**0.5 * 0.5 + n**-0.5 + n % 3 + min(n, 4)
            assert_close(run(whole(n)), expected, "float32")
    assert cost.traces == 2


@pytest.mark.parametrize(
    "ask",
    [
        lambda n: 1 if n > 4 else 2,
        lambda n: 1 if n % 2 else 2,
        lambda n: len(range(n)),
        lambda n: min(n, 5),
        lambda n: {3: 30}.get(n, 0),
        lambda n: int(n / 2),
        lambda n: round(n / 3),
        lambda n: (n - 5) // -2 + (5 - n) % 3,
        lambda n: 2**n + (1 << n) + abs(4 - n),
        lambda n: 12 // n + divmod(20, n)[1],
        lambda n: np.prod((n, 2)),
        lambda n: [10, 20, 30][n % 3],
    ],
)
def test_code_written_for_plain_integers_stays_right(ask):
    run = runner(lambda x: x * 0 + ask(x.shape[0]), "reference")
    for n in 2, 3, 8, 4, 5, 1, 7, 3:
        assert_equal(run(whole(n)), np.full(n, ask(n), "float32"))


@pytest.mark.parametrize(
    ("formula", "dtype", "message"),
    [
        (lambda i, n, x: x + 300, "uint8", "300 does not fit in uint8"),
        (lambda i, n, x: x & 1, "float32", "takes integers or booleans"),
        (lambda i, n, x: x << 1, "float32", "takes integers"),
        (lambda i, n, x: -x, "bool", "does not take booleans"),
        (lambda i, n, x: jl.bitcast(x, "int8"), "float32", "bits of float32 as int8"),
        (lambda i, n, x: jl.cast(x, "complex64"), "float32", "not supported"),
    ],
)
def test_unsuitable_types_are_refused(formula, dtype, message):
    with pytest.raises(jn.DTypeError, match=message):
        type_of(formula, dtype)
