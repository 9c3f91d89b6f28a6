"""ONNX's sparse initializers and constants load as the dense tensors that they stand for."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import jitnet as jn


def sparse(values, indices, shape=(2, 3)):
    parts = np.asarray(values), np.asarray(indices, np.int64)
    return helper.make_sparse_tensor(*map(numpy_helper.from_array, parts, ("w", "at")), shape)


def model_of(weight, place="initializer"):
    nodes = [helper.make_node("Identity", ["w"], ["y"])]
    code, shape = weight.values.data_type, list(weight.dims)
    graph = helper.make_graph(nodes, "g", [], [helper.make_tensor_value_info("y", code, shape)])
    if place == "constant":
        graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=weight))
    else:
        graph.sparse_initializer.append(weight)
    if place == "input":
        graph.input.append(helper.make_sparse_tensor_value_info("w", code, shape))
    return jn.load(helper.make_model(graph).SerializeToString(), "reference")


@pytest.mark.parametrize("place", ["initializer", "input", "constant"])
@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]], ids=["flat", "coordinates"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "bool"])
def test_both_forms_of_indices_load(place, indices, dtype):
    result = model_of(sparse(np.array([4, 7], dtype), indices), place).run({})["y"]
    np.testing.assert_array_equal(result, np.array([[0, 4, 0], [0, 0, 7]], dtype), strict=True)


def test_duplicates_add_up():
    result = model_of(sparse([1.0, 2.0, 4.0], [5, 0, 5])).run({})["y"]
    np.testing.assert_array_equal(result, [[2, 0, 0], [0, 0, 5]])


@pytest.mark.parametrize("has_indices", [True, False])
def test_there_may_be_no_values(has_indices):
    weight = sparse(np.zeros(0), [])
    if not has_indices:
        weight.ClearField("indices")
    np.testing.assert_array_equal(model_of(weight).run({})["y"], np.zeros((2, 3)))


def test_absent_strings_are_empty():
    result = model_of(sparse(np.array(["a", "b"], object), [0, 2], (3,))).run({})["y"]
    assert list(result) == ["a", "", "b"]


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([0, 6], "out of range"),
        ([0, -1], "out of range"),
        ([[0, 0], [0, 3]], "out of range"),
        ([[0], [1]], "do not place"),
        ([0, 1, 2], "do not place"),
    ],
)
def test_bad_indices_are_refused(indices, message):
    with pytest.raises(jn.ModelError, match=f"'w' is malformed.*{message}"):
        model_of(sparse([1.0, 2.0], indices))
