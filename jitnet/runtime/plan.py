"""`Plan`, a graph lowered and scheduled for one device, and `Executable`, a plan at given sizes."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from functools import cached_property
from typing import TypeAlias

from jitnet.backends.protocol import Backend, PackedConstant, ScheduledKernel, Storage
from jitnet.compiler import constants
from jitnet.compiler.ir.dtypes import Array, short_name
from jitnet.compiler.ir.kernel import Graph, Kernel, Launch, Steps, launches
from jitnet.compiler.ir.printer import show
from jitnet.compiler.pipeline import lower
from jitnet.compiler.symbolic.shape_env import ShapeEnv
from jitnet.runtime import kernel_cache, profiling
from jitnet.runtime.compiled_plan import BoundPlan, BufferAssignment, CompiledPlan, PlanParts
from jitnet.runtime.flattening import Flattener
from jitnet.runtime.roofline import Cost, cost_of
from jitnet.runtime.stats import COUNTERS

_MAX_NAMES = 6
_MANY_LAUNCHES = 8  # from which scheduling and packing take long enough to compile meanwhile


class Plan:
    """A graph's scheduled kernels and buffers. Its code is fetched when it is first bound."""

    def __init__(self, graph: Graph, backend: Backend, steps: Steps | None = None) -> None:
        self.graph, self.backend = graph, backend
        self.steps = steps or lower(graph, backend.cost_model)
        scheduled: dict[Kernel, ScheduledKernel] = {}
        self.launches = list(launches(self.steps))
        for launch in self.launches:
            if launch.kernel not in scheduled:
                kernel = scheduled[launch.kernel] = backend.schedule(launch.kernel)
                if len(self.launches) >= _MANY_LAUNCHES:
                    kernel_cache.submit(backend, kernel)
        self.kernels = [scheduled[launch.kernel] for launch in self.launches]
        used = {node for launch in self.launches for node in launch.operands}
        in_place = {n: x for n, x in graph.donations.items() if graph.outputs[n][0] not in used}
        scheduled_launches = dict(zip(self.launches, self.kernels, strict=True))
        self._flat = Flattener(graph, self.steps, scheduled_launches, in_place, backend)
        self.data = self._flat.data
        self._parts: PlanParts | None = None
        self._compiled: CompiledPlan | None = None

    @cached_property
    def in_place(self) -> dict[int, int]:
        """The donations that it takes up: each such output is that input's storage."""
        return dict(self.data.in_place)

    @cached_property
    def outputs_after_commit(self) -> set[int]:
        """The outputs that may take memory which must stay intact if the run fails."""
        return self.data.outputs_after_commit()

    @cached_property
    def may_fail_later(self) -> bool:
        """Whether a GPU may find an error after a run has returned, since no commit point waits."""
        return self.data.can_fail and self.data.commit_point() is None

    @property
    def lowered(self) -> Plan:
        """The plan that has the `launches`: this one, unless it comes from the plan cache."""
        return self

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

    def parts(self) -> PlanParts:
        """Compiles the kernels and packs their constants, once. The device need not be present."""
        if self._parts is None:
            arrays = [_constant(launch, operand) for launch, operand in self._flat.constants]
            codes = kernel_cache.fetch(self.backend, list(self._flat.kernels))
            if os.environ.get("JITNET_DEBUG"):
                for number, kernel in enumerate(self.kernels):
                    print(f"# {self.key(number)}\n{kernel.source}\n", file=sys.stderr)
            self._parts = PlanParts(self.data, codes, arrays)
        return self._parts

    def compile(self, sizes: ShapeEnv | None = None) -> CompiledPlan:
        """The plan on its device. Nothing is compiled if a tensor is too large at `sizes`."""
        if self._compiled is None:
            if sizes is not None:
                self.data.needs(self.data.sizes(sizes.numbers or ()))
            self._compiled = CompiledPlan(self.parts(), self.backend)
        return self._compiled

    def largest_live_set(self, sizes: ShapeEnv) -> int:
        """The peak bytes of live intermediate buffers, which is a lower bound on the arena."""
        return self.data.largest_live_set(self.data.sizes(sizes.numbers or ()))

    def assign_buffers(self, sizes: ShapeEnv) -> BufferAssignment:
        """The buffer assignment that a run at `sizes` takes."""
        compiled = self.compile(sizes)
        return compiled.assign_buffers(compiled.data.sizes(sizes.numbers or ()))


def _constant(launch: Launch, operand: int | PackedConstant) -> Array:
    if isinstance(operand, int):
        return constants.array_of(launch.operands[operand])
    return constants.fold_constant(
        *operand, lambda buffer: constants.array_of(launch.operands[buffer.serial])
    )


Plans: TypeAlias = dict[Plan, ShapeEnv]
"""The plans that a call takes, in order, each with its sizes."""


class Executable(BoundPlan):
    """A bound plan that still has its IR, and so can be profiled."""

    def __init__(self, plan: Plan, sizes: ShapeEnv, room: Sequence[int] | None = None) -> None:
        self.plan, self.sizes = plan, sizes
        super().__init__(plan.compile(sizes), sizes.numbers or (), room)

    @cached_property
    def _costs(self) -> list[Cost]:
        return [cost_of(launch, self.sizes) for launch in self.plan.launches]

    @cached_property
    def _lowered(self) -> Executable:
        return Executable(self.plan.lowered, self.sizes)

    def run(self, operands: list[Storage]) -> None:
        """Runs the plan on its inputs, followed by the storage for its outputs."""
        if not profiling.OPEN:
            launched = self._run(operands, None)
        elif self.plan.lowered is not self.plan:
            return self._lowered.run(operands)
        else:
            with profiling.timed(self.plan.launches, self._costs, self.plan.record) as timings:
                launched = self._run(operands, timings)
        COUNTERS.launches += launched
