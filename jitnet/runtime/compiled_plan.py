"""A plan as plain data, and the one way in which every plan runs, whether fresh or loaded.

Nothing here refers to the IR, so a process that loads its plans needs no compiler.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from jitnet.backends.protocol import (
    ARENA,
    Address,
    Backend,
    CommandList,
    CommitCommand,
    KernelSpec,
    LaunchCommand,
    LoopCommand,
    Runner,
    Sizes,
    Storage,
)
from jitnet.compiler.ir.dtypes import Array, DType, as_dtype
from jitnet.errors import ShapeError
from jitnet.runtime import memory_planner
from jitnet.runtime.kernel_cache import Code
from jitnet.runtime.sizes import SizeProgram
from jitnet.runtime.stats import COUNTERS
from jitnet.utils import locks

_LARGEST_BUFFER = 1 << 47  # bytes: the address space of a process

LAUNCH, LOOP, COMMIT = range(3)
"""A step is one of these, followed by the fields of its command."""
SLOT, BUFFER, CONSTANT = range(3)
Place: TypeAlias = tuple[int, int]
"""An operand: which of those it is, and its number among them."""
Form: TypeAlias = tuple[tuple[int, ...], str]
"""A shape, and the name of an element type."""
Extent: TypeAlias = tuple[int, int, str, tuple[int, ...]]
"""A tensor's length and item size; and for messages, the op that makes it and its shape."""


class PlanData(NamedTuple):
    """Tuples, numbers and strings. Every size is a position in the result of `sizes`."""

    sizes: SizeProgram
    inputs: tuple[Form, ...]
    outputs: tuple[Form, ...]
    in_place: tuple[tuple[int, int], ...]
    """The donations that it takes up: each such output, with the input that is its storage."""
    results: tuple[Extent, ...]
    kinds: tuple[Extent, ...]
    """Layers repeat, so sizes are computed for one intermediate buffer of each length and type."""
    buffers: tuple[tuple[int, int, int], ...]
    """For each intermediate buffer: its kind, and the first and last time step that use it."""
    slots: int
    loop_slots: tuple[tuple[int, int], ...]
    """The slots that loops swap, each with the buffer that it starts at."""
    kernels: tuple[KernelSpec, ...]
    library: int
    """How many of the kernels, from the first, are the backend's runtime library."""
    steps: tuple[Any, ...]
    can_fail: bool
    used_inputs: tuple[int, ...]

    def needs(self, sizes: Sizes) -> list[int]:
        """The bytes of each kind of buffer. Raises ShapeError if any tensor is too large."""
        _bytes(self.results, sizes)
        return _bytes(self.kinds, sizes)

    def commit_point(self) -> int | None:
        """The position of the step from which a run cannot fail. It has one if it writes inputs."""
        return next((n for n, step in enumerate(self.steps) if step[0] == COMMIT), None)

    def outputs_after_commit(self) -> set[int]:
        """The new outputs that a run which fails has not written to, by their numbers."""
        if (point := self.commit_point()) is None:
            return set()
        first, touched = ARENA + 1 + len(self.inputs), {*_places(self.steps[:point])}
        late = {n for n in range(len(self.outputs)) if (SLOT, first + n) not in touched}
        return late.difference(dict(self.in_place))

    def largest_live_set(self, sizes: Sizes) -> int:
        """The peak bytes of live intermediate buffers, which is a lower bound on the arena."""
        needs, changes = self.needs(sizes), []
        for kind, first, last in self.buffers:
            changes += [(first, needs[kind]), (last + 1, -needs[kind])]
        return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)


def _places(steps: Iterable[tuple[Any, ...]]) -> Iterator[Place]:
    """The operands of all launches among `steps`."""
    for step in steps:
        yield from step[2] if step[0] == LAUNCH else _places(step[-1])


def _bytes(extents: Iterable[Extent], sizes: Sizes) -> list[int]:
    found = []
    for length, itemsize, origin, shape in extents:
        if (size := sizes[length] * itemsize) > _LARGEST_BUFFER:
            raise ShapeError(f"{origin} makes a tensor too large to hold: {sizes.shape(shape)}")
        found.append(int(size))
    return found


class PlanParts(NamedTuple):
    """All that a plan needs to run."""

    data: PlanData
    codes: Sequence[Code]
    """The object code of each of `data.kernels`."""
    constants: Sequence[Array]


class BufferAssignment(NamedTuple):
    """A plan whose intermediate buffers have been given `capacities` bytes, by their kind."""

    capacities: list[int]
    arena: int
    runner_at: Callable[[Sizes], Runner]


class CompiledPlan:
    """A plan whose code and constants are on its device."""

    def __init__(self, parts: PlanParts, backend: Backend) -> None:
        self.data, self.backend = parts.data, backend
        pairs = zip(parts.codes, parts.data.kernels, strict=True)
        self._codes = [code.loaded(backend, kernel) for code, kernel in pairs]
        self._constants = list(map(backend.constant, parts.constants))
        self._interference = memory_planner.interference([x[1:] for x in parts.data.buffers])
        self._needs: list[int] = []
        self._assignment: BufferAssignment | None = None

    def assign_buffers(self, sizes: Sizes, room: Sizes | None = None) -> BufferAssignment:
        """A buffer assignment that suits `sizes` and `room`: the last one, if that still does."""
        needs = self.data.needs(sizes)
        if room is not None:
            needs = list(map(max, needs, self.data.needs(room)))
        with locks.BIND:
            found = self._assignment
            if found is None or not memory_planner.suits(found.capacities, needs):
                # Growing buffers, as in decoding, get spare capacity, so that they seldom move.
                grown = zip(needs, self._needs or needs, strict=True)
                capacities = [need if need <= last else need + need // 8 for need, last in grown]
                commands = self.command_list(*self.place_buffers(capacities))
                found = BufferAssignment(capacities, commands.arena, self.backend.prepare(commands))
            self._assignment, self._needs = found, needs
            return found

    def place_buffers(self, capacities: Sequence[int]) -> tuple[list[Address], int]:
        """The address of each intermediate buffer, and the arena's size."""
        sizes = [capacities[kind] for kind, _, _ in self.data.buffers]
        offsets, total = memory_planner.assign_offsets(sizes, self._interference)
        return [Address(ARENA, offset) for offset in offsets], total

    def command_list(self, buffers: Sequence[Address], arena: int) -> CommandList:
        """The steps, with every operand resolved."""
        data, codes = self.data, self._codes
        spaces: Any = list(map(Address, range(data.slots))), buffers, self._constants

        def resolved(place: Any) -> Any:
            return spaces[place[0]][place[1]] if type(place) is tuple else place

        def bind(step: tuple[Any, ...]) -> Any:
            if step[0] == LAUNCH:
                _, kernel, operands, small, *rest = step
                places = tuple([spaces[space][number] for space, number in operands])
                fields = data.kernels[kernel], codes[kernel], places, *rest, small and bind(small)
                return LaunchCommand._make(fields)
            if step[0] == COMMIT:
                return CommitCommand(tuple(map(bind, step[1])), step[2])
            _, limit, counter, swaps, condition, body = step
            steps = tuple(map(bind, body))
            return LoopCommand(resolved(limit), counter, swaps, resolved(condition), steps)

        swapped = {slot: buffers[number].offset for slot, number in data.loop_slots}
        steps, operands = tuple(map(bind, data.steps)), len(data.inputs) + len(data.outputs)
        return CommandList(steps, arena, operands, data.slots, swapped, codes[: data.library])


class BoundPlan:
    """A compiled plan at concrete sizes, ready to run from any thread."""

    def __init__(
        self, plan: CompiledPlan, numbers: Sequence[int], room: Sequence[int] | None = None
    ) -> None:
        """`room` gives greater sizes that will follow, so that the buffers are assigned once."""
        self._data, self.backend = plan.data, plan.backend
        self._sizes = sizes = plan.data.sizes(numbers)
        runner_at = plan.assign_buffers(sizes, plan.data.sizes(room) if room else None).runner_at
        with locks.BIND:
            self._run, self._empty = runner_at(sizes), plan.backend.empty
        self.outputs, self._donors = self._forms(plan.data.outputs), dict(plan.data.in_place)
        """The shape and type of each output."""

    @property
    def inputs(self) -> list[tuple[tuple[int, ...], DType]]:
        """The shape and type of each input."""
        return self._forms(self._data.inputs)

    def _forms(self, forms: Iterable[Form]) -> list[tuple[tuple[int, ...], DType]]:
        return [(self._sizes.shape(shape), as_dtype(dtype)) for shape, dtype in forms]

    def __call__(
        self, inputs: list[Storage], recycled: Mapping[int, Storage] | None = None
    ) -> list[Storage]:
        """Runs the plan on `inputs`. Its outputs are new, unless `recycled` or made in place."""
        if self._donors:
            given = {**(recycled or {}), **{n: inputs[x] for n, x in self._donors.items()}}
            forms = enumerate(self.outputs)
            outputs = [given[n] if n in given else self._empty(*x) for n, x in forms]
        else:
            outputs = [*itertools.starmap(self._empty, self.outputs)]
        self.run(inputs + outputs)
        return outputs

    def run(self, operands: list[Storage]) -> None:
        """Runs the plan on its inputs, followed by the storage for its outputs."""
        launched = self._run(operands, None)
        COUNTERS.launches += launched
