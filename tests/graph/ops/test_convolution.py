"""The convolution nodes against onnxruntime."""

import numpy as np
import pytest
from devices import COMPILED
from hypothesis import given
from hypothesis import strategies as st
from onnx_models import assert_same, check_node, node_model, normal, oracle, run_node
from sampling import examples

import jitnet as jn
from jitnet.errors import ShapeError

devices = st.sampled_from([COMPILED, *["reference"] * 7])


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


explicit = st.fixed_dictionaries(
    {"pads": st.tuples(*[st.integers(0, 2)] * 4), "dilations": pairs(1, 3)}
)
automatic = st.fixed_dictionaries(
    {"auto_pad": st.sampled_from(["VALID", "SAME_UPPER", "SAME_LOWER"])}
)


@examples(40)
@given(
    pairs(7, 12),
    pairs(1, 3),
    pairs(1, 3),
    explicit | automatic,
    st.sampled_from([1, 2, 4]),
    devices,
)
def test_conv(plane, kernel, strides, padding, group, device):
    operands = normal(2, 4, *plane), normal(8, 4 // group, *kernel), normal(8)
    check_node("Conv", *operands, strides=strides, group=group, **padding, device=device, atol=1e-5)


@examples(60)
@given(pairs(5, 7), pairs(1, 5), pairs(1, 4), explicit | automatic, st.booleans(), devices)
def test_conv_transpose(plane, kernel, strides, padding, extra, device):
    operands = normal(1, 4, *plane), normal(4, 3, *kernel), normal(6)
    if "auto_pad" in padding:  # onnxruntime leaves a result shorter than the standard's if not
        strides = tuple(map(min, strides, kernel))
    elif extra:
        padding = {**padding, "output_padding": [s - 1 for s in strides]}
    options = {"strides": strides, "group": 2, **padding}
    check_node("ConvTranspose", *operands, **options, device=device, atol=1e-5)


@pytest.mark.parametrize("length", [8, 9, 11, 12])
def test_output_shape_decides_the_padding(length):
    check_node(
        "ConvTranspose", normal(1, 2, 5), normal(2, 2, 3), strides=[2], output_shape=[length]
    )


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_new_image_sizes_stop_tracing(op):
    weight = normal(4, 4, 3, 3).tolist()
    options = {"strides": [2, 2], "auto_pad": "SAME_UPPER", "dynamic": True}
    model, _ = node_model(op, normal(1, 4, 8, 8), weight, **options)
    loaded, traces = jn.load(model), []
    for size in range(8, 16):
        feeds = {"input0": normal(2, 4, size, 2 * size - 5)}
        assert_same(loaded.run(feeds)["output0"], oracle(model, feeds)[0], atol=1e-5)
        traces.append(jn.stats().traces)
    assert traces[1] == traces[-1]


def test_kernel_shape_must_agree_with_the_weight():
    with pytest.raises(ShapeError, match="kernel_shape"):
        run_node("Conv", normal(1, 1, 5), normal(1, 1, 3), kernel_shape=[2])


def test_columns_to_image():
    window = {"strides": [2, 3], "dilations": [2, 1], "pads": [1, 0, 0, 2]}
    check_node("Col2Im", normal(2, 12, 9), [6, 7], [2, 3], **window, device="reference")


def test_a_causal_convolution_in_chunks_is_the_whole_one():
    x, w, state, parts = normal(2, 3, 9), normal(3, 1, 3), None, []
    for chunk in np.split(x, [1, 1, 7], axis=2):
        settings = {"dilation": 2, "outputs": 2, "opset": 27, "device": "reference"}
        y, state = run_node("CausalConvWithState", chunk, w, None, state, **settings)
        parts.append(y)
    [whole] = oracle(*node_model("Conv", x, w, group=3, dilations=[2], pads=[4, 0]))
    assert_same(np.concatenate(parts, 2), whole)
    assert_same(state, x[..., -4:])
