"""Reductions of a generator over `jl.range` or of an array, and the tracing of a recurrence."""

from __future__ import annotations

import builtins
import copy
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from numpy.typing import DTypeLike

from jitnet.compiler.ir.dtypes import BOOL, INT32, INT64, as_dtype, is_float, is_integer, part_type
from jitnet.compiler.ir.expr import (
    ZERO,
    Carry,
    Const,
    Expr,
    const,
    serials,
)
from jitnet.compiler.ir.primitives import identity
from jitnet.compiler.normalize.builder import freshen
from jitnet.compiler.normalize.folds import compared
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import substitute
from jitnet.errors import ArgumentError, ShapeError
from jitnet.lang.broadcasting import broadcast_index, broadcast_shapes
from jitnet.lang.complexes import Complex, PlanarComplex
from jitnet.lang.promotion import Type, promote
from jitnet.lang.scalars import INDEX, Scalar, as_index, as_scalar
from jitnet.lang.states import flatten_state, next_leaves
from jitnet.lang.tracing import current, trace_error, user_line
from jitnet.lang.values import Value, as_value, compute
from jitnet.utils import pytree

_NOT_A_LOOP = (
    "jl.range runs only in a generator that is passed to jl.sum, jl.max or another reduction, "
    "not in a `for` statement, a list or builtin sum(). Use jl.fold to carry a value, or "
    "Python's range to unroll"
)
_MAX_UNROLLED = 256  # terms
_Term: TypeAlias = tuple[tuple[Expr, ...], Scalar]
"""A term of a reduction, after the variables of the ranges around it."""


@dataclass
class _Reduction:
    """A reduction whose generator is running. Each range is entered once, symbolically."""

    over: list[Expr] = field(default_factory=list)
    terms: list[_Term] = field(default_factory=list)
    broken: bool = False


class range:
    """Like Python's, but symbolic: its bounds may be sizes, outer indices or elements."""

    def __init__(self, start: Any, stop: Any = None, step: int = 1) -> None:
        start, stop = (0, start) if stop is None else (start, stop)
        self._start, self._step = as_index(start, "a bound"), int(step)
        if not self._step:
            raise ArgumentError("the step of jl.range must not be zero")
        span = mul(sub(as_index(stop, "a bound"), self._start), 1 if step > 0 else -1)
        stride = const(abs(self._step))
        self._extent = index.floordiv(add(span, stride, -1), stride)
        if self._extent.is_size and not current().guards.decide(index.at_least(self._extent, 1)):
            self._extent = ZERO

    def __iter__(self) -> Iterator[Scalar]:
        if not current().reductions:
            raise trace_error(_NOT_A_LOOP)
        reduction: _Reduction = current().reductions[-1]
        var, before = index.variable(self._extent), len(reduction.terms)
        reduction.over.append(var)
        try:
            yield Scalar(add(self._start, mul(var, self._step)), INDEX)
        except GeneratorExit:
            reduction.broken = True
            raise
        if len(reduction.terms) == before or reduction.over[-1] is not var:
            raise trace_error(_NOT_A_LOOP)
        reduction.over.pop()


def _terms(generator: Iterable[Any]) -> list[_Term]:
    return _real_terms(_generated(generator))


def _real_terms(found: Iterable[tuple[tuple[Expr, ...], Any]]) -> list[_Term]:
    return [own for over, term in found for own in _unrolled(over, as_scalar(term))]


def _generated(generator: Iterable[Any]) -> list[tuple[tuple[Expr, ...], Any]]:
    """Run `generator` symbolically, and collect its terms. An array stands for its elements."""
    if isinstance(generator, PlanarComplex):
        generator = _elements(Complex.of(generator).map(as_value))
    elif hasattr(generator, "shape"):
        generator = _elements(as_value(generator))
    if not isinstance(generator, Iterable):
        raise trace_error("a reduction takes a generator, as in jl.sum(x[k] for k in jl.range(n))")
    stack, reduction = current().reductions, _Reduction()
    stack.append(reduction)
    try:
        for term in generator:
            reduction.terms.append((tuple(reduction.over), term))
    finally:
        stack.pop()
    if reduction.broken or reduction.over:
        raise trace_error(_NOT_A_LOOP)
    return reduction.terms


def _elements(x: Value | Complex, *position: Scalar) -> Iterator[Any]:
    if len(position) == x.ndim:
        yield x[position]
    else:
        for i in range(x.shape[len(position)]):
            yield from _elements(x, *position, i)


def _unrolled(over: tuple[Expr, ...], term: Scalar, most: int = _MAX_UNROLLED) -> Iterator[_Term]:
    """`term` at each value of its innermost ranges, if those index an array in registers."""
    length = build.extent(over[-1]) if over and over[-1] in current().unrolled else None
    if not (isinstance(length, Const) and 0 < length.value <= most):
        yield over, term
        return
    steps = [_at(term, over[-1], const(n)) for n in builtins.range(length.value)]
    columns = (_unrolled(over[:-1], step, most // length.value) for step in steps)
    yield from (own for row in zip(*columns, strict=True) for own in row)


def _at(term: Scalar, var: Expr, value: Expr) -> Scalar:
    """A copy of `term`, with `value` in place of `var`."""
    new = copy.copy(term)
    if var in term._expr.free.union(term._unwrapped.free if term._unwrapped else ()):
        [new._expr] = substitute([term._expr], {var: value})
        new._unwrapped = term._unwrapped and substitute([term._unwrapped], {var: value})[0]
    return new


def _combined(op: str, terms: list[tuple[tuple[Expr, ...], Expr]], type: Type) -> Scalar:
    parts = [build.reduce(op, over, body) for over, body in terms]
    parts = parts or [const(identity(op, type.arithmetic), type.arithmetic)]
    # As `and` and `or`, conditions on indices can become masks.
    joining = {"minimum": "and", "maximum": "or"}.get(op, op) if type.dtype == BOOL else op
    return Scalar(build.combine(joining, parts), type)


def _reduced(op: str, terms: list[_Term], common: Type) -> Scalar:
    """Reduce the terms in the type `common`. Small integers follow the rules of `operate`."""
    is_small = is_integer(common.dtype) and common.dtype.itemsize < 8
    if not (is_small and builtins.all(is_integer(term.dtype) for _, term in terms)):
        return _combined(op, [(over, term._to(common)) for over, term in terms], common)
    parts = [build.reduce(op, over, term._in_index()) for over, term in terms]
    if op in ("maximum", "minimum") or not parts:  # an empty range gives the small type's limit
        parts.append(const(identity(op, common.dtype), INT64))
    unwrapped = build.combine(op, parts)
    if builtins.any(term._is_widened for _, term in terms):
        return Scalar(unwrapped, common)
    wrapped = _combined(op, [(over, term._to(common)) for over, term in terms], common)
    is_exact = op in ("maximum", "minimum") and not builtins.any(x._unwrapped for _, x in terms)
    return wrapped if is_exact else Scalar(wrapped._expr, common, unwrapped)


def _accumulated(op: str, terms: list[_Term], dtype: DTypeLike | None) -> Scalar:
    common = promote([term._type for _, term in terms] or [INDEX]).dtype
    if dtype is not None:
        common = as_dtype(dtype)
    elif not is_float(common) and common.itemsize < 4:
        common = INT32
    if common == BOOL:
        op = "maximum" if op == "add" else "minimum"
    if dtype is None:
        return _reduced(op, terms, Type(common))
    return _combined(op, [(over, term._to(Type(common))) for over, term in terms], Type(common))


def sum(terms: Iterable[Any], dtype: DTypeLike | None = None) -> Scalar:
    """The sum, accumulated in `dtype`, or by default in at least float32 or int32."""
    found = _generated(terms)
    if not builtins.any(isinstance(term, PlanarComplex | complex) for _, term in found):
        return _accumulated("add", _real_terms(found), dtype)
    numbers = [(over, Complex.of(term)) for over, term in found]
    parts = [(over, z.real) for over, z in numbers], [(over, z.imag) for over, z in numbers]
    part = None if dtype is None else part_type(dtype) or dtype
    return Complex(*(_accumulated("add", _real_terms(x), part) for x in parts))  # type: ignore[return-value]


def prod(terms: Iterable[Any], dtype: DTypeLike | None = None) -> Scalar:
    """The product, accumulated as `sum` is."""
    return _accumulated("mul", _terms(terms), dtype)


def _matmul(a: Value, b: Value) -> Value | Scalar:
    """`a @ b` by numpy's rules for shapes, in the type of `jl.sum`. Two vectors give a scalar."""
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-2:][0]:
        raise ShapeError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}{user_line()}")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2:-1], b.shape[1:][-1:]

    def element(*index: Scalar) -> Scalar:
        outer, own = index[: len(batch)], index[len(batch) :]
        left, right = (broadcast_index(outer, x.shape[:-2], batch) for x in (a, b))
        row, column = own[: len(rows)], own[len(rows) :]
        terms = range(a.shape[-1])
        return sum(a[(*left, *row, k)] * b[(*right, k, *column)] for k in terms)

    return compute(shape, element) if (shape := (*batch, *rows, *columns)) else element()


Value._matmul = _matmul


def _typed(generator: Iterable[Any]) -> tuple[list[_Term], Type]:
    terms = _terms(generator)
    return terms, Type(promote([term._type for _, term in terms] or [as_scalar(0.0)._type]).dtype)


def max(terms: Iterable[Any]) -> Scalar:
    """The greatest term; NaN if any is, and the type's least value if there are none."""
    return _reduced("maximum", *_typed(terms))


def min(terms: Iterable[Any]) -> Scalar:
    """The least term; NaN if any is, and the type's greatest value if there are none."""
    return _reduced("minimum", *_typed(terms))


def logsumexp(terms: Iterable[Any]) -> Scalar:
    """`log(sum(exp(term)))`, without overflow."""
    found = [(over, term * 1.0) for over, term in _terms(terms)]
    common = Type(promote([term._type for _, term in found] or [as_scalar(0.0)._type]).dtype)
    peak = _reduced("maximum", found, common)._expr
    is_finite = build.apply("lt", build.apply("abs", peak), const(math.inf, peak.dtype))
    shift = build.apply("where", is_finite, peak, const(0, peak.dtype))  # inf - inf would be NaN
    shift, exps = build.apply("stop_gradient", shift), []
    for over, term in found:
        fresh, [own] = freshen(over, term._to(common))
        exps.append(((*fresh,), build.apply("exp", build.apply("sub", own, shift))))
    total = build.apply("log", _combined("add", exps, common)._expr)
    return Scalar(build.apply("add", shift, total), common)


def any(terms: Iterable[Any]) -> Scalar:
    """Whether some term is true."""
    return _accumulated("add", _terms(terms), BOOL)


def all(terms: Iterable[Any]) -> Scalar:
    """Whether every term is true."""
    return _accumulated("mul", _terms(terms), BOOL)


def argmax(terms: Iterable[Any]) -> Scalar:
    """The position of the first greatest term, or first NaN, counted in the order generated."""
    return _position("maximum", terms)


def argmin(terms: Iterable[Any]) -> Scalar:
    """The position of the first least term, or first NaN, counted in the order generated."""
    return _position("minimum", terms)


def _position(op: str, generator: Iterable[Any]) -> Scalar:
    scalars, common = _typed(generator)
    if is_integer(common.dtype) and builtins.any(term._is_widened for _, term in scalars):
        common = Type(INT64)
    terms = [(over, term._to(common)) for over, term in scalars]
    if not terms or builtins.any(build.extent(var) is ZERO for var in terms[0][0]):
        raise ShapeError(f"an empty range has no position of its {op}{user_line()}")
    over = terms[0][0]
    lengths = [build.extent(var) for var in over]
    is_ragged = builtins.any(length.free & {*over} for length in lengths)
    if is_ragged or builtins.any(other != over for other, _ in terms):
        raise trace_error(
            "jl.argmax and jl.argmin count positions in a rectangle of ranges, listed first"
        )
    best = _combined(op, terms, common)._expr
    first = mul(index.ravel(over), len(terms))
    last = sub(mul(*lengths, len(terms)), 1)
    candidates = []
    for number, (_, term) in enumerate(terms):
        found = build.apply("or", compared("eq", term, best), build.apply("ne", term, term))
        candidates.append((over, build.apply("where", found, add(first, number), last)))
    # The clamp changes nothing, but shows the compiler that the position is in range.
    position = build.apply("minimum", _combined("minimum", candidates, Type(INT64))._expr, last)
    return Scalar(build.apply("maximum", position, ZERO), INDEX)


def trace_recurrence(
    init: Any, step: Callable[[Any], Any]
) -> tuple[list[Scalar], list[Expr], list[Expr]]:
    """Trace `step` until the carry types reach a fixpoint. Returns (states, initial, updates).

    A state takes the common type of its initial and next values, so `0` can start a float. One that
    starts as an index or a Python integer may be used as an index, so it is carried in int64 even
    when combined with integers of 8 or 16 bits.
    """

    def carrier(first: Scalar, type: Type) -> Type:
        is_small = is_integer(type.dtype) and type.dtype.itemsize < 4
        return Type(INT64) if is_small and (first._type == INDEX or first._is_widened) else type

    leaves, structure = flatten_state(init)
    initial = [as_scalar(leaf) for leaf in leaves]
    types = [x._type for x in initial]
    while True:
        carriers = list(map(carrier, initial, types))
        pairs = zip(carriers, types, strict=True)
        states = [Scalar(Carry(next(serials), c.arithmetic), t) for c, t in pairs]
        results = next_leaves(step(pytree.unflatten(structure, states)), structure, len(states))
        updates = [as_scalar(result) for result in results]
        promoted = [promote([t, x._type]) for t, x in zip(types, updates, strict=True)]
        if promoted == types:
            promoted = [Type(t.dtype) if is_float(t.dtype) else t for t in types]
        if promoted == types:
            first = list(map(Scalar._to, initial, carriers))
            return states, first, list(map(Scalar._to, updates, carriers))
        types = promoted
