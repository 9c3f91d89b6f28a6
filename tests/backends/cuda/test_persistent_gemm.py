"""The persistent, warp-specialized GEMM, against numpy. Whole numbers sum exactly."""

import functools

import numpy as np
import pytest
from devices import HAS_GPU, counted, gpu, normal, whole
from numpy.testing import assert_allclose, assert_array_equal

import jitnet as jn
import jitnet.lang as jl
from jitnet.backends.cuda.codegen.gemm import persistent_config
from jitnet.compiler.options import OPTIONS


@pytest.fixture
def always():
    """Every GEMM that the persistent kernel supports gets it, with two blocks for all tiles."""
    with OPTIONS.override(force_persistent=True, persistent_blocks=2):
        yield


def small(*shape):
    return whole(*shape, dtype="float16").clip(-1, 2)


def is_persistent(kernels):
    return ["PERSISTENT_CONFIG" in kernel.source for kernel in kernels]


def run(function, *arrays, precision=32, expected=True):
    """Runs `function` on a GPU. Whether a kernel is a persistent GEMM must be as `expected`."""
    tensors, jitted = [jn.tensor(x, device=gpu()) for x in arrays], jn.jit(function, precision)
    assert any(is_persistent(jn.explain(jitted, *tensors))) == expected
    return jitted(*tensors).numpy()


@pytest.mark.parametrize(
    "shape", persistent_config.SHAPES if HAS_GPU else persistent_config.SHAPES[::4], ids=str
)
def test_each_shape_with_ragged_edges(always, shape):
    a, b, bias = small(203, 200), small(200, 328), whole(328)
    with OPTIONS.override(persistent_tiles=[shape]):
        actual = run(lambda a, b, bias: jn.relu(a @ b + bias), a, b, bias)
    assert_array_equal(actual, np.maximum(a @ b + bias, 0))


@pytest.mark.parametrize(("columns", "dtype"), [(165, "float16"), (70, "float32")])
def test_rows_of_the_result_that_are_not_whole_vectors(always, columns, dtype):
    a, b, bias = small(140, 136), small(columns, 136), whole(columns, dtype=dtype)
    actual = run(lambda a, b, bias: a @ b.T + bias, a, b, bias)
    assert_array_equal(actual, a @ b.T + bias)


LAYOUTS = ["bik,bjk->bij", "bki,kj->bji", "ibk,bkj->bij", "kbi,jbk->jbi"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"][: 1 + HAS_GPU])
@pytest.mark.parametrize("subscripts", LAYOUTS)
def test_batches_and_transpositions(always, subscripts, dtype):
    sizes = {"b": 3, "i": 136, "j": 72, "k": 80}
    a, b = (small(*map(sizes.get, term)) for term in subscripts.partition("-")[0].split(","))
    typed = [jn.tensor(x, dtype).numpy() for x in (a, b)]
    flat = subscripts != LAYOUTS[1]  # its batch is part of the rows, which then take uneven strides
    actual = run(functools.partial(jn.einsum, subscripts), *typed, expected=flat)
    assert_array_equal(actual, np.einsum(subscripts, a, b).astype(actual.dtype))


def test_weights_a_residual_and_two_results(always):
    x, w, skip = small(150, 136), small(136, 200), small(150, 200)
    weights = jn.tensor(w)

    @jn.jit
    def layer(x, skip):
        y = x @ weights + skip
        return y, jn.relu(y).astype("float32")

    tensors = [jn.tensor(array, device=gpu()) for array in (x, skip)]
    assert is_persistent(jn.explain(layer, *tensors)) == [True]
    for actual, least in zip(layer(*tensors), (-np.inf, 0), strict=True):
        assert_array_equal(actual.numpy(), np.maximum(x @ w + skip, least))


@pytest.mark.parametrize(("start", "expected"), [(8, True), (3, False)])
def test_a_slice_is_read_within_its_ends_if_it_starts_on_a_vector(always, start, expected):
    a, b = np.full((80, 160), np.nan, "float16"), np.full((80, 160), np.nan, "float16")
    inner = np.s_[2:66, start : start + 100]
    a[inner], b[inner] = small(2, 64, 100)
    actual = run(lambda a, b: a[inner] @ b[inner].T, a, b, expected=expected)
    assert_array_equal(actual, a[inner] @ b[inner].T)


def test_replays_follow_operands_that_move(always):
    twice = jn.jit(lambda a, b, c: (a @ b + a @ c) @ b)
    held = []
    for shift in range(5):
        a, b, c = (np.roll(x, shift, 1).clip(-1, 1) for x in small(3, 72, 72))
        held.append([jn.tensor(x, device=gpu()) for x in (a, b, c)])
        expected = (a @ b + a @ c).astype("float32") @ b
        assert_array_equal(twice(*held[-1]).numpy(), expected.astype("float16"))
    assert all(is_persistent(jn.explain(twice, *held[-1])))


def test_new_numbers_of_rows_need_no_compile(always):
    matmul, b = jn.jit(lambda a, b: a @ b), small(128, 64)
    for n, rows in enumerate([40, 129, 3, 700]):
        tensors = [jn.tensor(x, device=gpu()) for x in (small(rows, 128), b)]
        with counted() as moved:
            assert_array_equal(matmul(*tensors).numpy(), small(rows, 128) @ b)
        assert n < 2 or not moved.compiles
    assert is_persistent(jn.explain(matmul, *tensors)) == [True]


def test_a_loop_takes_another_operand_in_each_iteration(always):
    @jn.op
    def network(x, layers):
        def layer(n, x):
            return jn.sign(jn.matmul(x, jl.compute((72, 72), lambda i, j: layers[n, i, j])))

        return jl.loop(3, x, layer)

    expected, layers = small(40, 72), small(3, 72, 72)
    actual = run(network, expected, layers)
    for layer in layers:
        expected = np.sign(expected @ layer)
    assert_array_equal(actual, expected)


CONVOLUTIONS = {
    "padded": ((3, 72, 9, 13), (3, 3), {"padding": 1}),
    "strided": ((2, 64, 15, 18), (3, 3), {"padding": 1, "stride": 2}),
    "unpadded": ((2, 24, 12, 11), (3, 3), {}),
    "unpadded and strided": ((2, 64, 12, 11), (3, 2), {"stride": (2, 3)}),
    "dilated": ((1, 64, 20, 9), (2, 3), {"padding": (3, 0), "dilation": (3, 2)}),
    "pointwise": ((3, 136, 9, 9), (1, 1), {"stride": 2}),
    "grouped": ((2, 128, 70), (5,), {"padding": 2, "groups": 2}),
    "volume": ((2, 40, 4, 6, 7), (3, 1, 3), {"padding": 1}),
}


@pytest.mark.parametrize("case", CONVOLUTIONS)
@pytest.mark.parametrize("is_constant", [False, True][: 1 + HAS_GPU])
def test_a_convolution_loads_boxes_of_pixels(always, case, is_constant):
    (batch, channels, *image), window, settings = CONVOLUTIONS[case]
    x = small(batch, *image, channels)
    w = small(80, *window, channels // settings.get("groups", 1))
    constant = jn.tensor(w)

    def layer(x, w):
        x, w = (jn.moveaxis(each, -1, 1) for each in (x, constant if is_constant else w))
        return jn.moveaxis(jn.conv(x, w, **settings), 1, -1)

    assert_array_equal(run(layer, x, w), layer(jn.tensor(x), jn.tensor(w)).numpy())


def test_a_convolution_with_weights_a_residual_and_any_batch(always):
    w = jn.tensor(small(64, 64, 3, 3))

    @jn.jit
    def layer(x):
        return jn.relu(jn.moveaxis(jn.conv(jn.moveaxis(x, -1, 1), w, padding=1), 1, -1) + x)

    for batch in 2, 5, 3:
        x = small(batch, 7, 10, 64)
        actual = layer(tensor := jn.tensor(x, device=gpu()))
        assert_array_equal(actual.numpy(), layer(jn.tensor(x)).numpy())
    assert is_persistent(jn.explain(layer, tensor)) == [True]


def test_tf32_is_rounded_to_nearest(always):
    x = normal(100, 72)
    actual = run(lambda x, y: x @ y.T, x, np.eye(72, dtype="float32"), precision="tf32")
    assert_allclose(actual, x, rtol=2**-11)


@pytest.mark.parametrize(
    ("size", "dtype", "precision", "arch", "expected"),
    [
        (4096, "float16", 32, "sm_90", [True]),
        (4096, "float32", "tf32", "sm_90", [False, True]),
        (256, "float16", 32, "sm_90", [False]),
        (4096, "float32", 32, "sm_90", [False]),
        (4096, "float16", 32, "sm_80", [False]),
        (4096, "float32", "tf32", "sm_80", [False]),
    ],
)
def test_only_large_gemms_on_hopper_are_persistent(size, dtype, precision, arch, expected):
    x = np.zeros((size, size), dtype)
    assert is_persistent(jn.explain(jn.jit(jn.matmul, precision), x, x, arch=arch)) == expected
