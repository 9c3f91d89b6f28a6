"""Local arrays, slices and tuple results inside a `process`."""

import numpy as np
import pytest
from devices import gpu, normal, on_each_device, runner, whole
from numpy.lib.stride_tricks import sliding_window_view

import jitnet as jn
import jitnet.lang as jl


def on_reference(function):
    return runner(function, "reference")


@pytest.mark.parametrize(
    "key",
    [
        np.s_[:, 1],
        np.s_[1:3, ::2],
        np.s_[::-1, -2:],
        np.s_[..., 0],
        np.s_[None, 2:99],
        np.s_[3:1, :],
    ],
    ids=str,
)
def test_a_slice_selects_what_numpys_does(key):
    def totals(x):
        return jl.compute(x.shape[:1], lambda i: jl.sum(x[(i, *key)] * x[(i, *key)]))

    x = whole(3, 4, 5)
    np.testing.assert_array_equal(on_reference(totals)(x), [(row[key] ** 2).sum() for row in x])
    np.testing.assert_array_equal(on_reference(lambda x: x[(1, *key)])(x), x[1][key])


def test_rows_of_a_product_make_a_gemm():
    def matmul(a, b):
        return jl.compute((len(a), b.shape[1]), lambda i, j: jl.sum(a[i, :] * b[:, j]))

    a, b = whole(33, 40), whole(40, 20)
    np.testing.assert_array_equal(on_reference(matmul)(a, b), a @ b)
    assert [kernel.schedule for kernel in jn.explain(jn.op(matmul), a, b)] == ["contraction"]


def test_tensors_under_jit_have_local_slices_too():
    @jn.jit
    def lengths(points, scale):
        def process(i):
            x, y, z = scale * points[i, :]
            return jl.sqrt(x * x + y * y + z * z) + jn.softmax(points[i, :])[0]

        return jl.compute(points.shape[:1], process)

    p, s = normal(5, 3), normal(3)
    expected = np.linalg.norm(s * p, axis=1) + np.exp(p[:, 0]) / np.exp(p).sum(1)
    np.testing.assert_allclose(lengths(p, s).numpy(), expected, rtol=1e-5)


def test_a_window_out_of_range_raises():
    with pytest.raises(IndexError):
        on_reference(lambda x: jl.compute((4,), lambda i: jl.sum(x[i : i + 2])))(whole(4))


def median(x, *, size):
    return jl.compute((len(x) - size + 1,), lambda i: jl.sort(x[i : i + size])[0][size // 2])


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_median_filter_is_one_kernel(device):
    x = normal(70)
    found = runner(median, gpu() if device == "gpu" else device)(x, size=9)
    np.testing.assert_array_equal(found, np.median(sliding_window_view(x, 9), axis=1))
    assert [kernel.schedule for kernel in jn.explain(jn.op(median), x, size=9)] == ["map"]


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    ("length", "dtype"),
    [(1, "float32"), (7, "float32"), (11, "float16"), (6, "int8"), (5, "bool"), (70, "float64")],
)
def test_a_local_array_sorts_as_a_tensor_does(length, dtype, descending):
    def by_rows(x):
        def process(i, j):
            values, positions = jl.sort(x[i, :], descending=descending)
            return values[j], positions[j]

        return jl.compute(x.shape, process)

    x = whole(40, length, dtype=dtype)
    if x.dtype.kind == "f":
        x[x == 4], x[x == 3], x[x == -4] = np.nan, np.inf, -np.inf
    expected = on_reference(lambda x: jl.sort(x, descending=descending))(x)
    for ours, exact in zip(on_reference(by_rows)(x), expected, strict=True):
        np.testing.assert_array_equal(ours, exact, strict=True)


def test_a_median_sends_its_gradient_to_one_element():
    x = jn.tensor(normal(12, dtype="float64"), device="reference")
    jn.testing.check_gradients(jn.op(median), x, size=5)


def recurrent(x, w, lengths=None):
    (rows, length, width) = x.shape

    def process(b, j):
        def step(t, h):
            mixed = jl.compute((width,), lambda m: jl.sum(w[m, :] * h))
            return jl.tanh(mixed + x[b, t, :])

        return jl.fold(length if lengths is None else lengths[b], jl.zeros(width), step)[j]

    return jl.compute((rows, width), process)


def exact_recurrent(x, w, lengths):
    h = np.zeros((len(x), len(w)))
    for t in range(x.shape[1]):
        h = np.where((t < lengths)[:, None], np.tanh(h @ w.T + x[:, t]), h)
    return h


@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize("width", [3, 40])
def test_a_fold_carries_a_vector(width, is_ragged):
    x, w = normal(3, 4, width, dtype="float64"), normal(width, width, dtype="float64") / width
    lengths = np.array([4, 0, 2] if is_ragged else [4] * 3)
    given = x, w, *[lengths] * is_ragged
    np.testing.assert_allclose(on_reference(recurrent)(*given), exact_recurrent(x, w, lengths))
    placed = [jn.tensor(a, device="reference") for a in given]
    direction, op = normal(*w.shape, dtype="float64"), jn.op(recurrent)
    gradient = jn.grad(lambda x, w, *n: op(x, w, *n).sum(), 1)(*placed).numpy()
    ends = [exact_recurrent(x, w + h * direction, lengths).sum() for h in (1e-6, -1e-6)]
    np.testing.assert_allclose((gradient * direction).sum(), (ends[0] - ends[1]) / 2e-6, rtol=1e-5)


@on_each_device
def test_a_small_vector_stays_in_registers(device):
    x, w = normal(21, 4, 3), normal(3, 3)
    expected = exact_recurrent(x, w, np.full(21, 4))
    np.testing.assert_allclose(runner(recurrent, device)(x, w), expected, atol=1e-5)
    assert len(jn.explain(jn.op(recurrent), x, w)) == 1


@pytest.mark.parametrize("width", [3, 40])
def test_a_while_loop_carries_a_vector(width):
    def halved(x):
        def process(i, j):
            return jl.while_loop(lambda v: jl.max(abs(v)) > 1, lambda v: v / 2, x[i, :])[j]

        return jl.compute(x.shape, process)

    x = normal(4, width, dtype="float64") * np.array([[0.01], [3], [100], [9]])
    scale = 0.5 ** np.maximum(np.ceil(np.log2(abs(x).max(1, keepdims=True))), 0)
    np.testing.assert_array_equal(on_reference(halved)(x), x * scale)
    gradient = jn.grad(lambda x: jn.op(halved)(x).sum())(jn.tensor(x, device="reference"))
    np.testing.assert_array_equal(gradient.numpy(), np.broadcast_to(scale, x.shape))


def extremes(x):
    def step(k, state, i):
        return jl.minimum(state[0], x[i, k]), jl.where(x[i, k] < state[0], k, state[1])

    return jl.compute(
        x.shape[:1], lambda i: jl.fold(x.shape[1], (jl.inf, 0), lambda *a: step(*a, i))
    )


def moments(x):
    def process(i):
        mean = jl.sum(x[i, :]) / x.shape[1]
        return mean, jl.sum((x[i, :] - mean) ** 2) / x.shape[1]

    return jl.compute(x.shape[:1], process)


@pytest.mark.parametrize(
    ("function", "exact"),
    [
        (extremes, lambda x: (x.min(1), x.argmin(1))),
        (moments, lambda x: (x.mean(1), x.var(1))),
        (
            lambda x: jl.compute(x.shape, lambda *i: (jl.sin(x[i]), jl.cos(x[i]))),
            lambda x: (np.sin(x), np.cos(x)),
        ),
    ],
)
def test_a_tuple_of_results_comes_from_one_kernel(function, exact):
    x = normal(6, 9)
    np.testing.assert_allclose(on_reference(function)(x), exact(x), atol=1e-6)
    assert len(jn.explain(jn.op(function), x)) == 1


def test_a_reversed_scan_starts_from_the_far_end():
    def returns(r):
        return jl.scan(r.shape, 1, 0.0, lambda later, n, t: r[n, t] + 0.5 * later, reverse=True)

    r = normal(2, 5, dtype="float64")
    expected = r @ np.tril(0.5 ** np.subtract.outer(np.arange(5.0), np.arange(5)))
    np.testing.assert_allclose(on_reference(returns)(r), expected)
    jn.testing.check_gradients(jn.op(returns), jn.tensor(r, device="reference"))


def test_logsumexp_and_softplus_do_not_overflow():
    def both(x):
        return jl.compute(x.shape[:1], lambda i: (jl.logsumexp(x[i, :]), jl.softplus(x[i, 0])))

    x = np.array([[1e3, 999], [-np.inf, -np.inf], [np.inf, 0], [-1e3, 0.5]])
    expected = np.logaddexp(*x.T), np.logaddexp(x[:, 0], 0)
    np.testing.assert_allclose(on_reference(both)(x), expected)


def test_attention_spelled_with_local_arrays_is_one_kernel():
    def attention(q, k, v):
        def process(i, d):
            scores = jl.compute(k.shape[:1], lambda j: jl.sum(q[i, :] * k[j, :]))
            return jl.sum(jl.exp(scores - jl.logsumexp(scores)) * v[:, d])

        return jl.compute(q.shape, process)

    q = normal(128, 32)
    assert [kernel.schedule for kernel in jn.explain(jn.op(attention), q, q, q)] == ["attention"]


def each_row(function, x):
    op = jn.op(lambda x: jl.compute(x.shape[:1], lambda i: function(x[i, ...])))
    return op(jn.tensor(x, device="reference")).numpy()


@pytest.mark.parametrize(
    ("left", "right"),
    [((3,), (3,)), ((2, 3), (3,)), ((3,), (3, 4)), ((3,), (2, 3, 4)), ((5, 1, 2, 3), (2, 3, 4))],
)
def test_matmul_follows_numpy(left, right):
    a, b = whole(*left), whole(*right)
    np.testing.assert_array_equal(on_reference(lambda a, b: a @ b)(a, b), a @ b, strict=True)
    np.testing.assert_array_equal(on_reference(lambda b: a @ b)(b), a @ b, strict=True)


def test_a_fold_carries_a_matrix():
    def covariance(f):
        def step(_, p):
            return f @ p @ f.T + 1

        return jl.fold(3, f * 0, step)[0, 1]

    x = whole(4, 2, 2)
    p = np.zeros_like(x)
    for _ in range(3):
        p = x @ p @ x.swapaxes(1, 2) + 1
    np.testing.assert_array_equal(each_row(covariance, x), p[:, 0, 1])


@pytest.mark.parametrize("rows", [0, 1, 3])
def test_local_arrays_unpack_at_any_batch_size(rows):
    def determinant(matrix):
        (a, b), (c, d) = matrix
        return jl.sum(jl.vector([a * d, -b * c]))

    x = normal(rows, 2, 2)
    np.testing.assert_allclose(each_row(determinant, x), np.linalg.det(x), atol=1e-6)


@pytest.mark.parametrize("width", [3, 70])
@pytest.mark.parametrize("rows", [0, 1, 3])
def test_a_discarded_sort_may_read_out_of_range(rows, width):
    def least_above(x, start):
        def process(i):
            return jl.where(i >= start, jl.sort(x[i - 1, :])[0][0], 0)

        return jl.compute(x.shape[:1], process)

    x = normal(rows, width)
    expected = [0, *x.min(1)][:rows]
    np.testing.assert_array_equal(on_reference(least_above)(x, 1), expected)
    if rows:
        with pytest.raises(IndexError):
            on_reference(least_above)(x, 0)


def test_a_clamped_window_of_an_empty_tensor_reads_nothing():
    def widest(x):
        def process(i):
            return jl.max(jl.compute(3, lambda k: x[jl.clip(i + k - 1, 0, len(x) - 1)]))

        return jl.compute(x.shape, process)

    assert on_reference(widest)(whole(0)).shape == (0,)


@pytest.mark.parametrize(("rows", "width"), [(1, 3), (2, 3), (2, 40)])
def test_float16_is_rounded_when_the_process_ends(rows, width):
    def length(row):  # the squares would overflow
        return jl.sqrt(jl.sum(jl.fold(2, row * row, lambda _, v: v + row * row)))

    x = np.full((rows, width), 300, "float16")
    expected = np.full(rows, 300 * (3 * width) ** 0.5, "float16")
    np.testing.assert_array_equal(each_row(length, x), expected, strict=True)


def test_a_dict_state_is_matched_by_its_keys():
    def step(state, x):
        return {"top": jl.maximum(state["top"], x), "sum": state["sum"] + x}

    def loops(x):
        first = {"sum": 0.0, "top": -9.0}
        folded = jl.compute((), lambda: jl.fold(5, first, lambda k, s: step(s, x[k]))["sum"])
        scanned = jl.scan(5, 0, first, lambda s, k: step(s, x[k]))["sum"]
        return folded, scanned, jl.loop(5, first, lambda k, s: step(s, x[k]))["sum"]

    x = whole(5)
    for found, exact in zip(on_reference(loops)(x), (x.sum(), x.cumsum(), x.sum()), strict=True):
        np.testing.assert_array_equal(found, exact)


@pytest.mark.parametrize(
    ("function", "exact"),
    [
        (lambda z: jl.fold(3, 0j, lambda k, s: s * 2j + z[k]), lambda z: np.polyval(z, 2j)),
        (lambda z: jl.sum(z * z.real + 1j), lambda z: (z * z.real + 1j).sum()),
        (lambda z: jl.where(z[0].real > 0, z[1], 2), lambda z: z[1] if z[0].real > 0 else 2),
        (lambda z: z[0].real + 1j * z[1].real, lambda z: z[0].real + 1j * z[1].real),
        (lambda z: (jl.zeros(3, "complex64") + 1j * z.imag)[2], lambda z: 1j * z[2].imag),
    ],
)
def test_complex_numbers_in_a_process(function, exact):
    z = whole(4, 3) + 1j * whole(3, 4).T
    expected = np.array([exact(row) for row in z], "complex64")
    np.testing.assert_array_equal(each_row(function, z), expected, strict=True)
