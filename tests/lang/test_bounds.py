"""Out-of-range loads raise while tracing or running, unless their result is discarded."""

import numpy as np
import pytest
from devices import counted, on_each_device, runner, whole
from properties import assert_equal

import jitnet as jn
import jitnet.lang as jl

HUGE = [-(2**63), -(2**40), -1, 5, 2**32, 2**61, 2**62 + 1, 2**63 - 1]


def gather(x, indices):
    return jl.compute(indices.shape, lambda i: x[indices[i]])


@pytest.mark.parametrize(
    "process",
    [
        lambda x, i: x[i + 1],
        lambda x, i: x[i - 1],
        lambda x, i: x[-1],
        lambda x, i: x[2 * i],
        lambda x, i: jl.sum(x[i + k] for k in jl.range(2)),
        lambda x, i: jl.fold(6, 0, lambda k, total: total + x[k]),
    ],
)
def test_a_certain_bounds_error_is_raised_while_tracing_with_its_line(process):
    with pytest.raises(IndexError, match=r"out of range for shape \[5\]") as caught:
        jn.explain(jn.op(lambda x: jl.compute(x.shape, lambda i: process(x, i))), whole(5))
    assert f'"{__file__}", line {process.__code__.co_firstlineno}' in str(caught.value)


@on_each_device
def test_the_length_of_an_inner_range_is_checked_only_within_the_outer_one(device):
    def two_hops(x, counts, lengths):
        def process(i):
            return jl.sum(x[j] for k in jl.range(counts[i]) for j in jl.range(lengths[k]))

        return jl.compute(counts.shape, process)

    run, x, lengths = runner(two_hops, device), whole(5), np.array([2, 0, 5])
    expected = [sum(x[:n].sum() for n in lengths[:count]) for count in range(4)]
    assert_equal(run(x, np.arange(4), lengths), np.float32(expected))
    with pytest.raises(jn.BoundsError):
        run(x, np.arange(1, 5), lengths)


@on_each_device
@pytest.mark.parametrize("bad", HUGE)
def test_an_index_from_a_tensor_is_checked_and_does_not_wrap(device, bad):
    run, indices = runner(gather, device), np.arange(19) % 5
    with pytest.raises(jn.BoundsError, match="gather"):
        run(whole(5), np.where(np.arange(19) == 18, bad, indices))
    assert_equal(run(whole(5), indices), whole(5)[indices])


@on_each_device
@pytest.mark.parametrize(
    "position",
    [
        lambda p, i: p + 1,
        lambda p, i: p * 4 + i,
        lambda p, i: i - p,
        lambda p, i: p // 3,
        lambda p, i: (p + i) % 7,
        lambda p, i: jl.abs(p),
        lambda p, i: jl.minimum(p, 4),
        lambda p, i: jl.maximum(p, 0) + 1,
        lambda p, i: jl.clip(p, 0, 4),
        lambda p, i: jl.cast(p, "uint64"),
        lambda p, i: jl.cast(p, "int8"),
    ],
)
def test_load_gives_other_for_any_position_outside(device, position):
    def read(x, indices):
        where = jl.compute(indices.shape, lambda i: position(indices[i], i))
        return where, jl.compute(indices.shape, lambda i: jl.load(x, position(indices[i], i), 99))

    x = whole(5)
    where, found = runner(read, device)(x, np.int64([*HUGE, 0, 1, 2, 4, 9]))
    assert found.tolist() == [x[p] if 0 <= p < 5 else 99 for p in where.tolist()]


@on_each_device
def test_each_axis_is_checked_though_the_flat_position_is_inside(device):
    run = runner(lambda x, p: jl.compute((), lambda: x[p[0], p[1]]), device)
    for position in (0, 4), (1, -1), (2**62, 1):
        with pytest.raises(IndexError):
            run(whole(3, 4), np.int64(position))


@on_each_device
def test_a_read_that_where_discards_is_no_error(device):
    def discarding(x, indices):
        n = x.shape[0]

        def valid(i):
            return (indices[i] >= 0) & (indices[i] < n)

        return [
            jl.compute(n, lambda i: jl.where(i > 0, x[i - 1], 9)),
            jl.compute(n, lambda i: jl.where(i == n - 1, 9, x[i + 1] * 2)),
            jl.compute(n, lambda i: jl.sum(jl.where(k <= i, x[i - k], 0) for k in jl.range(2))),
            jl.compute(n, lambda i: jl.where(i < n - 1, jl.max(x[i + k] for k in jl.range(2)), 9)),
            jl.compute(indices.shape, lambda i: jl.where(valid(i), x[indices[i]], 9)),
            jl.compute(indices.shape, lambda i: valid(i) & (x[indices[i]] < 100)),
        ]

    x, indices = whole(5), np.int64([*HUGE, 2])
    assert [y.tolist() for y in runner(discarding, device)(x, indices)] == [
        [9, *x[:-1]],
        [*x[1:] * 2, 9],
        [x[0], *x[1:] + x[:-1]],
        [*np.maximum(x[1:], x[:-1]), 9],
        [9] * len(HUGE) + [x[2]],
        [False] * len(HUGE) + [True],
    ]


@on_each_device
@pytest.mark.parametrize(
    "process",
    [
        lambda x, p, i: jl.where(i > 0, x[i + 1], 0),
        lambda x, p, i: jl.where(x[p[i]] > 0, 1, 0),
        lambda x, p, i: jl.sum(x[k] for k in jl.range(p[i] + 1)),
        lambda x, p, i: jl.sum(x[p[k]] * x[i] for k in jl.range(5)),
        lambda x, p, i: jl.fold(5, 0, lambda k, total: total + x[p[k]]),
        lambda x, p, i: jl.load(x, p[p[i]]),
    ],
)
def test_a_read_that_reaches_the_result_is_an_error(device, process):
    run = runner(lambda x, p: jl.compute(x.shape, lambda i: process(x, p, i)), device)
    with pytest.raises(jn.BoundsError):
        run(whole(5), np.int64([0, 1, 5, 3, 4]))


@on_each_device
def test_a_bounds_check_survives_fusion_with_what_reads_it(device):
    def scores(x, indices, w):
        rows = jl.compute((indices.shape[0], 8), lambda i, k: x[indices[i], k])
        return jl.compute(
            (indices.shape[0], 20), lambda i, j: jl.sum(rows[i, k] * w[k, j] for k in jl.range(8))
        )

    run, x, w, indices = runner(scores, device), whole(5, 8), whole(8, 20), np.arange(11) % 5
    assert_equal(run(x, indices, w), x[indices] @ w)
    with pytest.raises(jn.BoundsError):
        run(x, indices + (np.arange(11) == 9), w)


@on_each_device
def test_a_symbolic_plan_does_not_serve_sizes_that_it_would_overrun(device):
    run = runner(lambda x, y: jl.compute(x.shape, lambda i: x[i] + y[i]), device)
    for n, m in (3, 4), (5, 9), (9, 9):
        assert_equal(run(whole(n), whole(m)), whole(n) + whole(m)[:n])
    with counted() as cost, pytest.raises(IndexError):
        run(whole(9), whole(8))
    assert cost.launches == 0


@on_each_device
def test_an_empty_operand_has_no_element_to_read(device):
    run = runner(gather, device)
    assert run(whole(0), np.zeros(0, int)).shape == (0,)
    with pytest.raises(IndexError):
        run(whole(0), np.zeros(2, int))


@on_each_device
def test_scatter_scan_and_loop_check_their_indices(device):
    ops = [
        lambda x, p: jl.scatter(x, p.shape, lambda i: (p[i], 1)),
        lambda x, p: jl.scan(p.shape, 0, 0, lambda total, i: total + x[p[i]]),
        lambda x, p: jl.loop(p[1] + 1, x, lambda k, y: jl.compute(5, lambda i: y[i] + x[k])),
    ]
    for op in ops:
        run = runner(op, device)
        run(whole(5), np.int64([0, 4, 1]))
        with pytest.raises(jn.BoundsError):
            run(whole(5), np.int64([0, 5, 1]))
