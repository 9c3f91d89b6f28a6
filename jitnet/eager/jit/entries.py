"""Turns a finished trace into a variant: its plans, its guard, and what a call does after them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from jitnet.backends.protocol import Backend
from jitnet.compiler.autodiff.reverse import dependents
from jitnet.compiler.ir.expr import Const, Expr, Symbol
from jitnet.compiler.ir.graph import Constant, Node
from jitnet.compiler.symbolic.shape_env import ShapeEnv, ShapeGuards
from jitnet.eager.autograd.vjp import Pullback
from jitnet.eager.base import TensorBase
from jitnet.eager.guards.codegen import Guard
from jitnet.eager.guards.effects import Assignment
from jitnet.eager.guards.observation import Found, Observation
from jitnet.eager.jit.graph_breaks import Leg, legs_of, substituted
from jitnet.lang.scalars import Scalar, Symbolic
from jitnet.lang.tracing import HostCall, Trace
from jitnet.lang.values import node_of
from jitnet.runtime.plan import Executable, Plan
from jitnet.utils import pytree
from jitnet.utils.lru import LRUCache

Numbers: TypeAlias = tuple[int, ...]
Objects: TypeAlias = tuple[Any, ...]
"""The outside objects that a guard has found for one call."""


class Result(NamedTuple):
    """Stands for the output `number` among the leaves of a function's result."""

    number: int


@dataclass(frozen=True)
class Program:
    """A traced graph, in which all that it has captured is an input."""

    operands: list[Node]
    captured: dict[Node, Any]
    """Each further input, with what a run reads for it."""
    outputs: list[Node]
    host_calls: list[HostCall]
    guards: ShapeGuards
    differentiable: list[int]
    """The outputs through which gradients flow back."""
    tracked: set[Node]
    """The inputs that need gradients."""

    def with_constants(self, constants: dict[Node, Node]) -> Program:
        """The program with constants in place of some captured inputs."""
        if not constants:
            return self
        sent = [node for call in self.host_calls for node in call.sent]
        nodes = iter(substituted(constants, [*sent, *self.outputs]))
        calls = [call._replace(sent=[next(nodes) for _ in call.sent]) for call in self.host_calls]
        captured = {node: owner for node, owner in self.captured.items() if node not in constants}
        return replace(self, captured=captured, outputs=list(nodes), host_calls=calls)


class Compiled(NamedTuple):
    """The plans of a program."""

    legs: list[Leg]
    """If it calls the host on the way, the plans that run before `plan`."""
    plan: Plan
    pullback: Pullback | None
    captured: list[Any]
    """The outside arrays and tensors that follow the operands as inputs."""
    folded: dict[int, weakref.ref[Any]]
    """The tensors that were compiled in as constants, by their positions in the guard's result."""


def _compiled(program: Program, backend: Backend, folded: dict[int, Any]) -> Compiled:
    constants: dict[Node, Node] = {
        node: Constant(node.shape, node.dtype, folded[owner.position]._host())
        for node, owner in program.captured.items()
        if type(owner) is Found and owner.position in folded
    }
    program = program.with_constants(constants)
    inputs = [*program.operands, *program.captured]
    pullback = None
    if program.differentiable:
        tracked = [n for n, node in enumerate(inputs) if node in program.tracked]
        graph = inputs, program.outputs, tracked, program.guards.equalities
        pullback = Pullback(*graph, backend, among=program.differentiable)
    legs, plan = legs_of(program.host_calls, program.guards, inputs, program.outputs, backend)
    references = {position: weakref.ref(tensor) for position, tensor in folded.items()}
    return Compiled(legs, plan, pullback, [*program.captured.values()], references)


@dataclass(eq=False)
class Variant:
    """One trace, and the sizes and Python state that it is right for."""

    compiled: Compiled
    program: Program | None
    """Kept while a captured tensor is compiled in, for when its name is rebound."""
    sizes: tuple[Const | Symbol, ...]
    """For each position, its symbol or its fixed value."""
    conditions: tuple[Expr, ...]
    guard: Guard | None
    watches: tuple[tuple[Callable[[], Any], Any], ...]
    structure: pytree.TreeDef
    leaves: list[Any]
    sequels: LRUCache[Hashable, Any] | None
    """If the plan only computes a value that the trace must read: what goes on from there."""
    writes: list[tuple[Any, str, Result | None]]
    """The variables to change after a run, each with which part of it, and to what."""
    assignments: list[Assignment]
    """If there are any, the result is a pair of the function's own and the values to assign."""
    actions: list[Callable[[], object]]
    refusals: dict[int, str] = field(default_factory=dict)
    """The outputs whose gradient cannot be had, each with the reason."""
    sizes_at: Callable[[Numbers], ShapeEnv] = ShapeEnv

    @property
    def plan(self) -> Plan:
        """The plan that gives the results."""
        return self.compiled.plan

    @property
    def plans(self) -> list[Plan]:
        """All of its plans, in order."""
        return [*(leg.plan for leg in self.compiled.legs), self.plan]

    @property
    def has_effects(self) -> bool:
        """Whether a call does more than give tensors."""
        recorded = self.compiled.pullback or self.refusals
        return bool(recorded or self.writes or self.assignments or self.actions)

    @property
    def is_plain(self) -> bool:
        """Whether it makes one tensor from its operands alone."""
        single = self.structure is None and type(self.leaves[0]) is Result
        return single and not (self.compiled.captured or self.watches or self.has_effects)

    def find(self, *roots: Any) -> Objects | None:
        """The outside objects for a call, if the Python state that the trace read is the same."""
        found = self.guard.check(*roots) if self.guard else ()
        if type(found) is not tuple:
            return None
        for read, value in self.watches:
            if read() != value:
                return None
        return found

    def accept(self, *roots: Any) -> Objects | None:
        """`find`, but None also if a tensor that was compiled in has been rebound."""
        if (found := self.find(*roots)) is not None:
            for position, reference in self.compiled.folded.items():
                if found[position] is not reference():
                    return None
        return found

    def fitted(self, numbers: Numbers) -> ShapeEnv | None:
        """The values of its sizes at `numbers`, if it is right for them."""
        for size, number in zip(self.sizes, numbers, strict=True):
            if number != size.literal if isinstance(size, Const) else number < size.low:
                return None
        sizes = self.sizes_at(numbers)
        return sizes if all(sizes.shape(self.conditions)) else None

    def unfolded(self, found: Objects) -> Variant:
        """A variant that takes as operands those tensors that have been rebound."""
        kept = {n: found[n] for n, ref in self.compiled.folded.items() if found[n] is ref()}
        if self.program is None or len(kept) == len(self.compiled.folded):
            return self
        compiled = _compiled(self.program, self.plan.backend, kept)
        return replace(
            self, compiled=compiled, program=self.program if kept else None, sizes_at=ShapeEnv
        )


def variant_of(
    trace: Trace,
    observation: Observation | None,
    operands: list[Node],
    sizes: tuple[Const | Symbol, ...],
    result: Any,
    sequels: LRUCache[Hashable, Any] | None,
    backend: Backend,
) -> tuple[Variant, Objects]:
    """The variant of a trace that has given `result`, and the outside objects of this call."""
    is_last = sequels is None
    assignments = observation.effects.assignments if observation and is_last else []
    if observation and assignments:
        result = result, observation.effects.results
    leaves, structure = pytree.flatten(result)
    outputs: list[Node] = []
    leaves = [_leaf(leaf, outputs) for leaf in leaves]
    differentiable, tracked, refusals = _gradient_flow(trace, outputs if is_last else [])
    written = trace.writes if is_last else ()
    writes = [(key[0].target, key[1], _leaf(trace.state[key], outputs)) for key in written]
    captured, guard, found = trace.captured_inputs(), None, ()
    if observation:
        for leaf in leaves:
            observation.state.pin(leaf)
        captured = {node: observation.owner_of(owner) for node, owner in captured.items()}
        guard, found = observation.guard()
    program = Program(
        operands, captured, outputs, trace.host_calls, trace.guards, differentiable, tracked
    )
    positions = (owner.position for owner in captured.values() if type(owner) is Found)
    folded = {n: found[n] for n in positions if _is_fixed(found[n])}
    variant = Variant(
        _compiled(program, backend, folded),
        program if folded else None,
        sizes,
        tuple(trace.guards.conditions),
        guard,
        tuple(trace.watches.values()),
        structure,
        leaves,
        sequels,
        writes,
        assignments,
        trace.actions,
        refusals,
    )
    return variant, found


def _is_fixed(x: Any) -> bool:
    """Whether `x` is a tensor whose elements never change and that needs no gradient."""
    return isinstance(x, TensorBase) and not (x._shared or x._tracked)


def _gradient_flow(
    trace: Trace, results: list[Node]
) -> tuple[list[int], set[Node], dict[int, str]]:
    """The results that go on the tape, the inputs that they lead to, and those that are refused.

    What a `backward()` in the function has gone through is freed, so its results have no history.
    """
    if not (trace.leaves and results):
        return [], set(), {}
    assigned = {id(key.target) for key, part in trace.writes if part == "value"}
    replaced = [node for node, owner in trace.leaves.items() if id(owner) in assigned]
    reached, freed, stale = (
        dependents(results, leaves) if leaves else ()
        for leaves in (trace.leaves, trace.freed, set(replaced))
    )
    differentiable, refusals = [], {}
    for number, node in enumerate(results):
        if node not in reached or node in freed:
            continue
        if trace.host_calls:
            refusals[number] = "it exchanges values with other ranks or with Python"
        elif node in stale:
            refusals[number] = "it also assigns to a Variable that this result depends on"
        else:
            differentiable.append(number)
    return differentiable, trace.leaves.keys() - replaced, refusals


def _leaf(leaf: Any, outputs: list[Node]) -> Any:
    """What stands for one leaf of a traced result: an output, a size, or the leaf itself."""
    if isinstance(leaf, Symbolic):
        return leaf._expr
    if isinstance(leaf, Scalar) or hasattr(leaf, "_traced"):
        outputs.append(node_of(leaf))
        return Result(len(outputs) - 1)
    return leaf


def assemble(variant: Variant, binding: Executable, outputs: Sequence[Any]) -> Any:
    """The function's result, with `outputs` in their places."""
    leaves = (
        outputs[leaf.number]
        if type(leaf) is Result
        else binding.sizes[leaf]
        if isinstance(leaf, Expr)
        else leaf
        for leaf in variant.leaves
    )
    return pytree.unflatten(variant.structure, leaves)
