"""Pooling against numpy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx_models import assert_same, normal
from sampling import examples

import jitnet as jn

POOLS = {
    "max": (jn.max_pool, {}, np.nanmax),
    "mean": (jn.avg_pool, {"count_include_pad": False}, np.nanmean),
    "norm": (
        jn.lp_pool,
        {"norm_type": 3},
        lambda v, a: np.cbrt(np.nansum(abs(v) ** 3, a)),
    ),
}
pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))


@pytest.mark.parametrize("name", POOLS)
@examples(4)
@given(st.tuples(st.integers(3, 20), st.integers(3, 20)), pairs, pairs)
def test_pools_follow_numpy(name, plane, kernel, stride):
    (pool, options, reduce), x = POOLS[name], normal(2, 3, *plane)
    padding = [(k // 2, k - 1) for k in kernel]
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), *padding], constant_values=np.nan)
    views = np.lib.stride_tricks.sliding_window_view(padded, kernel, (2, 3))
    expected = reduce(views[:, :, :: stride[0], :: stride[1]], (4, 5))
    actual = pool(x, kernel_size=kernel, stride=stride, padding=padding, **options)
    assert_same(actual, np.float32(expected))


@pytest.mark.parametrize("name", POOLS)
def test_a_window_far_beyond_the_image_pools_all_of_it(name):
    pool, options, reduce = POOLS[name]
    pooled = jn.jit(lambda x: pool(x, kernel_size=10**6, ceil_mode=True, **options))
    for x in normal(2, 3, 7, 7), normal(2, 3, 5, 12), normal(2, 3, 1, 1):
        assert_same(pooled(x), np.float32(reduce(x.astype(float), (2, 3))[..., None, None]))


@pytest.mark.parametrize("cells", [1, (3, 4), (9, 2)])
def test_adaptive_cells_cover_the_input(cells):
    x, (rows, columns) = normal(2, 3, 7, 10), np.broadcast_to(cells, 2)

    def parts(length, count):
        return [slice(i * length // count, -(-(i + 1) * length // count)) for i in range(count)]

    for pool, reduce in (jn.adaptive_avg_pool, np.mean), (jn.adaptive_max_pool, np.max):
        grid = [[reduce(x[..., i, j], (2, 3)) for j in parts(10, columns)] for i in parts(7, rows)]
        assert_same(pool(x, cells), np.transpose(grid, (2, 3, 0, 1)))


def test_indices_find_nan_and_the_first_of_equals_but_never_padding():
    x = np.float32([[[-np.inf, 1, np.nan, 2, 2]]])
    greatest, indices = jn.max_pool_with_indices(x, 2, padding=1)
    assert_same(greatest, np.float32([[[-np.inf, np.nan, 2]]]))
    assert_same(indices, [[[0, 2, 3]]])


def test_unpooling_puts_the_maxima_back():
    x = normal(2, 2, 4, 6)
    greatest, indices = jn.max_pool_with_indices(x, 2)
    enlarged = np.asarray(greatest).repeat(2, 2).repeat(2, 3)
    assert_same(jn.max_unpool(greatest, indices, (4, 6)), np.where(x == enlarged, x, 0))
