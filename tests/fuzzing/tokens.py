"""Random layers on a single token with constant weights, as in decoding, against numpy."""

import numpy as np

import jitnet as jn
import jitnet.lang as jl
from jitnet.compiler.ir.dtypes import as_dtype

WIDTHS = (8, 24, 64, 72, 256, 264, 1040)


def norm(m, x, kind):
    if kind == "softmax":
        exps = m.exp(x - x.max(-1, keepdims=True))
        return exps / exps.sum(-1, keepdims=True) * 4
    x = x - m.mean(x, -1, keepdims=True) if kind == "layer" else x
    return x / m.sqrt(m.mean(x * x, -1, keepdims=True) + 0.1)


def check_token(random, device, report):
    """Each step reads any earlier values, so a norm or a GEMV may have several readers."""
    pick, numbers = random.choice, np.random.default_rng(random.randrange(1000))
    sizes, (dtype, tolerance) = [pick(WIDTHS), pick(WIDTHS)], pick([("f4", 1e-4), ("f2", 2e-2)])
    widths, steps = sizes[:1], []
    for _ in range(pick([3, 5, 8])):
        first = pick([len(widths) - 1] * 2 + [*range(len(widths))])
        second = pick([n for n, width in enumerate(widths) if width == widths[first]])
        kind = pick(["rms", "rms", "layer", "softmax", "linear", "linear", "gate", "gate", "add"])
        width = pick(sizes) if kind in ("linear", "gate") else widths[first]
        weights = numbers.normal(0, widths[first] ** -0.5, (2, widths[first], width))
        steps.append((kind, first, pick([first, second]), weights.astype(dtype)))
        widths.append(width)
    results = sorted({len(steps), pick(range(len(widths)))} if pick([0, 1]) else {len(steps)})
    written = pick([None, *(n for n, width in enumerate(widths) if width == widths[0])])
    report(f"{dtype} {widths} {[step[:3] for step in steps]}, {results=}, {written=}")

    def layers(m, x, weights):
        values = [x]
        for (kind, first, second, _), (w, v) in zip(steps, weights, strict=True):
            x, y = values[first], values[second]
            if kind in ("linear", "gate"):
                values.append(x @ w if kind == "linear" else m.tanh(x @ w) * (y @ v))
            else:
                values.append(x + y if kind == "add" else norm(m, x, kind))
        return values

    state = jn.Variable(numbers.normal(size=(1, widths[0])), False, dtype, device)
    expected = layers(np, state.numpy().astype("f8"), [step[3] for step in steps])
    constants = [[jn.tensor(w, device=device) for w in step[3]] for step in steps]

    @jn.jit
    def step():
        values = layers(jn, state.detach(), constants)
        if written is not None:
            state.assign(values[written])
        return [values[n] for n in results]

    for actual, n in zip([*step(), state], [*results, written or 0], strict=True):
        bound = tolerance * max(np.abs(x).max() for x in expected)
        np.testing.assert_allclose(actual.numpy().astype("f8"), expected[n], 0, bound)


def check_bit_fields(random, device, report):
    """A few rows of 16-bit floats times bit fields, perhaps after a norm and with a gate."""
    pick, numbers = random.choice, np.random.default_rng(random.randrange(1000))
    bits, dtype = pick([1, 2, 4, 4, 4]), as_dtype(pick(["float16", "bfloat16"]))
    block, n = pick([16, 32, 64, 128]) * 4 // bits, pick([16, 70, 129])
    k, rows = block * pick([2, 4, 6, 18, 34]), pick([(1,), (1,), (1,), (2,), (5,), (8,), (2, 3)])
    kind, is_gated, has_zeros = pick([None, "rms", "layer"]), pick([0, 1]), pick([0, 1])
    report(f"{dtype}{rows} x {k} x {n}, {bits=} {block=} {kind} {is_gated=} {has_zeros=}")
    codes = numbers.integers(0, 1 << bits, (2, k, n), np.uint8)
    zeros = numbers.integers(0, 1 << bits, (2, k // block, n), np.uint8) * np.uint8(has_zeros)
    scales = (numbers.normal(size=zeros.shape) * k**-0.5 / 2**bits).astype(dtype)

    def traced(number):
        def weight(i, j):
            code = jl.cast(jl.constant(codes[number])[i, j] & (1 << bits) - 1, "int32")
            code -= jl.constant(zeros[number])[i // block, j] if has_zeros else 1
            return code * jl.constant(scales[number])[i // block, j]

        return jl.compute((k, n), weight, dtype)

    def layer(m, x, weights):
        y = norm(m, x, kind) if kind else x
        return m.tanh(y @ weights(0)) * (y @ weights(1)) if is_gated else y @ weights(0)

    x = numbers.normal(size=(*rows, k)).astype(dtype)
    centered = codes.astype(int) - (zeros.repeat(block, 1) if has_zeros else 1)
    weights = centered * scales.astype("f8").repeat(block, 1)
    expected = layer(np, x.astype("f8"), weights.__getitem__)
    actual = jn.op(lambda x: layer(jn, x, traced))(jn.tensor(x, device=device)).numpy()
    bound = (4e-3 if dtype == "float16" else 3e-2) * max(np.abs(expected).max(), 1)
    np.testing.assert_allclose(actual.astype("f8"), expected, 0, bound)
