"""Each CUDA schedule against numpy, at shapes that reach its corners. Whole numbers sum exactly."""

import functools
from unittest import mock

import numpy as np
import pytest
from devices import HAS_GPU, counted, gpu, normal, whole
from numpy.testing import assert_allclose, assert_array_equal

import jitnet as jn
from jitnet.backends.cuda.codegen.gemm import config
from jitnet.backends.cuda.runtime import execution
from jitnet.compiler.options import OPTIONS


def run(function, *arrays, capability=90, precision=32, schedule=None, showing=""):
    """`function` on a GPU. One of its kernels must have `schedule`, and source with `showing`."""
    tensors = [jn.tensor(x, device=gpu(capability)) for x in arrays]
    jitted = jn.jit(function, precision)
    kernels = [k for k in jn.explain(jitted, *tensors) if schedule in (None, k.schedule)]
    assert any(showing in kernel.source for kernel in kernels), "\n".join(map(str, kernels))
    return jitted(*tensors).numpy()


@pytest.mark.parametrize(
    ("shape", "dtype"), [((1001, 3), "float32"), ((64, 40), "float16"), ((7,), "int64")]
)
def test_a_map_moves_whole_vectors_and_stops_at_its_end(shape, dtype):
    x = whole(*shape, dtype=dtype)
    actual = run(lambda x: x * x + 1, x, schedule="map", showing="store_aligned")
    assert_array_equal(actual, x * x + 1)


@pytest.mark.parametrize("shape", [(64, 96), (33, 50), (3, 200)])
def test_a_transposition(shape):
    x = normal(2, *shape)
    assert_array_equal(run(lambda x: x.mT + 1, x, schedule="map"), x.mT + 1)


@pytest.mark.parametrize("shape", [(37, 384), (5, 1000), (3, 4096), (9, 77), (2, 40000), (300, 5)])
def test_rows_of_every_length(shape):
    x = normal(*shape)
    expected = np.exp(x.astype("f8")) / np.exp(x.astype("f8")).sum(1, keepdims=True)
    assert_allclose(run(lambda x: jn.softmax(x, 1), x, schedule="row"), expected, rtol=2e-6)


@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((300, 24), 0), ((3, 3000, 16), (0, 1)), ((200_003,), 0), ((4, 6, 50), (0, 2))],
)
def test_reductions_across_and_along_memory(shape, axes, dtype):
    x = abs(whole(*shape, dtype="int8")).astype(dtype)
    actual = run(lambda x: x.sum(axes) + x.max(axes), x, schedule="row", showing="group_")
    assert_array_equal(actual, x.sum(axes) + x.max(axes))


def test_a_reduction_of_symbolic_length_is_split():
    total = jn.jit(lambda x: x.sum())
    for length in (10, 50_001, 3, 8192):
        x = jn.tensor(whole(length), device=gpu())
        assert total(x).item() == x.numpy().sum()
    assert len(jn.explain(total, x)) == 2


def test_large_calls_with_aligned_symbolic_rows_share_one_more_trace():
    matmul, traces = jn.jit(lambda a, b: a @ b), []
    with OPTIONS.override(min_streamed=4000):
        for k in 8, 24, 32, 64, 70, 96, 16:
            a, b = whole(40, k), whole(k, 48)
            x, y = jn.Variable(a, device=gpu()), jn.tensor(b, device=gpu())
            with counted() as moved:
                result = matmul(x, y)
            result.sum().backward()
            assert_array_equal(result.numpy(), a @ b)
            assert_array_equal(x.grad.numpy(), np.ones((40, 48)) @ b.T)
            traces.append(moved.traces)
            if k in (64, 96):
                assert "st_shared" not in jn.explain(matmul, x, y)[-1].source
    assert traces == [1, 1, 0, 1, 0, 0, 0]


@pytest.mark.parametrize("shape", [(3, 5), (2, 700), (5000,)])
def test_a_sort_is_stable(shape):
    x = whole(*shape)
    assert_array_equal(run(jn.argsort, x, schedule="ordered"), np.argsort(x, kind="stable"))


@pytest.mark.parametrize("length", [50, 300])
def test_scans_and_scatters_keep_their_order(length):
    x, indices = normal(length, 33), abs(whole(length, dtype="int64"))
    assert_array_equal(run(lambda x: x.cumsum(0), x, schedule="ordered"), x.cumsum(0))
    np.add.at(expected := np.zeros((5, 33), "f4"), indices, x)
    summed = run(lambda x, i: jn.segment_sum(x, i, 5), x, indices, schedule="ordered")
    assert_array_equal(summed, expected)


@pytest.mark.parametrize(("width", "sign"), [(1, "owned"), (64, "chosen"), (70, "chosen")])
def test_a_long_scatter_keeps_the_order_at_each_target(width, sign):
    x, indices = normal(3, 333, width), (normal(3, 333) * 20).clip(0).astype("int64")
    np.add.at(expected := np.zeros((90, width), "f4"), indices, x)

    def summed(x, indices):
        return jn.segment_sum(x.reshape(-1, width), indices.ravel(), 90)

    assert_array_equal(run(summed, x, indices, showing=sign), expected)


@pytest.mark.parametrize("dtype", ["float16", "int64"])
@pytest.mark.parametrize("merge", ["set", "add", "max"])
def test_scattered_rows_are_merged_in_order_and_checked(merge, dtype):
    base, x, indices = (
        whole(9, 40, dtype=dtype),
        whole(75, 40, dtype=dtype),
        whole(75, dtype="int64"),
    )

    def scattered(base, x, indices):
        return jn.scatter_nd(base, indices[:, None], x, merge)

    expected = jn.jit(scattered)(base, x, indices).numpy()
    sign = "atomic" if dtype == "int64" and merge != "set" else "chosen"
    assert_array_equal(run(scattered, base, x, indices, showing=sign), expected)
    indices[-1] = 9
    with pytest.raises(IndexError):
        run(scattered, base, x, indices)


ATOMS = [
    (90, "float16", 32, "wgmma"),
    (90, "bfloat16", 32, "wgmma"),
    (80, "float16", 32, "mma.sync"),
    (80, "float32", "bf16", "mma.sync"),
    (90, "float32", "tf32", "mma.sync"),
    (90, "float32", 32, "fma"),
    (90, "float64", 32, "fma"),
    (90, "int32", 32, "fma"),
    (75, "float16", 32, "fma"),
]
on_each_atom = pytest.mark.parametrize(("capability", "dtype", "precision", "atom"), ATOMS)


def check_gemm(subscripts, shapes, capability, dtype, precision, atom):
    a, b = (whole(*shape).clip(-1, 2 - n) for n, shape in enumerate(shapes))
    typed = [jn.tensor(x, dtype).numpy() for x in (a, b)]
    how = {"capability": capability, "precision": precision, "showing": f"'{atom}'"}
    actual = run(functools.partial(jn.einsum, subscripts), *typed, schedule="contraction", **how)
    assert_array_equal(actual, np.einsum(subscripts, a, b).astype(actual.dtype))


@on_each_atom
@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [("bki,bkj->bji", [(2, 200, 136), (2, 200, 72)]), ("ik,jk->ij", [(67, 131), (45, 131)])],
    ids=["transposed", "odd"],
)
def test_gemms_on_each_mma_atom(subscripts, shapes, capability, dtype, precision, atom):
    with OPTIONS.override(gemm_tiles={atom: [(64, 64, 256 if atom == "fma" else 128, 3)]}):
        check_gemm(subscripts, shapes, capability, dtype, precision, atom)


TILES = [(e, tile) for e in ATOMS[:1] + ATOMS[2:6:2] + ATOMS[5:6] for tile in config.SHAPES[e[3]]]


@pytest.mark.parametrize(("atom", "tile"), TILES if HAS_GPU else TILES[::3], ids=str)
@pytest.mark.parametrize("subscripts", ["ik,kj->ij", "ki,jk->ij"][: 1 + HAS_GPU])
def test_gemms_in_each_tile(subscripts, atom, tile):
    subscripts = subscripts if min(tile[:2]) >= 64 else "ik,jk->ij"  # too small to be MN-major
    sizes = {"i": 136, "j": 264, "k": 600}
    shapes = [[sizes[letter] for letter in term] for term in subscripts[:5].split(",")]
    with OPTIONS.override(gemm_tiles={atom[3]: [tile]}):
        check_gemm(subscripts, shapes, *atom)


@pytest.mark.parametrize("precision", [32, 16])
@pytest.mark.parametrize(("channels", "stride"), [(3, 2), (64, 1)])
def test_a_convolution_and_its_gradients(channels, stride, precision):
    def everything(x, w):
        def loss(x, w):
            return (jn.conv(x, w, stride=stride, padding=1).clip(-2, 2) ** 2).sum()

        return jn.concatenate([g.ravel() for g in jn.grad(loss, (0, 1))(x, w)])

    x, w = whole(2, channels, 9, 10).clip(-1, 1), whole(40, channels, 3, 3).clip(-1, 1)
    expected = everything(*(jn.tensor(a, device="reference") for a in (x, w))).numpy()
    assert_array_equal(run(everything, x, w, precision=precision, schedule="contraction"), expected)


def test_weights_are_prepacked_and_a_deep_gemm_gets_split_k():
    x, w, bias = whole(5, 6000), whole(6000, 70), whole(70)
    weights = jn.tensor(w)

    def layer(x, bias):
        return jn.relu(x @ weights + bias)

    assert len(jn.explain(layer, x, bias, arch="sm_90")) == 2
    assert_array_equal(run(layer, x, bias, showing="weights0"), np.maximum(x @ w + bias, 0))


def test_a_gemm_takes_new_sizes_without_a_compile():
    matmul = jn.jit(lambda a, b: a @ b)
    for n, (rows, k, columns) in enumerate([(8, 16, 24), (70, 33, 9), (3, 200, 131), (129, 2, 64)]):
        a, b = whole(rows, k, dtype="float16"), whole(k, columns, dtype="float16")
        before = jn.stats().compiles
        assert_array_equal(matmul(*(jn.tensor(x, device=gpu()) for x in (a, b))).numpy(), a @ b)
        assert n < 2 or jn.stats().compiles == before


def test_few_rows_take_small_tiles_without_a_compile():
    weights = whole(128, 96, dtype="float16").clip(-1, 1)
    layer, threads = jn.jit(lambda x: x @ jn.tensor(weights)), {}
    for batch in (2, 3, 1, 70):
        x, launch = whole(batch, 200, 128, dtype="float16"), execution.CudaExecution._launch
        with (
            counted() as moved,
            mock.patch.object(
                execution.CudaExecution, "_launch", autospec=True, side_effect=launch
            ) as spy,
        ):
            assert_array_equal(layer(jn.tensor(x, device=gpu())).numpy(), x @ weights)
        threads[batch] = spy.call_args.args[1].kernel.geometry.threads
        assert batch in (2, 3) or moved.compiles == 0
    assert threads[1] < threads[70]


def with_gradients(function):
    """The result of `function` and the gradients of its square, as one vector."""

    def everything(*operands):
        def loss(*given):
            return (function(*given).clip(-2, 2) ** 2).sum()

        gradients = jn.grad(loss, tuple(range(len(operands))))(*operands)
        return jn.concatenate([x.ravel() for x in (function(*operands), *gradients)])

    return everything


def on_reference(function, *arrays):
    return function(*(jn.tensor(x, device="reference") for x in arrays)).numpy()


@pytest.mark.parametrize(
    ("plane", "taps", "how"),
    [
        ((14, 14), (3, 3), {"padding": 1}),
        ((9, 11), (7, 7), {"padding": 3}),
        ((13, 18), (3, 3), {"padding": 1, "stride": 2}),
        ((12, 12), (3, 5), {"padding": (4, 0), "dilation": 2}),
        ((150,), (11,), {"padding": 5}),
    ],
    ids=str,
)
def test_a_thread_takes_neighbours_in_a_depthwise_convolution_and_its_gradients(plane, taps, how):
    def layers(x, pointwise, w):
        return jn.conv(jn.conv(x, pointwise), w, groups=12, **how)

    shapes = (2, 16, *plane), (12, 16, *[1] * len(plane)), (12, 1, *taps)
    operands, everything = [whole(*shape).clip(-1, 1) for shape in shapes], with_gradients(layers)
    with OPTIONS.override(full_grid=1):
        actual = run(everything, *operands, schedule="row", showing="acc2 = fma")
    assert_array_equal(actual, on_reference(everything, *operands))


@pytest.mark.parametrize("stride", [1, 2])
def test_a_grouped_convolution_runs_on_tensor_cores_with_its_epilogue(stride):
    def layer(x, w):
        return jn.relu(jn.conv(x, w, stride=stride, padding=1, groups=3))

    x, w = whole(2, 48, 9, 10).clip(-1, 1), whole(48, 16, 3, 3).clip(-1, 1)
    last = jn.explain(jn.jit(layer, 16), x, w, arch="sm_90")[-1]
    assert last.key.startswith("conv+relu") and "'wgmma'" in last.source
    everything = with_gradients(layer)
    assert_array_equal(run(everything, x, w, precision=16), on_reference(everything, x, w))


@pytest.mark.parametrize(
    ("shape", "count"), [((4100, 256), 2), ((70, 1 << 14), 1), ((256, 4100), 1)], ids=str
)
def test_sums_over_the_same_data_share_one_pass(shape, count):
    def three(x, y):
        return x.sum(0), (x * y).sum(0), (x * x).max(0)

    x, y = whole(*shape), whole(*shape)[::-1].copy()
    tensors = [jn.tensor(a, device=gpu()) for a in (x, y)]
    [reader] = (k for k in jn.explain(three, *tensors) if "input" in {b.role for b in k.reads})
    loops = reader.source.split("for ")[1:]  # an unrolled loop has a second for its remainder
    assert len(loops) == count and all(f"part{n} = " in loop for loop in loops for n in range(3))
    for actual, expected in zip(jn.jit(three)(*tensors), three(x, y), strict=True):
        assert_array_equal(actual.numpy(), expected)


def test_a_scatter_with_enough_columns_has_a_thread_for_each():
    x = whole(2, 24, 33, 34)
    everything = with_gradients(lambda x: jn.interpolate(x, scale_factor=2, mode="bilinear"))
    with OPTIONS.override(full_grid=1000):
        assert not any("held" in k.source for k in jn.explain(everything, x, arch="sm_90"))
        actual = run(everything, x, schedule="ordered")
    assert_array_equal(actual, on_reference(everything, x))


def test_groups_of_a_few_channels_run_side_by_side():
    def layers(x, pointwise, w):
        return jn.conv(jn.conv(x, pointwise), w, padding=1, groups=8)

    shapes = (2, 16, 9, 10), (32, 16, 1, 1), (32, 4, 3, 3)
    operands, everything = [whole(*shape).clip(-1, 1) for shape in shapes], with_gradients(layers)
    with OPTIONS.override(full_grid=1):
        actual = run(everything, *operands, schedule="row", showing="acc2 = fma")
    assert_array_equal(actual, on_reference(everything, *operands))


def test_a_strided_norm_takes_a_thread_group_of_several_warps():
    def norm(x):
        return jn.group_norm(x.transpose(0, 3, 1, 2), 8).transpose(0, 2, 3, 1)

    x = normal(8, 30, 33, 32)
    actual = run(norm, x, schedule="row", showing="group_add(part0, 32, 8)")
    assert_allclose(actual, on_reference(norm, x), atol=1e-5)
