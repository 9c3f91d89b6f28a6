"""The interface that a device implements: storage, compilation, and running a command list."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from jitnet.compiler.ir.dtypes import Array, DType

if TYPE_CHECKING:
    from jitnet.compiler.ir.expr import Expr
    from jitnet.compiler.ir.kernel import Kernel
    from jitnet.compiler.target import CostModel

Storage: TypeAlias = Any
"""A row-major array on a device, with numpy's `shape`, `dtype`, `nbytes`, `reshape` and `copy`."""


class PackedConstant(NamedTuple):
    """`body` evaluated over `axes` once, from a kernel's constants, as in weight prepacking."""

    axes: tuple[Expr, ...]
    body: Expr


@dataclass(frozen=True, eq=False)
class ScheduledKernel:
    """A kernel with its schedule and generated source for one device."""

    kernel: Kernel
    schedule: str
    """The schedule's name: map, row, contraction, fallback, attention or ordered."""
    source: str
    digest: str
    """The key of its object code in the kernel cache. Empty if there is nothing to compile."""
    operands: tuple[int | PackedConstant, ...]
    """For each pointer parameter: the number of a buffer of the kernel, or a packed constant."""
    errors: tuple[str, ...]
    """The message of each bounds check. The error flag holds a failed one's index plus one."""
    scratch: tuple[Expr, ...] = field(default=(), kw_only=True)
    """The bytes of each temporary."""
    scalar_args: tuple[Expr, ...] = field(default=(), kw_only=True)
    """The symbolic sizes that are passed at launch."""
    small_version: ScheduledKernel | None = field(default=None, kw_only=True)
    """Multiversioning: the same kernel scheduled for small sizes. Both are compiled."""


Compiled: TypeAlias = Iterator[tuple[ScheduledKernel, bytes]]
"""Kernels with their object code, in order of completion."""


class Sizes(list[Any]):
    """The values of a plan's sizes in one call. Commands name a size by its position here."""

    numbers: Sequence[int]
    """The values of the symbols."""

    def shape(self, positions: Iterable[int]) -> tuple[int, ...]:
        """The values of several sizes."""
        return tuple(map(self.__getitem__, positions))


SizeOf: TypeAlias = Callable[["Expr"], int]
"""Gives a size expression's position in `Sizes`."""


class KernelSpec(NamedTuple):
    """What launching a scheduled kernel takes, with positions in `Sizes` for its sizes."""

    digest: str
    scratch: tuple[int, ...]
    scalar_args: tuple[int, ...]
    geometry: Any
    """The backend's own part, such as the grid. A saved plan brings it back as plain tuples."""

    @classmethod
    def of(cls, kernel: ScheduledKernel, size: SizeOf, geometry: Any) -> KernelSpec:
        scratch, scalars = (tuple(map(size, x)) for x in (kernel.scratch, kernel.scalar_args))
        return cls(kernel.digest, scratch, scalars, geometry)


class Address(NamedTuple):
    """A byte offset from a slot. A slot is a register of the run, for a pointer or a counter."""

    slot: int
    offset: int = 0


ARENA = 0
"""The slot that points at all intermediate buffers. Those of the inputs and outputs follow it."""


class LaunchCommand(NamedTuple):
    """One kernel launch, with its operands resolved to addresses."""

    kernel: KernelSpec
    code: Any
    """The result of `Backend.load`."""
    operands: tuple[Address | Storage, ...]
    counters: tuple[int, ...]
    """The slots of the loop counters that the kernel reads."""
    parameters: tuple[int, ...]
    """The values of its remaining counters."""
    number: int
    """The launch's row in the table of timings."""
    errors: tuple[str, ...]
    """The message of each bounds check, with the ops that it belongs to."""
    same_level: bool
    """Whether it is in the previous launch's dependency level, so both may run concurrently."""
    small_version: LaunchCommand | None = None
    """The launch of the kernel's `small_version`. The backend runs one of the two."""


class LoopCommand(NamedTuple):
    """A host loop. After each iteration, the slots of each pair in `swaps` are exchanged."""

    limit: int | Address
    """The position of a size, or the address of an int64."""
    counter: int
    swaps: tuple[tuple[int, int], ...]
    condition: Address | None
    body: Steps


class CommitCommand(NamedTuple):
    """The point of no return of a run that overwrites inputs. It is never inside a loop.

    A run that fails or is cancelled before it must run, in order, each of `undo` whose launch in
    `saves` has ended. What follows it has no checks, and must not be cancelled.
    """

    undo: tuple[LaunchCommand, ...]
    saves: tuple[int, ...]
    """The number of the launch that fills the log of each."""


Steps: TypeAlias = tuple[LaunchCommand | LoopCommand | CommitCommand, ...]


class CommandList(NamedTuple):
    """A plan after buffer assignment. It serves all sizes that fit into the assigned buffers."""

    steps: Steps
    arena: int
    """The arena's size in bytes."""
    operands: int
    """How many inputs and outputs a run is given."""
    slots: int
    loop_slots: dict[int, int]
    """The slots that loops swap, each with its initial offset in the arena."""
    runtime_library: Sequence[Any]
    """The loaded code of `Backend.runtime_library`."""


Runner: TypeAlias = Callable[[Sequence[Storage], "Array | None"], int]
"""Runs a command list on its inputs and outputs, and returns the number of launches.

Given a table of timings, it adds each launch's nanoseconds and run count to that launch's row.
"""


class Backend(Protocol):
    """A device. This protocol is provisional, and may change between releases."""

    @property
    def target(self) -> str:
        """The hardware's name, as it appears in kernel keys."""

    @property
    def plan_targets(self) -> Sequence[str]:
        """The hardware whose saved plans it can run, its own first. If empty, it saves none."""

    @property
    def cost_model(self) -> CostModel:
        """The target hooks for fusion and layout."""

    @property
    def runtime_library(self) -> Sequence[ScheduledKernel]:
        """Native code that every plan needs. It is compiled and cached like a kernel."""

    def write(self, array: Array) -> Storage:
        """Moves `array` to the device. The result may share its memory, and is never written to."""

    def constant(self, array: Array) -> Storage:
        """Like `write`, for an array that never changes, so all callers can share one copy."""

    def read(self, storage: Storage) -> Array:
        """Moves `storage` to the host. The result may share its memory."""

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Storage:
        """Allocates uninitialized storage."""

    def trim(self) -> None:
        """Frees memory that is only cached for reuse."""

    def synchronize(self) -> None:
        """Waits for all launched work, and raises if a bounds check failed in it."""

    def check(self) -> None:
        """Raises if a bounds check fails in the work launched so far."""

    def schedule(self, kernel: Kernel) -> ScheduledKernel:
        """Chooses a schedule for `kernel`, and generates its source."""

    def warm_up(self, kernels: Sequence[ScheduledKernel]) -> None:
        """A hint that `kernels` will soon be compiled, with many others."""

    def submit(self, kernels: Iterable[ScheduledKernel]) -> None:
        """A hint that it may start on `kernels`, if another process can do that."""

    def compile(self, kernels: Sequence[ScheduledKernel]) -> Compiled:
        """Compiles `kernels` to object code."""

    def describe(self, kernel: ScheduledKernel, size: SizeOf) -> KernelSpec:
        """What `load` and `prepare` need to know of `kernel`."""

    def load(self, kernel: KernelSpec, code: bytes) -> Any:
        """Loads object code. It stays loaded for as long as the result is referenced."""

    def assembly(self, kernel: ScheduledKernel) -> str:
        """The kernel's assembly text."""

    def prepare(self, commands: CommandList) -> Callable[[Sizes], Runner]:
        """Returns a function from concrete sizes to a reusable, thread-safe runner."""
