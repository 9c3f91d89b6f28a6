"""Converters for nodes with data-dependent output shapes."""

from __future__ import annotations

import jitnet.lang as jl
from jitnet.graph.ops.operands import single_or
from jitnet.graph.ops.registry import converts
from jitnet.kernels import dynamic_shapes
from jitnet.kernels.movement import concatenate, split, transpose
from jitnet.lang import Value


@converts("NonZero", since=9)
def non_zero(x: Value) -> Value:
    return transpose(dynamic_shapes.argwhere(x))


@converts("Compress", since=9)
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    return dynamic_shapes.compress(condition, x, axis)


@converts("Unique", since=11)
def unique(
    x: Value, *, axis: int | None = None, sorted: int = 1, outputs: int = 4
) -> tuple[Value, ...]:
    return dynamic_shapes.unique_all(x, axis, sorted=bool(sorted))[:outputs]


@converts("NonMaxSuppression", since=10, center_point_box=(0, 1))
def non_max_suppression(
    boxes: Value,
    scores: Value,
    max_per_class: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    if center_point_box:
        centres, sizes = split(boxes, 2, axis=-1)
        boxes = concatenate([centres - sizes / 2, centres + sizes / 2], axis=-1)
    thresholds = single_or(iou_threshold, 0), single_or(score_threshold, -jl.inf)
    most = single_or(max_per_class, 0)
    return dynamic_shapes.non_max_suppression(boxes, scores, *thresholds, most)
