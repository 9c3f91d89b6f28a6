"""The loss nodes against numpy."""

import numpy as np
import pytest
from onnx_models import run_node
from properties import FLOATS, assert_close, exact, for_all

from jitnet.errors import BoundsError


@pytest.mark.parametrize("op", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
@for_all(cpu=1, reference=15)
def test_loss(case, op):
    samples, classes = case.pick((5, 3), (1,), (0,), (2, 1, 3)), case.pick(7, 1)
    x = case.array((samples[0], classes, *samples[1:]), FLOATS, special=op.startswith("Neg"))
    weight = abs(case.array((classes,), [x.dtype]))
    reduction, ignored = case.pick("none", "mean", "sum"), case.pick(-1, None, 0)
    labels = case.random.integers(min(ignored or 0, 0), classes, samples)
    logarithms = exact(x)
    if op.startswith("Softmax"):
        logarithms = logarithms - np.logaddexp.reduce(logarithms, 1, keepdims=True)
    shares = np.where(labels == ignored, 0, exact(weight)[labels])
    with np.errstate(invalid="ignore"):
        picked = np.take_along_axis(logarithms, labels[:, None], 1)[:, 0]
        losses = np.where(labels == ignored, 0, -shares * picked)
        expected = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / shares.sum()}
    actual = run_node(
        op, x, labels, weight, reduction=reduction, ignore_index=ignored, device=case.device
    )
    assert_close(actual, expected[reduction], x.dtype, scale=30)


def test_no_label_is_ignored_unless_the_node_says_so():
    with pytest.raises(BoundsError):
        run_node("SoftmaxCrossEntropyLoss", np.zeros((1, 2)), np.array([-100]), device="reference")
