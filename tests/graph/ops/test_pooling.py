"""The pooling nodes against onnxruntime."""

import numpy as np
import pytest
from devices import COMPILED
from hypothesis import given
from hypothesis import strategies as st
from onnx_models import assert_same, check_node, node_model, normal, oracle
from sampling import examples

import jitnet as jn

devices = st.sampled_from([COMPILED, *["reference"] * 9])
flags = st.integers(0, 1)


@st.composite
def windows(draw):
    """An input, and the attributes of a window that fits it."""
    rank = draw(st.integers(1, 3))

    def each(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    x, kernel, strides = normal(2, 2, *each(5, 9)), each(1, 3), each(1, 3)
    if draw(st.booleans()):
        pads = [draw(st.integers(0, k - 1)) for k in kernel * 2]
        options = {"pads": pads, "dilations": each(1, 2), "ceil_mode": draw(flags)}
    else:  # onnxruntime's padding goes negative where a stride exceeds the window
        strides = tuple(map(min, strides, kernel))
        options = {"auto_pad": draw(st.sampled_from(["VALID", "SAME_UPPER", "SAME_LOWER"]))}
    return x, {"kernel_shape": kernel, "strides": strides, **options}


@examples(40)
@given(windows(), flags, st.sampled_from(["float32", "int8"]), devices)
def test_max_pool_and_its_indices(window, order, dtype, device):
    x, options = window
    x = (x * 3).astype(dtype)
    check_node("MaxPool", x, **options, storage_order=order, outputs=2, device=device)


@examples(40)
@given(windows(), flags, devices)
def test_average_pool(window, padded, device):
    check_node("AveragePool", window[0], **window[1], count_include_pad=padded, device=device)


@examples(15)
@given(windows(), st.integers(1, 3), devices)
def test_lp_pool(window, p, device):
    check_node("LpPool", window[0], **window[1], p=p, device=device)


@pytest.mark.parametrize("op", ["GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool"])
def test_global_pools(op):
    check_node(op, normal(2, 3, 5, 7), opset=7)


@pytest.mark.parametrize("shape", [[], [[1, 2, 5]]])
def test_max_unpool(shape):
    inputs = normal(1, 2, 2), np.array([[[1, 2], [5, 7]]]), *shape
    check_node("MaxUnpool", *inputs, kernel_shape=[2], strides=[2], opset=11)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_new_image_sizes_stop_tracing(op):
    options = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
    model, _ = node_model(op, normal(1, 2, 8, 8), **options, dynamic=True)
    loaded, traces = jn.load(model), []
    for size in range(8, 16):
        feeds = {"input0": normal(2, 2, size, size + 3)}
        assert_same(loaded.run(feeds)["output0"], oracle(model, feeds)[0])
        traces.append(jn.stats().traces)
    assert traces[1] == traces[-1]
