"""The trace in progress: its guards, what it has captured, its effects, and its name scope."""

from __future__ import annotations

import functools
import linecache
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar

from jitnet.compiler.batching import Batch, is_mapped
from jitnet.compiler.ir.dtypes import DType
from jitnet.compiler.ir.expr import TRUE, Expr, const
from jitnet.compiler.ir.graph import Input, Node, Origin, Precision, Scope, ancestors
from jitnet.compiler.symbolic.shape_env import ShapeGuards
from jitnet.compiler.symbolic.shape_eval import ShapeEvaluator
from jitnet.errors import TraceError
from jitnet.utils import locks
from jitnet.utils.identity import IdentityKey

P = ParamSpec("P")
R = TypeVar("R")

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class OpCall(NamedTuple):
    """One call of an op, as export reads it."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    result: Any


class HostCall(NamedTuple):
    """A host callback in the middle of a run, which maps the values `sent` to `received`."""

    function: Callable[..., Any]
    sent: list[Node]
    received: list[Node]


class Outside(Protocol):
    """The record of the Python state that a user's function reads. See `jitnet.eager.guards`."""

    is_muted: bool
    """Whether the code that runs is no part of the computation, as `print` is not."""
    renewed: str | None
    """The name of something that each call must make anew, and so be traced for."""

    def is_tracked(self, value: Any) -> bool:
        """Whether a guard can find `value` again."""

    def capture(self, array: Any) -> Any:
        """What stands for `array` among the inputs of the trace."""

    def depend_on(self, value: Any) -> None:
        """Makes the trace depend on the elements of an array or a tensor."""


@dataclass
class Trace:
    """The state of one trace."""

    guards: ShapeGuards = field(default_factory=ShapeGuards)
    known: ShapeEvaluator = field(default_factory=ShapeEvaluator)
    origin: Origin | None = None
    scope: Scope | None = None
    reductions: list[Any] = field(default_factory=list)
    """The reductions whose generators are running, innermost last."""
    processes: int = 0
    """How many index functions are running, one inside another."""
    unrolled: set[Expr] = field(default_factory=set)
    """The variables that index an array in registers. A reduction over one is unrolled."""
    predicate: Expr = TRUE
    """In a lifted loop's step: whether this element takes it."""
    captured: dict[int, tuple[Any, Node]] = field(default_factory=dict)
    """Outside objects that the trace has read, by identity. An `Input` is read at each call."""
    calls: list[OpCall] = field(default_factory=list)
    """Each call comes after those that it made itself."""
    leaves: dict[Node, Any] = field(default_factory=dict)
    """The nodes whose gradients may be asked for, each with the tensor that it stands for."""
    state: dict[tuple[IdentityKey, str], Any] = field(default_factory=dict)
    """What each variable's value and gradient are by now, where the trace has touched them."""
    writes: dict[tuple[IdentityKey, str], None] = field(default_factory=dict)
    """The entries of `state` that a run must store."""
    operand_writes: Sequence[Any] = ()
    """The new value of each of the first operands, which are Variables, if it is an `Update`."""
    buffers: set[Node] = field(default_factory=set)
    """The nodes that stand for memory which may be written in place, as a Variable's may."""
    as_variables: set[Node] = field(default_factory=set)
    """The operands that it would treat otherwise if they were Variables, as `x += 1` does."""
    actions: list[Callable[[], object]] = field(default_factory=list)
    """What Python must do after each run."""
    host_calls: list[HostCall] = field(default_factory=list)
    watches: dict[Any, tuple[Callable[[], Any], Any]] = field(default_factory=dict)
    """Facts about Python's state that the trace relied on: how to read each, and what it was."""
    is_backward: bool = False
    """Whether it derives the gradients of an earlier trace, whose symbols it shares."""
    outside: Outside | None = None
    freed: set[Node] = field(default_factory=set)
    """The nodes that a `backward()` has gone through and not retained."""
    device: str = "cpu"
    """What the tensors of a jitted function report as theirs."""
    has_block_dots: bool = False
    """Whether its device runs a GEMM that is quantized by blocks faster than a float one."""
    source_devices: set[str] = field(default_factory=set)
    """The devices of the Variables, tensors and models that it has read from outside."""
    precision: Precision = None
    read_back: list[list[Any]] = field(default_factory=list)
    """The elements that this call has read back at earlier graph breaks, for `known` to return."""
    breaks: list[Node] = field(default_factory=list)
    """The tensors whose elements those were."""
    modes: dict[IdentityKey, bool] | None = None
    """In an export, the training modes that the net itself has set. Other modules are in eval."""
    batches: list[Batch] = field(default_factory=list)
    """The calls of `vmap` that are open, innermost last."""
    stand_ins: set[tuple[IdentityKey, str]] = field(default_factory=set)
    """The entries of `state` that hold a plain tensor for a while, which no run stores."""

    def is_mapped(self, node: Node) -> bool:
        """Whether `node` differs between the examples of an open `vmap`."""
        return bool(self.batches) and is_mapped(node)

    def needs_gradient(self, nodes: Iterable[Node]) -> bool:
        """Whether one of `nodes` depends on a leaf, also through an example of an open `vmap`."""
        found = ancestors(nodes) if self.leaves else []
        for batch in reversed(self.batches):
            found += ancestors([batch.stacks[node] for node in found if node in batch.stacks])
        return not self.leaves.keys().isdisjoint(found)

    def capture(self, owner: Any, shape: tuple[int, ...], dtype: DType) -> Node:
        """An input that stands for whatever the array or tensor `owner` holds at each call."""
        if id(owner) not in self.captured:
            self.captured[id(owner)] = owner, Input(tuple(map(const, shape)), dtype)
        return self.captured[id(owner)][1]

    def captured_inputs(self) -> dict[Node, Any]:
        """The inputs that stand for outside objects, each with its object."""
        return {node: owner for owner, node in self.captured.values() if isinstance(node, Input)}

    def place(self) -> dict[str, Any]:
        """The `origin` and `scope` keywords for a new node."""
        return {"origin": self.origin, "scope": self.scope}

    def counters(self) -> set[Expr]:
        """The counters of the loops that are open."""
        return {scope.counter for scope in self.scopes()}

    def scopes(self) -> Iterator[Scope]:
        """The loops that are open, innermost first."""
        scope = self.scope
        while scope is not None:
            yield scope
            scope = scope.parent


ACTIVE: ContextVar[Trace | None] = ContextVar("trace", default=None)


def current() -> Trace:
    """The trace in progress."""
    trace = ACTIVE.get()
    if trace is None:
        raise trace_error("jitnet.lang works only inside a function under @jn.op or @jn.jit")
    return trace


@contextmanager
def tracing(numbers: Sequence[int] = ()) -> Iterator[Trace]:
    """Runs a block as a new trace, in which the symbols have the present values `numbers`."""
    with locks.TRACE:
        trace = Trace(ShapeGuards(list(numbers)))
        token = ACTIVE.set(trace)
        try:
            yield trace
        finally:
            ACTIVE.reset(token)


@contextmanager
def untraced() -> Iterator[None]:
    """Run a block eagerly, even in the middle of a trace."""
    token = ACTIVE.set(None)
    try:
        yield
    finally:
        ACTIVE.reset(token)


@contextmanager
def name_scope(origin: Origin) -> Iterator[None]:
    """Label the nodes of a block with `origin`, unless an enclosing op labels them."""
    trace = current()
    outer = trace.origin
    trace.origin = outer or origin
    if trace.precision:
        trace.origin = replace(trace.origin, precision=trace.precision)
    try:
        yield
    finally:
        trace.origin = outer


@contextmanager
def at_precision(precision: Precision) -> Iterator[None]:
    """Run the ops of a block at `precision`; None keeps the enclosing one."""
    trace = current()
    outer = trace.precision
    trace.precision = precision or outer
    try:
        yield
    finally:
        trace.precision = outer


def define(function: Callable[P, R]) -> Callable[P, R]:
    """Makes a pure function of values an op, whose name then shows in keys and messages."""
    origin = Origin(function.__name__)

    @functools.wraps(function)
    def op(*args: P.args, **kwargs: P.kwargs) -> R:
        with name_scope(origin):
            result = function(*args, **kwargs)
        current().calls.append(OpCall(op, args, kwargs, result))
        return result

    return op


def depend_on(data: Any) -> None:
    """Tells the trace in progress, if any, that it is right only for these elements of `data`."""
    if (trace := ACTIVE.get()) is not None and trace.outside is not None:
        trace.outside.depend_on(data)


def is_library(frame: FrameType) -> bool:
    """Whether `frame` runs code of this package."""
    return frame.f_code.co_filename.startswith(_PACKAGE)


def user_line() -> str:
    """The innermost line being run outside this package, as a traceback would show it."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and is_library(frame):
        frame = frame.f_back
    path, number = frame.f_code.co_filename, frame.f_lineno
    text = linecache.getline(path, number).strip()
    return f'\n  File "{path}", line {number}' + (f"\n    {text}" if text else "")


def trace_error(advice: str) -> TraceError:
    """An error that gives `advice` and points at the user's line."""
    return TraceError(advice + user_line())
