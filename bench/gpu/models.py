"""Whole models in float16 on a GPU, beside eager PyTorch and torch.compile."""

import itertools
from functools import cache, partial

import torch

import jitnet as jn
from bench.gpu import networks, timing
from bench.support import harness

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


def contenders(name: str, path, batch: int) -> tuple[torch.Tensor, dict[str, timing.Call]]:
    """The result in float32, and each engine's call. jitnet's first also loads the file."""
    inputs, module = [x.cuda() for x in networks.inputs(name, batch)], networks.module(name).cuda()
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    expected, tensors = module(*inputs), list(map(jn.from_dlpack, inputs))
    load = cache(partial(jn.load, path, "cuda", precision=16))
    module = module.half().to(memory_format=torch.channels_last)
    fp16 = [x.half().to(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs]
    torch.compiler.reset()
    compiled = torch.compile(module, mode="reduce-overhead", dynamic=False)
    return expected, {
        "jitnet": lambda: load()(*tensors),
        "eager": partial(module, *fp16),
        "compiled": partial(compiled, *fp16),
    }


def times(name: str, path, batch: int, options) -> list[float]:
    """The seconds of a call, for jitnet, eager PyTorch and torch.compile."""
    expected, engines = contenders(name, path, batch)
    calls = list(engines.values())[: 3 - options.eager_only]
    for call in calls * 4:  # the later calls are replays
        timing.checked_error(name, call(), expected, 1e-2)
    return timing.race(*calls, rounds=options.rounds)


def main() -> None:
    options = timing.options(__doc__, networks.NETWORKS)
    torch.set_grad_enabled(False)
    timing.print_hardware()
    paths = {name: networks.exported(name, options.models) for name in options.names}
    columns = timing.peer_columns(options)
    table = harness.Table("Models in float16", "model", "batch", "jitnet ms", *columns)
    for batch, (name, path) in itertools.product(BATCHES, paths.items()):
        table.row(name, batch, *timing.compared(*times(name, path, batch, options)))
    table = harness.Table("Error against the CPU", "model", "float32", "tf32", "float16")
    for name, path in paths.items():
        accuracy(table, name, path)


if __name__ == "__main__":
    main()
