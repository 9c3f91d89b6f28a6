"""The expression IR: the scalar value of one tensor element, as an immutable DAG.

Expressions are hash-consed, so equal ones are the same object and compare with `is`. The classes
only hold data: construct them through `symbolic.build` and `symbolic.index`, which simplify.
"""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeAlias

from jitnet.compiler.ir.dtypes import BOOL, INT64, DType, is_float
from jitnet.utils import locks

serials = itertools.count(1 << 20)
"""Serial numbers for variables and nodes. Only their order matters, so cache keys do not depend on
what was traced before. Lower numbers are reserved for alpha-renamed kernels."""

_INTERNED: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
_READS = operator.attrgetter("reads")


class _HashConsed(type):
    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        found = _INTERNED.get(key)
        if found is None:
            with locks.INTERN:
                found = _INTERNED.setdefault(key, super().__call__(*fields))
        return found


class Source(Protocol):
    """What a `Load` reads: a graph node, or a kernel's buffer."""

    @property
    def dtype(self) -> DType: ...

    @property
    def serial(self) -> int: ...

    @property
    def constant(self) -> bool: ...

    @property
    def is_reduced_range(self) -> bool: ...


class Expr(metaclass=_HashConsed):
    """A typed scalar."""

    dtype: DType
    args: tuple[Expr, ...]
    free: frozenset[Expr]
    """The free variables and carries, which an enclosing loop must bind."""
    reads: bool
    """Whether the value depends on data, and not on indices and sizes alone."""
    order: tuple[Any, ...]
    """A sort key that is the same in every process."""
    weight: int
    """Its size as a tree, with each shared part repeated. A proof about it may take that long."""

    def _derive(
        self, dtype: DType, args: tuple[Expr, ...], *label: Any, reads: bool = False
    ) -> None:
        free: frozenset[Expr] = frozenset()
        weight = 1
        for arg in args:
            reads, weight = reads or arg.reads, weight + arg.weight
            if not arg.free <= free:
                free = free | arg.free if free else arg.free
        order = (*label, *[arg.order for arg in args])
        vars(self).update(
            dtype=dtype, args=args, free=free, reads=reads, order=order, weight=weight
        )

    @property
    def is_size(self) -> bool:
        """Whether this depends only on symbolic dimensions, so that the host can evaluate it."""
        return not (self.reads or self.free)


@dataclass(frozen=True, eq=False)
class Const(Expr):
    """A number. A float is held as its hex string, so -0.0 differs from 0.0 and NaN equals NaN."""

    literal: int | str
    dtype: DType

    def __post_init__(self) -> None:
        self._derive(self.dtype, (), 0, self.dtype.char, self.literal)

    @property
    def value(self) -> Any:
        """The Python number."""
        return float.fromhex(self.literal) if isinstance(self.literal, str) else self.literal


@dataclass(frozen=True, eq=False)
class Estimate(Const):
    """The value that cost models take for a number that is unknown."""


@dataclass(frozen=True, eq=False)
class Symbol(Expr):
    """A symbolic dimension: an integer of at least `low`, supplied at each call of a plan."""

    number: int
    low: int

    def __post_init__(self) -> None:
        self._derive(INT64, (), 1, self.number, self.low)


@dataclass(frozen=True, eq=False)
class HintedSymbol(Symbol):
    """A symbol for which the user has chosen the value that cost models take."""

    hint: int


@dataclass(frozen=True, eq=False)
class RuntimeSize(Symbol):
    """A size that an earlier kernel computes. The host plans memory and tasks for its `bound`."""

    bound: Expr
    hint: Expr
    """Its value in cost models."""

    def __post_init__(self) -> None:
        self._derive(INT64, (), 1, -1 - self.number, self.low)


@dataclass(frozen=True, eq=False)
class Var(Expr):
    """An induction variable over `range(extent)`."""

    serial: int
    extent: Expr

    def __post_init__(self) -> None:
        self._derive(INT64, (self.extent,), 2, self.serial)
        vars(self)["free"] = self.free | {self}


Monomial: TypeAlias = tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Poly(Expr):
    """A polynomial with integer coefficients: the normal form of indices and sizes."""

    terms: tuple[tuple[Monomial, int], ...]

    def __post_init__(self) -> None:
        atoms = tuple({atom: None for monomial, _ in self.terms for atom in monomial})
        shape = tuple((k, *map(atoms.index, monomial)) for monomial, k in self.terms)
        self._derive(INT64, atoms, 3, shape)


_SORTS_AS = {"index_div": "q", "index_mod": "r"}  # divisions come after clamps and conditions


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """The primitive `PRIMITIVES[op]`, applied to `args`."""

    op: str
    args: tuple[Expr, ...]
    dtype: DType

    def __post_init__(self) -> None:
        self._derive(self.dtype, self.args, 4, _SORTS_AS.get(self.op, self.op), self.dtype.char)


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """A predicated load: `source[index]` where `mask` holds, and zero elsewhere.

    The mask alone keeps the index in range, so a load is safe to hoist or evaluate speculatively.
    """

    source: Source
    index: tuple[Expr, ...]
    mask: Expr

    def __post_init__(self) -> None:
        args = (*self.index, self.mask)
        self._derive(self.source.dtype, args, 5, self.source.serial, reads=True)


@dataclass(frozen=True, eq=False)
class Reduce(Expr):
    """`body` over all values of `over`, combined by add, mul, maximum or minimum."""

    op: str
    over: tuple[Var, ...]
    body: Expr

    def __post_init__(self) -> None:
        self._derive(self.body.dtype, (*self.over, self.body), 6, self.op, reads=True)
        vars(self)["free"] = self.free.difference(self.over)


@dataclass(frozen=True, eq=False)
class Carry(Expr):
    """A loop-carried scalar of a fold or scan. Passes also use one as a placeholder."""

    serial: int
    dtype: DType

    def __post_init__(self) -> None:
        self._derive(self.dtype, (), 7, self.serial, reads=True)
        vars(self)["free"] = frozenset({self})


@dataclass(frozen=True, eq=False)
class Fold(Expr):
    """A serial loop over `counter`. `states` start as `initial`, and are updated to `yields`."""

    counter: Var
    states: tuple[Carry, ...]
    initial: tuple[Expr, ...]
    yields: tuple[Expr, ...]

    def __post_init__(self) -> None:
        assert self.counter.extent is not UNKNOWN_LENGTH or isinstance(self, While)
        self._derive(BOOL, (self.counter, *self.initial, *self.yields), 8, reads=True)
        vars(self)["free"] = self.free.difference(self.states, [self.counter])

    def with_state(self, state: Carry, initial: Expr, update: Expr) -> Self:
        """The loop with one more state."""
        parts = (*self.states, state), (*self.initial, initial), (*self.yields, update)
        return type(self)(self.counter, *parts)


@dataclass(frozen=True, eq=False)
class While(Fold):
    """A fold that ends once its first state is false. No step changes any state from then on.

    No step reads the counter. Its extent is `UNKNOWN_LENGTH`, or else the longest run's length.
    """

    @property
    def is_bounded(self) -> bool:
        """Whether it equals the plain fold over its counter."""
        return self.counter.extent is not UNKNOWN_LENGTH


@dataclass(frozen=True, eq=False)
class FoldResult(Expr):
    """One of a fold's final states."""

    fold: Fold
    position: int

    def __post_init__(self) -> None:
        self._derive(self.fold.states[self.position].dtype, (self.fold,), 9, self.position)


@dataclass(frozen=True, eq=False)
class Assert(Expr):
    """`value`, with a run-time bounds check: where `holds` is false, IndexError(`message`)."""

    holds: Expr
    value: Expr
    message: str

    def __post_init__(self) -> None:
        self._derive(self.value.dtype, (self.holds, self.value), 10, self.message, reads=True)


def const(value: float, dtype: DType = INT64) -> Const:
    """A constant that `dtype` can hold exactly."""
    return _const(float(value).hex() if is_float(dtype) else int(value), dtype)


_const = functools.lru_cache(1 << 12)(Const)  # keeps the common ones from being freed


ZERO: Expr = const(0)
ONE: Expr = const(1)
FALSE: Expr = const(False, BOOL)
TRUE: Expr = const(True, BOOL)
UNKNOWN_LENGTH: Expr = Estimate(64, INT64)


def walk(
    roots: Iterable[Expr], parts: Callable[[Expr], Iterable[Expr]] = lambda expr: expr.args
) -> Iterator[Expr]:
    """Yield each expression under `roots` once, in post-order by `parts`, without recursion."""
    seen: set[Expr] = set()
    stack: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(roots))]
    while stack:
        expr, pending = stack[-1]
        for part in pending:
            if part not in seen:
                seen.add(part)
                stack.append((part, iter(parts(part))))
                break
        else:
            stack.pop()
            if expr is not None:
                yield expr


def walk_data(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Like `walk`, over only what depends on data: all loads, inner loops and bounds checks."""
    return walk(filter(_READS, roots), lambda expr: filter(_READS, expr.args))


def loads(*roots: Expr) -> list[Load]:
    """The loads under `roots`."""
    return [expr for expr in walk_data(roots) if isinstance(expr, Load)]


def variables(expr: Expr) -> list[Var]:
    """The free variables of `expr`, oldest first."""
    return sorted((v for v in expr.free if isinstance(v, Var)), key=lambda v: v.serial)
