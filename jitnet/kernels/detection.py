"""Object detection ops: crop-and-resize and non-maximum suppression."""

from __future__ import annotations

import functools
import operator

import jitnet.lang as jl
from jitnet.errors import ArgumentError, ShapeError
from jitnet.kernels.dynamic_shapes import non_max_suppression
from jitnet.kernels.grid_sampling import taps_around, weighted_taps
from jitnet.kernels.movement import expand_dims
from jitnet.kernels.utils.precision import element, float_type, widened
from jitnet.kernels.utils.windows import PerAxis, per_axis
from jitnet.lang import Operand, Scalar, Value


@jl.define
def crop_and_resize(
    x: Value,
    boxes: Value,
    samples: Value,
    size: PerAxis,
    mode: str = "bilinear",
    fill_value: Operand = 0,
) -> Value:
    """Crop each box from the image `x[samples[box]]` and resize it to `size`.

    A box is (top, left, bottom, right), where 0 is the first pixel's centre and 1 the last one's.
    `mode` is "bilinear" or "nearest". Points outside the image give `fill_value`.
    """
    if mode not in ("bilinear", "nearest"):
        raise ArgumentError(f"mode must be 'bilinear' or 'nearest', not {mode!r}")
    if x.ndim != 4 or samples.ndim != 1 or boxes.shape != (samples.size, 4):
        raise ShapeError(
            "crop_and_resize takes images (batch, channels, height, width), boxes (count, 4) and "
            f"their samples (count,), but got {x.shape}, {boxes.shape} and {samples.shape}"
        )
    cells, source, corners = per_axis("size", size, 2, least=1), widened(x), widened(boxes)
    images = jl.compute(x.shape[0], lambda n: n)  # indexing this bounds-checks `samples`

    def coordinate(box: Scalar, axis: int, cell: Scalar) -> Scalar:
        step, steps = (cell, cells[axis] - 1) if cells[axis] > 1 else (1, 2)
        start, end, last = corners[box, axis], corners[box, axis + 2], x.shape[2 + axis] - 1
        between = jl.where(step == steps, end, start + (end - start) * step / steps)
        return jl.cast(between * last, corners.dtype)

    def process(box: Scalar, c: Scalar, i: Scalar, j: Scalar) -> Scalar:
        row, column = coordinate(box, 0, i), coordinate(box, 1, j)
        inside = (row >= 0) & (row <= x.shape[2] - 1) & (column >= 0) & (column <= x.shape[3] - 1)
        taps = [
            taps_around(at) if mode == "bilinear" else taps_around(jl.floor(at + 0.5), "nearest")
            for at in (row, column)
        ]
        value = functools.reduce(operator.add, weighted_taps(source, images[samples[box]], c, taps))
        return jl.where(inside, value, element(fill_value, source.dtype))

    return jl.compute((samples.size, x.shape[1], *cells), process, float_type(x.dtype))


@jl.define
def nms(
    boxes: Value,
    scores: Value,
    iou_threshold: Operand,
    score_threshold: Operand = -jl.inf,
    max_count: int | None = None,
) -> Value:
    """Non-maximum suppression: the indices of the boxes kept, in descending order of score.

    A box is two opposite corners. It is dropped if its IoU with a kept box of higher score exceeds
    `iou_threshold`, or if its score is not above `score_threshold`.
    """
    if scores.ndim != 1 or boxes.shape != (scores.size, 4):
        raise ShapeError(
            f"nms takes boxes (count, 4) and scores (count,), not {boxes.shape} and {scores.shape}"
        )
    batch = expand_dims(boxes, 0), expand_dims(widened(scores), (0, 1))
    kept = non_max_suppression(*batch, iou_threshold, score_threshold, max_count)
    return jl.compute(kept.shape[0], lambda row: kept[row, 2])
