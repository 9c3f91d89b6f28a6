"""Data parallelism: each rank holds all the weights, and a shard of each batch."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jitnet.compiler.ir.dtypes import FLOAT32, FLOAT64, Array, is_float
from jitnet.distributed.job import Job, between_steps, joined, rank, size
from jitnet.eager.autograd.tape import no_grad
from jitnet.eager.jit.graph_breaks import host_callback
from jitnet.eager.ops.elementwise import astype
from jitnet.eager.tensors import Tensor, tensor
from jitnet.eager.variables import Variable
from jitnet.errors import ArgumentError, ShapeError
from jitnet.optim.optimizer import Optimizer
from jitnet.utils import pytree

_BUCKET_BYTES = 1 << 24


class DataParallel:
    """Wraps an optimizer so that `step` first averages the gradients over all ranks.

    Construction broadcasts rank 0's parameters. Gradients are all-reduced in buckets of about
    `bucket_bytes`. Other attributes are forwarded to `optimizer`.
    """

    def __init__(self, optimizer: Optimizer, bucket_bytes: int = _BUCKET_BYTES) -> None:
        if not isinstance(optimizer, Optimizer):
            raise ArgumentError(
                f"DataParallel wraps an optimizer, not a {type(optimizer).__name__}"
            )
        if not isinstance(bucket_bytes, int) or bucket_bytes < 1:
            raise ArgumentError(f"bucket_bytes must be a positive integer, not {bucket_bytes!r}")
        self.optimizer, self._bucket_bytes = optimizer, bucket_bytes
        broadcast(optimizer.parameters())

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer":  # a copy is asked for attributes before it has any
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    @property
    def lr(self) -> float:
        """The optimizer's learning rate."""
        return self.optimizer.lr

    @lr.setter
    def lr(self, rate: float) -> None:
        self.optimizer.lr = rate

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add a parameter group, and broadcast its values from rank 0."""
        self.optimizer.add_param_group(param_group)
        broadcast(self.optimizer.param_groups[-1]["params"])

    def average_gradients(self) -> None:
        """Replace each gradient by its mean over the ranks."""
        if (job := joined()) is None:
            return
        numbered = enumerate(self.optimizer.parameters())
        trained = {n: p for n, p in numbered if p.requires_grad and p.grad is not None}
        doing = f"averages the gradients of the parameters {_runs(trained)}"
        means = _means(job, doing, [p.grad for p in trained.values()], self._bucket_bytes)
        for parameter, mean in zip(trained.values(), means, strict=True):
            parameter.grad = mean

    def step(self, average: bool = True) -> None:
        """Average the gradients, unless `average` is false, and step the optimizer."""
        if average:
            self.average_gradients()
        self.optimizer.step()


def _runs(numbers: Iterable[int]) -> str:
    """Format ascending numbers as ranges, such as [0-3, 7]."""
    runs: dict[int, list[int]] = {}
    for i, number in enumerate(numbers):
        runs.setdefault(number - i, []).append(number)
    spans = (f"{run[0]}-{run[-1]}" if run[1:] else f"{run[0]}" for run in runs.values())
    return f"[{', '.join(spans)}]"


def _fingerprint(arrays: Sequence[Any]) -> str:
    """A short fingerprint of the shapes and dtypes of `arrays`."""
    forms = repr([(x.dtype.name, x.shape) for x in arrays]).encode()
    return f"{sum(x.size for x in arrays)} elements, layout {zlib.crc32(forms):08x}"


def _means(job: Job, doing: str, tensors: Sequence[Any], bucket_bytes: int) -> list[Tensor]:
    """Each tensor's mean over the ranks, in a type that MPI can add."""
    with no_grad():
        wide = [x if x.dtype in (FLOAT32, FLOAT64) else astype(x, FLOAT32) for x in tensors]
        totals = host_callback(functools.partial(_totals, job, doing, bucket_bytes), wide)
        return [total / job.size for total in totals]


def _totals(job: Job, doing: str, bucket_bytes: int, arrays: list[Array]) -> list[Array]:
    job.agree(f"{doing} ({_fingerprint(arrays)})")
    return job.all_reduce(arrays, bucket_bytes)


def average(value: Any) -> Tensor:
    """The mean of a number or tensor over the ranks, such as a loss. It has no gradient."""
    between_steps("average")
    x = value.detach() if isinstance(value, Tensor) else tensor(value)
    x = x if is_float(x.dtype) else astype(x, FLOAT32)
    if job := joined():
        x = astype(_means(job, "averages a tensor", [x], _BUCKET_BYTES)[0], x.dtype)
    mean: Tensor = x
    return mean


def broadcast(variables: Iterable[Variable]) -> None:
    """Assign to each of `variables` its value on rank 0."""
    between_steps("broadcast")
    listed = [variables] if isinstance(variables, Tensor) else list(variables)
    if strays := [type(x).__name__ for x in listed if not isinstance(x, Variable)]:
        raise ArgumentError(f"only Variables can be broadcast, not a {strays[0]}")
    if job := joined():
        job.agree(f"broadcasts {len(listed)} Variables ({_fingerprint(listed)})")
        for variable in listed:
            variable.assign(job.broadcast(np.asarray(variable)))


def shard(*batch: Any, drop_last: bool = False) -> Any:
    """This rank's shard of a batch of arrays or tensors, which may be nested in containers.

    Shards are equal in size, so that the mean of their gradients is the whole batch's. A remainder
    is an error, unless `drop_last` is set.
    """
    leaves = pytree.flatten(batch)[0]
    if strays := [type(x).__name__ for x in leaves if not getattr(x, "shape", ())]:
        raise ArgumentError(f"a batch is arrays or tensors with a first axis, but got {strays[0]}")
    lengths = [x.shape[0] for x in leaves]
    if not lengths or any(length != lengths[0] for length in lengths):
        raise ShapeError(f"the parts of a batch must have one length, but they have {lengths}")
    count, left = lengths[0] // size(), lengths[0] % size()
    if left and not (drop_last and count):
        advice = "; drop_last=True leaves the rest out" if count else ""
        raise ShapeError(f"a batch of {lengths[0]} does not divide among {size()} ranks{advice}")
    shards = pytree.map_leaves(lambda x: x[rank() * count : (rank() + 1) * count], batch)
    return shards[0] if len(batch) == 1 else shards
