"""Listing the kernels that a call would run, without running or compiling them."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from jitnet.backends.protocol import Backend, Routine
from jitnet.compiler.printing import describe
from jitnet.eager.dispatch import Jit
from jitnet.lang.tracing import LOCK
from jitnet.runtime.plans import Plan
from jitnet.runtime.registry import backend_for_architecture


@dataclass(frozen=True)
class KernelInfo:
    """One kernel of a plan."""

    key: str
    """The compilation-info string, under which it is cached."""
    schedule: str
    """The structure that it was recognised as: map, row, contraction or ordered."""
    reason: str
    """Why its result is stored, and not fused into what reads it."""
    nodes: tuple[str, ...]
    """The model's nodes that it computes."""
    _routine: Routine = field(repr=False)
    _backend: Backend = field(repr=False)

    @property
    def formula(self) -> str:
        """What it computes, before it was scheduled."""
        return describe(self._routine.kernel)

    @property
    def source(self) -> str:
        """The generated numba code."""
        return self._routine.source

    @cached_property
    def assembly(self) -> str:
        """The machine code, as text. Asking for it compiles the kernel."""
        with LOCK:
            return self._backend.assembly(self._routine)

    def __str__(self) -> str:
        return (
            f"# {self.key}\n# {self.schedule} schedule; stored because {self.reason}\n{self.source}"
        )


def explain(f: Any, *args: Any, arch: str | None = None, **statics: Any) -> list[KernelInfo]:
    """The kernels that an op, a function of tensors or a model would run on these arguments.

    `arch` schedules them for other hardware: "avx2", "avx512", "neon", or a GPU such as "sm_90",
    which need not be present. Where a shape depends on data, the kernels before that point do run.
    """
    plans = (f if hasattr(f, "plans") else Jit(f)).plans(*args, **statics)
    if arch is not None:
        with LOCK:
            plans = [Plan(plan.graph, backend_for_architecture(arch)) for plan in plans]
    return [
        KernelInfo(
            plan.key(number),
            routine.schedule,
            launch.reason,
            tuple(origin.label for origin in launch.origins if origin.label is not None),
            routine,
            plan.backend,
        )
        for plan in plans
        for number, (launch, routine) in enumerate(zip(plan.launches, plan.routines, strict=True))
    ]
