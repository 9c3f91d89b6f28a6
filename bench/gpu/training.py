"""AdamW steps in bfloat16 on a GPU, beside PyTorch's autocast with its fused optimizer."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional

import jitnet as jn
from bench.gpu import networks, timing
from bench.support import harness

NAMES = "ResNet-50", "MiniLM"
BATCH, CLASSES, RATE, CHECKED_STEPS = 64, 384, 1e-4, 4


def logits(output):
    """MiniLM has no head, so the features of its first token serve as logits."""
    return output[:, 0] if output.ndim == 3 else output


def jitnet_step(path):
    """The jitted step, which takes the model's inputs and then the labels."""
    model = jn.load(path, "cuda", mode="train").train()
    optimizer = jn.optim.AdamW(model.parameters(), lr=RATE)

    @jn.jit(precision="bf16")
    def step(*batch):
        optimizer.zero_grad()
        loss = jn.nn.cross_entropy(logits(model(*batch[:-1])), batch[-1])
        loss.backward()
        optimizer.step()
        return loss

    return step


def torch_step(name: str, compiled: bool):
    """The same in PyTorch."""
    model = networks.module(name).cuda().to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)
    forward = torch.compile(model, mode="reduce-overhead", dynamic=False) if compiled else model

    def step(*batch):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = functional.cross_entropy(logits(forward(*batch[:-1])), batch[-1])
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def batch_for(name: str) -> list[torch.Tensor]:
    """The model's inputs, and then the labels."""
    labels = torch.randint(CLASSES, (BATCH,), generator=torch.Generator().manual_seed(0))
    return [x.cuda() for x in (*networks.inputs(name, BATCH), labels)]


def main() -> None:
    options = timing.options(__doc__, NAMES)
    torch.backends.cudnn.benchmark = True
    timing.print_hardware()
    columns = timing.peer_columns(options)
    table = harness.Table(f"Training steps at batch {BATCH}", "model", "jitnet ms", *columns)
    for name in options.names:
        batch, step = batch_for(name), jitnet_step(networks.exported(name, options.models))
        last = [x.to(memory_format=torch.channels_last) if x.ndim == 4 else x for x in batch]
        calls = [partial(step, *map(jn.from_dlpack, batch))]
        calls += [
            partial(torch_step(name, compiled), *last)
            for compiled in (False, True)[: 2 - options.eager_only]
        ]
        losses = [[call().item() for _ in range(CHECKED_STEPS)] for call in calls]
        np.testing.assert_allclose(losses[0], losses[1], rtol=1e-2, err_msg=f"{name}'s losses")
        table.row(name, *timing.compared(*timing.race(*calls, rounds=options.rounds, block=0.2)))


if __name__ == "__main__":
    main()
