"""RoI pooling and RoI align: pooling over boxes, each divided into a fixed grid of cells.

`boxes` holds rows of (left, top, right, bottom), which `spatial_scale` converts to pixels of `x`.
`samples` holds the batch index of each box.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import jitnet.lang as jl
from jitnet.errors import ArgumentError, DTypeError, ShapeError
from jitnet.kernels.grid_sampling import Taps, taps_around, weighted_taps
from jitnet.kernels.movement import stack
from jitnet.kernels.reductions import amax
from jitnet.kernels.utils.precision import widened
from jitnet.kernels.utils.windows import PerAxis, per_axis
from jitnet.lang import Scalar, Value

Steps: TypeAlias = Callable[[int, Scalar, Scalar], Iterable[Scalar]]
"""Maps (axis, box, cell) to the cell's reduction domain along rows (axis 0) or columns (1)."""


@jl.define
def roi_align(
    x: Value,
    boxes: Value,
    samples: Value,
    output_size: PerAxis,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
    mode: str = "avg",
) -> Value:
    """The mean of each cell over `sampling_ratio` bilinear samples a side (if 0, one per pixel).

    If `aligned`, the centre of pixel i is at i + 0.5. The mode "max" follows ONNX: it takes the
    greatest weighted term of any sample, not the greatest sample.
    """
    if mode not in ("avg", "max"):
        raise ArgumentError(f"mode must be 'avg' or 'max', not {mode!r}")
    cells, images = _cells(x, boxes, samples, output_size), _checked(samples, x)
    source, corners = widened(x), widened(boxes) * spatial_scale - (0.5 if aligned else 0)

    def side(axis: int, box: Scalar, cell: Scalar) -> _Side:
        start, stop = corners[box, 1 - axis], corners[box, 3 - axis]
        width = (stop - start if aligned else jl.maximum(stop - start, 1)) / cells[axis]
        count = sampling_ratio if sampling_ratio > 0 else jl.maximum(jl.ceil(width), 0)
        return _Side(start + cell * width, width, count, x.shape[2 + axis])

    steps: Steps = (
        (lambda *_: jl.range(sampling_ratio))
        if sampling_ratio > 0
        else _ranges(lambda *at: side(*at).span(), boxes, cells)
    )

    def process(box: Scalar, c: Scalar, i: Scalar, j: Scalar) -> Scalar:
        rows, columns = side(0, box, i), side(1, box, j)

        def sample(row: Scalar, column: Scalar) -> Scalar:
            terms = weighted_taps(source, images[box], c, [rows.taps(row), columns.taps(column)])
            merged = functools.reduce(jl.maximum if mode == "max" else operator.add, terms)
            return jl.where(rows.is_inside(row) & columns.is_inside(column), merged, 0)

        grid = (sample(row, column) for row in steps(0, box, i) for column in steps(1, box, j))
        count = rows.count * columns.count
        pooled: Scalar = jl.max(grid) if mode == "max" else jl.sum(grid) / count
        return jl.where(count == 0, 0, pooled)

    return jl.compute((boxes.shape[0], x.shape[1], *cells), process, x.dtype)


@dataclass(frozen=True)
class _Side:
    """One side of a cell, with `count` sampling points on it, on an axis of `length` pixels."""

    start: Scalar
    width: Scalar
    count: Scalar | int
    length: int

    def span(self) -> tuple[Scalar, Scalar]:
        """The first point to sample and their number. One point stands for all that are far out."""
        outside = (-1 - self.start) / self.width * self.count - 2
        first = jl.floor(jl.maximum(jl.minimum(outside, self.count - 1), 0))
        return first, jl.minimum(self.count - first, 2 * self.length + 8)  # at most two a pixel

    def coord(self, step: Scalar) -> Scalar:
        return self.start + (step + 0.5) * (self.width / self.count)

    def is_inside(self, step: Scalar) -> Scalar:
        """Points up to one pixel beyond the outermost centres count as inside."""
        return ~((self.coord(step) < -1) | (self.coord(step) > self.length))

    def taps(self, step: Scalar) -> Taps:
        taps = taps_around(jl.clip(self.coord(step), 0, self.length - 1))
        return [(jl.minimum(i, self.length - 1), weight) for i, weight in taps]


@jl.define
def roi_pool(
    x: Value, boxes: Value, samples: Value, output_size: PerAxis, spatial_scale: float = 1.0
) -> Value:
    """The maximum of each cell, expanded to whole pixels. A cell outside the image gives 0."""
    cells, images = _cells(x, boxes, samples, output_size), _checked(samples, x)
    scaled = widened(boxes) * spatial_scale
    corners = jl.trunc(scaled + jl.copysign(0.5, scaled))  # ties round away from zero

    def span(axis: int, box: Scalar, cell: Scalar) -> tuple[Scalar, Scalar]:
        start, last = corners[box, 1 - axis], corners[box, 3 - axis]
        width = jl.maximum(last - start + 1, 1) / cells[axis]
        ends = jl.floor(cell * width), jl.ceil((cell + 1) * width)
        first, stop = (jl.clip(start + end, 0, x.shape[2 + axis]) for end in ends)
        return first, stop - first

    pixels = _ranges(span, boxes, cells)

    def process(box: Scalar, c: Scalar, i: Scalar, j: Scalar) -> Scalar:
        greatest = jl.max(
            jl.load(x, (images[box], c, row, column))
            for row in pixels(0, box, i)
            for column in pixels(1, box, j)
        )
        return jl.where((span(0, box, i)[1] > 0) & (span(1, box, j)[1] > 0), greatest, 0)

    return jl.compute((boxes.shape[0], x.shape[1], *cells), process, x.dtype)


def _ranges(span: Callable[..., tuple[Scalar, Scalar]], boxes: Value, cells: list[int]) -> Steps:
    """The reduction ranges whose start and length `span(axis, box, cell)` gives.

    The longest length is read back first, so that the gradient loops over that, not the image.
    """

    def table(axis: int, part: int) -> Value:
        shape = boxes.shape[0], cells[axis]
        return jl.compute(shape, lambda box, cell: span(axis, box, cell)[part], "int64")

    starts, lengths = ([table(axis, part) for axis in (0, 1)] for part in (0, 1))
    longest = jl.known(jl.maximum(stack([amax(own) for own in lengths]), 0))

    def steps(axis: int, box: Scalar, cell: Scalar) -> Iterator[Scalar]:
        for step in jl.range(jl.clip(lengths[axis][box, cell], 0, longest[axis])):
            yield starts[axis][box, cell] + step

    return steps


def _cells(x: Value, boxes: Value, samples: Value, output_size: PerAxis) -> list[int]:
    """Check the shapes, and return the number of cells along each axis."""
    if x.ndim != 4 or samples.ndim != 1 or boxes.shape != (samples.size, 4):
        raise ShapeError(
            "expected images (batch, channels, height, width), boxes (count, 4) and their "
            f"samples (count,), but got {x.shape}, {boxes.shape} and {samples.shape}"
        )
    return per_axis("output_size", output_size, 2, least=1)


def _checked(samples: Value, x: Value) -> Value:
    """`samples`, through a load that bounds-checks them against the batch."""
    if not jl.is_integer(samples.dtype):
        raise DTypeError(f"the samples of boxes must be integers, not {samples.dtype}")
    images = jl.compute(x.shape[0], lambda n: n)
    return jl.compute(samples.shape, lambda box: images[samples[box]])
