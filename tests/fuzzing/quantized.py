"""Trials of GEMMs with quantized constant weights. All numbers are exact in float32."""

import numpy as np

import jitnet as jn
import jitnet.lang as jl

COLUMNS = (1, 5, 16, 33, 64, 100, 130)


def _codes(numbers, low, high, shape, dtype):
    """Integers that often reach the ends of their range."""
    ends, any_value = numbers.choice([low, high], shape), numbers.integers(low, high + 1, shape)
    return np.where(numbers.random(shape) < 0.5, ends, any_value).astype(dtype)


def _weights(random, numbers, shape, block, exact):
    """A function that traces the decoding of random weights, and their values."""
    pick, (columns, depth, *window) = random.choice, shape
    bits, is_signed = pick([1, 2, 3, 4, 4, 4, 6, 7, 8, 8]), pick([False, True])
    low = -(1 << bits - 1) * is_signed
    q = _codes(numbers, low, low + (1 << bits) - 1, shape, "int8" if is_signed else "uint8")
    per = pick(["tensor", "column", "block"] if block else ["tensor", "column"])
    blocks = -(-depth // block) if per == "block" else 1
    each = (1 if per == "tensor" else columns, blocks, *[1] * len(window))
    scale = np.float32(1 if exact else 2.0 ** numbers.integers(-1, 1, each)) * np.ones(each, "f4")
    zero = _codes(numbers, low, low + (1 << bits) - 1, pick([each, (1,) * len(each)]), q.dtype)
    zero = zero * pick([0, 1, 1])
    table = numbers.integers(-8, 9, 1 << bits).astype("f4") if random.random() < 0.15 else None
    count = 8 // bits if bits in (1, 2, 4) and depth % 8 == 0 and pick([0, 1, 1]) else 0
    if count:
        fields = (q - low).astype("uint8").reshape(columns, -1, count, *window)
        packed = sum(fields[:, :, n] << n * bits for n in range(count))

    def traced():
        stored, scales, zeros = map(jl.constant, (packed if count else q, scale, zero))
        entries = None if table is None or exact else jl.constant(table)

        def at(x, n, k):
            return x[n * (x.shape[0] > 1), k // block if x.shape[1] > 1 else 0, *[0] * len(window)]

        def weight(n, k, *tap):
            if count:
                field = (stored[n, k // count, *tap] >> k % count * bits) & (1 << bits) - 1
                code = jl.cast(field, "int32") + low
            else:
                code = jl.cast(stored[n, k, *tap], "int32")
            value = code - at(zeros, n, k) if entries is None else entries[code - low]
            return value if exact else value * at(scales, n, k)

        return jl.compute(shape, weight)

    def spread(x):
        return x.repeat(block, 1)[:, :depth] if x.shape[1] > 1 else x

    codes = q.astype(int)
    values = codes - spread(zero) if table is None or exact else table[codes - low]
    return traced, values * spread(scale), f"{bits} bits by {per}, {count=}, {table is None=}"


def check_quantized(random, device, report):
    """A linear layer or a convolution of float or quantized inputs equals numpy."""
    pick, numbers = random.choice, np.random.default_rng(random.randrange(1000))
    window, block = pick([(), (), (), (1, 1), (3, 3), (2, 3)]), pick([0, 8, 16, 32, 32, 64])
    depth = pick([1, 3, 4, 6, 16, 20] if window else [15, 16, 18, 32, 40, 64, 96, 128])
    dtype, padding = pick(["uint8", "int8", "int8", "float32"]), pick([0, 1]) * bool(window)
    exact, stride = dtype != "float32" and random.random() < 0.25, pick([1, 1, 2])
    traced, w, summary = _weights(random, numbers, (pick(COLUMNS), depth, *window), block, exact)
    is_blocked = block and not (window or exact) and pick([False, True])
    low, high = (-9, 9) if dtype == "float32" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    zero, is_dynamic = pick([0, 0, low, high, (low + high) // 2]), pick([False, True])
    shapes = [(pick([1, 1, 2, 7, 20]), depth, *[pick([3, 6]) for _ in window]) for _ in "ab"]
    report(f"{dtype}{shapes} - {zero}, {w.shape} in {summary}, {block=} {is_blocked=} {exact=}")

    @jn.op
    def layer(x, scales, given):
        def value(m, k, *pixel):
            centered = x[m, k, *pixel] if dtype == "float32" else jl.cast(x[m, k, *pixel], "int32")
            centered -= given[()] if is_dynamic else zero
            return centered if exact else centered * (scales[m, k // block] if is_blocked else 0.5)

        a = jl.compute(x.shape, value)
        return jn.conv(a, traced(), None, stride, padding) if window else jn.linear(a, traced())

    for shape in shapes:
        x = _codes(numbers, low, high, shape, dtype)
        scales = np.float32(2.0 ** numbers.integers(-1, 1, (len(x), -(-depth // (block or 1)))))
        factor = scales.repeat(block, 1)[:, :depth] if is_blocked else 1 if exact else 0.5
        a = (x.astype(float) - zero) * factor
        a = np.pad(a, [(0, 0), (0, 0), *[(padding, padding)] * len(window)])
        if window:
            a = np.lib.stride_tricks.sliding_window_view(a, window, (2, 3))[
                :, :, ::stride, ::stride
            ]
        formula = "mcijrs,ncrs->mnij" if window else "mc,nc->mn"
        operands = (jn.tensor(y, device=device) for y in (x, scales, np.array(zero, dtype)))
        error = abs(layer(*operands).numpy() - np.einsum(formula, a, w))
        # Every term is a multiple of a quarter, so float32 holds any sum of them up to 2**22.
        bound = np.einsum(formula, abs(a), abs(w))
        np.testing.assert_array_less(error, np.where(exact | (bound < 2**22), 1e-9, 1e-6 * bound))
