"""The MPI job of this process: initialization and collectives (all-reduce, broadcast, barrier)."""

from __future__ import annotations

import atexit
import functools
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jitnet.backends.cores import cores
from jitnet.backends.cpu.runtime.threads import get_threads, set_threads
from jitnet.compiler.ir.dtypes import Array
from jitnet.distributed import launcher
from jitnet.errors import DistributedError
from jitnet.lang.tracing import ACTIVE, trace_error

_LARGEST_MESSAGE = 1 << 30  # elements; before MPI 4, a count has 32 bits
_LEAVING = "has come to its end"


class Job:
    """A communicator over all ranks. Every rank must make the same calls, in the same order."""

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._process = mpi, os.getpid()
        self._ranks = mpi.COMM_WORLD.Dup()  # isolates our messages from the program's own
        self.rank: int = self._ranks.rank
        self.size: int = self._ranks.size
        host = self._ranks.Split_type(mpi.COMM_TYPE_SHARED)
        self.local_rank: int = host.rank
        _divide_cores(host)
        launcher.end_job_on_errors()
        atexit.register(self._leave)

    def _leave(self) -> None:
        """At exit, answer the ranks that still wait in `agree`, so that they raise."""
        is_open = os.getpid() == self._process and not self._mpi.Is_finalized()
        while is_open and set(self._ranks.allgather(_LEAVING)) != {_LEAVING}:
            pass

    def agree(self, doing: str) -> None:
        """A barrier that raises on every rank unless all of them pass the same `doing`."""
        for other, theirs in enumerate(self._ranks.allgather(doing)):
            if theirs != doing:
                raise DistributedError(
                    f"the ranks are out of step: rank {self.rank} {doing}, "
                    f"but rank {other} {theirs}"
                )

    def all_reduce(self, arrays: Sequence[Array], bucket_bytes: int) -> list[Array]:
        """Sum each array over the ranks. Small arrays are sent together, in buckets."""
        totals, requests = list(arrays), []
        for indices in buckets(arrays, bucket_bytes):
            bucket = np.concatenate([arrays[i].reshape(-1) for i in indices])
            # One bucket is in flight while the next is filled.
            requests += [self._ranks.Iallreduce(self._mpi.IN_PLACE, x) for x in _messages(bucket)]
            ends = np.cumsum([arrays[i].size for i in indices])
            for i, part in zip(indices, np.split(bucket, ends[:-1]), strict=True):
                totals[i] = part.reshape(arrays[i].shape)
        self._mpi.Request.Waitall(requests)
        return totals

    def broadcast(self, array: Array) -> Array:
        """Return rank 0's `array`."""
        copy = np.array(array, order="C")
        for message in _messages(copy.reshape(-1).view(np.uint8)):
            self._ranks.Bcast(message)
        return copy


def buckets(arrays: Sequence[Array], most_bytes: int) -> Iterator[list[int]]:
    """Group the indices of `arrays` into buckets of one dtype and at most `most_bytes`.

    A larger array gets a bucket of its own.
    """
    for dtype in dict.fromkeys(array.dtype for array in arrays):
        indices, filled = list[int](), 0
        for i in (i for i, array in enumerate(arrays) if array.dtype == dtype):
            if indices and filled + arrays[i].nbytes > most_bytes:
                yield indices
                indices, filled = [], 0
            indices.append(i)
            filled += arrays[i].nbytes
        yield indices


def _messages(flat: Array) -> list[Array]:
    return [flat[at : at + _LARGEST_MESSAGE] for at in range(0, flat.size, _LARGEST_MESSAGE)]


def _divide_cores(host: Any) -> None:
    """Divide the cores among the ranks whose affinity overlaps, unless a thread count is set."""
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    sharers = sum(not own.isdisjoint(theirs) for theirs in host.allgather(own))
    if not os.environ.get("JITNET_THREADS") and get_threads() == cores():
        set_threads(max(1, cores() // sharers))


@functools.cache
def joined() -> Job | None:
    """The job, which is joined on first use; None if this is the only process."""
    if not launcher.may_have_peers() and "mpi4py.MPI" not in sys.modules:
        return None
    try:
        mpi = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:  # mpi4py is missing, or it finds no MPI library
        raise DistributedError(
            f"several ranks need mpi4py and an MPI library: "
            f"pip install 'jitnet[mpi]' mpich ({error})"
        ) from None
    if mpi.COMM_WORLD.size < (launched := launcher.launched_ranks()):
        raise DistributedError(
            f"mpiexec started at least {launched} ranks, but mpi4py sees {mpi.COMM_WORLD.size}: "
            "they belong to different MPI libraries"
        )
    return Job(mpi) if mpi.COMM_WORLD.size > 1 else None


def rank() -> int:
    """This process's rank, from 0."""
    return job.rank if (job := joined()) else 0


def local_rank() -> int:
    """This process's rank among those on its machine, for choosing a GPU."""
    return job.local_rank if (job := joined()) else 0


def size() -> int:
    """The number of ranks (the world size)."""
    return job.size if (job := joined()) else 1


def barrier() -> None:
    """Wait until every rank has reached this call."""
    between_steps("barrier")
    if job := joined():
        job.agree("waits at a barrier")


def between_steps(name: str) -> None:
    """Raise under a trace, where the collective would run once instead of at each call."""
    if ACTIVE.get() is not None:
        raise trace_error(f"call jn.distributed.{name} between steps, not under @jn.jit")
