"""Nodes that make tensors agree with onnxruntime."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from onnx_models import check_model, check_node, node_model, normal, run_node

import jitnet as jn


@pytest.mark.parametrize("shape", [[], [0], np.array([2, 19])])
@pytest.mark.parametrize("value", [None, np.array([True]), np.array([2**62 + 1])])
def test_constant_of_shape(shape, value):
    filling = None if value is None else numpy_helper.from_array(value)
    check_node("ConstantOfShape", shape, value=filling)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32])
def test_range_follows_its_fed_bounds(dtype):
    bounds = [(1, 10, 2), (0, 7, 3), (4, 4, 1), (10, -3, -4), (5, 1, 1), (0.5, 9.75, 1.25)]
    model, names = node_model("Range", *map(dtype, bounds[0]))
    check_model(model, *(dict(zip(names, map(np.asarray, dtype(b)), strict=True)) for b in bounds))


@pytest.mark.parametrize("numbers", [(0, 5, 0), (0.0, 5.0, 0.0)])
def test_a_range_that_never_ends_is_refused(numbers):
    with pytest.raises(jn.JitnetError, match="must not be zero"):
        run_node("Range", *numbers)


def test_eye_like():
    check_node("EyeLike", normal(3, 5))
    check_node("EyeLike", normal(3, 5), k=-1, dtype=TensorProto.INT64)
