"""Finds the compact form of a constant: the *leaves* that are stored, and the formula that decodes.

    w[n, k] = (f32(p[n, k // 2] >> k % 2 * 4 & 15) - 8) * s[n, k // 32]
    ->  leaves: the 4-bit code `p[...] >> ... & 15` for each k, and `s` for each 32 of them

The leaves are the subexpressions that take the fewest bits in all. They are repacked in one
layout, so the kernel does not depend on how a file arranged its bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from jitnet.compiler.ir.dtypes import INT32, as_dtype, bit_width, is_integer
from jitnet.compiler.ir.expr import ONE, TRUE, Apply, Const, Expr, Load, Var, const, variables, walk
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite, substitute, substitute_where
from jitnet.compiler.symbolic.shape_env import estimate
from jitnet.compiler.symbolic.value_ranges import may_wrap, value_range

Place: TypeAlias = Callable[[Sequence[Expr], Expr, Sequence[Expr]], Expr]
"""Stores a value over some axes, and returns the load of it at a position."""

WORD_BITS = 32
_WORTH_DECODING = 1.1  # the ratio of sizes from which more leaves are better than one


class Leaf(NamedTuple):
    """A stored subexpression, with its number of distinct elements and the bits of each."""

    value: Expr
    elements: int
    bits: int


def period(expr: Expr, var: Var) -> int:
    """The length of the aligned runs of `var` over which `expr` is constant, or 0 for all."""
    return _periods(expr)[expr].get(var, 0) if var in expr.free else 0


def _periods(root: Expr) -> dict[Expr, dict[Expr, int]]:
    """The `period` of each expression under `root`, along each of its variables."""
    found: dict[Expr, dict[Expr, int]] = {}
    for expr in walk([root], lambda x: x.args if x.free else ()):
        runs = found[expr] = {expr: 1} if isinstance(expr, Var) else {}
        for arg in expr.args if expr.free else ():
            for var, run in found[arg].items():
                runs[var] = math.gcd(run, runs.get(var, 0))
        match expr:
            case Apply("index_div", (value, Const(value=length))):
                for var in variables(value):
                    is_dense = polynomials.stride(value, var) is ONE
                    if is_dense and index.is_multiple(sub(value, var), length):
                        runs[var] = length
    return found


def bits_for(value: Expr) -> int:
    """The power of two of bits that tells the values of an integer apart."""
    low, high = value_range(value)
    return 1 << (max((high - low).bit_length(), 1) - 1).bit_length()


def leaves(root: Expr, loops: Sequence[Var]) -> set[Leaf]:
    """The cheapest leaves. They may skip repeats along `loops`, and pack bits along the last."""
    best, periods = dict[Expr, set[Leaf]](), _periods(root)

    def parts(expr: Expr) -> Sequence[Expr]:
        return [x for x in expr.args if x.reads]

    for expr in walk([root], parts):
        runs = ((var, periods[expr][var] if var in loops else 1) for var in variables(expr))
        elements = math.prod(-(-estimate(var.extent) // run) for var, run in runs)
        bits = bits_for(expr) if is_integer(expr.dtype) else bit_width(expr.dtype)
        whole = {Leaf(expr, elements, bits if periods[expr].get(loops[-1]) == 1 else max(bits, 8))}
        inner = set[Leaf]().union(*(best[part] for part in parts(expr)))
        can_split = inner and (not isinstance(expr, Load) or expr.mask is TRUE)
        best[expr] = inner if can_split and _WORTH_DECODING * size(inner) < size(whole) else whole
    return best[root]


def size(stored: set[Leaf]) -> int:
    """The bits that some leaves take."""
    return sum(leaf.elements * leaf.bits for leaf in stored)


def decoder(root: Expr, loops: Sequence[Var], column: Var, place: Place) -> Expr:
    """`root`, reading its leaves from where `place` stores them, if they vary with `column`."""
    done: dict[Expr, Expr] = {}
    for value, _, bits in sorted(leaves(root, loops), key=lambda leaf: leaf.value.order):
        if column not in value.free:
            done[value] = _widened(value)
        elif is_integer(value.dtype) and bits < min(8 * value.dtype.itemsize, WORD_BITS):
            done[value] = _code(value, loops, bits, place)
        else:
            done[value] = _widened(_without_repeats(value, loops, place))
    # Narrow integers compute in int32, so that all vectors have the same number of registers.
    return _narrowed(rewrite([root], _in_32_bits, enter=lambda x: x.reads, done=done)[0], root)


def _widened(value: Expr) -> Expr:
    is_narrow = is_integer(value.dtype) and value.dtype.itemsize < INT32.itemsize
    return build.cast(value, INT32) if is_narrow else value


def _narrowed(value: Expr, like: Expr) -> Expr:
    return build.cast(value, like.dtype)


def _in_32_bits(old: Expr, args: list[Expr]) -> Expr:
    if isinstance(old, Apply) and old.op == "cast" and not is_integer(old.dtype):
        return build.cast(args[0], old.dtype)
    if isinstance(old, Apply) and is_integer(old.dtype) and not may_wrap(old):
        if old.op == "cast":
            return build.cast(args[0], _widened(old).dtype)
        return build.apply(old.op, *map(_widened, args))
    return _widened(rebuild(old, [*map(_narrowed, args, old.args)]))


def _without_repeats(value: Expr, loops: Sequence[Var], place: Place) -> Expr:
    runs = {var: period(value, var) for var in loops if var in value.free}
    axes = {var: index.variable(index.ceildiv(var.extent, run)) for var, run in runs.items()}
    [stored] = substitute([value], {var: mul(axes[var], run) for var, run in runs.items()})
    position = [index.floordiv(var, const(run)) for var, run in runs.items()]
    return place([*axes.values()], stored, position)


def _code(value: Expr, loops: Sequence[Var], bits: int, place: Place) -> Expr:
    """A small integer, stored as its distance from its least value."""
    low = value_range(value)[0]
    dtype = _widened(value).dtype
    code = build.cast(build.apply("sub", _widened(value), const(low, dtype)), INT32)
    if bits < 8:
        stored = bit_fields(code, loops, bits, 1, place)
    else:
        stored = _without_repeats(build.cast(code, as_dtype(f"uint{bits}")), loops, place)
    return build.apply("add", build.cast(stored, dtype), const(low, dtype))


def bit_fields(value: Expr, loops: Sequence[Var], bits: int, lanes: int, place: Place) -> Expr:
    """Stores consecutive values along the last of `loops` in one word, and extracts one again.

    `value` is an int32 of `lanes` equal parts, each an unsigned number of `bits` bits.
    """
    *outer, last = loops
    lane_bits = WORD_BITS // lanes
    count = lane_bits // bits
    word, fields = index.variable(index.ceildiv(last.extent, count)), []
    for field in range(count):
        at = add(mul(word, count), field)
        element = substitute_where(value, {last: at}, build.inside([at], [last.extent]))
        fields.append(build.apply("shl", element, const(field * bits, INT32)))
    outer = [var for var in outer if var in value.free]
    position = [*outer, index.floordiv(last, const(count))]
    stored = place([*outer, word], build.combine("or", fields), position)
    shift = build.cast(mul(index.mod(last, const(count)), bits), INT32)
    mask = sum((1 << bits) - 1 << lane * lane_bits for lane in range(lanes))
    return build.apply("and", build.apply("shr", stored, shift), const(mask, INT32))
