"""Gathers and scatters agree with numpy's."""

import numpy as np
import pytest
from devices import on_each_device
from properties import assert_close, assert_equal, exact, for_all

import jitnet as jn
from jitnet.kernels import indexing

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")

UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@for_all(cpu=6)
def test_take(case):
    x = case.array(empty=False, special=True)
    axis = case.pick(*range(x.ndim), None)
    indices = case.indices(case.shape()[:2], x.size if axis is None else x.shape[axis])
    assert_equal(case.run(indexing.take, x, indices, axis), np.take(x, indices, axis))


@for_all()
def test_take_along_axis_broadcasts(case):
    x = case.array(least_rank=1, empty=False, special=True)
    axis, shape = case.axis(x), [case.pick(size, 1) for size in x.shape]
    shape[axis] = case.pick(4, 0, 1)
    indices = case.indices(shape, x.shape[axis])
    actual = case.run(indexing.take_along_axis, x, indices, axis)
    assert_equal(actual, np.take_along_axis(x, indices, axis))


def _points(case, rows, sizes):
    return np.stack([case.indices(rows, size) for size in sizes], -1)


@for_all()
def test_gather_nd(case):
    x = case.array(least_rank=2, empty=False, special=True)
    batch = case.pick(1, 0)
    rows = (*x.shape[:batch], case.pick(4, 0, 1))
    points = _points(case, rows, x.shape[batch : case.integer(batch + 1, x.ndim)])
    expected = x[*np.indices(rows)[:batch], *np.moveaxis(points, -1, 0)]
    assert_equal(case.run(indexing.gather_nd, x, points, batch), expected)


def _applied(x, index, updates, combine):
    """`updates` applied one at a time, in row-major order."""
    result = exact(x).copy()
    for point in np.ndindex(index[0].shape):
        at, update = tuple(part[point] for part in index), exact(updates)[point]
        result[at] = update if combine == "set" else UFUNCS[combine](result[at], update)
    return result


@pytest.mark.parametrize("combine", ["set", *UFUNCS])
@for_all(cpu=2, reference=12)
def test_scatters_apply_repeated_indices_in_order(case, combine):
    x = case.array(dtypes=("float32", "int64", "float64"), least_rank=1, empty=False, special=True)
    axis = case.axis(x)
    indices = case.indices([case.pick(size, 1) for size in x.shape], x.shape[axis])
    updates, index = (
        case.array(indices.shape, [x.dtype], special=True),
        list(np.indices(indices.shape)),
    )
    index[axis] = indices
    actual = case.run(indexing.scatter, x, axis, indices, updates, combine)
    assert_close(actual, _applied(x, index, updates, combine), x.dtype)

    depth = case.integer(1, x.ndim)
    points = _points(case, (case.pick(7, 0),), x.shape[:depth])
    updates = case.array((len(points), *x.shape[depth:]), [x.dtype], special=True)
    actual = case.run(indexing.scatter_nd, x, points, updates, combine)
    assert_close(actual, _applied(x, list(points.T), updates, combine), x.dtype)


@for_all(cpu=2)
def test_segment_sum_leaves_out_negative_segments(case):
    x, count = case.array(dtypes=("float32", "int64", "float64"), special=True), case.pick(3, 1, 0)
    segments = np.asarray(case.random.integers(-1, count, x.shape[: case.integer(0, x.ndim)]))
    expected = np.zeros((count + 1, *x.shape[segments.ndim :]), exact(x).dtype)
    np.add.at(expected, segments, x)
    assert_close(case.run(indexing.segment_sum, x, segments, count), expected[:-1], x.dtype, 30)


@for_all(cpu=1)
def test_nothing_is_gathered_from_or_scattered_to_an_empty_tensor(case):
    x = case.array((case.pick(3, 1), 0, *case.shape()[:1]), special=True)
    rows, none = case.indices([2], len(x)), np.zeros(x.shape, int)
    assert_equal(case.run(indexing.take, x, rows, 0), x[rows])
    assert_equal(case.run(indexing.gather_nd, x, rows[:, None]), x[rows])
    assert_equal(case.run(indexing.gather, x, 1, none), x)
    assert_equal(case.run(indexing.scatter, x, 1, none, x), x)


@for_all(cpu=1)
def test_each_entry_is_reversed_or_overwritten_by_its_own_number(case):
    x = case.array(least_rank=2, special=True)
    batch, steps, *rest = x.shape
    update = case.array((batch, case.integer(0, steps), *rest), [x.dtype], special=True)
    numbers = case.random.integers(0, steps - update.shape[1] + 1, batch)
    reversed_, overwritten = x.copy(), x.copy()
    for n, number in enumerate(numbers):
        reversed_[n, :number] = x[n, :number][::-1]
        overwritten[n, number : number + update.shape[1]] = update[n]
    assert_equal(case.run(indexing.reverse_sequence, x, numbers), reversed_)
    assert_equal(case.run(indexing.overwrite, x, update, numbers, 1), overwritten)


@for_all(cpu=3)
def test_one_hot(case):
    classes = case.pick(5, 1)
    indices = case.indices(case.shape(), classes)
    axis = case.integer(-indices.ndim - 1, indices.ndim)
    expected = np.moveaxis(np.eye(classes, dtype=np.int64)[indices], -1, axis)
    assert_equal(case.run(indexing.one_hot, indices, classes, axis), expected)


@on_each_device
@pytest.mark.parametrize("index", [3, -4, 2**40])
def test_an_index_out_of_range_raises(device, index):
    x = jn.tensor([1.0, 2.0, 3.0], device=device)
    with pytest.raises(jn.BoundsError):
        jn.take(x, [0, index]).numpy()
    with pytest.raises(jn.BoundsError):
        jn.scatter(x, 0, [0, index], 1.0).numpy()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jn.take(x, [0.5]), jn.DTypeError, "must be integers"),
        (lambda x: jn.gather(x, 0, [0]), jn.ShapeError, "need the 2 axes"),
        (lambda x: jn.gather_nd(x, [[0, 0, 0]]), jn.ShapeError, "cannot index"),
        (lambda x: jn.scatter_nd(x, [[0]], [1.0, 2.0]), jn.ShapeError, "cannot broadcast"),
        (lambda x: jn.scatter_nd(x, [[0]], 1.0, "sum"), jn.ArgumentError, "'sum'"),
        (lambda x: jn.topk(x, 4), jn.ArgumentError, "but it is 4"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(np.zeros((2, 3), np.float32))
