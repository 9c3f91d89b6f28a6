"""Sorts agree with numpy's stable one, and the best few are the start of such a sort."""

import numpy as np
import pytest
from devices import counted, normal, on_each_device, whole
from properties import FLOATS, assert_equal, for_all

import jitnet as jn
from jitnet.kernels import sorting

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")


@for_all(cpu=3)
def test_sort_is_stable_and_puts_nan_last(case):
    x = case.array(least_rank=1, special=True)
    axis = case.pick(*range(x.ndim), None)
    assert_equal(case.run(sorting.sort, x, axis), np.sort(x, axis))
    assert_equal(case.run(sorting.argsort, x, axis), np.argsort(x, axis, stable=True))


@for_all(cpu=1)
def test_topk_counts_nan_as_the_greatest(case):
    x = case.array(dtypes=FLOATS, least_rank=1, special=True)
    k = min(case.pick(3, 1, 19), x.shape[-1])
    assert_equal(case.run(sorting.topk, x, k)[0], np.sort(x)[..., ::-1][..., :k])


@for_all(cpu=3)
def test_topk_prefers_the_first_of_equals(case):
    x = case.array(dtypes=("int32", "float32"), least_rank=1)
    axis, largest = case.axis(x), case.pick(True, False)
    k = min(case.pick(3, 0, 1, 19), x.shape[axis])
    order = np.argsort(-x if largest else x, axis, stable=True).take(np.arange(k), axis)
    values, positions = case.run(sorting.topk, x, k, axis, largest)
    assert_equal(positions, order)
    assert_equal(values, np.take_along_axis(x, order, axis))


def best_positions(x, k, axis, largest):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if largest else ranks, axis, stable=True).take(np.arange(k), axis)


def long_lines():
    """Ties across blocks, the best in the last few, and whole blocks of NaN before infinities."""
    lines = np.stack([whole(333), np.arange(333), -np.arange(333), *[np.full(333, np.nan)] * 2])
    lines[3, [70, 200, 331]] = np.inf, 5, np.inf
    lines[4, 100:] = np.where(whole(233) > 0, 0.0, -0.0)
    return lines


@on_each_device
@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(("dtype", "axis"), [("float32", 1), ("float16", 0), ("int8", 1)])
def test_topk_of_long_lines(device, largest, dtype, axis):
    x = np.moveaxis(long_lines().astype(dtype), 1, axis)
    values, positions = jn.topk(jn.tensor(x, device=device), 5, axis, largest)
    expected = best_positions(x, 5, axis, largest)
    assert_equal(positions.numpy(), expected)
    assert_equal(values.numpy(), np.take_along_axis(x, expected, axis))


def test_topk_of_long_lines_sorts_only_a_few():
    kernels = jn.explain(jn.jit(lambda x: jn.topk(x, 4)), normal(32_000))
    sorts = [kernel.source for kernel in kernels if "merged" in kernel.source]
    assert len(sorts) == 3
    assert not any("32000" in source for source in sorts)


def test_topk_of_long_lines_follows_sizes_and_has_a_gradient():
    for length, k in [(700, 2), (901, 3), (1111, 4)]:
        with counted() as moved:
            x = jn.Variable(normal(length))
            jn.topk(x, k)[0].sum().backward()
        assert_equal(np.flatnonzero(x.grad.numpy()), np.sort(np.argsort(x.numpy())[-k:]))
    assert moved.compiles == 0
