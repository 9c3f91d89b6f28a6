"""A cache entry: one trace, with its plans, its guards, and the effects of a call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from jitnet.backends.protocol import Backend
from jitnet.compiler.batching import is_mapped
from jitnet.compiler.ir.expr import Const, Expr, Symbol
from jitnet.compiler.ir.graph import Node
from jitnet.compiler.symbolic.shape_env import ShapeEnv
from jitnet.eager.base import TensorBase
from jitnet.eager.guards.codegen import Guard
from jitnet.eager.guards.effects import Assignment
from jitnet.eager.guards.observation import Found, Observation
from jitnet.eager.jit.graph_breaks import expensive_ancestors
from jitnet.eager.jit.programs import Handed, Lowered, TracedProgram, gradient_flow
from jitnet.lang.scalars import Scalar, Symbolic
from jitnet.lang.shapes import GraphBreak
from jitnet.lang.tracing import Trace, trace_error
from jitnet.lang.values import node_of
from jitnet.runtime.plan import Plan
from jitnet.utils import pytree
from jitnet.utils.lru import LRUCache

Numbers: TypeAlias = tuple[int, ...]
"""The concrete sizes of one call: its operands' axes, its size arguments, and values read back."""
Objects: TypeAlias = tuple[Any, ...]
"""The outside objects that a guard has found for one call."""

_MOST_CONTINUATIONS = 32
_ESCAPED = (
    "a tensor of one example has left jn.vmap, through an attribute, a container or a call to "
    "other ranks: return it from the mapped function instead"
)


class Output(NamedTuple):
    """Marks the position of a plan's output among the leaves of a function's result."""

    number: int


@dataclass(eq=False)
class CacheEntry:
    """One trace, and the sizes and Python state that it is valid for."""

    lowered: Lowered
    program: TracedProgram | None
    """Kept while it may have to be lowered again."""
    sizes: tuple[Const | Symbol, ...]
    conditions: tuple[Expr, ...]
    guard: Guard | None
    watches: tuple[tuple[Callable[[], Any], Any], ...]
    structure: pytree.TreeDef
    leaves: list[Any]
    continuations: LRUCache[Hashable, Any] | None
    """After a graph break: the caches of what follows, keyed by the value read back."""
    writes: list[tuple[Any, str, Output | None]]
    """The Variables to change after a run: each with "value" or "grad", and the new contents.
    An integer stands for the Variable that is that operand."""
    assignments: list[Assignment]
    """If there are any, the result is a pair of the function's own and the values to assign."""
    actions: list[Callable[[], object]]
    """Callbacks for after each run, such as a scheduler's step."""
    refusals: dict[int, str]
    """The outputs whose gradient is not available, each with the reason."""
    shape_function: Callable[[Numbers], ShapeEnv] = ShapeEnv

    @property
    def plans(self) -> list[Plan]:
        """All of its plans, in order."""
        return [*(callback.plan for callback in self.lowered.callbacks), self.lowered.plan]

    @property
    def has_effects(self) -> bool:
        """Whether a call does more than return tensors."""
        recorded = self.lowered.pullback or self.refusals
        return bool(recorded or self.writes or self.assignments or self.actions)

    @property
    def is_dead(self) -> bool:
        """Whether its guard requires an object that no longer exists."""
        return self.guard is not None and any(ref() is None for ref in self.guard.references)

    def find(self, *roots: Any) -> Objects | None:
        """Check the guards on Python state. Returns the outside objects, or None if one fails."""
        found = self.guard.check(*roots) if self.guard else ()
        if type(found) is not tuple:
            return None
        for read, value in self.watches:
            if read() != value:
                return None
        return found

    def accept(self, *roots: Any) -> Objects | None:
        """Like `find`, but also None if a tensor that is compiled in has been rebound."""
        if (found := self.find(*roots)) is not None:
            for position, reference in self.lowered.folded.items():
                if found[position] is not reference():
                    return None
        return found

    def shape_env(self, numbers: Numbers) -> ShapeEnv | None:
        """Check the guards on shapes. Returns the sizes at `numbers`, or None if one fails."""
        for size, number in zip(self.sizes, numbers, strict=True):
            if number != size.literal if isinstance(size, Const) else number < size.low:
                return None
        sizes = self.shape_function(numbers)
        return sizes if all(sizes.shape(self.conditions)) else None

    def relowered(self, found: Objects, gives: Collection[int] = ()) -> CacheEntry:
        """An entry that takes the rebound tensors as operands, and also hands on `gives`."""
        assert self.program is not None
        kept = {n: found[n] for n, ref in self.lowered.folded.items() if found[n] is ref()}
        lowered = self.program.lower(kept, sorted({*self.lowered.gives, *gives}))
        return replace(self, lowered=lowered, shape_function=ShapeEnv)

    def result(self, sizes: ShapeEnv, outputs: Sequence[Any]) -> Any:
        """The function's result, with `outputs` and the values of sizes in their places."""
        leaves = (
            outputs[x.number] if type(x) is Output else sizes[x] if isinstance(x, Expr) else x
            for x in self.leaves
        )
        return pytree.unflatten(self.structure, leaves)


def entry_of(
    trace: Trace,
    observation: Observation | None,
    operands: list[Node],
    sizes: tuple[Const | Symbol, ...],
    result: Any,
    earlier: Sequence[TracedProgram],
    backend: Backend,
) -> tuple[CacheEntry, Objects]:
    """Build the entry of a finished trace, which follows the graph breaks of `earlier`.

    `result` is the function's, or the `GraphBreak` that ended it. Also returns the call's objects.
    """
    is_last = not isinstance(result, GraphBreak)
    assignments = observation.effects.assignments if observation and is_last else []
    if observation and assignments:
        result = result, observation.effects.results
    leaves, structure = pytree.flatten_all(result if is_last else result.value)
    outputs: list[Node] = []
    leaves = [_leaf(leaf, outputs) for leaf in leaves]
    differentiable, tracked, refusals = gradient_flow(trace, outputs if is_last else [])
    written = trace.writes if is_last else ()
    writes = [(key[0].target, key[1], _leaf(trace.state[key], outputs)) for key in written]
    writes += [(n, "value", _leaf(x, outputs)) for n, x in enumerate(trace.operand_writes)]
    captured, guard, found = trace.captured_inputs(), None, ()
    # The tape would keep the old values, for the backward plan.
    donors = {} if differentiable else _donors(trace, writes, operands)
    if observation:
        if is_mapped(*outputs, *(node for call in trace.host_calls for node in call.sent)):
            raise trace_error(_ESCAPED)
        for leaf in leaves:
            observation.state.pin(leaf)
        captured = {node: observation.owner_of(owner) for node, owner in captured.items()}
        guard, found = observation.guard()
    program = TracedProgram(
        *(backend, operands, captured, outputs, trace.host_calls, trace.guards),
        *(differentiable, tracked, _available(trace, earlier)),
        donors=donors,
        gradients=tuple(x.number for _, part, x in writes if x and part == "grad"),
        offered=[] if is_last else expensive_ancestors(outputs),
    )
    positions = (owner.position for owner in captured.values() if type(owner) is Found)
    folded = {n: found[n] for n in positions if _is_constant(found[n])}
    entry = CacheEntry(
        program.lower(folded),
        program if folded or not is_last else None,
        sizes,
        tuple(trace.guards.conditions),
        guard,
        tuple(trace.watches.values()),
        structure,
        leaves,
        None if is_last else LRUCache(_MOST_CONTINUATIONS),
        *(writes, assignments, trace.actions, refusals),
    )
    return entry, found


def _donors(
    trace: Trace, writes: Sequence[tuple[Any, str, Output | None]], operands: Sequence[Node]
) -> dict[int, Node]:
    """For each output that replaces a Variable's value: the input that holds the old one."""
    donors = {}
    for variable, part, output in writes:
        if output is None or part != "value":
            continue
        if isinstance(variable, int):
            donors[output.number] = operands[variable]
        elif id(variable) in trace.captured and variable.device == trace.device:
            donors[output.number] = trace.captured[id(variable)][1]
    return donors


def _available(trace: Trace, earlier: Sequence[TracedProgram]) -> dict[Node, Handed]:
    """Match the expensive nodes before each graph break with those of the trace that ended there.

    Both traces ran the same code, so the order matches them. Host callbacks rule this out, since
    a plan that runs again to hand on more would repeat them on one rank alone.
    """
    available: dict[Node, Handed] = {}
    for stage, (read, program) in enumerate(zip(trace.breaks, earlier, strict=False)):
        nodes = expensive_ancestors([read])
        own, other = ([(x.dtype, x.shape) for x in side] for side in (nodes, program.offered))
        if own == other and not trace.host_calls:
            available = {node: (stage, n) for n, node in enumerate(nodes)} | available
    return available


def _is_constant(x: Any) -> bool:
    return isinstance(x, TensorBase) and not (x._shared or x._tracked)


def _leaf(leaf: Any, outputs: list[Node]) -> Any:
    """What to cache for one leaf of a result: an `Output`, a size expression, or the leaf."""
    if isinstance(leaf, Symbolic):
        return leaf._expr
    if isinstance(leaf, Scalar) or hasattr(leaf, "_traced"):
        outputs.append(node_of(leaf))
        return Output(len(outputs) - 1)
    return leaf
