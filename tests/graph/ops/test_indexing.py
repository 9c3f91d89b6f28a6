"""Gathering and scattering nodes agree with onnxruntime."""

import numpy as np
import pytest
from onnx_models import assert_same, check_node, needs_opset_29, normal, run_node

import jitnet as jn

X = normal(2, 3, 4)
ALONG = np.array([[[0, -1], [2, 2]]])
POINTS = np.array([[1, -1], [0, 0], [1, 2]])

NODES = [
    ("Gather", [X, np.array([[2, -3], [0, 0]], np.int32)], {"axis": -2}),
    ("Gather", [X, 1], {}),
    ("GatherElements", [X, ALONG], {"axis": 1}),
    ("GatherND", [X, POINTS], {}),
    ("GatherND", [X, POINTS[:2]], {"batch_dims": 1}),
    ("Scatter", [X, ALONG[:, :1], normal(1, 1, 2)], {"axis": 2, "opset": 9}),
    ("ScatterND", [X, POINTS[:2], normal(2, 4)], {}),
    ("OneHot", [np.array([[1, -1], [7, 0]]), 3, np.float32([2, 5])], {"axis": 1}),
    ("OneHot", [np.float32([1.7, 0]), np.float32([3]), np.float32([0, 1])], {}),
]


@pytest.mark.parametrize(("op_type", "inputs", "settings"), NODES, ids=[n[0] for n in NODES])
def test_node(op_type, inputs, settings):
    check_node(op_type, *inputs, **settings)


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_repeated_indices_are_reduced(reduction):
    check_node("ScatterElements", X, ALONG, normal(1, 2, 2), axis=2, reduction=reduction)
    check_node("ScatterND", X, POINTS, normal(3, 4), reduction=reduction)


@needs_opset_29
def test_a_scattered_mean_counts_the_old_element_and_rounds_down():
    inputs = np.int8([100, -3, 5]), [0, 1, 0], np.int8([120, 0, 127])
    assert_same(
        run_node("ScatterElements", *inputs, reduction="mean", opset=29), np.int8([115, -2, 5])
    )


def test_a_circular_cache_wraps():
    cache, update = np.zeros((2, 3), np.int32), np.int32([[1, 2], [3, 4]])
    written = run_node("TensorScatter", cache, update, [0, 2], axis=1, mode="circular", opset=24)
    assert written.tolist() == [[1, 2, 0], [4, 0, 3]]


def test_a_fed_index_out_of_range_raises():
    with pytest.raises(jn.BoundsError):
        run_node("Gather", X, np.array([0, 2]))
