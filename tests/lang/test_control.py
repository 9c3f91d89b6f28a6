"""Scatter, scan, sort, loop and random."""

import numpy as np
import pytest
from devices import counted, normal, on_each_device, runner, whole
from properties import assert_equal

import jitnet as jn
import jitnet.lang as jl

MERGES = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "set": lambda old, new: new,
}


@on_each_device
@pytest.mark.parametrize("combine", MERGES)
def test_scatter_merges_repeated_updates_in_order(device, combine):
    def rows(base, indices, x):
        return jl.scatter(base, x.shape, lambda i, j: ((indices[i], j), x[i, j]), combine)

    base, indices, x = normal(5, 19), np.int64([3, 0, 3, 3, 1, 0]), normal(6, 19)
    expected = base.copy()
    for target, row in zip(indices, x, strict=True):
        expected[target] = MERGES[combine](expected[target], row)
    assert_equal(runner(rows, device)(base, indices, x), expected)
    assert_equal(base, normal(5, 19))


@on_each_device
def test_scatter_skips_what_its_condition_rules_out(device):
    def histogram(x, bins):
        zeros = jl.compute(bins, lambda _: 0, "int32")
        return jl.scatter(zeros, x.shape, lambda i: (x[i], 1, (x[i] >= 0) & (x[i] < bins)))

    run = runner(histogram, device)
    for x in whole(100, dtype="int64"), whole(0, dtype="int64"), whole(7, dtype="int64"):
        assert_equal(run(x, 3), np.int32([np.sum(x == number) for number in range(3)]))


@on_each_device
@pytest.mark.parametrize("axis", [0, -1])
def test_scan_gives_every_state(device, axis):
    def running(x):
        def step(state, *index):
            total, best = state
            return total + x[index], jl.maximum(best, total + x[index])

        return jl.scan(x.shape, axis, (0, -jl.inf), step)

    run = runner(running, device)
    for x in whole(7, 19), whole(1, 33), whole(12, 1), whole(0, 3):
        totals, best = run(x)
        assert_equal(totals, np.cumsum(x, axis))
        assert_equal(best, np.maximum.accumulate(np.cumsum(x, axis), axis))


@on_each_device
def test_scan_starts_each_row_from_a_function_of_its_index(device):
    def swapping(x, first):
        return jl.scan(x.shape, 1, lambda i: (first[i], 0), lambda s, i, k: (s[1] + x[i, k], s[0]))[
            0
        ]

    x, first = whole(3, 9), whole(3)
    expected = np.empty_like(x)
    expected[:, 0::2] = np.cumsum(x[:, 0::2], 1)
    expected[:, 1::2] = np.cumsum(x[:, 1::2], 1) + first[:, None]
    assert_equal(runner(swapping, device)(x, first), expected)


@on_each_device
@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int8", "uint64", "bool"])
def test_sort_is_stable_and_puts_nan_last(device, dtype):
    x = whole(150, 3, dtype="int64").astype(dtype)
    if x.dtype.kind == "f":
        x[::7], x[3::11], x[5::13], x[1::17] = np.nan, -0.0, -np.inf, -np.nan
    values, indices = runner(lambda x: jl.sort(x, 0), device)(x)
    assert_equal(indices, np.argsort(x.astype(float) if x.dtype.kind == "f" else x, 0, stable=True))
    assert values.tobytes() == np.take_along_axis(x, indices, 0).tobytes()


@on_each_device
def test_a_descending_sort_keeps_ties_in_order_at_any_length(device):
    run = runner(lambda x: jl.sort(x, descending=True)[1], device)
    for length in 5, 1, 0, 2, 17, 64, 1000:
        assert_equal(run(whole(length)), np.argsort(-whole(length), stable=True))


def stirred(x, trips):
    def body(k, state):
        return jl.compute(x.shape, lambda i: (state[(i + 1) % x.shape[0]] * 3 + k) % 101)

    return jl.loop(trips, x, body)


@on_each_device
def test_a_loop_repeats_for_any_count_with_no_new_compile(device):
    run, x = runner(stirred, device), whole(19, dtype="int32")
    run(x, np.array(1))
    with counted() as cost:
        for trips in 0, 1, 2, 7, -1, 500:
            expected = x
            for k in range(trips):
                expected = (np.roll(expected, -1) * 3 + k) % 101
            assert_equal(run(x, np.array(trips)), expected)
    assert cost.compiles == cost.traces == 0


@on_each_device
def test_a_loop_counts_by_a_symbolic_size(device):
    def row_by_row(x):
        def body(k, total):
            return jl.compute(total.shape, lambda j: total[j] + x[k, j])

        return jl.loop(x.shape[0], jl.compute(x.shape[1], lambda _: 0.0), body)

    run = runner(row_by_row, device)
    with counted() as cost:
        for rows in range(1, 20):
            assert_equal(run(whole(rows, 5)), whole(rows, 5).sum(0))
    assert cost.traces == 2


@on_each_device
@pytest.mark.parametrize("trips", [0, 1, 4, 5])
def test_a_loops_states_may_swap_repeat_or_stay(device, trips):
    def shuffled(a, b, trips):
        def body(s):
            return {"a": s["b"], "b": s["a"], "c": s["a"] + s["c"], "d": s["d"], "e": s["b"]}

        return jl.loop(trips, {"a": a, "b": b, "c": a, "d": b, "e": a}, body)

    a, b = whole(9), whole(9) + 1
    s = {"a": a, "b": b, "c": a, "d": b, "e": a}
    for _ in range(trips):
        s = {"a": s["b"], "b": s["a"], "c": s["a"] + s["c"], "d": s["d"], "e": s["b"]}
    np.testing.assert_equal(runner(shuffled, device)(a, b, np.array(trips)), s)


@on_each_device
def test_loops_nest_and_the_inner_count_may_be_the_outer_counter(device):
    def nested(x, trips):
        return jl.loop(trips, x, lambda k, y: jl.loop(k, y, lambda j, z: z + x * j + 1) - y % 3)

    x = expected = whole(11)
    for k in range(6):
        expected = expected + sum(x * j + 1 for j in range(k)) - expected % 3
    assert_equal(runner(nested, device)(x, np.array(6)), expected)


@on_each_device
def test_a_loop_ends_when_told_not_to_proceed(device):
    run = runner(lambda x: jl.loop(10**9, x, lambda y: y * 2, proceed=lambda y: y < 1000), device)
    assert_equal(run(np.array(3.0)), np.array(1536.0))


@on_each_device
def test_unfold_stacks_each_iterations_output(device):
    def doubling(x, like):
        return jl.unfold(like.shape[0], x, lambda k, y: (y * 2, y + k))

    run, x = runner(doubling, device), whole(5)
    for trips in 4, 1, 0, 7:
        last, stack = run(x, np.zeros(trips))
        steps = np.arange(trips, dtype="float32")[:, None]
        assert_equal(last, x * 2**trips)
        assert_equal(stack, x * 2**steps + steps)


@pytest.mark.parametrize(
    ("body", "error"),
    [
        (lambda y: jl.cast(y, "int32"), jn.DTypeError),
        (lambda y: jl.compute(2, lambda i: y[i]), jn.ShapeError),
        (lambda y: (y, y), jn.TraceError),
    ],
)
def test_a_loops_state_must_keep_its_form(body, error):
    with pytest.raises(error, match="loop's"):
        jn.op(lambda x: jl.loop(3, x, body))(whole(5))


def noise(key, shape):
    return jl.compute(shape, lambda *index: jl.random(key[()], *index))


def test_random_numbers_depend_on_key_and_index_alone():
    small = runner(noise, "reference")(np.array(5), (3, 19))
    assert_equal(runner(noise, "cpu")(np.array(5), (8, 50))[:3, :19], small)
    assert not np.any(runner(noise, "reference")(np.array(6), (3, 19)) == small)


def test_random_numbers_are_uniform_and_uncorrelated():
    x, other = (runner(noise, "cpu")(np.array(key), (400, 400)) for key in (0, 1))
    assert x.dtype == np.float32 and x.min() >= 0 and x.max() < 1
    counts = np.histogram(x, 100, (0, 1))[0]
    assert np.sum((counts - 1600) ** 2 / 1600) < 150  # chi-squared with 99 degrees of freedom
    for neighbour in other, x.T, np.roll(x, 1, 0), np.roll(x, 1, 1):
        assert abs(np.corrcoef(x.ravel(), neighbour.ravel())[0, 1]) < 0.015
