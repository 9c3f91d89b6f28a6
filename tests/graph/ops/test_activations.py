"""Activation nodes agree with onnxruntime."""

import numpy as np
import pytest
from onnx_models import assert_same, check_node, needs_opset_29, normal, run_node

SETTINGS = {
    "Relu": {},
    "Sigmoid": {},
    "Softplus": {},
    "Softsign": {},
    "Mish": {},
    "HardSwish": {},
    "LeakyRelu": {"alpha": 1.5},
    "ThresholdedRelu": {"alpha": 0.3},
    "Elu": {"alpha": 2.0},
    "Celu": {"alpha": 2.0},
    "Selu": {"alpha": 2.0, "gamma": 3.0},
    "Gelu": {"approximate": "tanh"},
    "HardSigmoid": {"alpha": 0.4, "beta": 0.1},
    "Shrink": {"bias": 0.2, "lambd": 1.0},
}


@pytest.mark.parametrize("op_type", SETTINGS)
def test_with_defaults_and_with_settings(op_type):
    check_node(op_type, normal(3, 19) * 3, opset=20, device="reference")
    check_node(op_type, normal(3, 19) * 3, opset=20, **SETTINGS[op_type])


def test_prelu_broadcasts_from_the_last_axis():
    check_node("PRelu", normal(3, 3, 3), normal(3))


@needs_opset_29
def test_gates():
    gate, signal = normal(19), normal(19, seed=1)
    swish = run_node("Swish", gate, alpha=2.0, opset=24)
    assert_same(swish, gate / (1 + np.exp(-2 * gate)))
    assert_same(run_node("SwiGLU", gate, signal, alpha=2.0, opset=28), swish * signal)
    assert_same(run_node("GeGLU", gate, signal, opset=29), run_node("Gelu", gate) * signal)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
def test_the_softmax_family_flattens_only_before_opset_13(op_type, opset):
    x = normal(2, 3, 19)
    check_node(op_type, x, opset=opset)
    for axis in (0, -2, 2):
        check_node(op_type, x, opset=opset, axis=axis, device="reference")
