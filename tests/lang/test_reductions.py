"""Reductions of generators, and `fold`."""

import itertools

import numpy as np
import pytest
from devices import normal, on_each_device, runner, whole
from properties import assert_close, assert_equal

import jitnet as jn
import jitnet.lang as jl
from jitnet.compiler.interpreter import Interpreter

pytestmark = on_each_device


def by_rows(x, how, **options):
    reduction = getattr(jl, how)
    return jl.compute(
        x.shape[:1], lambda i: reduction((x[i, k] for k in jl.range(x.shape[1])), **options)
    )


def test_the_documented_convolution(device):
    def conv1d(x, w, *, stride=1, pad=0):
        (batch, channels, length), (filters, _, taps) = x.shape, w.shape

        def process(n, f, i):
            return jl.sum(
                jl.load(x, (n, c, i * stride + t - pad), other=0) * w[f, c, t]
                for c in jl.range(channels)
                for t in jl.range(taps)
            )

        return jl.compute((batch, filters, (length + 2 * pad - taps) // stride + 1), process)

    run, w = runner(conv1d, device), whole(5, 3, 4)
    for x in whole(2, 3, 21), whole(1, 3, 40), whole(3, 3, 2):
        windows = np.lib.stride_tricks.sliding_window_view(
            np.pad(x, [(0, 0), (0, 0), (1, 1)]), 4, 2
        )
        assert_equal(run(x, w, stride=2, pad=1), np.einsum("ncit,fct->nfi", windows[:, :, ::2], w))


@pytest.mark.parametrize("how", ["sum", "prod", "max", "min", "argmax", "argmin", "any", "all"])
def test_each_reduction_equals_numpy_with_ties_and_nan(device, how):
    run = runner(by_rows, device)
    for length in 19, 1, 70:
        x = np.clip(whole(5, length), -1, 2)
        x[1, length // 2 :], x[2], x[3] = np.nan, 0, -np.inf
        with np.errstate(invalid="ignore"):
            assert_equal(run(x, how), getattr(np, how)(x, axis=1))


def test_an_empty_range_gives_the_identity(device):
    def all_kinds(x):
        return [by_rows(x, how) for how in ("sum", "prod", "max", "min", "any", "all")]

    results = runner(all_kinds, device)(whole(1, 0))
    assert [x.item() for x in results] == [0, 1, -np.inf, np.inf, False, True]
    with pytest.raises(jn.ShapeError, match="empty range"):
        runner(by_rows, device)(whole(1, 0), "argmax")


def test_sums_accumulate_in_a_wider_type(device):
    run = runner(by_rows, device)
    assert_equal(run(np.ones((1, 5000), "float16"), "sum"), np.float16([5000]))
    assert_equal(run(np.full((1, 5000), 100, "int8"), "sum"), np.int32([500_000]))
    assert_equal(run(np.ones((1, 300), bool), "sum"), np.int32([300]))
    assert_equal(run(np.full((1, 3), 2**30, "int32"), "sum", dtype="int64"), np.int64([3 * 2**30]))
    assert_equal(run(np.float32([[2**24, 1, 1, 1]]), "sum", dtype="float64"), [2.0**24 + 3])


def test_a_long_sum_stays_accurate(device):
    x = np.full((1, 3_000_000), 0.1, "float32")
    assert_close(runner(by_rows, device)(x, "sum"), x.sum(1, float), "float32")


def test_bounds_may_depend_on_outer_indices(device):
    def banded(x):
        def process(i):
            return jl.sum(x[j, k] for j in jl.range(i, x.shape[0]) for k in jl.range(i - 2, j))

        return jl.compute(x.shape[:1], lambda i: jl.where(i >= 2, process(i), -1))

    run = runner(banded, device)
    for n in 11, 3, 20:
        x = whole(n, n)
        sums = [sum(x[j, i - 2 : j].sum() for j in range(i, n)) for i in range(2, n)]
        assert_equal(run(x), np.float32([-1, -1, *sums]))


def test_bounds_may_be_read_from_a_tensor(device):
    def segments(x, ends):
        return jl.compute(
            ends.shape[0] - 1, lambda i: jl.sum(x[k] for k in jl.range(ends[i], ends[i + 1]))
        )

    x, ends = whole(40), np.int32([0, 3, 3, 30, 12, 40])
    expected = np.float32([x[a:b].sum() for a, b in itertools.pairwise(ends)])
    assert_equal(runner(segments, device)(x, ends), expected)


@pytest.mark.parametrize(("start", "stop", "step"), [(2, 30, 3), (29, -1, -4), (9, 4, 1)])
def test_a_range_steps_as_pythons_does(device, start, stop, step):
    def stepped(x):
        return jl.compute((), lambda: jl.sum(x[k] * k for k in jl.range(start, stop, step)))

    x = whole(30)
    expected = sum(x[k] * k for k in range(start, stop, step))
    assert_equal(runner(stepped, device)(x), np.float32(expected))


def test_reductions_nest(device):
    def minimax(x):
        _, rows, columns = x.shape

        def process(i):
            middle = jl.max(x[i, 0, k] for k in jl.range(columns))
            return jl.min(
                jl.sum(jl.abs(x[i, j, k] - middle) for k in jl.range(columns))
                for j in jl.range(rows)
            )

        return jl.compute(x.shape[:1], process)

    x = whole(3, 10, 21)
    expected = abs(x - x[:, :1].max(2, keepdims=True)).sum(2).min(1)
    assert_equal(runner(minimax, device)(x), expected)


def test_pythons_range_unrolls_beside_a_symbolic_one(device):
    def position(x):
        terms = (x[j, k] for j in jl.range(x.shape[0]) for k in range(3))
        return jl.compute((), lambda: jl.argmax(terms))

    x = normal(9, 3)
    assert_equal(runner(position, device)(x), np.argmax(x))


def test_fold_carries_a_scalar(device):
    def horner(x, coefficients):
        count = coefficients.shape[0]
        return jl.compute(
            x.shape, lambda i: jl.fold(count, 0, lambda k, total: total * x[i] + coefficients[k])
        )

    run, x = runner(horner, device), whole(19)
    for coefficients in whole(5), whole(1), whole(0), whole(7):
        assert_equal(run(x, coefficients), np.polyval(coefficients, x).astype("float32"))


def test_fold_carries_a_tuple_for_a_count_read_from_data(device):
    def fibonacci(n):
        return jl.compute(
            n.shape, lambda i: jl.fold(n[i], (0, 1), lambda _, s: (s[1], s[0] + s[1]))[0]
        )

    assert_equal(
        runner(fibonacci, device)(np.int32([0, 1, 10, -3, 90])),
        np.int64([0, 1, 55, 0, 2880067194370816120]),
    )


def test_fold_may_search_with_its_state_as_an_index(device):
    def search(table, x):
        def process(i):
            def halve(_, ends):
                middle = (ends[0] + ends[1]) // 2
                above = jl.load(table, middle, other=jl.inf) < x[i]
                return jl.where(above, middle + 1, ends[0]), jl.where(above, ends[1], middle)

            return jl.fold(8, (0, table.shape[0]), halve)[0]

        return jl.compute(x.shape, process)

    table, x = np.sort(normal(100)), normal(37) * 2
    assert_equal(runner(search, device)(table, x), np.searchsorted(table, x))


def test_folds_and_reductions_nest_in_each_other(device):
    def nested(x):
        rows, columns = x.shape

        def step(j, state):
            return (state + jl.sum(jl.maximum(x[j, k], state) for k in jl.range(columns))) % 5

        return jl.compute((), lambda: jl.sum(jl.fold(n, 0, step) for n in jl.range(rows + 1)))

    x, state, total = whole(6, 11), 0, 0
    for row in x:
        state = (state + np.maximum(row, state).sum()) % 5
        total += state
    assert_equal(runner(nested, device)(x), np.float32(total))


@pytest.mark.parametrize("how", ["sum", "max"])
def test_the_columns_of_a_large_constant_fold_many_rows_at_a_time(device, how, monkeypatch):
    table, calls, values = whole(4099, 1031, dtype="int8") - 9, [], Interpreter.values
    monkeypatch.setattr(Interpreter, "values", lambda *args: calls.append(1) or values(*args))

    def shifted(x):
        rows, reduction = jl.constant(table), getattr(jl, how)
        return jl.compute(x.shape, lambda j: x[j] + reduction(rows[k, j] for k in jl.range(4099)))

    x = whole(1031, dtype="int32")
    assert_equal(runner(shifted, device)(x), x + getattr(table, how)(0).astype("int32"))
    assert len(calls) < 200
