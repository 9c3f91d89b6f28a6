"""The nodes that read images where data says, against onnxruntime."""

import numpy as np
import pytest
from onnx_models import assert_same, check_node, node_model, normal, oracle

import jitnet as jn

IMAGES = normal(2, 3, 7, 9)
BOXES = np.float32([[0.5, 1, 15, 11], [-7, -5, 6.5, 30], [9, 9, 9.2, 9.1], [30, 2, 40, 5]])
SAMPLES = np.array([1, 0, 0, 1])


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("opset", "mode"), [(16, "bilinear"), (20, "nearest"), (22, "cubic")])
def test_grid_sample(opset, mode, padding_mode, align_corners):
    settings = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    grid = normal(2, 4, 5, 2) * 1.5
    check_node("GridSample", IMAGES, grid, **settings, opset=opset, device="reference", atol=2e-5)


@pytest.mark.parametrize("sampling_ratio", [0, 2])
@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("opset", [10, 16])
def test_roi_align(opset, mode, sampling_ratio):
    settings = {"mode": mode, "sampling_ratio": sampling_ratio, "spatial_scale": 0.5}
    settings |= {"output_height": 2, "output_width": 3, "opset": opset}
    check_node("RoiAlign", IMAGES, BOXES, SAMPLES, **settings, device="reference")


def test_max_roi_pool():
    rois = np.column_stack([SAMPLES, BOXES]).astype("float32")
    check_node("MaxRoiPool", IMAGES, rois, pooled_shape=[2, 3], spatial_scale=0.5, opset=21)


def test_deform_conv():
    inputs = normal(2, 4, 6, 7), normal(6, 2, 2, 3), normal(2, 24, 3, 5), normal(6)
    settings = {"group": 2, "offset_group": 2, "pads": [1, 0, 0, 2], "strides": [2, 1]}
    mask, settings["dilations"] = normal(2, 12, 3, 5), [1, 2]
    check_node("DeformConv", *inputs, mask, **settings, device="reference", atol=1e-5)


def sampling(n):
    return "GridSample", normal(n, 2, n + 3, 2 * n), normal(n, n + 1, 7, 2)


def aligning(n):
    return "RoiAlign", normal(2, 3, n + 3, 2 * n), abs(normal(n, 4)).cumsum(1), np.arange(n) % 2


@pytest.mark.parametrize("node", [sampling, aligning])
def test_new_sizes_stop_tracing(node):
    model, _ = node_model(*node(2), opset=21, dynamic=True)
    loaded, traces = jn.load(model, device="reference"), []
    for size in range(2, 14):
        _, feeds = node_model(*node(size))
        assert_same(loaded.run(feeds)["output0"], oracle(model, feeds)[0], atol=1e-5)
        traces.append(jn.stats().traces)
    assert traces[5] == traces[-1]  # the most readings of a cell must first be seen to change
