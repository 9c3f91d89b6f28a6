"""Resize and Upsample against onnxruntime."""

import numpy as np
import pytest
from devices import COMPILED
from hypothesis import given
from hypothesis import strategies as st
from onnx.helper import make_node
from onnx_models import assert_same, check_node, graph_model, node_model, normal, oracle
from sampling import examples

import jitnet as jn

devices = st.sampled_from([COMPILED, *["reference"] * 11])
planes = st.tuples(st.integers(4, 12), st.integers(4, 12))
transforms = st.sampled_from(
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
scales = st.sampled_from([0.3, 0.5, 0.75, 1.0, 1.5, 2.0, 2.6])
by_scale = st.tuples(scales, scales).map(lambda pair: ([1.0, 1.0, *pair],))
by_size = st.tuples(st.integers(1, 20), st.integers(1, 20)).map(lambda pair: (None, [1, 2, *pair]))


@examples(50)
@given(
    planes,
    by_scale | by_size,
    transforms,
    st.sampled_from(["linear", "cubic"]),
    st.booleans(),
    devices,
)
def test_filters(plane, target, transform, mode, exclude, device):
    options = {"mode": mode, "coordinate_transformation_mode": transform}
    if mode == "cubic":
        options |= {"exclude_outside": int(exclude), "cubic_coeff_a": -0.6}
    check_node("Resize", normal(1, 2, *plane), None, *target, **options, device=device, atol=2e-5)


@examples(50)
@given(
    planes,
    st.tuples(*[st.sampled_from([0.25, 0.5, 1.0, 2.0, 4.0])] * 2),  # exact in onnxruntime's floats
    transforms,
    st.sampled_from(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
    devices,
)
def test_nearest(plane, factors, transform, rounding, device):
    options = {"nearest_mode": rounding, "coordinate_transformation_mode": transform}
    check_node("Resize", normal(1, 2, *plane), None, [1.0, 1.0, *factors], **options, device=device)


@examples(20)
@given(planes, by_size, st.sampled_from(["linear", "cubic"]), st.integers(0, 1), devices)
def test_antialias(plane, target, mode, exclude, device):
    options = {"mode": mode, "antialias": 1, "exclude_outside": exclude}
    check_node("Resize", normal(1, 2, *plane), None, *target, **options, device=device, atol=2e-5)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_crop_may_leave_the_image(mode):
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    roi = np.float32([0, 0, 0.21, -0.3, 1, 1, 1.4, 0.83])
    check_node("Resize", normal(1, 2, 6, 7), roi, None, [1, 2, 5, 4], mode=mode, **options)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_aspect_ratio(policy):
    options = {"axes": [3, 2], "keep_aspect_ratio_policy": policy, "mode": "linear"}
    check_node("Resize", normal(1, 1, 4, 6), None, None, [9, 8], **options)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_opsets(mode):
    x, options = normal(1, 2, 7, 5), {"mode": mode, "device": "reference"}
    check_node("Upsample", x, scales=[1.0, 1.0, 2.0, 1.5], opset=7, **options)
    check_node("Upsample", x, [1.0, 1.0, 3.0, 2.5], opset=9, **options)
    check_node("Resize", x, [1.0, 1.0, 0.6, 2.0], opset=10, **options)


def scaled_to_twelve():
    """A target size as opset 10 spells it: a scale computed from the input's shape."""
    nodes = [
        make_node("Shape", ["input0"], ["shape"]),
        make_node("Cast", ["shape"], ["lengths"], to=1),
        make_node("Div", ["target", "lengths"], ["scales"]),
        make_node("Resize", ["input0", "scales"], ["output0"], mode="linear"),
    ]
    feeds, constants = {"input0": normal(1, 2, 5, 5)}, {"target": np.float32([1, 2, 12, 12])}
    return graph_model(nodes, feeds, ["output0"], constants, opset=10, dynamic=True)


@pytest.mark.parametrize(
    "model",
    [
        node_model("Resize", normal(1, 2, 5, 5), None, [1.0, 1.0, 2.0, 1.5], dynamic=True)[0],
        node_model(
            "Resize", normal(1, 2, 5, 5), None, None, [1, 2, 40, 30], mode="cubic", dynamic=True
        )[0],
        scaled_to_twelve(),
    ],
    ids=["scales", "sizes", "computed scales"],
)
def test_new_image_sizes_stop_tracing(model):
    loaded, traces = jn.load(model), []
    for size in range(14, 20):
        feeds = {"input0": normal(1, 2, size, size + 3)}
        assert_same(loaded.run(feeds)["output0"], oracle(model, feeds)[0], atol=2e-5)
        traces.append(jn.stats().traces)
    assert traces[1] == traces[-1]
