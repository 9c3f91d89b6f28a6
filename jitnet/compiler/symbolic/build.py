"""The IR builder: constructors that fold constants and simplify, always bit-exactly."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from jitnet.compiler.ir.dtypes import (
    BOOL,
    FLOAT32,
    INT16,
    INT32,
    INT64,
    DType,
    is_float,
    is_half,
    is_integer,
    limits,
)
from jitnet.compiler.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Apply,
    Assert,
    Const,
    Expr,
    Load,
    Reduce,
    Source,
    Var,
    While,
    const,
)
from jitnet.compiler.ir.graph import Constant, Node
from jitnet.compiler.ir.primitives import PRIMITIVES, calculate, identity
from jitnet.compiler.symbolic import index, intervals, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, sub

_MOST_TERMS = 32


def apply(op: str, *args: Expr, dtype: DType | None = None) -> Expr:
    """Apply the primitive `op` to `args`. Only the two casts need `dtype`."""
    if dtype is None:
        dtype = BOOL if PRIMITIVES[op].predicate else args[-1].dtype
    if op in EXPANSIONS and not any(arg.reads for arg in args):  # no gradient can pass
        return EXPANSIONS[op](*args)
    if all(isinstance(arg, Const) for arg in args):
        operands = [np.asarray(arg.value, arg.dtype) for arg in args]  # type: ignore[attr-defined]
        return const(calculate(op, operands, dtype).item(), dtype)
    simpler = _index_operation(op, args) if args[0].dtype == INT64 else None
    return simpler or _simplify(op, args, dtype) or Apply(op, args, dtype)


def combine(op: str, operands: Iterable[Expr]) -> Expr:
    """Join one operand or more by the binary primitive `op`, from left to right."""
    return functools.reduce(functools.partial(apply, op), operands)


def _mul_no_nan(left: Expr, right: Expr) -> Expr:
    zero = const(0, left.dtype)
    return apply("where", apply("ne", left, zero), apply("mul", left, right), zero)


def _sigmoid(x: Expr) -> Expr:
    one = const(1, x.dtype)
    return apply("div", one, apply("add", one, apply("exp", apply("mul", x, const(-1, x.dtype)))))


def _pow(x: Expr, exponent: Expr) -> Expr:
    """Square roots and reciprocals by their instructions, with pow's results at -0 and -inf."""
    if not (
        isinstance(exponent, Const) and is_float(x.dtype) and exponent.value in (0.5, -0.5, -1)
    ):
        return apply("pow", x, exponent)
    one, infinity = const(1, x.dtype), const(np.inf, x.dtype)
    if exponent.value != -1:
        is_lowest = apply("eq", x, apply("neg", infinity))
        x = apply("where", is_lowest, infinity, apply("abs", apply("sqrt", x)))
    return x if exponent.value > 0 else apply("div", one, x)


EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "stop_gradient": lambda x: x,
    "straight_through": lambda value, surrogate: value,
    "mul_no_nan": _mul_no_nan,
    "sigmoid": _sigmoid,
}
"""Primitives that exist only for their derivatives. No pass after autodiff sees them."""

LOWERINGS: dict[str, Callable[..., Expr]] = EXPANSIONS | {"pow": _pow}
"""What canonicalization rewrites, once no derivative depends on the spelling."""


def _is_index(expr: Expr) -> bool:
    """Whether `expr` is too small to wrap, which lets the index algebra treat it as exact."""
    if expr.reads or len(terms := polynomials.terms(expr)) > _MOST_TERMS:
        return False
    return all(
        abs(k) < 2**40 and len(monomial) <= 8 and all(map(_is_bounded, monomial))
        for monomial, k in terms.items()
    )


def _is_bounded(atom: Expr) -> bool:
    return not isinstance(atom, Apply) or atom.is_size or intervals.interval(atom)[1] < np.inf


def _index_operation(op: str, args: tuple[Expr, ...]) -> Expr | None:
    match op, args:
        case "index_div" | "index_mod", (value, divisor):
            return (index.floordiv if op == "index_div" else index.mod)(value, divisor)
        case "nonnegative", (value,):
            return index.at_least(value, 0)
        case _ if not all(map(_is_index, args)):
            return None
        case "neg", (value,):
            return sub(0, value)
        case "abs", (value,) if intervals.nonnegative(value):
            return value
        case "floordiv" | "mod" | "truncdiv" | "fmod", (value, divisor):
            floors = op in ("floordiv", "mod") or intervals.nonnegative(value)
            if floors and divisor.is_size and intervals.nonnegative(sub(divisor, 1)):
                return apply("index_div" if op.endswith("div") else "index_mod", value, divisor)
        case "xor", (value, Const(value=bit)) if 0 < bit < 2**32 and bit.bit_count() == 1:
            is_set = index.mod(index.floordiv(value, const(bit)), const(2))
            return sub(add(value, bit), mul(is_set, 2 * bit))
        case _, (left, right) if op in _INDEX_BINARY:
            return _INDEX_BINARY[op](left, right)
    return None


def equal(left: Expr, right: Expr) -> Expr:
    """The condition that two indices are equal."""
    return all_of([index.at_least(left, right), index.at_least(right, left)])


_INDEX_BINARY: dict[str, Callable[[Expr, Expr], Expr | None]] = {
    "add": lambda a, b: index.recombine(add(a, b)),
    "sub": sub,
    "mul": lambda a, b: product if _is_index(product := mul(a, b)) else None,
    "minimum": index.minimum,
    "maximum": index.maximum,
    "lt": lambda a, b: index.at_least(b, add(a, 1)),
    "le": lambda a, b: index.at_least(b, a),
    "eq": equal,
    "ne": lambda a, b: apply("not", equal(a, b)),
}


def _simplify(op: str, args: tuple[Expr, ...], dtype: DType) -> Expr | None:
    match op, args:
        case "cast" | "bitcast", (value,) if value.dtype == dtype:
            return value
        case "cast", (Apply("cast", (value,), middle),) if _can_hold(middle, value.dtype):
            return cast(value, dtype)
        case "cast", (Apply("cast") as wide,) if is_integer(dtype) and (
            unwidened(wide).dtype == dtype
        ):
            return unwidened(wide)
        case "cast", (Apply("cast", (value,), middle),) if (
            dtype == INT32 and middle.itemsize < 4 and is_within(value, middle)
        ):
            return cast(value, dtype)
        case "cast", (Apply("sub", (Apply("cast", (byte,)), Const(value=zero)), middle),) if (
            (byte.dtype.itemsize, middle, dtype) == (1, INT16, INT32)
            and is_integer(byte.dtype)
            and abs(zero) < 1 << 14
        ):
            return apply("sub", cast(byte, dtype), const(zero, dtype))
        case "cast", (value,) if FLOAT32 not in (value.dtype, dtype):
            if is_half(value.dtype) or is_half(dtype):
                return cast(cast(value, FLOAT32), dtype)
        case "cast", (Apply("cast", (value,)),) if is_half(dtype) and value.dtype == dtype:
            return value
        case "where", (condition, left, right):
            return _simplify_where(condition, left, right)
        case "and", _ if dtype == BOOL:
            return all_of(args)
        case "or", (left, right) if dtype == BOOL:
            if TRUE in args or FALSE in args or left is right:
                return right if left is FALSE or right is TRUE else left
        case "not", (Apply("not", (value,)),):
            return value
        case "not", (Apply("nonnegative", (gap,)),):
            return index.at_least(sub(-1, gap), 0)
        case "mul_no_nan", (Const(), _):
            return _mul_no_nan(*args)
        case ("mul", (Const(value=1), x)) | ("mul" | "div" | "pow", (x, Const(value=1))):
            return x
        case ("add", (Const(value=0), x)) | ("add" | "sub", (x, Const(value=0))):
            return None if is_float(dtype) else x  # adding zero turns -0.0 into 0.0
        case "shl" | "shr", (x, Const(value=0)):
            return x
        case "pow", (x, Const(value=2 | 3 | 4 as power)):
            square = apply("mul", x, x)
            return square if power == 2 else apply("mul", square, x if power == 3 else square)
    return None


def _can_hold(wide: DType, small: DType) -> bool:
    """Whether `wide` is an integer type of under 32 bits with every value of `small`."""
    return {wide.kind, small.kind} <= {"i", "u"} and wide.itemsize < 4 and np.can_cast(small, wide)


def is_within(value: Expr, dtype: DType) -> bool:
    """Whether `value` is a float that is clipped to the range of an integer type, or else NaN."""
    match value:
        case Apply("minimum", (Apply("maximum", (_, Const(value=low))), Const(value=high))):
            least, greatest = limits(dtype)
            is_conversion = is_float(value.dtype) and is_integer(dtype)
            return is_conversion and all(least <= end <= greatest for end in (low, high))
    return False


def _simplify_where(condition: Expr, left: Expr, right: Expr) -> Expr | None:
    if condition is TRUE or left is right:
        return left
    if condition is FALSE:
        return right
    if isinstance(read := unwidened(left), Load) and right is const(0, right.dtype):
        return left if set(conjuncts(condition)) <= set(conjuncts(read.mask)) else None
    return None


def cast(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype == dtype else apply("cast", value, dtype=dtype)


def unwidened(value: Expr) -> Expr:
    """Strip a cast that only widens a low-precision float, or a small integer to int32."""
    match value:
        case Apply("cast", (small,), dtype):
            is_small = dtype == INT32 and is_integer(small.dtype) and small.dtype.itemsize < 4
            return small if is_small or is_half(small.dtype) else value
    return value


def conjuncts(condition: Expr) -> list[Expr]:
    """The conditions that `condition` joins by `and`."""
    parts = []
    while isinstance(condition, Apply) and condition.op == "and":
        condition, last = condition.args
        parts.append(last)
    return [] if condition is TRUE else [condition, *reversed(parts)]


def all_of(conditions: Iterable[Expr]) -> Expr:
    """The conjunction of `conditions`, without the index comparisons that others imply."""
    parts = list({part: None for condition in conditions for part in conjuncts(condition)})
    if FALSE in parts:
        return FALSE
    gaps = {p: p.args[0] for p in parts if isinstance(p, Apply) and p.op == "nonnegative"}
    gaps = {part: gap for part, gap in gaps.items() if not gap.reads}
    for part, gap in gaps.items():
        for other in gaps:
            if other is not part and other in parts and other.free == part.free:
                if intervals.nonnegative(sub(-1, add(gap, gaps[other]))):
                    return FALSE
                if part in parts and intervals.nonnegative(sub(gap, gaps[other])):
                    parts.remove(part)
    parts.sort(key=lambda part: (1,) if part.reads else (0, part.order))
    joined: Expr = parts[0] if parts else TRUE
    for later in parts[1:]:
        joined = Apply("and", (joined, later), BOOL)
    return joined


def inside(position: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """The condition that `position` lies within `shape`."""
    ends = zip(position, shape, strict=True)
    return all_of(
        side
        for i, size in ends
        if not (isinstance(i, Var) and i.extent is size)
        for side in (index.at_least(i, 0), index.at_least(size, add(i, 1)))
    )


def as_index(value: Expr) -> Expr:
    """Cast an integer to int64, and expand sums of data and indices into polynomial form."""
    match value := cast(value, INT64):
        case Apply("add" | "sub" as op, (left, right)):
            if any(isinstance(side, Var) or not side.reads for side in (left, right)):
                return (add if op == "add" else sub)(as_index(left), as_index(right))
    return value


def load(source: Source, position: tuple[Expr, ...], mask: Expr = TRUE) -> Expr:
    """`source[position]` where `mask` holds, and zero elsewhere."""
    if mask is FALSE or (isinstance(source, Node) and ZERO in source.shape):
        return const(0, source.dtype)
    if isinstance(source, Constant) and mask is TRUE:
        numbers = tuple(i.value for i in position if isinstance(i, Const))
        # An index can be out of range here in a loop that never runs.
        if len(numbers) == len(position) and inside(position, source.shape) is TRUE:
            return const(source.array[numbers].item(), source.dtype)
    return Load(source, position, mask)


def reduce(op: str, over: Iterable[Expr], body: Expr) -> Expr:
    """Reduce `body` by `op` over the variables among `over`, merging nested reductions."""
    kept = tuple(var for var in over if isinstance(var, Var))
    neutral = const(identity(op, body.dtype), body.dtype)
    if body is neutral or any(intervals.interval(var.extent)[1] <= 0 for var in kept):
        return neutral
    if isinstance(body, Reduce) and body.op == op and not set(kept) & set(body.over):
        kept, body = kept + body.over, body.body
    return Reduce(op, kept, body) if kept else body


def asserted(holds: Expr, value: Expr, message: str) -> Expr:
    """`value`, with a run-time check that raises IndexError where `holds` is false."""
    return value if holds is TRUE else Assert(holds, value, message)


def started_if(loop: While, condition: Expr) -> While:
    """`loop`, but taking no step where `condition` is false: there it might never end."""
    first = apply("where", condition, loop.initial[0], FALSE)
    return While(loop.counter, loop.states, (first, *loop.initial[1:]), loop.yields)


def extent(axis: Expr) -> Expr:
    """The length of an axis, which is a variable or the constant zero."""
    return axis.extent if isinstance(axis, Var) else ONE
