"""Whole models in float16 on a GPU, beside eager PyTorch and torch.compile."""

from functools import partial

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


def times(name: str, path, batch: int, options) -> list[float]:
    """The seconds of jitnet, of eager PyTorch and, if asked for, of torch.compile."""
    inputs, twin = [x.cuda() for x in networks.inputs(name, batch)], networks.module(name).cuda()
    model, expected = jn.load(path, "cuda", precision=16), twin(*inputs)
    ours = partial(model, *map(jn.from_dlpack, inputs))
    twin = twin.half().to(memory_format=torch.channels_last)
    halves = [x.half().to(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs]
    calls = [ours, partial(twin, *halves)]
    if options.compile:
        torch.compiler.reset()
        calls.append(partial(torch.compile(twin, mode="reduce-overhead", dynamic=False), *halves))
    for call in calls * 4:  # the later calls are replays
        timing.checked_error(name, call(), expected, 1e-2)
    return timing.race(*calls, rounds=options.rounds)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    parser.add_argument("names", nargs="*", default=list(networks.NETWORKS))
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    timing.print_hardware()
    paths = {name: networks.exported(name, options.models) for name in options.names}
    table = harness.Table("Error against the CPU", "model", "float32", "tf32", "float16")
    for name, path in paths.items():
        accuracy(table, name, path)
    peers = ["eager", "compiled"][: 1 + options.compile]
    columns = [title for peer in peers for title in (f"{peer} ms", "speed-up")]
    table = harness.Table("Models in float16", "model", "batch", "jitnet ms", *columns)
    for name, path in paths.items():
        for batch in BATCHES:
            ours, *others = times(name, path, batch, options)
            table.row(name, batch, 1e3 * ours, *(x for t in others for x in (1e3 * t, t / ours)))


if __name__ == "__main__":
    main()
