"""The MPI job that this process belongs to: joining it, and exchanging arrays in it."""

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
    """The ranks of `mpi`'s world. Every rank must make the same calls, in the same order."""

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._process = mpi, os.getpid()
        self._ranks = mpi.COMM_WORLD.Dup()  # so that the program's own messages never meet ours
        self.rank: int = self._ranks.rank
        self.size: int = self._ranks.size
        host = self._ranks.Split_type(mpi.COMM_TYPE_SHARED)
        self.local_rank: int = host.rank
        _divide_cores(host)
        launcher.end_job_on_errors()
        atexit.register(self._leave)

    def _leave(self) -> None:
        """Answers the ranks that still wait for this one, which then raise."""
        is_open = os.getpid() == self._process and not self._mpi.Is_finalized()
        while is_open and set(self._ranks.allgather(_LEAVING)) != {_LEAVING}:
            pass

    def agree(self, doing: str) -> None:
        """Waits for all ranks, and raises on each of them unless they are `doing` the same."""
        for other, theirs in enumerate(self._ranks.allgather(doing)):
            if theirs != doing:
                raise DistributedError(
                    f"the ranks are out of step: rank {self.rank} {doing}, "
                    f"but rank {other} {theirs}"
                )

    def total(self, arrays: Sequence[Array], bucket_bytes: int) -> list[Array]:
        """The sum of each array over the ranks. Small ones travel together, in buckets."""
        totals, requests = list(arrays), []
        for places in buckets(arrays, bucket_bytes):
            bucket = np.concatenate([arrays[place].reshape(-1) for place in places])
            # A bucket is under way while the next is filled.
            requests += [self._ranks.Iallreduce(self._mpi.IN_PLACE, x) for x in _messages(bucket)]
            ends = np.cumsum([arrays[place].size for place in places])
            for place, part in zip(places, np.split(bucket, ends[:-1]), strict=True):
                totals[place] = part.reshape(arrays[place].shape)
        self._mpi.Request.Waitall(requests)
        return totals

    def first(self, array: Array) -> Array:
        """Rank 0's `array`."""
        copy = np.array(array, order="C")
        for message in _messages(copy.reshape(-1).view(np.uint8)):
            self._ranks.Bcast(message)
        return copy


def buckets(arrays: Sequence[Array], most_bytes: int) -> Iterator[list[int]]:
    """The places of `arrays`, in groups of one type that are no larger than `most_bytes`.

    An array that is larger has a group to itself.
    """
    for dtype in dict.fromkeys(array.dtype for array in arrays):
        places, filled = list[int](), 0
        for place in (place for place, array in enumerate(arrays) if array.dtype == dtype):
            if places and filled + arrays[place].nbytes > most_bytes:
                yield places
                places, filled = [], 0
            places.append(place)
            filled += arrays[place].nbytes
        yield places


def _messages(flat: Array) -> list[Array]:
    return [flat[at : at + _LARGEST_MESSAGE] for at in range(0, flat.size, _LARGEST_MESSAGE)]


def _divide_cores(host: Any) -> None:
    """Shares this rank's cores with those of `host` that may run on them, unless told a number."""
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    sharers = sum(not own.isdisjoint(theirs) for theirs in host.allgather(own))
    if not os.environ.get("JITNET_THREADS") and get_threads() == cores():
        set_threads(max(1, cores() // sharers))


@functools.cache
def joined() -> Job | None:
    """The job, which is joined on first use; None for a process that is alone."""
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
    """The number of this process among all, from 0."""
    return job.rank if (job := joined()) else 0


def local_rank() -> int:
    """The number of this process among those on its machine, by which it can choose a GPU."""
    return job.local_rank if (job := joined()) else 0


def size() -> int:
    """How many processes there are."""
    return job.size if (job := joined()) else 1


def barrier() -> None:
    """Waits until every rank has come here."""
    between_steps("barrier")
    if job := joined():
        job.agree("waits at a barrier")


def between_steps(name: str) -> None:
    """Refuses a trace, in which an exchange would happen once and not at each call."""
    if ACTIVE.get() is not None:
        raise trace_error(f"call jn.distributed.{name} between steps, not under @jn.jit")
