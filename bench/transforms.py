"""Per-sample gradients of small convolutional networks, beside `torch.func`.

PyTorch runs `vmap(grad(loss))` eagerly and under `torch.compile`, and the faster one counts.
"""

import numpy as np
import torch
from torch import func

import jitnet as jn
from bench.support import harness

BATCH, CLASSES = 64, 10


def two_layers(nn):
    return [
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, CLASSES)),
    ]


def strided(nn):
    return [
        *(nn.Conv2d(1, 16, 8, 2, padding=3), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, 2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(32 * 4 * 4, 32), nn.Tanh(), nn.Linear(32, CLASSES)),
    ]


def three_layers(nn):
    return [
        *(nn.Conv2d(3, 32, 3, padding=1), nn.GroupNorm(8, 32), nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.GroupNorm(8, 64), nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1)),
        *(nn.Flatten(), nn.Linear(64, CLASSES)),
    ]


NETWORKS = {
    "two layers, 28 x 28": (two_layers, (1, 28, 28)),
    "strided, 28 x 28": (strided, (1, 28, 28)),
    "three layers with group norm, 32 x 32": (three_layers, (3, 32, 32)),
}


def per_sample(library, net, cross_entropy):
    """The same program in either library."""

    def loss(parameters, image, label):
        logits = library.functional_call(net, parameters, (image[None],))
        return cross_entropy(logits, label[None])

    return library.vmap(library.grad(loss), (None, 0, 0))


def calls_for(layers, shape):
    """jitnet's call, and PyTorch's eager and compiled ones."""
    torch.manual_seed(0)
    theirs, ours = torch.nn.Sequential(*layers(torch.nn)), jn.nn.Sequential(*layers(jn.nn))
    weights = {name: x.detach() for name, x in theirs.named_parameters()}
    batch = harness.normal(BATCH, *shape), np.arange(BATCH) % CLASSES
    mapped = per_sample(jn, ours, jn.nn.cross_entropy)
    given = {name: jn.tensor(x.numpy()) for name, x in weights.items()}, *map(jn.tensor, batch)
    eager = per_sample(func, theirs, torch.nn.functional.cross_entropy)
    compiled, operands = torch.compile(eager), (weights, *map(torch.from_numpy, batch))
    return lambda: mapped(*given), lambda: eager(*operands), lambda: compiled(*operands)


def main():
    options = harness.parser(__doc__).parse_args()
    harness.print_hardware("torch")
    for threads in harness.THREADS:
        jn.set_threads(threads)
        torch.set_num_threads(threads)
        torch.compiler.reset()
        table = harness.Table(
            f"Per-sample gradients of {BATCH} images, {harness.thread_count(threads)}",
            *("network", "jitnet, ms", "torch.func, ms", "compiled, ms", "speed", "error"),
        )
        for name, network in NETWORKS.items():
            ours, eager, compiled = calls = calls_for(*network)
            error = harness.checked_error(name, ours(), eager())
            harness.checked_error(f"{name}, compiled", compiled(), eager())
            own, *peers = harness.race(*calls, rounds=options.rounds)
            table.row(name, *(1e3 * x for x in (own, *peers)), min(peers) / own, f"{error:.0e}")


if __name__ == "__main__":
    main()
