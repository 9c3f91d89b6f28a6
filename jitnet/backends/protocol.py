"""What a device must offer: storage, compilation, and the running of a script of launches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

from jitnet.compiler.ir.dtypes import Array, DType
from jitnet.compiler.ir.expr import Expr
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.symbolic.shape_env import ShapeEnv
from jitnet.compiler.target import CostModel

Storage: TypeAlias = Any
"""A row-major array on a device, with numpy's `shape`, `dtype`, `nbytes`, `reshape` and `copy`."""


class PackedConstant(NamedTuple):
    """A table that the runtime makes once from a kernel's constant buffers."""

    axes: tuple[Expr, ...]
    body: Expr


@dataclass(frozen=True, eq=False)
class ScheduledKernel:
    """A kernel as one device will run it."""

    kernel: Kernel
    schedule: str
    """The structure that was recognised: map, row, contraction, fallback, attention or ordered."""
    source: str
    digest: str
    """Names the compiled code in the cache. Empty where there is nothing to compile."""
    operands: tuple[int | PackedConstant, ...]
    """What each pointer that it takes is: a buffer of the kernel, by number, or a table."""
    errors: tuple[str, ...]
    """The message for each range check that can fail."""
    scratch: tuple[Expr, ...] = field(default=(), kw_only=True)
    """The bytes of each temporary."""
    scalar_args: tuple[Expr, ...] = field(default=(), kw_only=True)
    """The sizes that it takes as arguments."""
    small_version: ScheduledKernel | None = field(default=None, kw_only=True)
    """The same kernel, for sizes at which this one is slow. The two are compiled together."""


class Address(NamedTuple):
    """A place in memory: some bytes into what a slot of the run points at."""

    slot: int
    offset: int = 0


ARENA = 0
"""The slot of the memory that holds all inner buffers. A run's inputs and outputs follow it."""


class LaunchCommand(NamedTuple):
    """One launch, with everything but the slots decided."""

    scheduled: ScheduledKernel
    code: Any
    """What `Backend.load` gave."""
    operands: tuple[Address | Storage, ...]
    counters: tuple[int, ...]
    """The slots of the loop counters that the kernel reads."""
    number: int
    """Names the launch in timings."""
    errors: tuple[str, ...]
    """The whole message for each of the routine's range checks."""
    same_level: bool
    """Whether it is in one wave with the launch before, so that they may run side by side."""
    small_version: LaunchCommand | None = None
    """The same launch with the routine's alternative. The backend runs one of the two."""


class LoopCommand(NamedTuple):
    """A loop. After each round the slots of each pair swap."""

    limit: Expr | Address
    counter: int
    swaps: tuple[tuple[int, int], ...]
    condition: Address | None
    body: Steps


Steps: TypeAlias = tuple[LaunchCommand | LoopCommand, ...]


@dataclass(frozen=True)
class CommandList:
    """A plan whose buffers have their places. It serves all sizes that fit into those."""

    steps: Steps
    arena: int
    """Bytes."""
    operands: int
    """How many inputs and outputs a run is given."""
    slots: int
    loop_slots: dict[int, int]
    """The slots that loops swap, each with the offset in the arena at which it starts."""
    runtime_library: Sequence[Any]
    """The loaded code of the backend's `runtime_library`."""


Runner: TypeAlias = Callable[[Sequence[Storage], "Array | None"], int]
"""Runs a script on its inputs and outputs, and returns how many kernels it launched.

Given a table, it adds each launch's nanoseconds and runs to the row of its number.
"""


class Backend(Protocol):
    """A device. This protocol is provisional, and may change between releases."""

    target: str
    """The hardware, as keys name it."""

    @property
    def cost_model(self) -> CostModel:
        """What fusion and layout should know of it."""

    @property
    def runtime_library(self) -> Sequence[ScheduledKernel]:
        """Code of its own that every plan needs. It is compiled and cached as kernels are."""

    def write(self, array: Array) -> Storage:
        """`array` on the device. It may be shared, and is never written to."""

    def constant(self, array: Array) -> Storage:
        """`write` for an array that never changes, so that all who ask can share one copy."""

    def read(self, storage: Storage) -> Array:
        """`storage` on the host. It may be shared."""

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Storage:
        """Fresh memory."""

    def trim(self) -> None:
        """Gives back the memory that is only kept for reuse."""

    def synchronize(self) -> None:
        """Waits for all work that has been started, and raises if a range check failed in it."""

    def check(self) -> None:
        """Raises if a range check fails in the work that has been started."""

    def schedule(self, kernel: Kernel) -> ScheduledKernel:
        """Decides how `kernel` runs, and writes its source."""

    def compile(
        self, routines: Sequence[ScheduledKernel]
    ) -> Iterator[tuple[ScheduledKernel, bytes]]:
        """The object code of each routine, in any order."""

    def load(self, routine: ScheduledKernel, code: bytes) -> Any:
        """Makes object code ready to launch, for as long as the result is held."""

    def assembly(self, routine: ScheduledKernel) -> str:
        """The routine's instructions, as text."""

    def prepare(self, script: CommandList) -> Callable[[ShapeEnv], Runner]:
        """Makes `script` ready to run at given sizes, any number of times and from any thread."""
