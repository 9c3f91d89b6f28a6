"""A standard node with no converter runs by the body that the standard gives it."""

import numpy as np
import pytest
from onnx_models import check_model, normal
from onnx_texts import parsed_with

from jitnet.graph.ops import registry

LOSS = "NegativeLogLikelihoodLoss"
GRAPHS = {
    "fixed": "y = Softsign(x)",
    "built for its types": f"y = {LOSS}(x, labels)",
    "in a branch": f"""y = If(c) <
        then_branch = a () => (float u) {{ inner = Neg(x)  u = {LOSS}(inner, labels) }},
        else_branch = b () => (float v) {{ v = ReduceSum <keepdims = 0> (x) }} >""",
}


@pytest.mark.parametrize("name", GRAPHS)
def test_the_standards_body_is_inlined(name, monkeypatch):
    for op_type in (LOSS, "Softsign"):
        monkeypatch.delitem(registry.CONVERTERS, ("", op_type))
    model = parsed_with(f"g (float[2, 3] x, int64[2] labels, bool c) => (y) {{ {GRAPHS[name]} }}")
    feeds = {"x": normal(2, 3), "labels": np.array([2, 0]), "c": np.array(True)}
    check_model(model, feeds, device="reference")
