"""The loss modules, against their formulas in float64."""

import numpy as np
import pytest
from devices import COMPILED, normal
from numpy.testing import assert_allclose

import jitnet as jn
from jitnet import nn

X, Y, Z = normal(3, 6, 4, dtype="float64")
P, Q = (1 / (1 + np.exp(x)) for x in (X, Y))
SIGNS, LABELS = np.array([1.0, -1, -1, 1, 1, -1]), np.array([0, 3, 1, 1, 2, 0])
W, ERROR = np.array([0.5, 1, 2, 3]), abs(X - Y)
LOG_SOFTMAX = X - np.log(np.exp(X).sum(1, keepdims=True))
COSINE = (X * Y).sum(1) / np.sqrt((X * X).sum(1) * (Y * Y).sum(1))


def distance(a, b, p):
    return np.linalg.norm(a - b + 1e-6, p, axis=1)


def binary(p, positive=1):
    return -W * (positive * Q * np.log(p) + (1 - Q) * np.log(1 - p))


CASES = [
    (nn.MSELoss, {}, (X, Y), ERROR**2),
    (nn.L1Loss, {}, (X, Y), ERROR),
    (nn.SmoothL1Loss, {"beta": 0.5}, (X, Y), np.where(ERROR < 0.5, ERROR**2, ERROR - 0.25)),
    (nn.SmoothL1Loss, {"beta": 0}, (X, Y), ERROR),
    (nn.HuberLoss, {"delta": 2}, (X, Y), np.where(ERROR < 2, ERROR**2 / 2, 2 * ERROR - 2)),
    (nn.NLLLoss, {}, (X, LABELS), -X[range(6), LABELS]),
    (
        nn.CrossEntropyLoss,
        {"label_smoothing": 0.2},
        (X, LABELS),
        -0.8 * LOG_SOFTMAX[range(6), LABELS] - 0.2 * LOG_SOFTMAX.mean(1),
    ),
    (nn.BCELoss, {"weight": W}, (P, Q), binary(P)),
    (nn.BCEWithLogitsLoss, {"weight": W, "pos_weight": W[::-1]}, (-X, Q), binary(P, W[::-1])),
    (nn.KLDivLoss, {}, (X, Q), Q * (np.log(Q) - X)),
    (nn.KLDivLoss, {"log_target": True}, (X, Y), np.exp(Y) * (Y - X)),
    (
        nn.MarginRankingLoss,
        {"margin": 0.3},
        (X, Y, np.sign(Z)),
        (0.3 - np.sign(Z) * (X - Y)).clip(0),
    ),
    (nn.HingeEmbeddingLoss, {}, (X, np.sign(Y)), np.where(Y > 0, X, (1 - X).clip(0))),
    (
        nn.CosineEmbeddingLoss,
        {"margin": -0.2},
        (X, Y, SIGNS),
        np.where(SIGNS > 0, 1 - COSINE, (COSINE + 0.2).clip(0)),
    ),
    (nn.TripletMarginLoss, {}, (X, Y, Z), (1 + distance(X, Y, 2) - distance(X, Z, 2)).clip(0)),
    (
        nn.TripletMarginLoss,
        {"margin": 0.5, "p": 3, "swap": True},
        (X, Y, Z),
        (0.5 + distance(X, Y, 3) - np.minimum(distance(X, Z, 3), distance(Y, Z, 3))).clip(0),
    ),
]


def on_reference(*arrays):
    return [jn.tensor(x, device="reference") for x in arrays]


@pytest.mark.parametrize(("kind", "settings", "operands", "expected"), CASES)
def test_a_loss_follows_its_formula(kind, settings, operands, expected):
    first, *others = on_reference(*operands)
    for reduction, reduce in (("none", np.asarray), ("sum", np.sum), ("mean", np.mean)):
        loss = kind(**settings, reduction=reduction).to("reference")
        assert_allclose(loss(first, *others), reduce(expected), 1e-11, 1e-11, strict=True)
    jn.testing.check_gradients(lambda x: loss(x, *others), first)
    assert loss(first.astype("float16"), *others).dtype == "float16"


@pytest.mark.parametrize("kind", [nn.CrossEntropyLoss, nn.NLLLoss])
def test_weights_are_buffers_that_a_jitted_step_reads(kind):
    loss = kind(W, ignore_index=1).to(COMPILED)
    assert (loss.parameters(), list(loss.state_dict()), kind().state_dict()) == ([], ["weight"], {})
    step = jn.jit(loss)
    for weights in (W, W[::-1]):
        loss.load_state_dict({"weight": weights})
        counts = weights[LABELS] * (LABELS != 1)
        expected = -np.average(LOG_SOFTMAX[range(6), LABELS], weights=counts)
        assert_allclose(step(LOG_SOFTMAX, LABELS).item(), expected)


def test_the_divergence_is_a_mean_over_the_batch_and_skips_zeros():
    x, target = on_reference(np.log([[0.5, 0.5], [0.25, 0.75]]), np.array([[1.0, 0], [1, 0]]))
    assert_allclose(nn.KLDivLoss(reduction="batchmean")(x, target), np.log(8) / 2)


@pytest.mark.parametrize(
    ("loss", "operands", "message"),
    [
        (nn.MSELoss(reduction="batchmean"), (X, Y), "reduction must be"),
        (nn.SmoothL1Loss(beta=-1), (X, Y), "beta must be"),
        (nn.HuberLoss(delta=0), (X, Y), "delta must be"),
        (nn.MarginRankingLoss(), (X, Y, SIGNS), "the input's shape"),
        (nn.CosineEmbeddingLoss(), (X, Y, Z), r"need a target \(6,\)"),
        (nn.TripletMarginLoss(), (X, Y, Z[0]), "equally many axes"),
    ],
)
def test_mistakes_are_named(loss, operands, message):
    with pytest.raises(jn.JitnetError, match=message):
        loss(*on_reference(*operands))
