"""Running tasks in processes, so that one which crashes or hangs costs no more than itself."""

import collections
import gc
import multiprocessing
import os
import signal
import time
from multiprocessing.connection import wait

# A fresh interpreter inherits no threads and no CUDA context.
_CONTEXT = multiprocessing.get_context("spawn")


def each(function, tasks, jobs, timeout):
    """Yields each task with what `function` gives for it, in the order in which they end.

    If a task kills its process or takes over `timeout` seconds, a sentence that says so stands
    for its result, and a new process takes over.
    """
    # Neighbours tend to need the same kernels. Side by side, each would compile them.
    stretch = -(-len(tasks) // jobs)
    pending = collections.deque(task for start in range(stretch) for task in tasks[start::stretch])
    workers = [_Worker(function, core) for core in _cores(jobs)[: len(pending)]]
    try:
        for worker in workers:
            worker.give(pending.popleft(), timeout)
        while busy := [worker for worker in workers if worker.deadline is not None]:
            soonest = min(worker.deadline for worker in busy)
            wait([worker.pipe for worker in busy], max(soonest - time.monotonic(), 0))
            for worker in filter(_Worker.is_due, busy):
                yield worker.task, worker.take()
                if pending:
                    worker.give(pending.popleft(), timeout)
    finally:
        for worker in workers:
            worker.stop()


def _cores(jobs):
    """A core for each of several workers: one that sees more would start compilers of its own."""
    if jobs == 1 or not hasattr(os, "sched_getaffinity"):
        return [None] * jobs
    return (sorted(os.sched_getaffinity(0)) * jobs)[:jobs]


class _Worker:
    def __init__(self, function, core):
        self._function, self._core = function, core
        self._process = self.pipe = self.task = self.deadline = None

    def give(self, task, timeout):
        if self._process is None:
            self._start()
        self.pipe.send(task)
        self.task, self.deadline = task, time.monotonic() + timeout

    def is_due(self):
        return self.pipe.poll() or time.monotonic() >= self.deadline

    def take(self):
        self.deadline = None
        if not self.pipe.poll():
            self.stop()
            return "it ran out of time"
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            status = self.stop()
            cause = signal.Signals(-status).name if status < 0 else f"status {status}"
            return f"its process ended with {cause}"

    def stop(self):
        """Ends the process, and gives its exit status."""
        if (process := self._process) is None:
            return None
        self._process = None
        process.kill()
        process.join()
        self.pipe.close()
        return process.exitcode

    def _start(self):
        self.pipe, theirs = _CONTEXT.Pipe()
        process = _CONTEXT.Process(target=_serve, args=(self._function, theirs, self._core))
        process.start()
        self._process = process
        theirs.close()
        self.pipe.recv()  # its imports do not count against the first task's time


def _serve(function, pipe, core):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too, and stops all
    if core is not None:
        os.sched_setaffinity(0, {core})
    gc.freeze()
    gc.set_threshold(100_000)  # collections would take a fifth of the time
    pipe.send("ready")
    while True:
        try:
            task = pipe.recv()
        except EOFError:
            return
        pipe.send(function(task))
