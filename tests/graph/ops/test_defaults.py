"""Writing out a schema's defaults, and its omitted inputs and outputs, changes no result."""

import copy
import itertools
import re

import numpy as np
import onnx
import onnxruntime
import pytest
from conformance import operators
from conformance.samples import SAMPLES
from onnx import helper
from onnx_models import assert_same, check_node, graph_model, node_model, normal, oracle
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import jitnet as jn
from jitnet.graph.ops import registry
from jitnet.graph.ops.contrib.fused import MICROSOFT

SCHEMAS = {s.name: s for s in get_all_operator_schema() if s.domain == MICROSOFT}
CONTRIB = sorted(op_type for domain, op_type in registry.CONVERTERS if domain == MICROSOFT)
EXAMPLES = {
    node.op_type: (node, feeds)
    for model, feeds in itertools.chain(*SAMPLES)
    if (node := model.graph.node[-1]).domain == MICROSOFT
}
GPU_ONLY = {"BiasAdd", "BiasSplitGelu"}
"""onnxruntime cannot run these on a CPU."""


def model_of(node, feeds):
    """A model of `node`, with an Identity in front for onnxruntime's optimizer to remove."""
    node = copy.deepcopy(node)
    idle, node.input[0] = helper.make_node("Identity", node.input[:1], ["same"]), "same"
    model = graph_model([idle, node], feeds, filter(None, node.output), opset=21)
    model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    return model


def default_of(attribute):
    """The default that onnxruntime's schema holds, or else the number that its text gives."""
    if (held := onnx.AttributeProto.FromString(attribute._default_value)).type:
        return held
    if stated := re.search(r"Default value is (-?\d+(\.\d+)?)(?![\d/])", attribute.description):
        number = {"INT": int, "FLOAT": float}[attribute.type.name](stated[1])
        return helper.make_attribute(attribute.name, number)
    return None


def written_out(node):
    node, schema = copy.deepcopy(node), SCHEMAS[node.op_type]
    given = {attribute.name for attribute in node.attribute}
    omitted = (attribute for name, attribute in schema.attributes.items() if name not in given)
    node.attribute.extend(filter(None, map(default_of, omitted)))
    node.input.extend([""] * (len(schema.inputs) - len(node.input)))
    node.output.extend([""] * (len(schema.outputs) - len(node.output)))
    return node


def results(model, feeds):
    return list(jn.load(model, "reference").run(feeds).values())


@pytest.mark.parametrize("op_type", CONTRIB)
def test_a_contrib_node_with_its_defaults_written_out(op_type):
    node, feeds = EXAMPLES[op_type]
    plain, written = (results(model_of(n, feeds), feeds) for n in (node, written_out(node)))
    for actual, expected in zip(written, plain, strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("op_type", sorted(set(CONTRIB) - GPU_ONLY))
def test_a_contrib_node_as_onnxruntime_saves_it(op_type, tmp_path):
    node, feeds = EXAMPLES[op_type]
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = path = str(tmp_path / "saved.onnx")
    options.intra_op_num_threads = 1
    onnxruntime.InferenceSession(model_of(node, feeds).SerializeToString(), options)
    saved = onnx.load(path)
    atol = 0.02 if op_type == "DynamicQuantizeLSTM" else 1e-5  # onnxruntime rounds its states
    for actual, expected in zip(results(saved, feeds), oracle(saved, feeds), strict=True):
        assert_same(actual, expected, atol=atol)


def test_every_standard_converter_has_the_defaults_of_each_version():
    differing = set()
    for domain, op_type in registry.CONVERTERS:
        for opset, schema in operators.versions(domain, op_type).items():
            converter = registry.find(domain, op_type, opset)
            for name, attribute in schema.attributes.items():
                if attribute.default_value.type and name in converter.parameters:
                    own = converter.parameters[name].default
                    held = helper.get_attribute_value(attribute.default_value)
                    own = np.float32(own) if isinstance(held, float) else own
                    held = held.decode() if isinstance(held, bytes) else held
                    is_taken = name not in converter.choices or held in converter.choices[name]
                    if not (is_taken and np.array_equal(own, held)):
                        differing.add((op_type, name))
    assert differing == {("GridSample", "mode"), ("RNN", "activations")}  # the next test's


def test_defaults_that_converters_spell_differently():
    for mode in (None, "bilinear"):
        inputs = normal(1, 2, 3, 3), normal(1, 2, 2, 2)
        check_node("GridSample", *inputs, mode=mode, opset=16, device="reference")
    for activations in (None, ["Tanh", "Tanh"]):
        inputs = normal(3, 1, 2), normal(1, 4, 2), normal(1, 4, 4)
        check_node("RNN", *inputs, hidden_size=4, activations=activations, device="reference")


def test_empty_outputs_do_not_make_batch_normalization_train():
    model, feeds = node_model("BatchNormalization", normal(5, 2), *abs(normal(4, 2)), opset=9)
    [expected] = oracle(model, feeds)
    model.graph.node[0].output.extend([""] * 4)
    assert_same(*results(model, feeds), expected)
