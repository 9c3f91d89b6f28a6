"""Scans in chunks, radix sorts, sorted scatters and padded groups, against serial answers."""

import numpy as np
import pytest
from devices import gpu, normal, runner, whole
from fuzzing import nests
from numpy.testing import assert_allclose, assert_array_equal

import jitnet as jn
import jitnet.lang as jl
from jitnet.compiler.options import OPTIONS
from jitnet.kernels import reductions


@pytest.fixture(autouse=True)
def small_thresholds():
    with OPTIONS.override(
        min_chunked_scan=32, min_parallel_updates=64, sort_tile=256, ragged_chunk=3, max_row_scan=0
    ):
        yield


def run(function, *arrays, reason, device=None):
    """`function` on a GPU, where the reason of one of its kernels must contain `reason`."""
    jitted, tensors = jn.jit(function), [jn.tensor(x, device=device or gpu()) for x in arrays]
    assert any(reason in kernel.reason for kernel in jn.explain(jitted, *tensors))
    return jitted(*tensors).numpy()


def serially(function, *arrays):
    return jn.jit(function)(*(jn.tensor(x, device="reference") for x in arrays)).numpy()


def linear(a, x):
    return jl.scan(x.shape, 0, 0.5, lambda h, t, c: a[t, c] * h + x[t, c])


def second_order(a, x):
    def step(state, t, c):
        last, before = state
        return jl.where(x[t, c] > 2, 0, a[t, c] * last - before / 4) + x[t, c], last

    return jl.scan(x.shape, 0, (0.0, 1.0), step)[0]


@pytest.mark.parametrize(("shape", "axis"), [((256,), 0), ((3, 203), 1), ((100, 12), 0)])
def test_an_associative_scan_runs_in_chunks(shape, axis):
    x = whole(*shape)
    assert_array_equal(run(lambda x: x.cumsum(axis), x, reason="chunk"), x.cumsum(axis))


@pytest.mark.parametrize(
    ("shape", "dtype", "reverse"),
    [
        ((5, 300), "float16", False),
        ((3, 1024), "float32", True),
        ((2, 3001), "int32", True),
        ((130, 64), "float32", False),
    ],
)
def test_a_group_of_threads_scans_a_row_and_runs_its_epilogue(shape, dtype, reverse):
    def sums(x):
        return reductions.cumsum(x, 1, reverse=reverse)

    x, order = whole(*shape, dtype=dtype), np.s_[:, :: -1 if reverse else 1]
    with OPTIONS.override(max_row_scan=4096, llc_bytes=0):
        assert_array_equal(runner(sums, gpu())(x), x[order].cumsum(1)[order])
        [kernel] = jn.explain(jn.op(sums), x, arch="sm_90")
    assert "prefix_add(" in kernel.source


@pytest.mark.parametrize("op", [linear, second_order])
def test_so_does_an_affine_one_and_its_gradient(op):
    a, x = normal(2, 101, 3) * np.float32([[[0.3]], [[1]]])
    for f in op, jn.grad(lambda a, x: jn.sin(jn.op(op)(a, x)).sum()):
        assert_allclose(run(f, a, x, reason="chunk"), serially(f, a, x), atol=1e-5)


def test_infinities_and_nans_spread_as_in_the_serial_scan():
    a, x = np.ones((2, 101, 3), np.float32)
    a[40, 0], x[70, 1] = np.inf, np.nan
    a[:, 2], x[:, 2] = 1e30, 0
    a[0, 2] = 0  # the state stays zero, but a chunk's product overflows
    with OPTIONS.override(min_chunked_scan=100):
        assert_array_equal(run(linear, a, x, reason="chunk"), serially(linear, a, x))


@pytest.mark.parametrize("shape", [(3, 21), (19, 40)])
def test_a_scan_that_stays_serial_loads_several_steps_at_once(shape):
    def squashed(x):
        return jl.scan(x.shape, int(shape[0] == 3), 0.0, lambda h, *i: jl.tanh(h) + x[i])

    x = normal(*shape)
    assert_allclose(run(squashed, x, reason="it is a scan"), serially(squashed, x), atol=1e-5)


def test_a_long_row_is_sorted_by_radix():
    x = (normal(2, 700) * 300).astype("int16")
    assert_array_equal(run(jn.argsort, x, reason="radix"), np.argsort(x, kind="stable"))


@pytest.mark.parametrize(("merge", "width"), [("add", 20), ("mul", 1), ("set", 3)])
def test_a_long_scatter_is_sorted_by_target_and_checked(merge, width):
    base, x = whole(40, width), np.where(whole(900, width) < 0, -1, 1).astype("f4")
    indices = (normal(900) * 9).clip(0, 39).astype("int64")  # half of them are zero

    def scattered(base, x, indices):
        return jn.scatter_nd(base, indices[:, None], x, merge)

    expected = serially(scattered, base, x, indices)
    assert_array_equal(run(scattered, base, x, indices, reason="by their target"), expected)
    indices[-1] = 40
    with pytest.raises(IndexError):
        run(scattered, base, x, indices, reason="by their target")


@pytest.mark.parametrize("merge", ["add", "max", "min"])
def test_a_narrow_one_runs_in_fixed_point_at_each_targets_own_scale(merge):
    indices = np.arange(900) % 9
    x = normal(900) * np.float32([1e-42, 1e-20, 1, 1e36, 1, 1, 1, 1, 0])[indices]
    x[[4, 5, 6, 15, 7]] = np.inf, -np.inf, np.inf, -np.inf, np.nan
    base = np.float32([*[0] * 9, -0.0])

    def scattered(base, x, indices):
        return jn.scatter_nd(base, indices[:, None], x, merge)

    actual = run(scattered, base, x, indices, reason="fixed point")
    with np.errstate(invalid="ignore"):
        exact = serially(scattered, base.astype("f8"), x.astype("f8"), indices)
    assert_allclose(actual, exact.astype("f4"), 1e-7)
    assert np.signbit(actual[-1])


def test_a_histogram_of_floats_counts_in_integers():
    def histogram(bins):
        return jl.scatter(jn.zeros((3,)), bins.shape, lambda i: (bins[i], 0.5))

    bins = abs(whole(2000, dtype="int64")) % 3
    assert_array_equal(run(histogram, bins, reason="fixed point"), np.bincount(bins) / 2)


def test_a_small_target_is_summed_in_shared_memory_with_its_carries():
    def summed(bins, x):
        return jl.scatter(jn.zeros((3,), dtype="int64"), x.shape, lambda i: (bins[i], x[i]))

    bins, x = abs(whole(2500, dtype="int64")) % 3, whole(2500, dtype="int64") * (2**31 + 5)
    assert "add_shared" in jn.explain(jn.jit(summed), bins, x, arch="sm_90")[-1].source
    assert_array_equal(run(summed, bins, x, reason="scatter"), serially(summed, bins, x))


def test_long_ragged_rows_are_reduced_in_chunks_and_inner_loops_come_before_a_scatter():
    @jn.op
    def pooled(weights, x, starts, stops):
        def process(i, c):
            def score(e):
                return weights[e] * jl.sum(x[i, d] * x[e, d] for d in jl.range(16))

            top = jl.max(score(e) for e in jl.range(starts[i], stops[i]))
            return jl.sum((score(e) - top) * x[e, c] for e in jl.range(starts[i], stops[i]))

        return jl.compute((len(starts), x.shape[1]), process)

    weights, x = whole(200) % 3, whole(200, 16) % 3
    gradient = jn.jit(jn.grad(lambda *operands: pooled(*operands).sum()))
    for bounds in ([0, 2, 2, 190], [2, 2, 190, 200]), ([0, 9, 1, 50], [200, 0, 199, 200]):
        arrays = weights, x, *np.array(bounds)
        for reason in "in chunks", "a ragged reduction reads it":
            assert_array_equal(run(pooled, *arrays, reason=reason), pooled(*arrays).numpy())
    expected = gradient(*arrays).numpy()
    assert_allclose(run(gradient, *arrays, reason="a scatter reads it"), expected, 1e-5, 1e-3)


@pytest.mark.parametrize("is_strict", [False, True])
def test_an_argmin_by_fold_is_split_with_its_ties_and_nans(is_strict):
    def argmin(x):
        def process(i):
            def step(j, state):
                wins = x[i, j] < state[0] if is_strict else x[i, j] <= state[0]
                return jl.minimum(state[0], x[i, j]), jl.where(wins, j, state[1])

            return jl.fold(x.shape[1], (jl.inf, -1), step)[1]

        return jl.compute(x.shape[:1], process)

    x = whole(4, 301)
    x[1, 170], x[1, 160], x[1, 171], x[2], x[3, 0] = np.nan, -20, -30, np.inf, np.nan
    assert_array_equal(run(argmin, x, reason="partial results"), serially(argmin, x))


@pytest.mark.parametrize(("width", "reason"), [(20, "ragged"), (2, "fixed point")])
def test_a_ragged_scatter_is_right_however_its_ranges_overlap(width, reason):
    @jn.op
    def neighbours(x, starts, stops, columns):
        def process(i, c):
            return jl.sum(x[columns[e], c] for e in jl.range(starts[i], stops[i]))

        return jl.compute((len(starts), x.shape[1]), process)

    gradient = jn.jit(jn.grad(lambda *operands: (neighbours(*operands) ** 2).sum()))
    x, columns, ends = whole(30, width), abs(whole(200, dtype="int64")), np.arange(11) * 20
    for starts, stops in (ends[:-1], ends[1:]), (ends[1:] // 4, ends[:0:-1]), (ends[1:], ends[1:]):
        arrays = x, starts, stops, columns
        assert_array_equal(run(gradient, *arrays, reason=reason), serially(gradient, *arrays))


def test_a_chosen_operand_gives_batched_gemms_both_ways():
    form = nests.Chosen(is_transposed=False, may_miss=True, has_epilogue=True)
    keys = np.random.default_rng(0).integers(-1, 4, (1, 70))
    arrays, op = [normal(1, 70, 16), normal(3, 16, 24), keys], jn.jit(lambda *x: form(*x))
    kernels = jn.explain(nests.gradient_of(op, arrays), normal(1, 70, 24), *arrays, arch="sm_90")
    assert [kernel.schedule for kernel in kernels].count("contraction") == 3
    nests.check_form(form, op, arrays, np.random.default_rng(0), gpu())


def test_the_gemms_of_a_chosen_operand_share_one_sort_and_stay_in_16_bits():
    x, w, keys = (
        normal(256, 64, dtype="float16"),
        normal(4, 64, 64, dtype="float16"),
        np.arange(256) % 4,
    )

    @jn.op
    def chosen(x, w, keys):
        return jl.compute(
            x.shape, lambda t, n: jl.sum(x[t, k] * w[keys[t], k, n] for k in jl.range(64))
        )

    gradient = jn.grad(lambda x, w, keys, dy: (chosen(x, w, keys) * dy).sum(), (0, 1))
    kernels = jn.explain(gradient, x, w, keys, x, arch="sm_90")
    assert sum("argsort" in kernel.formula for kernel in kernels) == 1
    gemms = [kernel for kernel in kernels if kernel.schedule == "contraction"]
    assert [kernel.source.count('"f16*"') for kernel in gemms] == [2, 2]
    twice = jn.grad(lambda x, w, keys: (chosen(chosen(x, w, keys), w, 3 - keys) * x).sum(), 1)
    schedules = [kernel.schedule for kernel in jn.explain(twice, x, w, keys, arch="sm_90")]
    assert schedules.count("contraction") == 4
