"""A user's ops, which are written from their expressions."""

import random

import numpy as np
import programs
import pytest
import user_ops

import jitnet as jn
import jitnet.lang as jl
from jitnet.compiler.ir.primitives import PRIMITIVES
from jitnet.graph.exporting.primitives import TRANSLATIONS


@jn.op
def conv1d(x, w, *, stride=1, pad=0):
    (batch, channels, length), (filters, _, taps) = x.shape, w.shape

    def process(n, f, i):
        return jl.sum(
            jl.load(x, (n, c, i * stride + t - pad), other=0) * w[f, c, t]
            for c in jl.range(channels)
            for t in jl.range(taps)
        )

    return jl.compute((batch, filters, (length + 2 * pad - taps) // stride + 1), process)


def test_a_convolution_is_a_gather_and_a_matmul(exported, normal):
    w = normal(4, 3, 3)
    file = exported(
        lambda x: conv1d(x, w, stride=2, pad=1), normal(2, 3, 9), dynamic_axes={"x": [0, 2]}
    )
    assert file.ops.count("MatMul") == 1
    file.check(normal(2, 3, 9), device="cpu")
    file.check(normal(5, 3, 1))
    file.check(normal(1, 3, 20))


def test_an_op_exports_by_itself(exported, normal):
    file = exported(conv1d, normal(2, 3, 9), normal(4, 3, 3))
    assert file.shapes == {
        "x": ["batch", 3, 9],
        "w": ["w_batch", 3, 3],
        "output": ["batch", "w_batch", 7],
    }
    file.check(normal(1, 3, 9), normal(6, 3, 3))


def rows(process):
    """An op over the shape of a matrix."""
    return jn.op(lambda x: jl.compute(x.shape, lambda i, j: process(x, i, j, *x.shape)))


def two_states(x, i, j, n, m):
    total, peak = jl.fold(n, (0, -jl.inf), lambda k, s: (s[0] / 2 + x[k, j], jl.maximum(*s)))
    return total + jl.maximum(peak, x[i, j])


@jn.op
def halved(x):
    return jl.loop(50, x, lambda y: y / 2, proceed=lambda y: jl.abs(y[0, 0]) > 0.01)


@jn.op
def nested_loops(x):
    def outer(k, y):
        inner = jl.loop(2, y, lambda z: jl.tanh(z) + x)
        return inner, jl.compute(x.shape[1], lambda j: inner[k, j])

    return jl.unfold(x.shape[0], x, outer)


@jn.op
def histogram(x):
    def step(i, j):
        return jl.cast(jl.clip(x[i, j] + 2, 0, 3), "int64"), x[i, j], j != 1

    return [jl.scatter(jl.constant([0.5] * 4), x.shape, step, how) for how in ("add", "max", "set")]


@jn.op
def doubled(x):
    return 2 * x


doubled.gradient(lambda grad, out, x: grad)

OPS = {
    "softmax": user_ops.softmax,
    "scan": user_ops.decay,
    "gram": lambda x: user_ops.matmul(x, x.T),
    "own gradient": doubled,
    "flip": rows(lambda x, i, j, n, m: x[n - 1 - i, j]),
    "shear": rows(lambda x, i, j, n, m: x[i, (i + j) % m]),
    "sizes as numbers": rows(lambda x, i, j, n, m: x[i, j] / jl.sqrt(n) + i * j),
    "triangle": rows(lambda x, i, j, n, m: jl.sum(x[k, j] for k in jl.range(i))),
    "bound from data": rows(
        lambda x, i, j, n, m: jl.prod(x[i, k] for k in jl.range(jl.cast(x[i, j] > 0, "int64") * m))
    ),
    "unread index": rows(lambda x, i, j, n, m: jl.sum(x[i, j] for _ in jl.range(n))),
    "three operands": rows(
        lambda x, i, j, n, m: jl.sum(
            x[i, a] * x[b, a] * x[b, j] for a in jl.range(m) for b in jl.range(n)
        )
    ),
    "any": rows(lambda x, i, j, n, m: jl.any(x[k, j] > 0.5 for k in jl.range(i))),
    "argmax": rows(lambda x, i, j, n, m: jl.argmax(x[k, j] for k in jl.range(n))),
    "fold": rows(two_states),
    "uneven fold": rows(lambda x, i, j, n, m: jl.fold(j, 1.0, lambda k, s: s * x[i, k] + k)),
    "keyed random": rows(lambda x, i, j, n, m: jl.random(7, i, j)),
    "early exit": halved,
    "nested loops": nested_loops,
    "scatter": histogram,
    "sort": jn.op(lambda x: jl.sort(jl.round(x), 0, descending=True)),
}


@pytest.mark.parametrize("name", OPS)
def test_an_op_holds_at_another_batch_size(name, exported, normal):
    op = OPS[name]
    file = exported(op, normal(3, 5))
    file.check(normal(3, 5))
    file.check(normal(6, 5))


def test_views_gather_nothing(exported, normal):
    file = exported(
        lambda x: x.reshape(-1, 2, 3, 4).transpose(2, 0, 1, 3)[1:, :, 0, ::2], normal(2, 24)
    )
    assert {"Reshape", "Transpose", "Slice"} <= set(file.ops)
    assert "Gather" not in file.ops
    file.check(normal(5, 24))


def test_a_read_out_of_range_fails_in_the_file_too(exported, normal):
    pick = jn.op(lambda x, p: jl.compute(p.shape, lambda i: x[p[i]]))
    file = exported(pick, normal(4), np.array([0, 3, 1]))
    file.check(normal(6), np.array([5, 0]))
    for bad in (4, -1):
        with pytest.raises(Exception, match="an index is out of range"):
            file.run(normal(4), np.array([0, bad]))


WITHOUT_NODES = {"bitcast", "gamma", "lgamma", "nextafter"}
FLOATS = np.array([-np.inf, -7.5, -2, -1, -0.3, -1e-6, 0, 1e-6, 0.5, 1, 2.5, 3, np.inf, np.nan])
UNARY = (
    "abs sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh"
)
UNARY += " asinh acosh atanh erf erfc floor ceil trunc round sign isnan isinf sigmoid"
BINARY = "minimum maximum pow fmod atan2 hypot copysign"


def test_every_scalar_operation_is_accounted_for():
    assert set(PRIMITIVES) == {*TRANSLATIONS, *WITHOUT_NODES, "cast", "straight_through"}


def test_functions_of_floats(exported):
    @jn.op
    def functions(x, y):
        unary = [getattr(jl, name)(x) for name in UNARY.split()]
        binary = [getattr(jl, name)(x, y) for name in BINARY.split()]
        return *unary, *binary, -x, x // y, x % y, x / y, jl.fma(x, y, x), x < y, x >= y, x != y

    x, y = (grid.ravel().astype("float32") for grid in np.meshgrid(FLOATS, FLOATS))
    exported(functions, x, y).check(x, y)


def test_small_arguments_keep_their_precision(exported):
    x = np.array([1e-10, -1e-7, 3e-5, 1e-3], "float32")
    results = exported(lambda x: (jn.expm1(x), jn.log1p(x)), x).run(x)
    np.testing.assert_allclose(results, [np.expm1(x), np.log1p(x)], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_functions_of_integers(dtype, exported):
    @jn.op
    def functions(x, y):
        divisions = x // y, x % y, jl.truncdiv(x, y), jl.fmod(x, y)
        bits = x & y, x | y, x ^ y, ~x, x << y, x >> y
        return *divisions, *bits, x * y - x, -x, abs(x), jl.maximum(x, y), jl.where(x < y, x, 3)

    numbers = np.array([-100, -7, -1, 0, 1, 2, 5, 9, 70, 127]).astype(dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(numbers, numbers))
    exported(functions, x, y).check(x, y)


def test_functions_of_booleans(exported):
    functions = jn.op(lambda x, y: (x & y, x | y, x ^ y, ~x, x < y, x == y, jl.where(x, y, ~y)))
    x, y = np.array([False, False, True, True]), np.array([False, True, False, True])
    exported(functions, x, y).check(x, y)


@pytest.mark.parametrize(
    ("formula", "dtype", "cause"),
    [
        (jl.gamma, "float32", "jl.gamma"),
        (lambda x: jl.bitcast(x, "int32"), "float32", "jl.bitcast"),
        (jl.erf, "float64", "jl.erf in float64"),
    ],
)
def test_what_has_no_node_is_refused_by_name(formula, dtype, cause, tmp_path):
    @jn.op
    def exotic(x):
        return formula(x)

    with pytest.raises(jn.UnsupportedError, match=f"cannot export exotic: .*{cause}"):
        jn.export(lambda x: exotic(x + 1) + 1, tmp_path / "net.onnx", np.ones(3, dtype))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("seed", range(60))
def test_random_programs_agree_with_numpy(seed, exported):
    results = programs.Author(random.Random(seed), calls=1).program(6)
    terms = programs.ancestry(results)
    operands = [term for term in terms if term.step == "operand"]

    @jn.op
    def program(*given):
        values = dict(zip(operands, given, strict=True))
        for term in terms:
            if term.step == "constant":
                values[term] = jl.constant(term.arrays[0], **term.settings)
            elif term.step != "operand":
                values[term] = term.step(*map(values.get, term.sources), **term.settings)
        return [values[term] for term in results]

    inputs = [term.arrays[0].astype(term.settings["dtype"]) for term in operands]
    outputs = exported(program, *inputs, dynamic_axes={}).run(*inputs)
    for actual, term in zip(outputs, results, strict=True):
        np.testing.assert_array_equal(actual.astype(float), term.arrays[0], strict=True)


def test_the_gradients_of_a_ragged_sum_and_of_a_long_minimum(exported, normal):
    @jn.op
    def segments(x, ends):
        def process(i):
            nearest = jl.min((x[i] - x[j]) ** 2 for j in jl.range(3, 40))
            return nearest + jl.sum(x[k] * x[i] for k in jl.range(ends[i], ends[i + 1]))

        return jl.compute((3,), process)

    gradient, ends = jn.grad(lambda x, ends: segments(x, ends).sum()), np.array([0, 4, 4, 11])
    exported(gradient, normal(40), ends, dynamic_axes={}).check(normal(40), ends * 2)
