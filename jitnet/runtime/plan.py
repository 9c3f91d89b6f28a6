"""`Plan`, a graph lowered and scheduled for one device, and `Executable`, a plan at given sizes."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from jitnet.backends.protocol import (
    ARENA,
    Address,
    Backend,
    CommandList,
    CommitCommand,
    LaunchCommand,
    LoopCommand,
    PackedConstant,
    Runner,
    ScheduledKernel,
    Storage,
)
from jitnet.compiler import constants
from jitnet.compiler.ir.dtypes import short_name
from jitnet.compiler.ir.expr import Expr
from jitnet.compiler.ir.graph import Constant, Node
from jitnet.compiler.ir.kernel import Commit, Graph, HostLoop, Kernel, Launch, Step, launches
from jitnet.compiler.ir.printer import show
from jitnet.compiler.pipeline import lower
from jitnet.compiler.symbolic.polynomials import product
from jitnet.compiler.symbolic.shape_env import ShapeEnv
from jitnet.errors import ShapeError
from jitnet.runtime import kernel_cache, memory_planner, profiling
from jitnet.runtime.roofline import Cost, cost_of
from jitnet.runtime.stats import COUNTERS
from jitnet.utils import locks

_LARGEST_BUFFER = 1 << 47  # bytes: the address space of a process
_MAX_NAMES = 6


class BufferAssignment(NamedTuple):
    """A plan whose intermediate buffers have been given `capacities` bytes, by their kind."""

    capacities: list[int]
    arena: int
    runner_at: Callable[[ShapeEnv], Runner]


class Plan:
    """A graph's scheduled kernels and buffers. Nothing is compiled until it is first bound."""

    def __init__(self, graph: Graph, backend: Backend) -> None:
        self.graph, self.backend = graph, backend
        visible = [*graph.inputs, *(node for node, _ in graph.outputs)]
        self.steps = lower(graph, backend.cost_model)
        scheduled: dict[Kernel, ScheduledKernel] = {}
        self.launches = list(launches(self.steps))
        self._same_level = {launch for launch in self.launches if launch.is_concurrent}
        for launch in self.launches:
            if launch.kernel not in scheduled:
                scheduled[launch.kernel] = backend.schedule(launch.kernel)
        self.kernels = [scheduled[launch.kernel] for launch in self.launches]
        self.can_fail = any(kernel.errors for kernel in self.kernels)
        used = {node for launch in self.launches for node in launch.operands}
        self.in_place = {
            n: x for n, x in graph.donations.items() if graph.outputs[n][0] not in used
        }
        """The donations that it takes up: each such output is that input's storage."""

        self._slots: dict[Node | Expr, int] = {node: n for n, node in enumerate(visible, ARENA + 1)}
        spans = memory_planner.lifetimes(self.steps, self._same_level)
        placed = {*self._slots, *self._in_registers()}
        self._inner = [node for node in spans if node not in placed and not node.constant]
        self._spans = [spans[node] for node in self._inner]
        self._interference = memory_planner.interference(self._spans)
        self._lengths = {node: product(node.shape) for node in (*self._inner, *visible)}
        self._kinds = {self._kind(node): node for node in self._inner}
        """Layers repeat, so sizes are computed for one buffer of each length and type."""
        self._needs: list[int] = []
        self._operands: Any = None
        """For each launch: its number, and its kernels' operands with the constants in place."""
        self._assignment: BufferAssignment | None = None
        self._visible = len(visible)
        self._add_slots(self.steps)

    def _kind(self, node: Node) -> tuple[Expr, int]:
        return self._lengths[node], node.dtype.itemsize

    def _in_registers(self) -> set[Node]:
        """The private states of scans, where no kernel takes a buffer for them."""
        private, taken = set[Node](), set[Node]()
        for launch, kernel in zip(self.launches, self.kernels, strict=True):
            stores = (store for store in launch.kernel.stores if store.is_private)
            if own := [launch.operands[store.target.serial] for store in stores]:
                private.update(own)
                taken.update(launch.operands[x] for x in kernel.operands if isinstance(x, int))
        return private - taken

    def _add_slots(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, HostLoop):
                for item in (step.loop, *step.loop.carried, *step.loop.yields):
                    self._slots.setdefault(item, ARENA + 1 + len(self._slots))
                self._slots.setdefault(step.loop.body.counter, self._slots[step.loop])
                self._add_slots(step.steps)

    def key(self, number: int) -> str:
        """A launch's key in profiles and `explain`: ops, operand types, target and digest."""
        launch, kernel = self.launches[number], self.kernels[number]
        names = list(dict.fromkeys(origin.op for origin in launch.origins)) or ["map"]
        names[_MAX_NAMES:] = ["…"] * (len(names) > _MAX_NAMES)
        written = {store.target.serial for store in launch.kernel.stores}
        types = ",".join(
            f"{short_name(node.dtype)}[{','.join(show(s).replace(' ', '') for s in node.shape)}]"
            for position, node in enumerate(launch.operands)
            if position not in written
        )
        return f"{'+'.join(names)}|{types}|{self.backend.target}|{kernel.digest}"

    def nodes(self, number: int) -> tuple[str, ...]:
        """The model's nodes that one launch computes."""
        labels = (origin.label for origin in self.launches[number].origins)
        return tuple(dict.fromkeys(label for label in labels if label is not None))

    def record(self, number: int) -> profiling.KernelTime:
        """An empty profile record for one launch."""
        schedule = self.kernels[number].schedule
        return profiling.KernelTime(self.key(number), self.nodes(number), schedule)

    def compile(self) -> None:
        """Compiles or loads the kernels, and packs their constants, unless that has been done."""
        if self._operands is not None:
            return
        kernels = [*self.backend.runtime_library, *(x for k in self.kernels for x in _versions(k))]
        self._codes = dict(zip(kernels, kernel_cache.fetch(self.backend, kernels), strict=True))
        if os.environ.get("JITNET_DEBUG"):
            for number, kernel in enumerate(self.kernels):
                print(f"# {self.key(number)}\n{kernel.source}\n", file=sys.stderr)
        self._operands = {
            launch: (n, {x: [self._operand(launch, o) for o in x.operands] for x in _versions(k)})
            for n, (launch, k) in enumerate(zip(self.launches, self.kernels, strict=True))
        }

    def _operand(self, launch: Launch, operand: int | PackedConstant) -> Node | Storage:
        if isinstance(operand, PackedConstant):
            packed = constants.fold_constant(
                *operand, lambda b: constants.array_of(launch.operands[b.serial])
            )
            return self.backend.constant(packed)
        node = launch.operands[operand]
        return self.backend.constant(node.array) if isinstance(node, Constant) else node

    def _bytes(self, node: Node, sizes: ShapeEnv) -> int:
        if (size := sizes[self._lengths[node]] * node.dtype.itemsize) > _LARGEST_BUFFER:
            shape = sizes.shape(node.shape)
            raise ShapeError(f"{node.origin or 'an op'} makes a tensor too large to hold: {shape}")
        return int(size)

    def largest_live_set(self, sizes: ShapeEnv) -> int:
        """The peak bytes of live intermediate buffers, which is a lower bound on the arena."""
        changes = []
        for node, (first, last) in zip(self._inner, self._spans, strict=True):
            changes += [(first, self._bytes(node, sizes)), (last + 1, -self._bytes(node, sizes))]
        return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)

    def assign_buffers(self, sizes: ShapeEnv, room: ShapeEnv | None = None) -> BufferAssignment:
        """A buffer assignment that suits `sizes` and `room`: the last one, if that still does."""
        for node, _ in self.graph.outputs:
            self._bytes(node, sizes)
        needs = [self._bytes(node, sizes) for node in self._kinds.values()]
        if room is not None:
            needs = list(map(max, needs, (self._bytes(x, room) for x in self._kinds.values())))
        self.compile()
        with locks.BIND:
            found = self._assignment
            if found is None or not memory_planner.suits(found.capacities, needs):
                # Growing buffers, as in decoding, get spare capacity, so that they seldom move.
                grown = zip(needs, self._needs or needs, strict=True)
                capacities = [need if need <= last else need + need // 8 for need, last in grown]
                commands = self._command_list(capacities)
                found = BufferAssignment(capacities, commands.arena, self.backend.prepare(commands))
            self._assignment, self._needs = found, needs
            return found

    def _save_of(self, undo: Launch) -> int:
        """The number of the launch that writes the log which `undo` reads: its first user."""
        log = next(node for node in undo.operands if node not in self.graph.inputs)
        return next(n for n, launch in enumerate(self.launches) if log in launch.operands)

    def _command_list(self, capacities: Sequence[int]) -> CommandList:
        by_kind = dict(zip(self._kinds, capacities, strict=True))
        sizes = [by_kind[self._kind(node)] for node in self._inner]
        offsets, total = memory_planner.assign_offsets(sizes, self._interference)
        starts = dict(zip(self._inner, offsets, strict=True))

        addresses = {node: Address(ARENA, start) for node, start in starts.items()}
        addresses |= {n: Address(slot) for n, slot in self._slots.items() if isinstance(n, Node)}
        address, codes = addresses.__getitem__, self._codes

        def call(launch: Launch, kernel: ScheduledKernel) -> LaunchCommand:
            number, operands = self._operands[launch]
            return LaunchCommand(
                kernel,
                codes[kernel],
                tuple([address(o) if isinstance(o, Node) else o for o in operands[kernel]]),
                tuple(map(self._slots.__getitem__, launch.counters)),
                launch.parameters,
                number,
                _messages(launch, kernel),
                launch in self._same_level,
                call(launch, kernel.small_version) if kernel.small_version else None,
            )

        def bind(step: Step) -> Any:
            if isinstance(step, Launch):
                return call(step, self.kernels[self._operands[step][0]])
            if isinstance(loop := step.loop, Commit):
                saves = map(self._save_of, launches(step.steps))
                return CommitCommand(tuple(map(bind, step.steps)), tuple(saves))
            pairs = zip(loop.carried, loop.yields, strict=True)
            return LoopCommand(
                address(loop.count) if isinstance(loop.count, Node) else loop.count,
                self._slots[loop],
                tuple((self._slots[state], self._slots[update]) for state, update in pairs),
                None if loop.condition is None else address(loop.condition),
                tuple(map(bind, step.steps)),
            )

        swapped = {self._slots[x]: start for x, start in starts.items() if x in self._slots}
        library = [codes[x] for x in self.backend.runtime_library]
        steps = tuple(map(bind, self.steps))
        return CommandList(steps, total, self._visible, len(self._slots) + 1, swapped, library)


def _versions(kernel: ScheduledKernel) -> list[ScheduledKernel]:
    return [kernel, kernel.small_version] if kernel.small_version else [kernel]


def _messages(launch: Launch, kernel: ScheduledKernel) -> tuple[str, ...]:
    ops = dict.fromkeys(map(str, launch.origins)) if kernel.errors else ()
    return tuple(f"in {', '.join(ops) or 'an op'}: {message}" for message in kernel.errors)


Plans: TypeAlias = dict[Plan, ShapeEnv]
"""The plans that a call takes, in order, each with its sizes."""


class Executable:
    """A plan at concrete sizes, ready to run from any thread."""

    def __init__(self, plan: Plan, sizes: ShapeEnv, room: ShapeEnv | None = None) -> None:
        """`room` gives greater sizes that will follow, so that the buffers are assigned once."""
        self.plan, self.sizes = plan, sizes
        runner_at = plan.assign_buffers(sizes, room).runner_at
        with locks.BIND:
            self._run, self._empty = runner_at(sizes), plan.backend.empty
        self._outputs = [(sizes.shape(shape), node.dtype) for node, shape in plan.graph.outputs]

    @cached_property
    def _costs(self) -> list[Cost]:
        return [cost_of(launch, self.sizes) for launch in self.plan.launches]

    def __call__(self, inputs: list[Storage]) -> list[Storage]:
        """Runs the plan on `inputs`. Its outputs are new, but for those of `Plan.in_place`."""
        if donors := self.plan.in_place:
            forms = enumerate(self._outputs)
            outputs = [inputs[donors[n]] if n in donors else self._empty(*x) for n, x in forms]
        else:
            outputs = [*itertools.starmap(self._empty, self._outputs)]
        self.run(inputs + outputs)
        return outputs

    def run(self, operands: list[Storage]) -> None:
        """Runs the plan on its inputs, followed by the storage for its outputs."""
        if profiling.OPEN:
            with profiling.timed(self.plan.launches, self._costs, self.plan.record) as timings:
                launched = self._run(operands, timings)
        else:
            launched = self._run(operands, None)
        COUNTERS.launches += launched
