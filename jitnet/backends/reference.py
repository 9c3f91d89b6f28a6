"""The `reference` device, which interprets kernels in numpy. The others are tested against it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jitnet.backends import cancellation
from jitnet.backends.cpu.cost_model import CpuCostModel
from jitnet.backends.cpu.targets import ARCHITECTURES
from jitnet.backends.host import HostStorage
from jitnet.backends.protocol import (
    ARENA,
    Address,
    CommandList,
    CommitCommand,
    Compiled,
    KernelSpec,
    LaunchCommand,
    LoopCommand,
    Runner,
    ScheduledKernel,
    SizeOf,
    Sizes,
    Steps,
)
from jitnet.compiler.interpreter import Interpreter
from jitnet.compiler.ir.dtypes import INT64, Array, DType
from jitnet.compiler.ir.expr import Assert, Source, Var, loads, walk
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.ir.primitives import PRIMITIVES
from jitnet.compiler.ir.printer import describe
from jitnet.compiler.symbolic.shape_env import ShapeEnv
from jitnet.errors import BoundsError, DeviceError


class ReferenceBackend(HostStorage):
    """A `Backend` that interprets kernels without scheduling or compiling them."""

    target = "reference"
    cost_model = CpuCostModel(ARCHITECTURES["avx2"], is_baseline=True)
    runtime_library: Sequence[ScheduledKernel] = ()
    plan_targets: Sequence[str] = ()

    def schedule(self, kernel: Kernel) -> ScheduledKernel:
        """Wraps the kernel, with its printed IR as the source."""
        sources = [load.source for load in loads(*kernel.roots)] + [s.target for s in kernel.stores]
        operands = tuple(range(max(source.serial for source in sources) + 1))
        errors = tuple(part.message for part in walk(kernel.roots) if isinstance(part, Assert))
        return ScheduledKernel(kernel, "interpreted", describe(kernel), "", operands, errors)

    def warm_up(self, kernels: Sequence[ScheduledKernel]) -> None:
        pass

    def submit(self, kernels: Iterable[ScheduledKernel]) -> None:
        pass

    def compile(self, kernels: Sequence[ScheduledKernel]) -> Compiled:
        return iter(())

    def describe(self, kernel: ScheduledKernel, size: SizeOf) -> KernelSpec:
        """It interprets the IR, so it keeps the whole kernel."""
        return KernelSpec.of(kernel, size, kernel)

    def load(self, kernel: KernelSpec, code: bytes) -> Any:
        """Nothing is loaded."""

    def assembly(self, kernel: ScheduledKernel) -> str:
        raise DeviceError("the reference device interprets kernels, so it has no assembly")

    def prepare(self, commands: CommandList) -> Callable[[Sizes], Runner]:
        return lambda sizes: lambda *given: _Run(commands, sizes, *given).run(commands.steps)


class _Run:
    def __init__(
        self, commands: CommandList, sizes: Sizes, args: Sequence[Array], timings: Array | None
    ) -> None:
        self._sizes, self._symbols, self._timings = sizes, ShapeEnv(sizes.numbers), timings
        arena = np.zeros(commands.arena, np.uint8)
        memory = [arena, *(x.reshape(-1).view(np.uint8) for x in args)]
        self._slots: dict[int, Any] = dict(enumerate(memory, ARENA))
        self._slots.update({slot: arena[start:] for slot, start in commands.loop_slots.items()})
        self._ended: set[int] = set()
        self._pending = next((x for x in commands.steps if isinstance(x, CommitCommand)), None)

    def run(self, steps: Steps) -> int:
        try:
            return self.steps(steps)
        except BaseException:
            commit, self._pending = self._pending, None
            for undo, save in zip(*commit, strict=True) if commit else ():
                if save in self._ended:
                    self._call(undo)
            raise

    def steps(self, steps: Steps) -> int:
        launches = 0
        for step in steps:
            if self._pending:
                cancellation.check()
            if isinstance(step, CommitCommand):
                self._pending = None
            else:
                launches += self._loop(step) if isinstance(step, LoopCommand) else self._call(step)
        return launches

    def _memory(self, operand: Address | Array, dtype: DType) -> Array:
        if not isinstance(operand, Address):
            return operand.reshape(-1)
        raw: Array = self._slots[operand.slot][operand.offset :]
        return raw[: len(raw) - len(raw) % dtype.itemsize].view(dtype)

    def _loop(self, loop: LoopCommand) -> int:
        slots, limit, launches = self._slots, loop.limit, 0
        count = self._memory(limit, INT64)[0] if isinstance(limit, Address) else self._sizes[limit]
        for slots[loop.counter] in range(count):
            launches += self.steps(loop.body)
            for first, second in loop.swaps:
                slots[first], slots[second] = slots[second], slots[first]
            if loop.condition and not self._memory(loop.condition, INT64)[0]:
                break
        return launches

    def _call(self, call: LaunchCommand) -> int:
        def read(buffer: Source) -> Array:
            return self._memory(call.operands[buffer.serial], buffer.dtype)

        kernel, start = call.kernel.geometry.kernel, time.perf_counter_ns()
        values = *(self._slots[slot] for slot in call.counters), *call.parameters
        bound = dict(zip(kernel.counters, map(np.asarray, values), strict=True))
        try:
            _interpret(kernel, Interpreter(read, self._symbols, dict(bound.items())))
        except BoundsError as error:
            raise BoundsError(call.errors[call.kernel.geometry.errors.index(str(error))]) from None
        if self._timings is not None:
            self._timings[call.number] += time.perf_counter_ns() - start, 1
        self._ended.add(call.number)
        return 1


def _interpret(kernel: Kernel, outer: Interpreter) -> None:
    targets = {store.target for store in kernel.stores}
    recurrent = any(load.source in targets for load in loads(*kernel.roots))
    sequence = kernel.sequential if recurrent or kernel.ragged else ()
    axes = [axis for axis in kernel.axes if axis not in sequence]
    for inner in (point.over(axes) for point in _points(sequence, outer)):
        results = [np.broadcast_to(r, inner.grid).copy() for r in inner.values(kernel.roots)]
        if kernel.sorts:
            results[0] = np.argsort(results[0], axes.index(kernel.sequential[0]), kind="stable")
        for number, store in enumerate(kernel.stores):
            _write(store, outer.read(store.target), *results[3 * number : 3 * number + 3])


def _points(axes: Sequence[Var], outer: Interpreter) -> Iterator[Interpreter]:
    """An interpreter for each point of the loop nest `axes`, in order."""
    if not axes:
        yield outer
        return
    for step in range(int(outer.value(axes[0].extent))):
        yield from _points(axes[1:], outer.given({axes[0]: np.asarray(step)}))


def _write(store: Store, memory: Array, value: Array, mask: Array, offset: Array) -> None:
    if store.combine is None:
        memory[offset[mask]] = value[mask]
    else:
        with np.errstate(all="ignore"):
            PRIMITIVES[store.combine].impl.at(memory, offset[mask], value[mask])  # type: ignore[attr-defined]
