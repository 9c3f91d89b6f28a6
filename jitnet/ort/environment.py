"""onnxruntime's process-wide calls. jitnet keeps no log and sends no telemetry."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from jitnet.backends.cpu.runtime.threads import set_threads
from jitnet.ort.errors import misuse
from jitnet.utils.lazy import LazyModule

if TYPE_CHECKING:
    from jitnet.eager.ops import rng
else:
    rng = LazyModule("jitnet.eager.ops.rng")

VERSION = "1.32.0"
"""The release of onnxruntime whose interface this follows, for libraries' version checks."""


def get_version_string() -> str:
    """The release of onnxruntime whose interface this follows."""
    return VERSION


def get_build_info() -> str:
    """Says that this is jitnet."""
    return f"jitnet, with the interface of onnxruntime {VERSION}"


def set_seed(value: int, /) -> None:
    """Seeds the random nodes, as `jn.seed` does."""
    rng.seed(value)


def set_global_thread_pool_sizes(
    intra_op_num_threads: int = 0, inter_op_num_threads: int = 0
) -> None:
    """Sets the process's threads, which the sessions that have none of their own use."""
    if intra_op_num_threads > 0:
        set_threads(intra_op_num_threads)


def set_default_logger_severity(level: int, /) -> None:
    """Has no effect."""
    if level not in range(5):
        raise misuse(f"a severity is from 0, for verbose, to 4, for fatal; it is not {level!r}")


def set_default_logger_verbosity(level: int, /) -> None:
    """Has no effect."""


def set_default_logger_callback(callback: Callable[..., object] | None, severity: int = 2) -> None:
    """Has no effect."""


def disable_telemetry_events() -> None:
    """Has no effect."""


enable_telemetry_events = disable_telemetry_events


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Has no effect: jitnet finds its CUDA packages itself."""
