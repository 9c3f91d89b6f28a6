"""The work of loading and planning grows linearly. It is counted in calls, which do not drift."""

import cProfile
import pstats

import numpy as np
import pytest
from onnx.helper import make_node
from onnx_models import assert_same, graph_model

import jitnet as jn

X = np.float32([1, -2])


def chain(count):
    nodes = [make_node("Neg", [f"t{k}"], [f"t{k + 1}"]) for k in range(count)]
    return nodes[::-1], {"t0": X}, [f"t{count}"]


def wide(count):
    nodes = [make_node("Neg", [f"x{k}"], [f"y{k}"]) for k in range(count)]
    return nodes, {f"x{k}": -X for k in range(count)}, [f"y{k}" for k in range(count)]


def cut_often(count):
    nodes, feeds, outputs = chain(count)
    for node in nodes[::5]:  # a fed shape is data, so each of these needs a cut
        node.op_type = "Reshape"
        node.input.append("shape")
    return nodes, {**feeds, "shape": np.array([2])}, outputs


def calls(build, count, optimize):
    nodes, feeds, outputs = build(count)
    proto = graph_model(nodes, feeds, outputs)
    with cProfile.Profile() as profile:
        results = jn.load(proto, device="reference", optimize=optimize).run(feeds)
    assert_same(results[outputs[-1]], X)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize(
    ("build", "count", "optimize"),
    [(chain, 300, True), (wide, 100, True), (cut_often, 400, True), (chain, 100, False)],
)
def test_four_times_the_nodes_take_four_times_the_work(build, count, optimize):
    calls(build, 10, optimize)  # what is done once in a process
    assert calls(build, 4 * count, optimize) < 4.6 * calls(build, count, optimize)


def test_fifty_thousand_nodes_in_the_worst_order_are_sorted():
    nodes, feeds, outputs = chain(50_000)
    model = jn.load(graph_model(nodes, feeds, outputs))
    assert [node.outputs[0] for node in model.nodes] == [f"t{k + 1}" for k in range(50_000)]
    assert_same(model.run({"t49999": X})["t50000"], -X)
