"""Keeps quantized weights small: a node that decodes constants is inlined, and not folded.

    w[n, k] = f32(q[n, k]) * s[n]; y[n] = add(x[k] * w[n, k] for k)
    ->  y[n] = add(x[k] * (f32(q[n, k]) * s[n]) for k)

A GEMM then prepacks the leaves of that formula (`analysis.encoding`), and a gather decodes only the
rows that it reads.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jitnet.compiler import constants
from jitnet.compiler.analysis import encoding
from jitnet.compiler.analysis.contraction import as_contraction
from jitnet.compiler.analysis.loops import is_costly, subexpressions, trip_count
from jitnet.compiler.ir.dtypes import FLOAT32, INT64, as_dtype, bit_width, is_half, is_integer
from jitnet.compiler.ir.expr import Apply, Assert, Expr, Fold, Load, Reduce, const, variables, walk
from jitnet.compiler.ir.graph import Compute, Constant, source_of, static_shape
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite
from jitnet.compiler.symbolic.shape_env import estimate
from jitnet.compiler.symbolic.value_ranges import decide_comparisons
from jitnet.utils.memory import drop_pages

_MIN_GROWTH = 1.5
_MAX_FORMULA = 256  # expressions
_MAX_TABLE = 256  # entries of a codebook
_MIN_SCALES = 1 << 10  # from which a narrower type for them is worth another kernel
_MIN_REUSE, _MAX_FOLDED = 8, 1 << 20


def as_decoder(node: Compute) -> Expr | None:
    """The simplified body of `node`, if it is a cheap formula of far smaller constants."""
    axes, size = variables(node.body), estimate(*node.shape)
    if node.dtype == INT64 or not axes or not all(source.constant for source in node.sources):
        return None
    if static_shape(node.shape) is None or not OPTIONS.min_encoded <= size == trip_count(axes):
        return None
    if not constants.is_constant(node.body, node.axes):
        return None
    body = decide_comparisons(node.body)
    parts = subexpressions([body])
    if not body.reads or len(parts) > _MAX_FORMULA or not all(map(_is_cheap, parts)):
        return None
    stored = encoding.leaves(body, axes)
    is_smaller = _MIN_GROWTH * encoding.size(stored) <= size * bit_width(node.dtype)
    if is_smaller and any(_is_code(leaf.value, leaf.bits) for leaf in stored):
        return rewrite([body], _with_narrow_scales, enter=lambda expr: expr.reads)[0]
    is_bytes = all(is_integer(x.dtype) and x.dtype.itemsize == 1 for x in (node, *node.sources))
    return body if is_bytes else None  # a folded copy would be kept beside the packed one


def _is_code(value: Expr, bits: int) -> bool:
    return is_half(value.dtype) or (is_integer(value.dtype) and bits <= encoding.WORD_BITS)


def _is_cheap(part: Expr) -> bool:
    if isinstance(part, Load) and any(i.reads for i in part.index):
        return estimate(*source_of(part).shape) <= _MAX_TABLE
    return not (is_costly(part) or isinstance(part, Reduce | Fold | Assert))


def _with_narrow_scales(old: Expr, args: list[Expr]) -> Expr:
    is_scaling = isinstance(old, Apply) and old.op == "mul"
    return rebuild(old, [*map(_in_16_bits, args)] if is_scaling else args)


def _in_16_bits(scale: Expr) -> Expr:
    """Passes float32 scales through 16 bits, where that is exact, so that they are stored so.

    It is for a model that was quantized from bfloat16 by a power of two.
    """
    if not (isinstance(scale, Load) and scale.dtype == FLOAT32):
        return scale
    array, (wide, narrow) = constants.array_of(scale.source), map(as_dtype, ("uint32", "uint16"))
    is_exact = array.size >= _MIN_SCALES and not np.any(array.view(wide).astype(narrow))
    drop_pages(array)
    if not is_exact:
        return scale
    bits, half = build.apply("bitcast", scale, dtype=wide), const(16, wide)
    upper = build.cast(build.cast(build.apply("shr", bits, half), narrow), wide)
    return build.apply("bitcast", build.apply("shl", upper, half), dtype=FLOAT32)


def with_reused_constants_folded(node: Compute) -> Expr:
    """The body of `node`, without formulas that its reduction would decode again and again.

    A depthwise convolution's weights are one. A GEMM's B is left to its schedule.
    """
    body = node.body
    if not (isinstance(body, Reduce) and any(source.constant for source in node.sources)):
        return body
    if not all(var.extent.is_size for var in body.over):
        return body
    nest = [*(var for var in variables(body) if var in node.axes), *body.over]

    def is_reused(expr: Expr) -> bool:
        if not (isinstance(build.unwidened(expr), Apply) and constants.is_constant(expr, nest)):
            return False
        size = trip_count(variables(expr))
        is_small = 1 < size <= min(trip_count(nest) // _MIN_REUSE, _MAX_FOLDED)
        return is_small and not any(isinstance(part, Assert) for part in walk([expr]))

    def parts(expr: Expr) -> Sequence[Expr]:
        return expr.args if isinstance(expr, Apply) and not is_reused(expr) else ()

    reused = [*filter(is_reused, walk([body.body], parts))]
    if not reused or ((gemm := as_contraction(body, node.axes)) and gemm.is_prepacked):
        return body
    return rewrite([body], done={expr: _folded(expr) for expr in reused})[0]


def _folded(expr: Expr) -> Expr:
    axes = tuple(variables(expr))
    array = constants.fold_constant(axes, expr)
    return build.load(Constant(tuple(axis.extent for axis in axes), expr.dtype, array), axes)
