"""The table of converters against the standard, and against its page.

`make conformance` checks the page's gradients too, which takes half a minute.
"""

import re

import pytest
from conformance import operators
from conformance.operators import PAGE, RELEASE

from jitnet.graph.ops import registry


def test_the_page_has_each_node_type_with_its_opsets():
    if f"onnx {RELEASE}." not in (page := PAGE.read_text()):
        pytest.skip("the page is for another release of onnx")
    rows = re.findall(r"(?m)^\| (\w+) \| ([\d*, ]+) \|", page)
    current = (
        (op_type, operators.opsets(domain, op_type)) for domain, op_type in operators.node_types()
    )
    assert rows == [(op_type, opsets) for op_type, opsets in current if opsets]


def test_a_converter_takes_all_the_inputs_and_attributes_of_each_version():
    lacking = []
    for domain, op_type in registry.CONVERTERS:
        for opset, schema in operators.versions(domain, op_type).items():
            parameters = registry.find(domain, op_type, opset).parameters
            kinds = {parameter.kind.name for parameter in parameters.values()}
            inputs = [p for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
            if "VAR_KEYWORD" not in kinds:
                lacking += [(op_type, opset, a) for a in schema.attributes if a not in parameters]
            if "VAR_POSITIONAL" not in kinds:
                lacking += [(op_type, opset, x.name) for x in schema.inputs[len(inputs) :]]
    assert not lacking
