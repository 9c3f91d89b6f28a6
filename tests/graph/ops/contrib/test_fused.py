"""The fused matmuls, activations and norms of onnxruntime's optimizers, against onnxruntime."""

import numpy as np
import pytest
from devices import on_each_device
from onnx_models import assert_same, check_model, check_node, microsoft_model, normal, run_node

import jitnet as jn

X, SKIP = normal(2, 2, 3, 8)
GAMMA, BETA, BIAS = normal(3, 8)


def check(op_type, *inputs, device="reference", **settings):
    check_model(*microsoft_model(op_type, *inputs, **settings), device=device, atol=1e-5)


def run(op_type, *inputs, **settings):
    model, feeds = microsoft_model(op_type, *inputs, **settings)
    return list(jn.load(model, "reference").run(feeds).values())


@pytest.mark.parametrize(
    ("op_type", "inputs", "settings"),
    [
        ("Gelu", [X], {}),
        ("BiasGelu", [X, BIAS], {}),
        ("FastGelu", [X], {}),
        ("FastGelu", [X, BIAS], {}),
        ("QuickGelu", [X], {}),
        ("QuickGelu", [X], {"alpha": 1.0}),
    ],
)
def test_the_gelu_family(op_type, inputs, settings):
    check(op_type, *inputs, **settings)


def test_nodes_that_onnxruntime_has_only_for_gpus_are_their_formulas():
    signal, gate = np.split(X + BIAS, 2, -1)
    assert_same(*run("BiasSplitGelu", X, BIAS), signal * run_node("Gelu", gate))
    assert_same(*run("BiasAdd", X, BIAS, SKIP), X + BIAS + SKIP)


@pytest.mark.parametrize("flags", [(0, 0, 0, 0), (1, 0, 0, 1), (0, 1, 1, 0), (1, 1, 1, 1)])
def test_fused_matmul(flags):
    settings = dict(zip(["transA", "transB", "transBatchA", "transBatchB"], flags, strict=True))
    check("FusedMatMul", *normal(2, 3, 3, 3, 3), alpha=0.5, **settings)


@pytest.mark.parametrize(
    ("activation", "settings"),
    [
        ("Relu", {}),
        ("Tanh", {}),
        ("Sigmoid", {}),
        ("Softplus", {}),
        ("Softplus", {"alpha": 0.3}),
        ("Celu", {"alpha": 0.5}),
        ("Elu", {"alpha": 0.5, "beta": 0.0}),
        ("Softsign", {}),
        ("Elu", {"alpha": 0.5}),
        ("LeakyRelu", {"alpha": 0.3}),
        ("ThresholdedRelu", {"alpha": 0.3}),
        ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
        ("Selu", {"alpha": 1.5, "gamma": 1.2}),
    ],
)
def test_fused_gemm(activation, settings):
    settings = {f"activation_{name}": x for name, x in settings.items()}
    inputs = normal(3, 5), normal(8, 5), BIAS
    check("FusedGemm", *inputs, activation=activation, alpha=0.5, beta=2.0, transB=1, **settings)


@pytest.mark.parametrize(
    ("activation", "settings"),
    [("Relu", None), ("LeakyRelu", [0.3]), ("Clip", [-0.5, 2.0]), ("HardSigmoid", [0.3, 0.4])],
)
@pytest.mark.parametrize("residual", [None, normal(1, 6, 3, 5)])
def test_fused_conv(activation, settings, residual):
    inputs = normal(1, 4, 5, 5), normal(6, 2, 3, 3), normal(6), residual
    window = {"group": 2, "pads": [1, 1, 1, 1], "strides": [2, 1]}
    check("FusedConv", *inputs, activation=activation, activation_params=settings, **window)


def test_an_unknown_activation_is_refused_at_load():
    with pytest.raises(jn.UnsupportedError, match="FusedGemm with activation='Mystery'"):
        run("FusedGemm", normal(3, 5), normal(5, 8), activation="Mystery")


@pytest.mark.parametrize("op_type", ["LayerNormalization", "SimplifiedLayerNormalization"])
@pytest.mark.parametrize("axis", [-1, 1])
def test_norms_that_the_opset_does_not_have(op_type, axis):
    inputs = X, normal(*X.shape[axis:])
    settings = {"axis": axis, "epsilon": 0.1, "outputs": 2, "opset": 11, "device": "reference"}
    check_node(op_type, *inputs, **settings)


@pytest.mark.parametrize(
    ("op_type", "inputs"),
    [
        ("SkipLayerNormalization", [SKIP, GAMMA]),
        ("SkipLayerNormalization", [SKIP[0], GAMMA, BETA, BIAS]),
        ("SkipSimplifiedLayerNormalization", [SKIP, GAMMA]),
        ("SkipSimplifiedLayerNormalization", [SKIP, GAMMA, BIAS]),
    ],
)
def test_skip_norms(op_type, inputs):
    check(op_type, X, *inputs, epsilon=0.1, outputs=4)


def test_float16_inputs_are_added_and_normalised_in_float32():
    inputs = [x.astype(np.float16) for x in (X * 2e4, SKIP * 2e4, GAMMA, BETA)]
    [wide] = run("SkipLayerNormalization", *(x.astype(np.float32) for x in inputs))
    assert_same(*run("SkipLayerNormalization", *inputs), wide.astype(np.float16), rtol=1e-3)


def test_what_is_added_cannot_enlarge_the_input():
    with pytest.raises(jn.ShapeError, match=r"must broadcast to \(3, 8\)"):
        run("SkipLayerNormalization", X[0], SKIP, GAMMA)


@on_each_device
@pytest.mark.parametrize("bare", [False, True])
def test_embed_layer_normalization(bare, device):
    ids, kinds = np.int32([[1, 6, 0], [2, 2, 5]]), np.int32([[0, 1, 1], [0, 0, 1]])
    mask, positions = np.int32([[1, 1, 0], [1, 1, 1]]), np.int32([[4, 1, 2]])
    inputs = [ids, kinds, normal(7, 8), normal(5, 8), normal(2, 8), GAMMA, BETA, mask, positions]
    if bare:
        inputs = [ids, None, *inputs[2:4], None, GAMMA, BETA]
    check("EmbedLayerNormalization", *inputs, outputs=3, device=device)
