"""Loads that are nearly contiguous avoid gathers, and sibling reductions share one loop."""

import numpy as np
import pytest
from devices import normal, with_vectors_of

import jitnet as jn
import jitnet.lang as jl

BENT = {
    "clamp": lambda m, i, n: m.clip(i - 3, 0, n - 1),
    "wrap": lambda m, i, n: (i + 21) % n,
    "reflect": lambda m, i, n: m.where(i + 5 < n, i + 5, 2 * n - 7 - i),
}


@pytest.mark.parametrize("name", BENT)
def test_an_index_that_is_bent_at_the_border_loads_whole_vectors_elsewhere(name):
    op = jn.op(lambda x: jl.compute(x.shape, lambda r, i: x[r, BENT[name](jl, i, x.shape[1])]))
    assert "load_or_gather(" in jn.explain(op, normal(3, 100))[0].source
    for length in (100, 7, 64):
        x = normal(3, length)
        np.testing.assert_array_equal(
            op(x).numpy(), x[:, BENT[name](np, np.arange(length), length)]
        )


@pytest.mark.parametrize("arch", ["avx2", "avx512"])
@pytest.mark.parametrize(
    "column",
    [lambda i: i * 3 // 7 - 2, lambda i: (99 - i) * 3 // 7, lambda i: i * i // 150 * (1 + i // 90)],
    ids=["masked", "reversed", "steep at the end"],
)
def test_an_upsampled_row_is_a_permutation_of_one_register(column, arch):
    op = jn.op(lambda x: jl.compute((7, 100), lambda r, i: jl.load(x, (r - 1, column(i)))))
    x = normal(5, 41)
    assert "gather_nearby(" in jn.explain(op, x, arch=arch)[0].source
    expected = np.pad(x, [(1, 1), (2, 200)])[:, column(np.arange(100)) + 2]
    np.testing.assert_array_equal(op(jn.tensor(x, device=with_vectors_of(arch))).numpy(), expected)


@pytest.mark.parametrize("stride", [0, 2])
def test_a_masked_load_with_a_short_stride_is_no_gather(stride):
    @jn.op
    def op(x):
        return jl.compute(
            (4, 45), lambda r, i: jl.where(i > r, jl.load(x, (r, i * stride - 1 + r)), 0)
        )

    x, (rows, columns) = normal(4, 88), np.indices((4, 45))
    expected = np.pad(x, [(0, 0), (1, 5)])[rows, columns * stride + rows] * (columns > rows)
    assert "gather(" not in jn.explain(op, x)[0].source
    np.testing.assert_array_equal(op(x), expected)


def test_a_softmax_stays_vectorized_though_one_operand_is_strided():
    softmax, x, y = jn.jit(lambda x, y: jn.softmax(x + y[:, ::5])), normal(8, 49), normal(8, 245)
    assert "in range(49)" not in jn.explain(softmax, x, y)[0].source
    exps = np.exp(np.float64(x) + y[:, ::5])
    np.testing.assert_allclose(softmax(x, y), exps / exps.sum(1, keepdims=True), 1e-5)


def test_swapped_pairs_are_a_shuffle():
    op, x = jn.op(lambda x: jl.compute(x.shape, lambda r, i: x[r, i ^ 1])), normal(5, 64)
    assert "load_shuffled(" in jn.explain(op, x)[0].source
    np.testing.assert_array_equal(op(x).numpy(), x[:, np.arange(64) ^ 1])


def test_a_short_axis_is_unrolled_around_the_work_that_it_shares():
    @jn.op
    def smoothed(p, v):
        def process(i, c):
            weights = lambda j: jl.exp(-((p[i] - p[j]) ** 2))  # noqa: E731
            total = jl.sum(weights(j) for j in jl.range(50))
            return jl.sum(weights(j) * jl.abs(v[j, c] - p[i]) for j in jl.range(50)) / total

        return jl.compute((50, 3), process)

    p, v = normal(50), normal(50, 3)
    [kernel] = jn.explain(smoothed, p, v)
    assert kernel.source.count("exp(") == 1
    weights = np.exp(-((p[:, None] - p) ** 2))[..., None]
    expected = (weights * abs(v - p[:, None, None])).sum(1) / weights.sum(1)
    np.testing.assert_allclose(smoothed(p, v).numpy(), expected, rtol=1e-5)


def test_distances_of_all_pairs_take_a_pair_in_each_lane():
    @jn.op
    def distances(a, b):
        return jl.compute(
            (70, 80), lambda i, j: jl.sum(abs(a[i, d] - b[j, d]) for d in jl.range(32))
        )

    a, b = normal(70, 32), normal(80, 32)
    assert "add_lanes" not in jn.explain(distances, a, b)[-1].source
    np.testing.assert_allclose(distances(a, b).numpy(), abs(a[:, None] - b).sum(-1), rtol=1e-5)


def test_the_gradients_of_several_operands_take_one_pass():
    def loss(a, b, x):
        return ((a[:, None] * x + b[:, None]) ** 2).sum()

    (a, b), x, gradient = normal(2, 40), normal(40, 300), jn.jit(jn.grad(loss, (0, 1)))
    assert len(jn.explain(gradient, a, b, x)) == 1
    slopes = 2 * (a[:, None] * x + b[:, None])
    for actual, expected in zip(gradient(a, b, x), (slopes * x, slopes), strict=True):
        np.testing.assert_allclose(actual.numpy(), expected.sum(1), rtol=1e-4)


@pytest.mark.parametrize("exponent", [0.5, -0.5, -1])
def test_a_root_or_a_reciprocal_keeps_the_special_values_of_pow(exponent):
    op = jn.op(lambda x: jl.compute(x.shape, lambda i: x[i] ** exponent))
    x = np.float32([0.0, -0.0, np.inf, -np.inf, np.nan, -4, 4])
    assert "power(" not in jn.explain(op, x)[0].source
    with np.errstate(all="ignore"):
        expected = np.power(x, np.full_like(x, exponent))
    np.testing.assert_array_equal(op(x).numpy(), expected)
    np.testing.assert_array_equal(np.signbit(op(x).numpy()[:2]), np.signbit(expected[:2]))


@jn.op
def bag_sums(table, ids):
    return jl.compute(
        (ids.shape[0], table.shape[1]),
        lambda i, f: jl.sum(table[ids[i, k], f] for k in jl.range(ids.shape[1])),
    )


@jn.op
def ragged_bag_sums(table, ids, starts):
    return jl.compute(
        (starts.shape[0] - 1, table.shape[1]),
        lambda i, f: jl.sum(table[ids[e], f] for e in jl.range(starts[i], starts[i + 1])),
    )


@pytest.mark.parametrize("rows, is_prefetched", [(50_000, True), (500, False)])
def test_rows_that_an_index_array_chooses_from_a_large_table_are_prefetched(rows, is_prefetched):
    table, ids = normal(rows, 24), np.random.default_rng(0).integers(0, rows, (9, 5))
    for op, operands in (bag_sums, [ids]), (ragged_bag_sums, [ids.ravel(), np.arange(0, 46, 5)]):
        op = jn.op(op.__wrapped__)  # with no earlier sizes
        assert ("prefetch(" in jn.explain(op, table, *operands)[0].source) == is_prefetched
        np.testing.assert_allclose(op(table, *operands).numpy(), table[ids].sum(1), atol=1e-5)


def test_a_strided_window_of_three_is_vectorized_across_its_outputs():
    pool = jn.jit(lambda x: jn.avg_pool(x, 3, 2, 1))
    x = normal(1, 2, 6, 6, 32)
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), (1, 1), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3, 3), (2, 3, 4))
    np.testing.assert_allclose(pool(x), windows[:, :, ::2, ::2, ::2].mean((5, 6, 7)), 1e-5, 1e-6)
    assert "tile(" in jn.explain(pool, x, arch="avx2")[0].source
