"""Questions about a graph."""

import onnx
import pytest

import jitnet as jn
from jitnet import graph

PROTO = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
    g (float[N] x, float[N] w) => (int64[1, ?] y, float[N] z) <float two = {2}> {
        y = Neg(where)  where = NonZero(b)  b = Mul(a, two)  a = Relu(x)  z = Add(a, w) }""")


def made(nodes):
    return [node.outputs[0] for node in nodes]


def test_a_subgraph_holds_only_the_nodes_between():
    part = graph.execution_subgraph(PROTO, ["a"], ["y", "z"])
    assert made(part.nodes) == ["b", "where", "y", "z"]
    assert part.missing_inputs == ("w",)
    assert (part.dynamic_node.op_type, part.sync_inputs) == ("NonZero", ("where",))
    assert graph.execution_subgraph(PROTO, part.sync_inputs, "y").dynamic_node is None


def test_order_and_lifetimes_come_from_a_model_its_graph_or_its_proto():
    model = jn.load(PROTO)
    for source in (model, model.graph, PROTO):
        assert made(graph.topological_order(source)) == ["a", "b", "where", "y", "z"]
        last = {name: node.outputs[0] for name, node in graph.live_until(source).items()}
        assert last == {"a": "z", "b": "where", "where": "y"}


def test_predicates_take_nodes_and_types():
    kinds = ["If", "Loop", "Scan", "NonZero", "Unique", "LabelEncoder", "Add"]
    assert list(filter(graph.is_control_flow, kinds)) == ["If", "Loop", "Scan"]
    assert list(filter(graph.is_dynamic_shape, kinds)) == ["NonZero", "Unique"]
    assert list(filter(graph.is_hash_table, kinds)) == ["LabelEncoder"]
    assert graph.is_dynamic_shape(PROTO.graph.node[1])


def test_nodes_and_constants_are_looked_up():
    model = jn.load(PROTO)
    assert (model.producer("b").op_type, model.producer("x")) == ("Mul", None)
    assert made(model.consumers("a")) == ["b", "z"]
    assert model.constant("two") == 2
    assert not model.constant("two").flags.writeable
    for look_up in (model.producer, model.consumers, model.constant):
        with pytest.raises(jn.InputError, match="'absent'"):
            look_up("absent")
