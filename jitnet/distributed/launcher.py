"""What `mpiexec` tells a process, and having it end the job when one rank fails."""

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
_LAST_WORDS = 0.5  # seconds; an abort drops the output that the launcher has not passed on yet


def _numbers(names: tuple[str, ...]) -> list[int]:
    return [int(os.environ[name]) for name in names if os.environ.get(name, "").isdigit()]


def launched_ranks() -> int:
    """The least number of ranks that the launcher has started, by what it tells this one."""
    return max([1, *(rank + 1 for rank in _numbers(_RANKS)), *_numbers(_SIZES + _LOCAL_SIZES)])


def may_have_peers() -> bool:
    """Whether a launcher has started this process, and has not said that it is the only one."""
    return any(name in os.environ for name in _RANKS) and set(_numbers(_SIZES)) != {1}


class _Ending:
    """Reports an uncaught error and ends all ranks, since the others would wait for ever."""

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
    time.sleep(_LAST_WORDS)
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized():
        # Of a rank that has not joined, MPICH's launcher heeds a signal but not an exit status.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    elif not mpi.Is_finalized():
        mpi.COMM_WORLD.Abort(1)


def end_job_on_errors() -> None:
    """Has an uncaught error in this process end every rank."""
    if not isinstance(sys.excepthook, _Ending):
        sys.excepthook = _Ending()


if may_have_peers():  # a rank can fail before it joins, as when its machine lacks a file
    end_job_on_errors()
