"""Reducing nodes agree with onnxruntime."""

import numpy as np
import pytest
from onnx_models import assert_same, check_node, needs_opset_29, normal, run_node
from properties import for_all

KINDS = ["Sum", "Prod", "Max", "Min", "Mean", "SumSquare", "L1", "L2", "LogSum", "LogSumExp"]


@pytest.mark.parametrize("kind", KINDS)
@for_all(cpu=1, reference=8)
def test_reduce(case, kind):
    x = abs(case.array(dtypes=["float32"], least_rank=1, empty=False)) % 1 + np.float32(0.6)
    axes = [axis - case.pick(0, x.ndim) for axis in case.permutation(x.ndim)[: case.pick(1, 2, 0)]]
    settings = {"keepdims": case.pick(0, 1, None), "device": case.device, "rtol": 1e-4}
    if case.pick(True, False):
        check_node(f"Reduce{kind}", x, axes, opset=18, **settings)
    else:
        check_node(f"Reduce{kind}", x, axes=axes or None, opset=11, **settings)


@pytest.mark.parametrize("kind", ["Sum", "Prod", "Mean", "SumSquare", "L1", "L2"])
def test_integers_keep_their_type(kind):
    check_node(f"Reduce{kind}", np.int32([[3, -8, 0], [4, 5, 2]]), [1], device="reference")


def test_no_axes_can_mean_no_reduction():
    x = normal(2, 3)
    assert_same(run_node("ReduceSum", x, [], noop_with_empty_axes=1), x)
    assert_same(run_node("ReduceL1", x, noop_with_empty_axes=1), abs(x))


def test_a_float16_norm_does_not_overflow():
    assert_same(run_node("ReduceL2", np.float16([3000, 4000])), np.float16([5000]))


@pytest.mark.parametrize("op_type", ["ArgMax", "ArgMin"])
@for_all(cpu=2, reference=12)
def test_positions_among_ties(case, op_type):
    x = case.array(dtypes=["int32"], least_rank=1, empty=False) // 4
    settings = {"select_last_index": case.pick(1, 0), "keepdims": case.pick(0, 1)}
    check_node(op_type, x, axis=case.axis(x), device=case.device, **settings)


@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (1, 0), (1, 1)])
def test_cumulative_sum_along_a_fed_axis(exclusive, reverse):
    x = (normal(3, 5) * 9).astype(np.int32)
    check_node("CumSum", x, np.int32(-1), exclusive=exclusive, reverse=reverse)


@needs_opset_29
def test_other_scans():
    x = normal(3, 5)
    assert_same(run_node("CumProd", x, 1, opset=26), x.cumprod(1))
    assert_same(run_node("LogCumSumExp", x, opset=29), np.logaddexp.accumulate(x))


def test_top_k():
    x = normal(5, 19).round()
    check_node("TopK", x, k=3, opset=9, outputs=2)
    check_node("TopK", x, np.array([2]), axis=0, largest=0, outputs=2)
