"""Quantized weights stay small, and quantized GEMMs run on integers."""

import re

import numpy as np
import onnx
import pytest
from devices import gpu, normal, on_each_device, with_vectors_of
from onnx_models import node_model

import jitnet as jn
import jitnet.lang as jl
from jitnet.backends.codegen import quantize as codegen_quantize
from jitnet.backends.cpu.targets import ARCHITECTURES
from jitnet.compiler import constants
from jitnet.kernels.gguf import FORMATS, decode_blocks
from jitnet.kernels.quantization import dequantize, quantize

N, K = 128, 512


def codes(*shape, dtype="uint8"):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def folded_by(call):
    """The result of `call`, and the bytes of the constants that it has folded or packed."""
    before = set(constants._FOLDED)
    result = call()
    return result, sum(x.nbytes for key, x in constants._FOLDED.items() if key not in before)


def assert_near(found, expected, bound=2e-6):
    assert np.linalg.norm(np.float64(found) - expected) <= bound * np.linalg.norm(expected)


def n_bits(x, bits, has_zeros, level, device="cpu"):
    """A MatMulNBits model, and its weights."""

    def unpacked(a):
        fields = a[..., None] >> np.arange(0, 8, bits) & (1 << bits) - 1
        return fields.reshape(*a.shape[:-1], -1).astype(float)

    q, scales, zeros = codes(N, K // 32, 4 * bits), normal(N, K // 32), codes(N, K * bits // 256)
    settings = {"K": K, "N": N, "bits": bits, "block_size": 32, "accuracy_level": level}
    operands = x, q, scales, *[zeros] * has_zeros
    proto, feeds = node_model("MatMulNBits", *operands, domain="com.microsoft", **settings)
    del proto.graph.input[1:]
    weights = [onnx.numpy_helper.from_array(feeds.pop(name), name) for name in [*feeds][1:]]
    proto.graph.initializer.extend(weights)
    centered = unpacked(q) - (unpacked(zeros)[..., None] if has_zeros else 1 << bits - 1)
    return jn.load(proto, device), (centered * scales[..., None]).reshape(N, K)


def rounded(x):
    blocks = x.reshape(len(x), -1, 32)
    scales = abs(blocks).max(-1, keepdims=True) / np.float32(127)
    return (np.rint(blocks / scales) * np.float64(scales)).reshape(x.shape)


@pytest.mark.parametrize(
    ("rows", "bits", "has_zeros", "level"),
    [(1, 4, False, 0), (40, 4, True, 0), (1, 4, True, 4), (40, 2, False, 4), (3, 8, False, 4)],
)
def test_block_quantized_weights_keep_their_size(rows, bits, has_zeros, level):
    model, w = n_bits(x := normal(rows, K), bits, has_zeros, level)
    found, size = folded_by(lambda: model.run({"input0": x})["output0"])
    assert_near(found, (rounded(x) if level == 4 else x) @ w.T)
    assert size <= N * K * (bits + 1.25 + 0.25 * has_zeros) / 8


def test_a_gpu_does_not_round_activations():
    model, w = n_bits(x := normal(2, K), 4, True, 4, gpu())
    assert_near(model.run({"input0": x})["output0"], x @ w.T)


def test_the_gradient_passes_through_rounded_activations():
    model, w = n_bits(x := normal(2, K), 4, False, 4, "reference")
    gradient = jn.jit(jn.grad(lambda x: model(x).sum()))(jn.tensor(x, device="reference"))
    assert_near(gradient.numpy(), np.tile(w.sum(0), (2, 1)))


def test_rounded_activations_keep_a_nan_and_a_block_of_zeros():
    x = normal(3, K)
    x[0, 40], x[1, :64] = np.nan, 0
    model, w = n_bits(x, 4, False, 4)
    found = model.run({"input0": x})["output0"]
    assert np.isnan(found[0]).all()
    assert_near(found[1:], x[1:] @ w.T, 1e-2)


@pytest.mark.parametrize("name", FORMATS)
def test_every_gguf_format_is_packed_in_about_its_own_size(name):
    elements, size, _ = FORMATS[name]
    raw = codes(N * K // elements * size) & 0x3F  # whose floats are finite

    @jn.op
    def layer(x):
        return jn.linear(x, decode_blocks(jl.constant(raw), name, (N, K)))

    x, device = normal(1, K), "cpu" if name in ("q4_k", "q6_k", "iq4_nl", "q5_0") else "reference"
    w = jn.op(decode_blocks)(jn.tensor(raw, device="reference"), name, (N, K)).numpy()
    assert_near(layer(jn.tensor(x, device=device)).numpy(), x @ np.float64(w).T)
    [plan] = jn.eager.jit.explain.plans_of(layer, x)
    packed = [x for kernel in plan.kernels for x in kernel.operands if not isinstance(x, int)]
    lengths = (
        np.prod([axis.extent.value for axis in x.axes]) * x.body.dtype.itemsize for x in packed
    )
    assert sum(lengths) <= 1.35 * raw.size


@pytest.mark.parametrize("arch", ["avx2", "avx512"])
def test_a_codebook_is_looked_up_in_registers(arch):
    q, table, x = codes(N, K // 2), normal(16), normal(2, K)

    @jn.op
    def layer(x):
        packed, entries = jl.constant(q), jl.constant(table)
        w = jl.compute((N, K), lambda n, k: entries[packed[n, k // 2] >> k % 2 * 4 & 15])
        return jn.linear(x, w)

    w = table[np.stack([q & 15, q >> 4], -1).reshape(N, K)]
    assert_near(layer(jn.tensor(x, device=with_vectors_of(arch))).numpy(), x @ np.float64(w).T)
    assert re.search("vperm(ps|d)", jn.explain(layer, x, arch=arch)[-1].assembly)


def test_an_embedding_decodes_only_its_rows():
    q, scales = codes(4096, 512, dtype="int8"), normal(4096, 1)
    lookup = jn.op(lambda ids: jn.take(dequantize(jl.constant(q), jl.constant(scales)), ids, 0))
    found, size = folded_by(lambda: lookup(np.int64([7, -1, 300])))
    assert size == 0
    np.testing.assert_array_equal(found, (q * scales)[[7, -1, 300]])


@pytest.mark.parametrize(("dtype", "zero"), [("uint8", 0), ("uint8", 131), ("int8", -5)])
def test_a_quantized_convolution_is_an_integer_gemm_that_requantizes(dtype, zero, monkeypatch):
    monkeypatch.setitem(
        ARCHITECTURES, "vnni", ARCHITECTURES["avx512"]._replace(features="+avx512vnni")
    )
    q, scales = codes(32, 16, 3, 3, dtype="int8"), 2.0 ** -(codes(32, 1, 1, 1) % 3 + np.float32(6))

    @jn.op
    def layer(x):
        w = dequantize(jl.constant(q), jl.constant(scales))
        return quantize(jn.conv(dequantize(x, 0.25, zero), w, padding=1), 3.0, 100)

    x = codes(2, 16, 6, 7, dtype=dtype)
    padded = np.pad((np.float64(x) - zero) / 4, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    y = np.float32(np.einsum("ncijrs,fcrs->nfij", windows, q * scales))
    np.testing.assert_array_equal(layer(x), np.clip(np.rint(y / np.float32(3)) + 100, 0, 255))
    kernels = jn.explain(layer, x, arch="vnni")
    assert len(kernels) <= 2 and "vpdpbusd" in kernels[-1].assembly


@on_each_device
def test_a_sum_too_long_for_int32_stays_in_floats(device):
    q = np.full((2, 70_000), 127, "int8")
    layer = jn.op(lambda x: jn.linear(dequantize(x, 0.5), dequantize(jl.constant(q), 0.5)))
    found = layer(jn.tensor(np.full((2, 70_000), 255, "uint8"), device=device)).numpy()
    np.testing.assert_allclose(found, 70_000 * 127 * 255 / 4, 1e-4)


@pytest.mark.parametrize("scale", [0.1, 3.0, 0.047791068, 1.9999999, 7.3e-9])
@pytest.mark.parametrize(("dtype", "low", "high"), [("int8", -128, 127), ("uint8", 0, 255)])
def test_quantizing_rounds_as_a_division_does_beside_every_tie(scale, dtype, low, high):
    scale = np.float32(scale)
    ties = (np.arange(-140, 260, dtype="float32") + 0.5) * scale
    near = (ties.view("int32")[:, None] + np.arange(-8, 9, dtype="int32")).view("float32")
    x = np.append(near, np.float32([np.inf, -np.inf, np.nan, 3e38, 1e-45, 0]))
    with np.errstate(over="ignore"):
        expected = np.nan_to_num(np.clip(np.rint(x / scale) + 3, low, high))
    np.testing.assert_array_equal(jn.op(lambda x: quantize(x, float(scale), 3, dtype))(x), expected)


def test_a_scale_with_a_quotient_beside_a_rounding_boundary_is_divided_by():
    def source(scale):
        [kernel] = jn.explain(jn.op(lambda x: quantize(x, scale, 0, "uint8")), x, arch="avx2")
        return kernel.source

    scales = (np.float32(1.5).view("i4") + np.arange(20_000, dtype="i4")).view("f4").tolist()
    hard = next(scale for scale in scales if not codegen_quantize._is_exact(scale, 0, 0, 255))
    ties = (np.arange(255, dtype="f4") + 0.5) * np.float32(hard)
    x = (ties.view("i4")[:, None] + np.arange(-2, 3, dtype="i4")).view("f4")
    found = jn.op(lambda x: quantize(x, hard, 0, "uint8"))(x)
    np.testing.assert_array_equal(found, np.rint(x / np.float32(hard)))
    assert "quantize(" in source(1.5) and "quantize(" not in source(hard)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("scale", [0.25, -0.25])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("size", "padding"), [(2, 0), (3, 1), (1, 1)])
def test_a_window_takes_its_extreme_on_bytes_if_that_keeps_the_order(
    dtype, scale, sign, size, padding
):
    @jn.op
    def pool(q):
        x, extreme = dequantize(q, scale, 7), jl.max if sign > 0 else jl.min

        def process(i, c):
            taps = (i + k - padding for k in jl.range(size))
            return extreme(jl.load(x, (at, c), other=-sign * np.inf) for at in taps)

        return jl.compute((9 + 2 * padding - size + 1, 64), process)

    q = np.random.default_rng(0).integers(0, 256, (9, 64)).astype(dtype)
    padded = np.pad(sign * scale * (q - 7.0), ((padding,) * 2, (0, 0)), constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, size, 0)
    np.testing.assert_array_equal(pool(q), sign * windows.max(-1))
    if size > 1:
        assert (f"tile({dtype[0]}8(" in jn.explain(pool, q)[-1].source) == (scale > 0)


def test_a_strided_window_reads_the_bytes_of_a_quantized_activation():
    @jn.op
    def layers(x):
        return jn.max_pool(dequantize(quantize(jl.exp(x), 0.25, 3), 0.25, 3), 3, 2)

    x = normal(1, 8, 33, 33)
    rounded = np.rint(jn.exp(x).numpy() * 4).clip(-3, 252) / 4
    windows = np.lib.stride_tricks.sliding_window_view(rounded, (3, 3), (2, 3))[:, :, ::2, ::2]
    np.testing.assert_array_equal(layers(x), windows.max((4, 5)))
    assert "|u8[1,8,33,33]|" in jn.explain(layers, x)[-1].key
