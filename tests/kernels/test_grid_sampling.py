"""Grid sampling and deformable convolution, against numpy one point at a time."""

import itertools

import numpy as np
import pytest
from properties import FLOATS, assert_close, exact, for_all

import jitnet as jn
from jitnet.errors import ArgumentError, ShapeError
from jitnet.kernels.grid_sampling import affine_grid, deform_conv, grid_sample
from jitnet.testing import check_gradients

MARGIN = 40


def filter_of(coord, mode):
    """The samples that are read for `coord`, and their weights."""
    if mode == "nearest":
        return [(int(np.rint(coord)), 1.0)]
    first = int(np.floor(coord))
    if mode == "linear":
        return [(i, 1 - abs(coord - i)) for i in (first, first + 1)]
    near, far = [1.25, -2.25, 0, 1], [-0.75, 3.75, -6, 3]
    pieces = zip(range(first - 1, first + 3), (far, near, near, far), strict=True)
    return [(i, np.polyval(piece, abs(coord - i))) for i, piece in pieces]


def read(image, point, mode="linear", border="constant"):
    """All the channels of `image` at one point."""
    padded = np.pad(exact(image), [(0, 0), *[(MARGIN, MARGIN)] * len(point)], border)
    corners = itertools.product(*(filter_of(coord, mode) for coord in point))
    with np.errstate(invalid="ignore"):
        return sum(
            np.prod([weight for _, weight in taps]) * padded[:, *(i + MARGIN for i, _ in taps)]
            for taps in corners
        )


@for_all(cpu=2, reference=30)
def test_grid_sample(case):
    rank, mode = case.pick(2, 1, 3), case.pick("linear", "cubic", "nearest")
    padding, corners = case.pick("reflection", "zeros", "border"), case.pick(False, True)
    batch, lengths = case.pick(2, 1, 0), np.array([case.pick(5, 1, 2) for _ in range(rank)])
    x = case.array((batch, case.pick(3, 1, 0), *lengths), FLOATS, special=True)
    shape = (batch, case.pick(9, 1, 0), *[case.pick(2, 1)] * (rank - 1))
    grid = case.random.uniform(-3, 3, (*shape, rank)).astype(x.dtype)
    if mode == "nearest":  # sixteenths, whose coordinates are exact, and some of them ties
        grid = np.round(grid * 16) / 16
    mirror = "reflect" if corners else "symmetric"
    border = {"zeros": "constant", "border": "edge", "reflection": mirror}[padding]
    expected = np.zeros((*shape, x.shape[1]))
    for index in np.ndindex(shape):
        unit = (exact(grid[index])[::-1] + 1) / 2
        point = unit * (lengths - 1) if corners else unit * lengths - 0.5
        expected[index] = read(x[index[0]], point, mode, border)
    actual = case.run(grid_sample, x, grid, mode, padding, corners)
    assert_close(actual, np.moveaxis(expected, -1, 1), x.dtype, scale=10)


@pytest.mark.parametrize(("padding", "far"), [("zeros", [0, 0, 0]), ("border", [3, 1, 3])])
def test_a_point_may_be_infinitely_far_or_nan(padding, far):
    x, grid = np.float32([[[1, 2, 3]]]), np.float32([[[np.inf], [-np.inf], [1e30], [np.nan]]])
    y = jn.op(grid_sample)(x, grid, padding_mode=padding)
    np.testing.assert_array_equal(y, [[[*far, np.nan]]])


@for_all(cpu=1, reference=15)
def test_affine_grid(case):
    lengths, corners = [case.pick(5, 1, 0) for _ in range(case.pick(2, 3))], case.pick(False, True)
    theta = case.array((case.pick(2, 0), len(lengths), len(lengths) + 1), FLOATS)
    lines = [np.linspace(-1, 1, n) * (1 if corners else 1 - 1 / max(n, 1)) for n in lengths]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(lengths)], -1)
    actual = case.run(affine_grid, theta, (len(theta), 1, *lengths), corners)
    assert_close(actual, np.einsum("nij,...j->n...i", exact(theta), points), theta.dtype, scale=10)


@for_all(cpu=1, reference=6)
def test_deform_conv(case):
    rank, groups, spreads = case.pick(2, 1, 3), case.pick(2, 1), case.pick(2, 1, 4)
    kernel, stride, dilation = [2, 1, 2][:rank], case.pick(2, 1), case.pick(2, 1)
    x = case.array((case.pick(2, 0), 4, *[4, 3, 3][:rank]), ("float32", "float64"), special=True)
    weight, bias = (case.array(s, [x.dtype]) for s in [(6, 4 // groups, *kernel), (6,)])
    sizes = [(n + 1 - (k - 1) * dilation) // stride + 1 for n, k in zip(x.shape[2:], kernel)]  # noqa: B905
    offset = case.array((len(x), spreads, *kernel, rank, *sizes), [x.dtype])
    mask = case.array((len(x), spreads, *kernel, *sizes), [x.dtype])
    expected = np.zeros((len(x), 6, *sizes)) + bias.reshape(6, *[1] * rank)
    for n, c, tap, at in itertools.product(
        range(len(x)), range(4), *map(np.ndindex, [(*kernel,), (*sizes,)])
    ):
        slot, (group, member) = (n, c * spreads // 4, *tap), divmod(c, 4 // groups)
        point = np.array(at) * stride - 1 + np.array(tap) * dilation + offset[*slot, :, *at]
        own = slice(group * 6 // groups, (group + 1) * 6 // groups)
        with np.errstate(invalid="ignore"):
            expected[n, own, *at] += (
                read(x[n], point)[c] * mask[*slot, *at] * weight[own, member, *tap]
            )
    slots = spreads * np.prod(kernel)
    offset, mask = (
        offset.reshape(len(x), slots * rank, *sizes),
        mask.reshape(len(x), slots, *sizes),
    )
    actual = case.run(
        deform_conv, x, offset, weight, bias, mask, stride, 1, dilation, groups, spreads
    )
    assert_close(actual, expected, x.dtype, scale=100)


def drawn(*shapes):
    random = np.random.default_rng(3)
    return [jn.tensor(random.uniform(-1.3, 1.3, shape), device="reference") for shape in shapes]


def test_gradients_reach_the_image_and_the_map():
    @jn.op
    def warp(x, theta):
        return grid_sample(x, affine_grid(theta, (1, 2, 2, 3)), padding_mode="reflection")

    check_gradients(warp, *drawn((1, 2, 3, 4), (1, 2, 3)))


def test_gradients_reach_all_of_a_deformed_convolution():
    check_gradients(jn.op(deform_conv), *drawn((1, 2, 4), (1, 2, 3), (2, 2, 2), (2,), (1, 2, 3)))


@pytest.mark.parametrize(
    ("op", "shapes", "settings", "error", "message"),
    [
        (grid_sample, [(1, 1, 2, 2), (1, 2, 2, 3)], {}, ShapeError, "ends with 2"),
        (grid_sample, [(1, 1, 2), (1, 2, 1)], {"padding_mode": "wrap"}, ArgumentError, "'wrap'"),
        (grid_sample, [(1, 1, 2), (1, 2, 1)], {"mode": "area"}, ArgumentError, "'area'"),
        (affine_grid, [(1, 2, 2)], {"size": (1, 1, 2, 2)}, ShapeError, r"axes \+ 1"),
        (deform_conv, [(1, 2, 4), (1, 2, 4), (1, 2, 2)], {}, ShapeError, r"offset.*\(1, 2, 3\)"),
    ],
)
def test_mistakes_are_named(op, shapes, settings, error, message):
    with pytest.raises(error, match=message):
        jn.op(op)(*drawn(*shapes), **settings)
