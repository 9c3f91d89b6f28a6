"""`explain`: lists the kernels that a call would run, without running or compiling them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from jitnet.backends.protocol import Backend, ScheduledKernel
from jitnet.compiler.ir.dtypes import short_name
from jitnet.compiler.ir.graph import Constant, Loop, Node, ancestors
from jitnet.compiler.ir.printer import describe, show
from jitnet.compiler.symbolic.shape_env import ShapeEnv
from jitnet.eager.jit.decorator import Jit
from jitnet.runtime.devices import backend_for_architecture
from jitnet.runtime.plan import Plan, Plans
from jitnet.runtime.roofline import cost_of, runs_of
from jitnet.utils import locks


@dataclass(frozen=True, eq=False)
class BufferInfo:
    """A materialized tensor. The kernels of a plan that share one list the same object."""

    role: str
    """What it is to its plan: "input", "output", "constant" or "inner"."""
    form: str
    """Its type and shape, such as f32[s0,64]."""


@dataclass(frozen=True)
class KernelInfo:
    """One kernel of a plan."""

    key: str
    """Its compilation-info key: the ops, operand types, target and digest of the source."""
    schedule: str
    """Its structure: map, row, contraction, fallback, attention or ordered."""
    reason: str
    """Why its result is materialized, and not fused into its consumers."""
    nodes: tuple[str, ...]
    """The model's nodes that it computes."""
    operations: int
    """The arithmetic that its formula asks for in one call. A multiply-add is two."""
    bytes: int
    """The least that it must read and write in one call."""
    reads: tuple[BufferInfo, ...] = field(repr=False, compare=False)
    writes: tuple[BufferInfo, ...] = field(repr=False, compare=False)
    _scheduled: ScheduledKernel = field(repr=False)
    _backend: Backend = field(repr=False)

    @property
    def formula(self) -> str:
        """What it computes, before it was scheduled."""
        return describe(self._scheduled.kernel)

    @property
    def source(self) -> str:
        """The generated Python source, which calls jitnet's intrinsics."""
        return self._scheduled.source

    @cached_property
    def assembly(self) -> str:
        """The machine code, as text. Asking for it compiles the kernel."""
        with locks.COMPILE:
            return self._backend.assembly(self._scheduled)

    def __str__(self) -> str:
        return (
            f"# {self.key}\n# {self.schedule} schedule; stored because {self.reason}\n"
            f"# {self.operations:,} operations on {self.bytes:,} bytes\n{self.source}"
        )


@dataclass(frozen=True)
class ForeignCall:
    """An op that another library runs between two plans. It has the fields of a kernel."""

    key: str
    schedule: str
    """The library's name."""
    reason: str
    nodes: tuple[str, ...]
    operations = bytes = 0
    reads = writes = ()
    formula = source = assembly = ""

    def __str__(self) -> str:
        return f"# {self.key}\n# runs in {self.schedule}, because {self.reason}"


Step: TypeAlias = tuple[Plan, ShapeEnv] | ForeignCall

FRONT_ENDS: list[Callable[[Any, tuple[Any, ...], dict[str, Any]], list[Step] | None]] = []
"""Each gives the steps of a call of another library's compiled function, or None for any other."""


def plans_of(f: Any, /, *args: Any, **kwargs: Any) -> Plans:
    """The plans that an op, a function of tensors or a model would run on these arguments."""
    return (f if hasattr(f, "_plans") else Jit(f))._plans(*args, **kwargs)


def explain(f: Any, *args: Any, arch: str | None = None, **statics: Any) -> list[KernelInfo]:
    """The kernels that an op, a function of tensors or a model would run on these arguments.

    `arch` schedules them for other hardware: "avx2", "avx512", "neon", or a GPU such as "sm_90",
    which need not be present. Where a shape depends on data, the kernels before that point do run.
    """
    found = (steps for front in FRONT_ENDS if (steps := front(f, args, statics)) is not None)
    if (steps := next(found, None)) is None:
        steps = list(plans_of(f, *args, **statics).items())
    backend, kernels = None if arch is None else backend_for_architecture(arch), list[Any]()
    for step in steps:
        if isinstance(step, ForeignCall):
            kernels.append(step)
            continue
        plan, sizes = step
        if backend is not None:
            with locks.TRACE:
                plan = Plan(plan.graph, backend)
        kernels += _kernels(plan, sizes)
    return kernels


def _kernels(plan: Plan, sizes: ShapeEnv) -> Iterator[KernelInfo]:
    buffers, runs = _buffers(plan), dict(runs_of(plan.steps, sizes))
    for number, (launch, scheduled) in enumerate(zip(plan.launches, plan.kernels, strict=True)):
        written = {launch.operands[store.target.serial] for store in launch.kernel.stores}
        operations, traffic = cost_of(launch, sizes)
        yield KernelInfo(
            plan.key(number),
            scheduled.schedule,
            launch.reason,
            plan.nodes(number),
            runs[launch] * operations,
            runs[launch] * traffic,
            tuple(buffers[node] for node in launch.operands if node not in written),
            tuple(buffers[node] for node in launch.operands if node in written),
            scheduled,
            plan.backend,
        )


def _buffers(plan: Plan) -> dict[Node, BufferInfo]:
    outputs = dict(plan.graph.outputs)
    roles = dict.fromkeys(plan.graph.inputs, "input") | dict.fromkeys(outputs, "output")
    buffers = {}
    for node in {node for launch in plan.launches for node in launch.operands}:
        role = "constant" if isinstance(node, Constant) else roles.get(node, "inner")
        sizes = ",".join(show(size).replace(" ", "") for size in outputs.get(node, node.shape))
        buffers[node] = BufferInfo(role, f"{short_name(node.dtype)}[{sizes}]")
    for loop in (node for node in ancestors(outputs) if isinstance(node, Loop)):
        pairs = zip(loop.carried, loop.yields, strict=True)  # which swap after each iteration
        buffers |= {update: buffers[state] for state, update in pairs if state in buffers}
    return buffers
