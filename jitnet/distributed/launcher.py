"""Detection of `mpiexec` from the environment, and aborting the job when one rank fails."""

from __future__ import annotations

import os
import signal
import sys
import time
from typing import Any

# With `-pmi-port`, MPICH's launcher sets PMI_ID, and gives the size of the job only to MPI itself.
_RANKS = (
    "PMI_RANK", "PMI_ID", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PALS_RANKID",
)  # fmt: skip
_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_LOCAL_SIZES = ("MPI_LOCALNRANKS", "PALS_LOCAL_SIZE")
_FLUSH_DELAY = 0.5  # seconds; an abort drops output that the launcher has not yet forwarded


def _numbers(names: tuple[str, ...]) -> list[int]:
    return [int(os.environ[name]) for name in names if os.environ.get(name, "").isdigit()]


def launched_ranks() -> int:
    """A lower bound on the number of ranks launched, from this process's environment."""
    return max([1, *(rank + 1 for rank in _numbers(_RANKS)), *_numbers(_SIZES + _LOCAL_SIZES)])


def may_have_peers() -> bool:
    """Whether a launcher started this process, and did not say that it is the only rank."""
    return any(name in os.environ for name in _RANKS) and set(_numbers(_SIZES)) != {1}


class _AbortHook:
    """An excepthook that reports the error and aborts all ranks, which would otherwise hang."""

    def __init__(self) -> None:
        self._report, self._process = sys.excepthook, os.getpid()

    def __call__(self, *error: Any) -> None:
        rank = next((os.environ[name] for name in _RANKS if name in os.environ), "?")
        try:
            print(f"jitnet: rank {rank} failed:", file=sys.stderr)
            self._report(*error)
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            if os.getpid() == self._process:  # a forked child is no rank
                _end_job()


def _end_job() -> None:
    time.sleep(_FLUSH_DELAY)
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized():
        # Before a rank has joined, MPICH's launcher reacts to a signal but not to an exit status.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    elif not mpi.Is_finalized():
        mpi.COMM_WORLD.Abort(1)


def end_job_on_errors() -> None:
    """Make an uncaught error in this process abort every rank."""
    if not isinstance(sys.excepthook, _AbortHook):
        sys.excepthook = _AbortHook()


if may_have_peers():  # a rank can fail before it joins, as when its machine lacks a file
    end_job_on_errors()
