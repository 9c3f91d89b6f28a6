"""The quantization nodes against onnxruntime."""

import numpy as np
import onnx.reference
import pytest
from onnx_models import assert_same, check_node, node_model, normal, run_node

import jitnet as jn
from jitnet.kernels.gguf import FORMATS


def integers(*shape, dtype="uint8"):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def scales(*shape):
    return abs(normal(*shape)) / 50 + np.float32(0.01)


@pytest.mark.parametrize(
    ("shape", "options"), [((), {}), ((4,), {"axis": 0}), ((4, 3), {"block_size": 2})]
)
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_quantize_and_dequantize(shape, options, dtype):
    parameters = scales(*shape), integers(*shape, dtype=dtype)
    check_node("QuantizeLinear", normal(4, 5), *parameters, **options)
    check_node("DequantizeLinear", integers(4, 5, dtype=dtype), *parameters, **options)


def test_dynamic_quantize():
    check_node("DynamicQuantizeLinear", normal(7, 9), outputs=3)


def test_matmul_integer_with_zero_points_for_rows_and_columns():
    a, b, rows, columns = (
        integers(5, 40),
        integers(40, 7, dtype="int8"),
        integers(5),
        np.int8(range(7)),
    )
    expected = (np.int32(a) - rows[:, None]) @ (np.int32(b) - columns)
    assert_same(run_node("MatMulInteger", a, b, rows, columns), expected)


def with_weights(op_type, x, weights, *zeros, **attributes):
    """The result of a node whose second input is an initializer, and the source of its kernels."""
    proto, feeds = node_model(op_type, x, weights, *zeros, **attributes)
    del proto.graph.input[1]
    proto.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop("input1"), "input1"))
    model = jn.load(proto)
    source = "".join(kernel.source for kernel in jn.explain(model, **feeds, arch="avx2"))
    return model.run(feeds)["output0"], source


def test_constant_weights_of_seven_bits_multiply_as_bytes_whatever_the_zero_point():
    a, b, rows = integers(5, 40), integers(40, 20, dtype="int8") // 2, integers(5)
    found, source = with_weights("MatMulInteger", a, b, rows)
    assert "pmaddubsw" in source
    assert_same(found, (np.int32(a) - rows[:, None]) @ np.int32(b))
    x, w = integers(2, 8, 5, 6), integers(20, 8, 2, 1, dtype="int8") // 2
    found, source = with_weights("ConvInteger", x, w, np.uint8(100))
    assert "pmaddubsw" in source
    assert_same(found, run_node("ConvInteger", x, w, np.uint8(100)))


def test_qlinear_matmul():
    a, b = (integers(2, 3, 9), scales(), integers()), (integers(9, 4), scales(4), integers(4))
    check_node("QLinearMatMul", *a, *b, np.float32(0.2), np.uint8(120))


def test_integer_convolutions_pad_with_the_zero_point():
    x, w, options = integers(1, 4, 5, 6), integers(6, 2, 3, 3), {"pads": [1, 2, 0, 1], "group": 2}
    check_node("ConvInteger", x, w, np.uint8(100), np.uint8(7), **options)
    quantized = (
        x,
        scales(),
        np.uint8(100),
        w,
        scales(6),
        np.uint8(128),
        np.float32(0.3),
        np.uint8(99),
    )
    check_node("QLinearConv", *quantized, np.int32(range(0, 6000, 1000)), **options)


needs_packed = pytest.mark.skipif(
    not onnx.defs.has("DequantizePacked"), reason="the node came with onnx 1.24"
)


@needs_packed
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "device"), [*((name, "reference") for name in FORMATS), ("q5_k", "cpu")]
)
def test_gguf_blocks_against_the_standards_evaluator(name, device):
    elements, size, _ = FORMATS[name]
    x = integers(256 * size)
    x[::size] = np.arange(256)  # every value of a scale that is one byte
    settings = {"format": f"gguf:{name}", "shape": [128, 2 * elements], "opset": 29}
    model, feeds = node_model("DequantizePacked", x, **settings)
    [expected] = onnx.reference.ReferenceEvaluator(model).run(None, feeds)
    assert_same(jn.load(model, device=device).run(feeds)["output0"], expected, rtol=0, atol=0)


@needs_packed
def test_gguf_blocks_of_the_wrong_length():
    with pytest.raises(jn.ShapeError, match="2 blocks take 36 bytes"):
        run_node("DequantizePacked", integers(35), format="gguf:q4_0", shape=[64], opset=29)
