"""Movement nodes agree with onnxruntime, and shape arithmetic stays symbolic."""

import numpy as np
import pytest
from onnx import helper
from onnx_models import assert_same, check_model, check_node, graph_model, normal, run_node
from properties import for_all

import jitnet as jn

X = normal(2, 3, 4)
IMAGE = normal(2, 8, 4, 6)
FAR = 2**63 - 1

NODES = [
    ("Shape", [X], {}),
    ("Shape", [X], {"start": -2, "end": 9}),
    ("Size", [X], {}),
    ("Reshape", [X, [0, -1, 2]], {}),
    ("Reshape", [X, np.array([-1, 0])], {}),
    ("Reshape", [X[:0], [4, 0]], {"allowzero": 1}),
    ("Reshape", [X[:1, :1, :1], []], {}),
    ("Flatten", [X], {"axis": 0}),
    ("Flatten", [X], {"axis": -1}),
    ("Squeeze", [X[:1, :, :1]], {}),
    ("Squeeze", [X[:1, :, :1]], {"axes": [-1], "opset": 11}),
    ("Unsqueeze", [X, [4, 0]], {}),
    ("Unsqueeze", [X], {"axes": [3, 1], "opset": 11}),
    ("Transpose", [X], {}),
    ("Transpose", [X], {"perm": [1, 2, 0]}),
    ("Expand", [X[:, :1], [2, 1, 5, 1]], {}),
    ("Tile", [X, [2, 1, 3]], {}),
    ("Slice", [X], {"starts": [1, -2], "ends": [FAR, -1], "opset": 9}),
    ("Slice", [X, [-99], [-FAR], [1], [-1]], {}),
    ("Concat", [X, X[:, :0], X[:, :1]], {"axis": -2}),
    ("Split", [X], {"axis": 2, "outputs": 2, "opset": 11}),
    ("Split", [X], {"axis": 1, "split": [1, 0, 2], "outputs": 3, "opset": 11}),
    ("Split", [X, np.array([3, 1])], {"axis": -1, "outputs": 2}),
    ("Split", [X], {"axis": 1, "num_outputs": 2, "outputs": 2}),
    ("Pad", [X], {"pads": [0, 1, -1, 1, 0, 2], "value": 7.0, "opset": 9}),
    ("Pad", [X, [1, 2], np.float32(3), [-1]], {}),
    ("Pad", [X, [0, 2, 1, 0, 1, 3]], {"mode": "reflect"}),
    ("Pad", [X, [0, 2, -1, 1, 0, 3]], {"mode": "edge"}),
    ("CenterCropPad", [X, [1, 6]], {"axes": [2, 1]}),
    ("Trilu", [X], {}),
    ("Trilu", [X, np.int64(-1)], {"upper": 0}),
    ("DepthToSpace", [IMAGE], {"blocksize": 2}),
    ("DepthToSpace", [IMAGE], {"blocksize": 2, "mode": "CRD"}),
    ("SpaceToDepth", [IMAGE], {"blocksize": 2}),
    ("ReverseSequence", [X, np.array([2, 1, 0])], {}),
    ("ReverseSequence", [X, np.array([3, 2])], {"batch_axis": 0, "time_axis": 1}),
]


@pytest.mark.parametrize(("op_type", "inputs", "settings"), NODES, ids=[n[0] for n in NODES])
def test_node(op_type, inputs, settings):
    check_node(op_type, *inputs, **settings)


@for_all(cpu=3, reference=50)
def test_slice(case):
    x = case.array(dtypes=["float32"], least_rank=1, empty=False)
    axes = list(case.permutation(x.ndim)[: case.pick(2, 1)])
    starts = [case.pick(1, -2, 0, 30, -30, FAR) for _ in axes]
    ends = [case.pick(30, -1, 0, 2, -30, -FAR - 1) for _ in axes]
    steps = [case.pick(2, 1, -1, -3) for _ in axes]
    check_node("Slice", x, starts, ends, axes, steps, device=case.device)


def test_wrap_padding():
    padded = run_node("Pad", X, [0, 4, 1, 0, 1, 9], mode="wrap")
    assert_same(padded, np.pad(X, [(0, 0), (4, 1), (1, 9)], "wrap"))


def _exported_shape_arithmetic():
    """What exporters write for a reshape into heads, a slice of a table, and an `expand`."""
    lines = [
        ("Shape", "x", "shape", {}),
        ("Gather", "shape one", "length", {}),
        ("Unsqueeze", "length front", "lengths", {}),
        ("Slice", "table front lengths", "positions", {}),
        ("Add", "x positions", "placed", {}),
        ("Slice", "shape last far", "width", {}),
        ("Div", "width two", "half", {}),
        ("Concat", "front lengths last half", "split", {"axis": 0}),
        ("Reshape", "placed split", "heads", {}),
        ("Range", "zero length one", "steps", {}),
        ("Slice", "shape front unit", "batch", {}),
        ("Concat", "batch last", "wanted", {"axis": 0}),
        ("Equal", "wanted last", "free", {}),
        ("Where", "free unit wanted", "target", {}),
        ("Expand", "steps target", "ids", {}),
    ]
    nodes = [helper.make_node(op, ins.split(), [out], **more) for op, ins, out, more in lines]
    numbers = {"zero": 0, "one": 1, "two": 2, "front": [0], "unit": [1], "last": [-1], "far": [FAR]}
    constants = {**numbers, "table": normal(64, 6)}
    return graph_model(nodes, {"x": X}, ["heads", "ids"], constants, dynamic=True)


def test_shape_arithmetic_compiles_nothing_for_a_new_shape():
    model = _exported_shape_arithmetic()
    feeds = [
        {"x": normal(*sizes, 6)} for sizes in [(2, 5), (3, 8), (1, 7), (4, 64), (5, 1), (6, 6)]
    ]
    check_model(model, *feeds)
    loaded = jn.load(model)
    for feed in feeds[:2]:
        loaded.run(feed)
    before = jn.stats().traces
    for feed in feeds[2:]:
        loaded.run(feed)
    assert jn.stats().traces == before


@pytest.mark.parametrize(
    ("op_type", "inputs", "settings", "message"),
    [
        ("Reshape", [X, [5, -1]], {}, "cannot reshape"),
        ("Reshape", [X, [2, 3, 4, 0]], {}, "copies an axis"),
        ("Expand", [X, [5]], {}, "do not broadcast"),
        ("Tile", [X, [2]], {}, "settings for the axes"),
        ("Slice", [X, [0], [1], [0], [0]], {}, "must not be zero"),
        ("Slice", [X, [0, 0], [1]], {}, "must match"),
        ("Split", [X, [1, 2]], {"outputs": 2}, "do not add up"),
        ("Pad", [X, [1, 1, 1]], {}, "a start and an end"),
    ],
)
def test_mistakes_are_named(op_type, inputs, settings, message):
    with pytest.raises(jn.JitnetError, match=message):
        run_node(op_type, *inputs, **settings)
