"""Whole models in float16 on a GPU, beside eager PyTorch and torch.compile."""

import itertools
import os
from functools import cache, partial

import torch

import jitnet as jn
from bench import harness
from bench.gpu import networks, timing

BATCHES = 1, 64


def accuracy(table: harness.Table, name: str, path) -> None:
    """Checks each precision against jitnet's own float32 on the CPU."""
    arrays = [x.numpy() for x in networks.inputs(name, 2)]
    expected = torch.from_numpy(jn.load(path)(*arrays).numpy()).cuda()
    errors = [
        timing.checked_error(
            name, jn.load(path, "cuda", precision=precision)(*arrays), expected, bound
        )
        for precision, bound in ((32, 1e-4), ("tf32", 1e-2), (16, 1e-2))
    ]
    table.row(name, *(f"{error:.1e}" for error in errors))


def times(name: str, path, batch: int, options) -> tuple[list[float], list[float]]:
    """For jitnet, eager PyTorch and torch.compile: the seconds of a call, and of the first.

    jitnet's first call includes loading the file.
    """
    inputs, twin = [x.cuda() for x in networks.inputs(name, batch)], networks.module(name).cuda()
    expected, tensors = twin(*inputs), list(map(jn.from_dlpack, inputs))
    load = cache(partial(jn.load, path, "cuda", precision=16))
    twin = twin.half().to(memory_format=torch.channels_last)
    halves = [x.half().to(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs]
    calls = [lambda: load()(*tensors), partial(twin, *halves)]
    if not options.eager_only:
        torch.compiler.reset()
        calls.append(partial(torch.compile(twin, mode="reduce-overhead", dynamic=False), *halves))
    firsts = [timing.seconds(call) for call in calls]
    for call in calls * 4:  # the later calls are replays
        timing.checked_error(name, call(), expected, 1e-2)
    return timing.race(*calls, rounds=options.rounds), firsts


def main() -> None:
    options = timing.options(__doc__, networks.NETWORKS)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    timing.print_hardware()
    paths = {name: networks.exported(name, options.models) for name in options.names}
    columns = timing.peer_columns(options) + ["first call s", "compiled s"] * (
        not options.eager_only
    )
    table = harness.Table("Models in float16", "model", "batch", "jitnet ms", *columns)
    with harness.empty_cache() as folder:
        os.environ.update(
            TORCHINDUCTOR_CACHE_DIR=f"{folder}/torch", TRITON_CACHE_DIR=f"{folder}/triton"
        )
        for batch, (name, path) in itertools.product(BATCHES, paths.items()):
            seconds, firsts = times(name, path, batch, options)
            table.row(
                name, batch, *timing.compared(*seconds), *firsts[::2] * (not options.eager_only)
            )
    table = harness.Table("Error against the CPU", "model", "float32", "tf32", "float16")
    for name, path in paths.items():
        accuracy(table, name, path)


if __name__ == "__main__":
    main()
