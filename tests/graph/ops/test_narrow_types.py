"""The 8-bit float and sub-byte types in models: casts, quantization, files and feeds."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from devices import on_each_device
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from onnx import TensorProto, helper, numpy_helper
from onnx_models import assert_same, graph_model, node_model, normal, run_node
from onnx_texts import parsed_with

import jitnet as jn
from jitnet.graph.ops.operands import ELEMENT_TYPES

CODES = {name: code for code, name in ELEMENT_TYPES.items()}
FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
PACKED = [
    name
    for name in CODES
    if name.startswith(("float4_", "float6_")) or name[-4:] in ("int4", "int2")
]
NUMBERS = arrays(np.float32, array_shapes(min_dims=0, min_side=0))
some = settings(max_examples=20, derandomize=True, deadline=None)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def node(op_type, *inputs, device="reference", **attributes):
    return run_node(op_type, *inputs, device=device, opset=26, **attributes)


@some
@given(NUMBERS, st.sampled_from(FLOAT8), st.booleans())
def test_a_cast_to_float8_saturates_if_asked(x, name, saturate):
    dtype = getattr(ml_dtypes, name)
    greatest = float(ml_dtypes.finfo(dtype).max)
    expected = (np.clip(x, -greatest, greatest) if saturate else x).astype(dtype)
    assert_same(node("Cast", x, to=CODES[name], saturate=saturate), expected, 0, 0)


@pytest.mark.parametrize(
    ("mode", "device"), [("up", "cpu"), ("down", "reference"), ("nearest", "reference")]
)
@pytest.mark.parametrize("saturate", [0, 1])
def test_rounding_to_a_power_of_two(mode, device, saturate):
    x = (np.arange(0x7FC1, dtype=np.uint32) << 16).view(np.float32)
    held = np.clip(np.float64(x), 2.0**-127, 2.0**127)
    rounded = {
        "up": np.ceil,
        "down": np.floor,
        "nearest": lambda e: np.floor(e + 1e-9 + np.log2(4 / 3)),
    }
    expected = np.where(saturate | (held == x), 2 ** rounded[mode](np.log2(held)), np.nan)
    attributes = {"to": TensorProto.FLOAT8E8M0, "saturate": saturate, "round_mode": mode}
    np.testing.assert_array_equal(
        np.float64(node("Cast", x, device=device, **attributes)), expected
    )


@some
@given(
    arrays(np.float32, (3, 5), elements=st.floats(-99, 99, width=32)),
    st.sampled_from(["int4", "uint4", "int2", "uint2"]),
)
def test_blocked_quantization_rounds_and_saturates(x, name):
    info = ml_dtypes.iinfo(getattr(ml_dtypes, name))
    scale, zero = np.float32([[1, 4, 0.5]] * 3), np.eye(3).astype(info.dtype)
    scales, zeros = (np.float32(p).repeat(2, axis=1)[:, :5] for p in (scale, zero))
    steps = np.clip(np.rint(x / scales) + zeros, info.min, info.max)
    q = node("QuantizeLinear", x, scale, zero, block_size=2)
    assert_same(q, steps.astype(info.dtype))
    assert_same(node("DequantizeLinear", q, scale, zero, block_size=2), (steps - zeros) * scales)


@on_each_device
def test_float4_with_scales_that_are_powers_of_two(device):
    x, scale = normal(2, 8) * 9, np.array([[1, 4], [0.5, 2]], ml_dtypes.float8_e8m0fnu)
    scales = np.float32(scale).repeat(4, axis=1)
    q = node(
        "QuantizeLinear", x, scale, block_size=4, output_dtype=CODES["float4_e2m1fn"], device=device
    )
    assert_same(q, (x / scales).astype(ml_dtypes.float4_e2m1fn))
    assert_same(
        node("DequantizeLinear", q, scale, block_size=4, device=device), np.float32(q) * scales
    )


def test_the_zero_point_must_have_the_type_that_is_asked_for():
    with pytest.raises(jn.DTypeError, match="output_dtype is int4, but the zero point is uint8"):
        node("QuantizeLinear", normal(3), 1.0, np.uint8(0), output_dtype=TensorProto.INT4)


def model_with(name, count):
    """A model that gives a constant of the type `name`, and that constant."""
    dtype = np.dtype(getattr(ml_dtypes, name))
    array = np.random.default_rng(0).integers(-4, 5, (1, count)).astype(dtype)
    return graph_model(
        [helper.make_node("Transpose", ["w"], ["y"])], {}, ["y"], {"w": array}
    ), array


@pytest.mark.parametrize("name", [*PACKED, "float8_e5m2"])
@pytest.mark.parametrize("external", [False, True])
def test_packed_initializers_are_read_and_saved(name, external, tmp_path):
    proto, array = model_with(name, 9001)
    onnx.save(proto, tmp_path / "old.onnx", save_as_external_data=external)
    model = jn.load(tmp_path / "old.onnx", device="reference")
    assert_same(model.run({})["y"], array.T)
    model.save(tmp_path / "new.onnx")
    assert_same(numpy_helper.to_array(onnx.load(tmp_path / "new.onnx").graph.initializer[0]), array)


def test_a_float8_weight_is_not_trained():
    weights = {"w": normal(3, 4).astype(ml_dtypes.float8_e4m3fn), "b": normal(4)}
    text = "g (float[N, 3] x) => (y) { v = Cast<to = 1>(w) y = Gemm(x, v, b) }"
    model = jn.load(parsed_with(text, **weights), mode="train")
    assert list(dict(model.named_parameters())) == ["b"]


def test_export_refuses_them(tmp_path):
    weight = jn.tensor([1, 2], "int4")
    for net in (lambda x: x.astype("int4").astype("float32"), lambda x: x * weight):
        with pytest.raises(jn.UnsupportedError, match="int4"):
            jn.export(net, tmp_path / "model.onnx", normal(1, 2))


def test_a_packed_initializer_of_the_wrong_length_is_refused():
    proto, _ = model_with("int4", 5)
    proto.graph.initializer[0].raw_data = bytes(5)
    with pytest.raises(jn.ModelError, match=r"'w' is no int4 tensor.*5 bytes"):
        jn.load(proto)


@pytest.mark.parametrize(
    ("name", "fits", "overflows"), [("int4", -8, 8), ("float4_e2m1fn", 6.0, 9.0)]
)
def test_feeds_are_narrowed_unless_they_overflow(name, fits, overflows):
    dtype = getattr(ml_dtypes, name)
    model = jn.load(node_model("Identity", np.zeros(1, dtype))[0])
    assert_same(model.run({"input0": [fits]})["output0"], np.array([fits], dtype))
    with pytest.raises(jn.DTypeError, match="overflow"):
        model.run({"input0": [overflows]})


def test_sub_byte_feeds_are_widened():
    model = jn.load(node_model("Identity", np.int32([0]))[0])
    assert_same(model.run({"input0": np.array([-3], ml_dtypes.int4)})["output0"], np.int32([-3]))
