"""Pooling over boxes, against numpy one cell at a time."""

import itertools

import numpy as np
import pytest
from properties import FLOATS, assert_close, assert_equal, exact, for_all

import jitnet as jn
from jitnet.errors import BoundsError, ShapeError
from jitnet.kernels.roi_pooling import roi_align, roi_pool
from jitnet.testing import check_gradients


def scene(case, special):
    """Images, boxes that may be inverted or lie outside, their samples, and a grid of cells."""
    x = case.array((2, case.pick(3, 0), case.pick(7, 1), case.pick(9, 2)), FLOATS, special)
    count = case.pick(5, 1, 0)
    boxes = (case.random.integers(-24, 100, (count, 4)) / 4).astype(x.dtype)
    return x, boxes, case.random.integers(0, 2, count), (case.pick(2, 1), case.pick(4, 1))


def readings(start, width, ratio, length):
    """A row of weights for each reading along one side of a cell."""
    count = ratio or max(int(np.ceil(width)), 0)
    coords = start + (np.arange(count) + 0.5) * width / max(count, 1)
    tents = np.maximum(1 - abs(np.clip(coords, 0, length - 1)[:, None] - np.arange(length)), 0)
    return tents * ((coords >= -1) & (coords <= length))[:, None]


@for_all(cpu=1, reference=12)
def test_roi_align(case):
    x, boxes, samples, cells = scene(case, special=False)
    ratio, aligned = case.pick(0, 2, 1), case.pick(True, False)
    expected = np.zeros((len(boxes), x.shape[1], *cells))
    for box, *cell in np.ndindex(len(boxes), *cells):
        start, stop = (exact(boxes[box]) / 2 - aligned / 2).reshape(2, 2)[:, ::-1]
        width = (stop - start if aligned else np.maximum(stop - start, 1)) / cells
        rows, columns = map(readings, start + cell * width, width, [ratio] * 2, x.shape[2:])
        values = rows @ exact(x[samples[box]]) @ columns.T
        expected[box, :, *cell] = values.mean((1, 2)) if values.size else 0
    actual = case.run(roi_align, x, boxes, samples, cells, 0.5, ratio, aligned)
    assert_close(actual, expected, x.dtype, scale=10)


@for_all(cpu=1, reference=12)
def test_roi_pool(case):
    x, boxes, samples, cells = scene(case, special=True)
    expected = np.zeros((len(boxes), x.shape[1], *cells), x.dtype)
    for box, *cell in np.ndindex(len(boxes), *cells):
        scaled = exact(boxes[box]) / 2
        start, last = (np.sign(scaled) * np.floor(abs(scaled) + 0.5)).reshape(2, 2)[:, ::-1]
        width = np.maximum(last - start + 1, 1) / cells
        ends = np.floor(cell * width), np.ceil(np.add(cell, 1) * width)
        spans = np.maximum(start + ends, 0).astype(int).T
        if (part := x[samples[box], :, *itertools.starmap(slice, spans)]).size:
            expected[box, :, *cell] = part.max((1, 2))
    assert_equal(case.run(roi_pool, x, boxes, samples, cells, 0.5), expected)


def test_nan_reaches_only_the_boxes_that_read_it():
    x = np.ones((1, 1, 4, 8), "float32")
    x[0, 0, 1, 1] = np.nan
    boxes = np.float32([[0, 0, 3, 3], [4, 0, 8, 4], [-9, 0, -5, 4]])
    assert_equal(
        jn.op(roi_align)(x, boxes, np.zeros(3, int), 1),
        np.float32([[[[np.nan]]], [[[1]]], [[[0]]]]),
    )


def test_a_vast_box_costs_no_more_than_the_image():
    x = np.ones((1, 1, 4, 8), "float32")
    boxes = np.float32([[-5e5, -5e5, 5e5, 5e5], [0, 0, 1e30, 1e30], [0, 0, np.inf, np.inf]])
    y = jn.op(roi_align)(x, boxes, np.zeros(3, int), 1).numpy().ravel()
    np.testing.assert_allclose(y[:2], [6 * 10 / 1e12, 0], rtol=0.3)


@pytest.mark.parametrize("op", [roi_align, roi_pool])
def test_gradients_reach_the_image(op):
    x = jn.tensor(np.random.default_rng(0).normal(size=(2, 2, 4, 5)), device="reference")
    boxes, samples = np.array([[0.3, 0.2, 3.4, 2.9], [1.1, -1, 6, 3.3]]), np.array([1, 0])
    check_gradients(
        jn.op(lambda x: op(x, jn.lang.constant(boxes), jn.lang.constant(samples), 2)), x
    )


@pytest.mark.parametrize("op", [roi_align, roi_pool])
def test_mistakes_are_named(op):
    x, boxes = jn.ones((2, 1, 3, 3), device="reference"), np.float32([[0, 0, 2, 2]])
    with pytest.raises(BoundsError):
        jn.op(op)(x, boxes, np.array([2]), 1).numpy()
    with pytest.raises(ShapeError, match=r"boxes \(count, 4\)"):
        jn.op(op)(x, boxes, np.array([0, 1]), 1)
