"""Converts weights that are bit fields to floats, without the GPU's slow conversion instruction."""

from __future__ import annotations

from typing import NamedTuple

from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.analysis.loops import trip_count
from jitnet.compiler.analysis.quantized import as_affine
from jitnet.compiler.ir.dtypes import FLOAT32, INT32, DType, is_half
from jitnet.compiler.ir.expr import TRUE, Apply, Const, Expr, const
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import rebuild, substitute
from jitnet.compiler.symbolic.value_ranges import contains, value_range

_MISSING = 2.0**22  # the unit of subnormals is 2**-149, and the greatest power of two 2**127
_HALF_WORD = 16
_ZERO_POINTS = {"float16": (-1024, 1024), "bfloat16": (-128, 128)}  # exact, with a field's bias


class _Field(NamedTuple):
    """The integer `(word >> shift & mask) + low`."""

    word: Expr
    shift: int
    mask: int
    low: int


class FieldPair(NamedTuple):
    """The weights `(field - zero) * scale`, for the field at `shift` in each half of `word`."""

    word: Expr
    shift: int
    mask: int
    zero: Expr
    scale: Expr


def _as_field(code: Expr) -> _Field | None:
    match code:
        case Apply("add", (field, Const(value=low))):
            pass
        case field:
            low = 0
    match field:
        case Apply("and", (Apply("shr", (word, Const(value=shift))), Const(value=mask))):
            pass
        case Apply("and", (word, Const(value=mask))):
            shift = 0
        case _:
            return None
    is_small = 0 < mask < 1 << 7 and 0 <= shift < 32 and abs(low) < 1 << 7
    return _Field(word, shift, mask, low) if field.dtype == INT32 and is_small else None


def without_conversion(old: Expr, args: list[Expr]) -> Expr:
    """Converts a bit field to float32 in two instructions: masked, it is a subnormal number, and an
    FMA scales that exactly. The factor that is still missing joins the block's scale."""
    match new := rebuild(old, args):
        case Apply("cast", (code,), dtype) if dtype == FLOAT32 and (field := _as_field(code)):
            word, shift, mask, low = field
        case _:
            return new
    half, place = divmod(shift, _HALF_WORD)
    word = build.apply("shr", word, const(_HALF_WORD, INT32)) if half else word
    bits = build.apply("and", word, const(mask << place, INT32))
    gain, offset = const(2.0 ** (127 - place), FLOAT32), const(low / _MISSING, FLOAT32)
    small = build.apply("fma", build.apply("bitcast", bits, dtype=FLOAT32), gain, offset)
    return build.apply("mul", small, const(_MISSING, FLOAT32))


def unrounded(weight: Expr) -> Expr:
    """`weight` before its rounding to 16 bits."""
    match build.unwidened(weight):
        case Apply("cast", (wide,), dtype) if is_half(dtype) and wide.dtype == FLOAT32:
            return wide
    return weight


def field_pairs(gemm: Contraction, dtype: DType) -> list[FieldPair] | None:
    """Pairs the fields in the two halves of B's words, if arithmetic in the 16-bit `dtype` decodes
    both at once. K must be the runs, fields and words that `pack_leaves` makes."""
    _, fields, words = gemm.k
    affine, count = as_affine(unrounded(gemm.b), [fields, words]), trip_count([fields])
    if not (affine and affine.mask is TRUE and len(affine.scales) == 1):
        return None
    scale = build.unwidened(affine.scales[0])
    if scale.dtype != dtype or words in scale.free | affine.zero.free:
        return None
    found = []
    for number in range(count):
        code, zero, own = substitute([affine.code, affine.zero, scale], {fields: const(number)})
        if not (field := _as_field(code)) or field.mask not in (1, 3, 15):
            return None
        zero = build.apply("sub", zero, const(field.low, INT32))
        is_exact = contains(_ZERO_POINTS[dtype.name], value_range(zero))
        if field.shift % field.mask.bit_length() or not is_exact:
            return None
        found.append(FieldPair(field.word, field.shift, field.mask, build.cast(zero, FLOAT32), own))
    lower, upper = found[: count // 2], found[count // 2 :]
    return lower if upper == [x._replace(shift=x.shift + _HALF_WORD) for x in lower] else None
