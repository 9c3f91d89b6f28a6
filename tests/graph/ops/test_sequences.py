"""Sequences and optionals against Python's lists."""

import numpy as np
import pytest
from onnx.helper import make_node, make_tensor_type_proto
from onnx_models import assert_same, graph_model, normal, run_node

import jitnet as jn

X = normal(5, 3)


def run(nodes, outputs, **constants):
    return list(jn.load(graph_model(nodes, {"x": X}, outputs, constants)).run({"x": X}).values())


def assert_same_lists(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert_same(one, other)


@pytest.mark.parametrize(
    ("split", "keepdims", "expected"),
    [
        (None, 1, np.split(X, 5)),
        (None, 0, list(X)),
        (2, 0, np.split(X, [2, 4])),
        ([1, 0, 4], 1, np.split(X, [1, 1])),
    ],
)
def test_split_to_sequence(split, keepdims, expected):
    assert_same_lists(run_node("SplitToSequence", X, split, keepdims=keepdims), expected)


def test_edits_leave_the_original_sequence_alone():
    nodes = [
        make_node("SplitToSequence", ["x"], ["rows"], keepdims=0),
        make_node("SequenceAt", ["rows", "back"], ["row"]),
        make_node("SequenceInsert", ["rows", "row", "back"], ["longer"]),
        make_node("SequenceErase", ["longer"], ["edited"]),
        make_node("ConcatFromSequence", ["edited"], ["columns"], axis=-1, new_axis=1),
        make_node("SequenceLength", ["rows"], ["length"]),
    ]
    assert_same_lists(run(nodes, ["columns", "length"], back=-2), [X[[0, 1, 2, 3, 3]].T, 5])


def test_a_position_out_of_range_is_named():
    nodes = [
        make_node("SequenceConstruct", ["x"], ["s"]),
        make_node("SequenceAt", ["s", "i"], ["y"]),
    ]
    with pytest.raises(IndexError, match="position 1 is out of range"):
        run(nodes, ["y"], i=1)


def test_optionals():
    nodes = [
        make_node("Optional", [], ["nothing"], type=make_tensor_type_proto(1, None)),
        make_node("Optional", ["x"], ["something"]),
        make_node("OptionalHasElement", ["nothing"], ["no"]),
        make_node("OptionalHasElement", ["something"], ["yes"]),
        make_node("OptionalGetElement", ["something"], ["y"]),
    ]
    *results, nothing = run(nodes, ["no", "yes", "y", "nothing"])
    assert_same_lists(results, [False, True, X])
    assert nothing is None
