"""Movement ops give exactly what numpy's do."""

import math

import numpy as np
import pytest
from devices import whole
from hypothesis import strategies as st
from properties import assert_equal, for_all

import jitnet as jn
from jitnet.kernels import diagonals, movement, pixel_shuffle


@for_all(cpu=6, reference=60)
def test_reshape_regroups_any_factors(case):
    factors = case.draw(st.lists(st.sampled_from([3, 2, 1, 5, 0]), max_size=5))

    def grouping():
        order = case.random.permutation(factors).astype(int)
        cuts = np.sort(case.random.integers(0, len(order) + 1, case.integer(0, 3)))
        return [math.prod(group.tolist()) for group in np.split(order, cuts)]

    x, shape = case.array(grouping(), special=True), grouping()
    if x.size and case.pick(True, False):
        shape[case.integer(0, len(shape) - 1)] = -1
    assert_equal(case.run(movement.reshape, x, shape), x.reshape(shape))


@for_all()
def test_axes_of_one_element_come_and_go(case):
    x = case.array(special=True)
    axes = case.permutation(x.ndim + 2)[:2]
    expanded = np.expand_dims(x, axes)
    assert_equal(case.run(movement.expand_dims, x, axes), expanded)
    chosen = case.pick(axes, None)
    assert_equal(case.run(movement.squeeze, expanded, chosen), expanded.squeeze(chosen))


@for_all()
def test_transposes(case):
    x = case.array(least_rank=1, special=True)
    order, first, second = case.permutation(x.ndim), case.axis(x), case.axis(x)
    assert_equal(case.run(movement.transpose, x, order), x.transpose(order))
    assert_equal(case.run(movement.moveaxis, x, first, second), np.moveaxis(x, first, second))
    assert_equal(case.run(movement.swapaxes, x, first, second), np.swapaxes(x, first, second))


@for_all()
def test_broadcast_to(case):
    shape = case.shape()
    x = case.array(
        [case.pick(1, size) for size in shape[case.integer(0, len(shape)) :]], special=True
    )
    assert_equal(case.run(movement.broadcast_to, x, shape), np.broadcast_to(x, shape))


@for_all(reference=60)
def test_strided_slice(case):
    x = case.array(special=True)
    bounds = st.none() | st.integers(-22, 22) | st.sampled_from([2**63 - 1, -(2**63)])
    part = st.builds(slice, bounds, bounds, st.sampled_from([-2, 1, 3, -1, None]))
    parts = tuple(case.draw(part) for _ in x.shape)
    assert_equal(case.run(movement.strided_slice, x, parts), x[parts])


@for_all(cpu=6)
def test_concatenate_and_split_are_inverses(case):
    x = case.array(least_rank=1, special=True)
    axis = case.axis(x)
    cuts = sorted(case.random.integers(0, x.shape[axis] + 1, case.pick(2, 0, 1, 3)).tolist())
    pieces = np.split(x, cuts, axis)
    assert_equal(case.run(movement.concatenate, pieces, axis), x)
    for actual, piece in zip(case.run(movement.split, x, cuts, axis), pieces, strict=True):
        assert_equal(actual, piece)


@for_all(cpu=3)
def test_stack_and_unstack_are_inverses(case):
    first = case.array(special=True)
    parts = [first, case.array(first.shape, [first.dtype])]
    axis = case.integer(-first.ndim - 1, first.ndim)
    assert_equal(case.run(movement.stack, parts, axis), np.stack(parts, axis))
    assert_equal(case.run(movement.unstack, np.stack(parts, axis), axis), parts)


def test_concatenate_promotes_types():
    joined = jn.concatenate([np.array([1, 2], np.int8), np.array([0.5], np.float32)])
    assert_equal(joined, np.array([1, 2, 0.5], np.float32))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
@for_all(cpu=3)
def test_pad(case, mode):
    x = case.array(least_rank=1, empty=mode == "constant", special=True)
    widths = [(case.pick(2, 0, 1, 7), case.pick(1, 0, 6)) for _ in x.shape]
    value = {"constant_values": 1} if mode == "constant" else {}
    assert_equal(case.run(movement.pad, x, widths, mode, **value), np.pad(x, widths, mode, **value))


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "wrap"])
@pytest.mark.parametrize("widths", [((2, 1), (3, 18)), ((0, 2), (36, 0)), ((3, 1), (40, 2))])
def test_the_gradient_of_padding_is_a_gather_if_it_is_shorter_than_the_axis(mode, widths):
    sources = np.pad(np.arange(3 * 37).reshape(3, 37), widths, mode)
    x, weights = np.zeros((3, 37), "f4"), whole(*sources.shape)
    gradient = jn.jit(jn.grad(lambda x, weights: (jn.pad(x, widths, mode) * weights).sum()))
    assert_equal(
        gradient(x, weights), np.bincount(sources.flat, weights.flat).astype("f4").reshape(3, 37)
    )
    if widths[1][0] < 37:
        assert not any("add=" in kernel.formula for kernel in jn.explain(gradient, x, weights))


@pytest.mark.parametrize("mode", ["constant", "reflect", "wrap"])
def test_a_negative_width_crops_before_padding(mode):
    x = np.arange(6)
    assert_equal(jn.pad(x, (-2, 5), mode), np.pad(x[2:], (0, 5), mode))


@for_all()
def test_tile_and_repeat(case):
    x = case.array(special=True)
    reps = tuple(case.pick(2, 1, 0, 3) for _ in range(case.pick(2, 0, 1, 3)))
    assert_equal(case.run(movement.tile, x, reps), np.tile(x, reps))
    count, axis = case.pick(3, 1, 0), case.pick(*range(x.ndim), None)
    assert_equal(case.run(movement.repeat, x, count, axis), np.repeat(x, count, axis))


@for_all()
def test_flip_and_roll(case):
    x = case.array(special=True)
    axes, shift = case.axes(x), case.pick(4, -1, 0, 40)
    assert_equal(case.run(movement.flip, x, axes), np.flip(x, axes))
    assert_equal(case.run(movement.roll, x, shift, axes), np.roll(x, shift, axes) if x.ndim else x)


@for_all(cpu=3)
def test_triangles_and_diagonals(case):
    x, k = case.array(least_rank=2, special=True), case.pick(1, 0, -2, 25)
    assert_equal(case.run(diagonals.tril, x, k), np.tril(x, k))
    assert_equal(case.run(diagonals.triu, x, k), np.triu(x, k))
    axes = case.permutation(x.ndim)[:2]
    assert_equal(case.run(diagonals.diagonal, x, k, *axes), np.diagonal(x, k, *axes))
    vector = case.array(x.shape[:1], special=True)
    assert_equal(case.run(diagonals.diag, vector, k), np.diag(vector, k))


@for_all(cpu=2)
def test_depth_and_space(case):
    block, first = case.pick(2, 3, 1), case.pick(True, False)
    n, c, h, w = (case.pick(3, 1, 2, 0) for _ in range(4))
    x = case.array((n, c * block**2, h, w), special=True)
    if first:
        spread = x.reshape(n, block, block, c, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        spread = x.reshape(n, c, block, block, h, w).transpose(0, 1, 4, 2, 5, 3)
    spread = spread.reshape(n, c, h * block, w * block)
    assert_equal(case.run(pixel_shuffle.depth_to_space, x, block, blocks_first=first), spread)
    assert_equal(case.run(pixel_shuffle.space_to_depth, spread, block, blocks_first=first), x)


@for_all(cpu=1)
def test_space_to_batch_takes_every_nth_pixel(case):
    rows, columns = case.pick((2, 3), (1, 1), (3, 1))
    x = case.array([case.pick(5, 1, 2, 0) for _ in range(4)], special=True)
    pads = [(1, (-1 - x.shape[2]) % rows), (0, -x.shape[3] % columns)]
    padded = np.pad(x, [(0, 0), (0, 0), *pads])
    phases = [padded[..., i::rows, j::columns] for i, j in np.ndindex(rows, columns)]
    spread = np.concatenate(phases)
    assert_equal(case.run(pixel_shuffle.space_to_batch, x, (rows, columns), pads), spread)
    assert_equal(case.run(pixel_shuffle.batch_to_space, spread, (rows, columns), pads), x)


@for_all(cpu=1)
def test_channel_shuffle_interleaves_groups(case):
    groups, members = case.pick(2, 3, 1), case.pick(3, 1, 0)
    x = case.array((case.pick(3, 0), groups * members, *case.shape()[:2]), special=True)
    order = [group * members + k for k in range(members) for group in range(groups)]
    assert_equal(case.run(pixel_shuffle.channel_shuffle, x, groups), x[:, order])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jn.reshape(x, (4, -1)), jn.ShapeError, r"cannot reshape \(2, 3\)"),
        (lambda x: jn.reshape(x, (-1, -1)), jn.ShapeError, "one -1"),
        (lambda x: jn.reshape(x, (2.0, 3)), jn.ArgumentError, "must be an integer"),
        (lambda x: jn.squeeze(x, 0), jn.ShapeError, "only axes of one element"),
        (lambda x: jn.transpose(x, (0, 0)), jn.ArgumentError, "one axis twice"),
        (lambda x: jn.transpose(x, (0,)), jn.ShapeError, "all 2 axes"),
        (lambda x: jn.flip(x, 2), jn.AxisError, "axis 2 is out of range"),
        (lambda x: jn.broadcast_to(x, (2, 1)), jn.ShapeError, "cannot broadcast"),
        (lambda x: jn.concatenate([x, x.T]), jn.ShapeError, "cannot join"),
        (lambda x: jn.concatenate([]), jn.ArgumentError, "at least one"),
        (lambda x: jn.stack([x, x[:1]]), jn.ShapeError, "unequal shapes"),
        (lambda x: jn.split(x, 2, axis=1), jn.ShapeError, "2 equal pieces"),
        (lambda x: jn.pad(x, 1, "mirror"), jn.ArgumentError, "'mirror'"),
        (lambda x: jn.pad(x, [(1, 1)] * 3), jn.ArgumentError, "2 pairs"),
        (lambda x: jn.pad(x[:0], 1, "edge"), jn.ShapeError, "no elements"),
        (lambda x: jn.tile(x, -1), jn.ShapeError, "negative"),
        (lambda x: jn.pixel_shuffle(x.reshape(1, 6, 1, 1), 2), jn.ShapeError, "multiple of"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(np.zeros((2, 3), np.float32))
