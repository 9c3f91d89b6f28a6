"""Crops and non-maximum suppression against plain loops."""

import numpy as np
import pytest
from properties import assert_close, assert_equal, float_type, for_all

import jitnet as jn


def cropped(image, box, size, mode, fill):
    for axis, cells in enumerate(size):
        last, ends = image.shape[axis + 1] - 1, box[axis::2]
        coords = last * (np.linspace(*ends, cells) if cells > 1 else ends.mean(keepdims=True))
        inside = (coords >= 0) & (coords <= last)
        coords = np.floor(coords + 0.5) if mode == "nearest" else coords
        weights = np.maximum(1 - abs(coords[:, None] - np.arange(last + 1)), 0)
        weights[~inside] = np.nan
        image = np.moveaxis(np.tensordot(weights, image, (1, axis + 1)), 0, axis + 1)
    return np.nan_to_num(image, nan=fill)


@for_all(cpu=1, reference=12)
def test_crop_and_resize(case):
    x = case.array((2, 3, case.pick(5, 1), 7), ("float32", "uint8", "float64"))
    count, size, mode = (
        case.pick(4, 1, 0),
        case.pick((3, 5), (1, 2)),
        case.pick("bilinear", "nearest"),
    )
    boxes = case.random.uniform(-0.2, 1.2, (count, 4)).astype(float_type(x))
    samples = case.random.integers(0, 2, count)
    expected = [cropped(x[n], box, size, mode, 7) for n, box in zip(samples, boxes, strict=True)]
    actual = jn.crop_and_resize(case.tensor(x), boxes, samples, size, mode, 7)
    assert_close(actual, np.reshape(expected, (count, 3, *size)), float_type(x), scale=10)


def test_a_box_to_the_edges_never_overshoots_them():
    starts = np.random.default_rng(0).random((200, 2), np.float32)
    x, boxes = jn.ones((1, 1, 9, 11), device="reference"), np.hstack([starts, np.ones_like(starts)])
    np.testing.assert_allclose(jn.crop_and_resize(x, boxes, [0] * 200, 7), 1, 1e-6)


def overlap(a, b):
    both = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    return both / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - both)


@for_all(cpu=1, reference=8)
def test_nms(case):
    count, least, most = case.pick(19, 0, 1), case.pick(-np.inf, 0.0), case.pick(None, 2, 0)
    corners = case.random.random((count, 2))
    boxes = np.hstack([corners, corners + case.random.uniform(0.2, 1, (count, 2))])
    scores, kept = case.array([count], ["float32"], special=True), []
    for box in np.argsort(-scores, stable=True):
        if scores[box] > least and all(overlap(boxes[box], boxes[k]) <= 0.3 for k in kept):
            kept.append(box)
    assert_equal(jn.nms(case.tensor(boxes), scores, 0.3, least, most), np.int64(kept[:most]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, b: jn.crop_and_resize(x, b, [1], 2), jn.BoundsError, "out of range"),
        (lambda x, b: jn.crop_and_resize(x, b, [0, 0], 2), jn.ShapeError, "their samples"),
        (lambda x, b: jn.crop_and_resize(x, b, [0], 2, "cubic"), jn.ArgumentError, "'cubic'"),
        (lambda x, b: jn.nms(b, [1.0, 2.0], 0.5), jn.ShapeError, r"scores \(count,\)"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(jn.ones((1, 1, 3, 3), device="reference"), [[0.0, 0, 1, 1]])
