"""The graph IR: the tensors of a traced program, and the ops that produce them.

A node is created after all that it reads, so sorting by `serial` is a topological sort.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias, TypeVar

from jitnet.compiler.ir.dtypes import INT8, Array, DType
from jitnet.compiler.ir.expr import Carry, Const, Expr, Load, loads, serials

N = TypeVar("N", bound="Node")
Shape: TypeAlias = tuple[Expr, ...]
Precision: TypeAlias = Literal["float16", "bfloat16", "tf32"] | None
"""The type that the float32 operands of a contraction may be rounded to."""


@dataclass(frozen=True)
class Origin:
    """Source information: the op call that created a node."""

    op: str
    label: str | None = None
    """The ONNX node's name. It appears in messages, but never in cache keys or generated source."""
    precision: Precision = None

    def backward(self) -> Origin:
        """The origin of its gradient, which gets bfloat16's range and so needs no loss scaling."""
        precision = "bfloat16" if self.precision == "float16" else self.precision
        return Origin(f"{self.op}_grad", self.label, precision)

    def __str__(self) -> str:
        return self.op if self.label is None else f"{self.op} (node {self.label!r})"


@dataclass(frozen=True, eq=False)
class Scope:
    """A region: the body of one loop. Its nodes run once for each value of `counter`."""

    counter: Expr
    exact: bool
    """Whether the counter is sure to take every value of its range, with no early exit."""
    parent: Scope | None


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A tensor that a program takes or computes."""

    shape: Shape
    dtype: DType
    origin: Origin | None = field(default=None, kw_only=True)
    scope: Scope | None = field(default=None, kw_only=True)
    serial: int = field(default_factory=serials.__next__, init=False)

    @property
    def constant(self) -> bool:
        """Whether the elements are known now, and never change."""
        return isinstance(self, Constant)

    @cached_property
    def is_reduced_range(self) -> bool:
        """Whether this is an int8 constant within ±64, as from a quantizer's `reduce_range`."""
        if not (isinstance(self, Constant) and self.dtype == INT8):
            return False
        return bool(self.array.min(initial=0) >= -64 and self.array.max(initial=0) <= 64)

    @cached_property
    def sources(self) -> tuple[Node, ...]:
        """The nodes that this one reads."""
        return tuple(dict.fromkeys(self._sources()))

    def _sources(self) -> Iterable[Node]:
        return ()

    def __repr__(self) -> str:
        return f"{type(self).__name__}#{self.serial}"


def source_of(load: Load) -> Node:
    """The node that `load` reads."""
    assert isinstance(load.source, Node)
    return load.source


def _read_by(*exprs: Expr) -> Iterator[Node]:
    return map(source_of, loads(*exprs))


@dataclass(frozen=True, eq=False, repr=False)
class Input(Node):
    """An operand, in row-major order."""


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Node):
    """An array that never changes, so it may be folded and packed."""

    array: Array


@dataclass(frozen=True, eq=False, repr=False)
class Compute(Node):
    """The tensor `out[axes] = body`. An axis of length one is the constant zero, not a `Var`."""

    axes: tuple[Expr, ...]
    body: Expr

    def _sources(self) -> Iterable[Node]:
        return _read_by(self.body)


@dataclass(frozen=True, eq=False, repr=False)
class Scatter(Node):
    """`base`, with `value` combined into `index` at each point of `domain`, in row-major order.

    The domain may be ragged: an extent may depend on data, and on the variables before it.
    """

    base: Node
    domain: tuple[Expr, ...]
    index: tuple[Expr, ...]
    value: Expr
    mask: Expr
    combine: str | None
    """The primitive that combines the old and new values; None overwrites."""

    def _sources(self) -> Iterable[Node]:
        return self.base, *_read_by(*self.domain, *self.index, self.value, self.mask)


@dataclass(frozen=True, eq=False, repr=False)
class Sort(Node):
    """A stable argsort of int64 `keys` along their last axis."""

    keys: Node

    def _sources(self) -> Iterable[Node]:
        return (self.keys,)


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Node):
    """A recurrence along one axis, from `initial` by `yields`. `GetResult` reads each state."""

    axes: tuple[Expr, ...]
    axis: int
    states: tuple[Carry, ...]
    initial: tuple[Expr, ...]
    yields: tuple[Expr, ...]

    def _sources(self) -> Iterable[Node]:
        return _read_by(*self.initial, *self.yields)


@dataclass(frozen=True, eq=False, repr=False)
class LoopCarried(Node):
    """A loop-carried tensor, as the body sees it at the start of an iteration."""


@dataclass(frozen=True, eq=False, repr=False)
class Temporary(Node):
    """A buffer that a pass adds. A loop that writes it first does not keep it across iterations."""


@dataclass(frozen=True, eq=False, repr=False)
class Loop(Node):
    """Runs the nodes of `body` up to `count` times. `GetResult` reads each final state."""

    body: Scope
    count: Expr | Node
    """A size, or a node that holds one int64."""
    carried: tuple[Node, ...]
    initial: tuple[Node, ...]
    yields: tuple[Node, ...]
    condition: Node | None
    """One int64. The loop exits after an iteration that sets it to zero."""

    def _sources(self) -> Iterable[Node]:
        controls = [node for node in (self.count, self.condition) if isinstance(node, Node)]
        return *controls, *self.carried, *self.initial, *self.yields


@dataclass(frozen=True, eq=False, repr=False)
class SumLoop(Loop):
    """A loop of independent iterations. Each state starts as zero, and adds one of `terms`."""

    terms: tuple[Node, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Cond(Node):
    """Runs the first of two branches if `predicate` holds, else the second. Read by `GetResult`."""

    predicate: Node
    """One bool."""
    branches: tuple[Scope, ...]
    yields: tuple[tuple[Node, ...], ...]
    """The results of each branch. They agree in shape and type, and may be outer nodes."""
    is_fallback: bool = False
    """Whether the first branch is for rare inputs."""

    def _sources(self) -> Iterable[Node]:
        return self.predicate, *self.yields[0], *self.yields[1]


@dataclass(frozen=True, eq=False, repr=False)
class GetResult(Node):
    """One result of a multi-result node, like XLA's get-tuple-element."""

    producer: Node
    position: int

    def _sources(self) -> Iterable[Node]:
        return (self.producer,)


@dataclass(frozen=True, eq=False, repr=False)
class ScanOutput(Node):
    """The value of `element`, a node of a loop's body, in each iteration, stacked on axis 0."""

    producer: Loop
    element: Node

    def _sources(self) -> Iterable[Node]:
        return self.producer, self.element


@dataclass(frozen=True, eq=False, repr=False)
class CustomVJP(Node):
    """The identity on `outputs`, with `rule` as their VJP. `GetResult` reads each output."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    rule: Callable[..., Sequence[Node | None]]
    """Maps (output cotangents, outputs, inputs, scope) to the input cotangents."""

    def _sources(self) -> Iterable[Node]:
        return *self.inputs, *self.outputs


def ancestors(roots: Iterable[Node], enter: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """`roots` and all they read, in topological order. Skips sources where `enter` is false."""
    pending = list(roots)
    seen = set(pending)
    while pending:
        node = pending.pop()
        fresh = [source for source in node.sources if source not in seen] if enter(node) else []
        seen.update(fresh)
        pending += fresh
    return sorted(seen, key=lambda node: node.serial)


def clone_node(
    node: N,
    expr: Callable[[Expr], Expr],
    source: Callable[[Node], Node],
    scope: Callable[[Scope], Scope],
) -> N:
    """Copy `node`, mapping each of its expressions, sources and scopes."""

    def mapped(part: Any) -> Any:
        match part:
            case Expr():
                return expr(part)
            case Node():
                return source(part)
            case Scope():
                return scope(part)
            case tuple():
                return tuple(map(mapped, part))
        return part

    return replace(node, **{f.name: mapped(getattr(node, f.name)) for f in fields(node) if f.init})


def static_shape(shape: Shape) -> tuple[int, ...] | None:
    """`shape` as integers, unless part of it is symbolic."""
    sizes = tuple(size.value for size in shape if isinstance(size, Const))
    return sizes if len(sizes) == len(shape) else None
