"""A plan: a program scheduled for one device, which binds to sizes and then runs."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from jitnet.backends.protocol import (
    ARENA,
    Address,
    Backend,
    Call,
    Fault,
    Packed,
    Rounds,
    Routine,
    Script,
    Steps,
    Storage,
)
from jitnet.compiler import constants
from jitnet.compiler.dtypes import short_name
from jitnet.compiler.ir import Expr
from jitnet.compiler.nodes import Constant, Node
from jitnet.compiler.polynomials import product
from jitnet.compiler.printing import show
from jitnet.compiler.program import Kernel, Launch, Program, Repeat, Step, launches
from jitnet.compiler.sizes import Sizes
from jitnet.errors import BoundsError, ShapeError
from jitnet.runtime import arena, cache, profiling
from jitnet.runtime.counters import TOTALS

_LARGEST_BUFFER = 1 << 47  # bytes: the address space of a process
_MOST_NAMES = 6


class Plan:
    """Kernels over one arena. Nothing is compiled until it is first bound."""

    def __init__(self, program: Program, backend: Backend) -> None:
        self.program, self.backend = program, backend
        scheduled: dict[Kernel, Routine] = {}
        self.launches = list(launches(program.steps))
        for launch in self.launches:
            if launch.kernel not in scheduled:
                scheduled[launch.kernel] = backend.schedule(launch.kernel)
        self.routines = [scheduled[launch.kernel] for launch in self.launches]

        visible = [*program.inputs, *(node for node, _ in program.outputs)]
        self._slots: dict[Node | Expr, int] = {node: n for n, node in enumerate(visible, ARENA + 1)}
        spans = arena.lifetimes(program.steps)
        self._inner = [node for node in spans if node not in self._slots and not node.constant]
        self._spans = [spans[node] for node in self._inner]
        self._neighbours = arena.neighbours(self._spans)
        self._lengths = {node: product(node.shape) for node in (*self._inner, *visible)}
        self._needs: list[int] = []
        self._placed: tuple[list[int], Steps, int, dict[int, int]] | None = None
        self._visible = len(visible)
        self._add_slots(program.steps)

    def _add_slots(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Repeat):
                for item in (step.loop, *step.loop.carried, *step.loop.following):
                    self._slots[item] = ARENA + 1 + len(self._slots)
                self._slots.setdefault(step.loop.body.counter, self._slots[step.loop])
                self._add_slots(step.steps)

    def key(self, number: int) -> str:
        """The compilation-info string of one launch."""
        launch, routine = self.launches[number], self.routines[number]
        names = list(dict.fromkeys(origin.op for origin in launch.origins)) or ["map"]
        names[_MOST_NAMES:] = ["…"] * (len(names) > _MOST_NAMES)
        written = {store.target.serial for store in launch.kernel.stores}
        types = ",".join(
            f"{short_name(node.dtype)}[{','.join(show(s).replace(' ', '') for s in node.shape)}]"
            for position, node in enumerate(launch.operands)
            if position not in written
        )
        return f"{'+'.join(names)}|{types}|{self.backend.target}|{routine.digest}"

    @cached_property
    def _codes(self) -> list[Any]:
        return cache.fetch(self.backend, [*self.backend.support, *self.routines])

    @cached_property
    def _calls(self) -> dict[Launch, tuple[int, Any, list[Node | Storage]]]:
        """For each launch: its number, its code, and its operands with the constants in place."""
        if os.environ.get("JITNET_DEBUG"):
            for number, routine in enumerate(self.routines):
                print(f"# {self.key(number)}\n{routine.source}\n", file=sys.stderr)
        codes = self._codes[len(self.backend.support) :]
        return {
            launch: (number, code, [self._operand(launch, o) for o in routine.operands])
            for number, (launch, routine, code) in enumerate(
                zip(self.launches, self.routines, codes, strict=True)
            )
        }

    def _operand(self, launch: Launch, operand: int | Packed) -> Node | Storage:
        if isinstance(operand, Packed):
            table = constants.derive(
                *operand, lambda b: constants.array_of(launch.operands[b.serial])
            )
            return self.backend.write(table)
        node = launch.operands[operand]
        return self.backend.write(node.array) if isinstance(node, Constant) else node

    def _bytes(self, node: Node, sizes: Sizes) -> int:
        if (size := sizes[self._lengths[node]] * node.dtype.itemsize) > _LARGEST_BUFFER:
            shape = sizes.shape(node.shape)
            raise ShapeError(f"{node.origin or 'an op'} makes a tensor too large to hold: {shape}")
        return int(size)

    def largest_live_set(self, sizes: Sizes) -> int:
        """The most bytes of inner buffers that are alive at once: the least an arena could be."""
        changes = []
        for node, (first, last) in zip(self._inner, self._spans, strict=True):
            changes += [(first, self._bytes(node, sizes)), (last + 1, -self._bytes(node, sizes))]
        return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)

    def script(self, sizes: Sizes) -> Script:
        """The plan at `sizes`."""
        for node, _ in self.program.outputs:
            self._bytes(node, sizes)
        needs = [self._bytes(node, sizes) for node in self._inner]
        if self._placed is None or not arena.suits(self._placed[0], needs):
            # A size that creeps up, as in decoding, then seldom moves the buffers.
            grown = zip(needs, self._needs or needs, strict=True)
            rooms = [need if need <= last else need + need // 8 for need, last in grown]
            self._placed = rooms, *self._place(rooms)
        self._needs = needs
        _, steps, total, movable = self._placed
        support = self._codes[: len(self.backend.support)]
        return Script(steps, sizes, total, self._visible, len(self._slots) + 1, movable, support)

    def _place(self, rooms: Sequence[int]) -> tuple[Steps, int, dict[int, int]]:
        """The steps over buffers of `rooms` bytes, the arena's size, and the movable slots."""
        offsets, total = arena.place(rooms, self._neighbours)
        starts = dict(zip(self._inner, offsets, strict=True))

        places = {node: Address(ARENA, start) for node, start in starts.items()}
        places |= {n: Address(slot) for n, slot in self._slots.items() if isinstance(n, Node)}
        address = places.__getitem__

        def bind(step: Step) -> Call | Rounds:
            if isinstance(step, Launch):
                number, code, operands = self._calls[step]
                placed = tuple([address(o) if isinstance(o, Node) else o for o in operands])
                counters = tuple(map(self._slots.__getitem__, step.counters))
                return Call(self.routines[number], code, placed, counters, number)
            loop = step.loop
            pairs = zip(loop.carried, loop.following, strict=True)
            return Rounds(
                address(loop.count) if isinstance(loop.count, Node) else loop.count,
                self._slots[loop],
                tuple((self._slots[state], self._slots[following]) for state, following in pairs),
                None if loop.proceed is None else address(loop.proceed),
                tuple(map(bind, step.steps)),
            )

        movable = {
            self._slots[node]: start for node, start in starts.items() if node in self._slots
        }
        return tuple(map(bind, self.program.steps)), total, movable


class Binding:
    """A plan at definite sizes, ready to run from any thread."""

    def __init__(self, plan: Plan, sizes: Sizes) -> None:
        self.plan, self.sizes = plan, sizes
        script = plan.script(sizes)
        self.arena_bytes = script.arena
        self._run, self._empty = plan.backend.prepare(script), plan.backend.empty
        self._outputs = [(sizes.shape(shape), node.dtype) for node, shape in plan.program.outputs]

    def __call__(self, inputs: list[Storage]) -> list[Storage]:
        """Fresh outputs for `inputs`."""
        outputs = [*itertools.starmap(self._empty, self._outputs)]
        try:
            if profiling.OPEN:
                with profiling.timed(self.plan.launches, self.plan.key) as timings:
                    TOTALS.launches += self._run(inputs + outputs, timings)
            else:
                launched = self._run(inputs + outputs, None)
                TOTALS.launches += launched
        except Fault as fault:
            origins = self.plan.launches[fault.number].origins
            raise BoundsError(
                f"in {', '.join(map(str, origins)) or 'an op'}: {fault.message}"
            ) from None
        return outputs
