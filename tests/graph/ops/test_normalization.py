"""The normalization nodes and Dropout against onnxruntime."""

import numpy as np
import pytest
from onnx_models import assert_same, check_node, normal, run_node

X = normal(2, 6, 3, 5)


def statistics(*shape):
    scale, bias, mean, variance = normal(4, *shape)
    return scale, bias, mean, abs(variance)


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        ("BatchNormalization", (X, *statistics(6)), {"epsilon": 0.1}),
        ("BatchNormalization", (X[..., 0, 0], *statistics(6)), {"opset": 9}),
        ("BatchNormalization", (X, *statistics(6, 3, 5)), {"spatial": 0, "opset": 7}),
        ("BatchNormalization", (X, *statistics(6)), {"training_mode": 1, "outputs": 3}),
        ("LayerNormalization", (X, *normal(2, 3, 5)), {"axis": 2, "outputs": 3}),
        ("LayerNormalization", (X, normal(5)), {"epsilon": 0.5}),
        ("RMSNormalization", (X, normal(3, 5)), {"axis": -2}),
        ("InstanceNormalization", (X, *normal(2, 6)), {"opset": 7}),
        ("GroupNormalization", (X, *normal(2, 6)), {"num_groups": 3}),
        ("MeanVarianceNormalization", (X,), {"opset": 9}),
        ("LpNormalization", (X,), {"p": 1, "axis": 1, "opset": 7}),
        ("LRN", (X,), {"size": 3, "alpha": 0.5, "beta": 0.6, "bias": 2.0}),
        ("Dropout", (X, 0.3), {"outputs": 2}),
        ("Dropout", (X,), {"ratio": 0.3, "opset": 7}),
    ],
)
def test_nodes_follow_onnxruntime(op, inputs, options):
    check_node(op, *inputs, **options, atol=1e-5)


def test_group_normalization_once_had_a_scale_for_each_group():
    scale, bias = normal(2, 3)
    old = run_node("GroupNormalization", X, scale, bias, num_groups=3, opset=18)
    assert_same(
        old, run_node("GroupNormalization", X, scale.repeat(2), bias.repeat(2), num_groups=3)
    )


def test_an_even_lrn_window_reaches_further_forward():
    x = np.float32([[[1], [2], [3]]])
    y = run_node("LRN", x, size=2, alpha=2.0, beta=1.0, bias=0.0)
    assert_same(y, x / np.float32([[[1 + 4], [4 + 9], [9]]]))
