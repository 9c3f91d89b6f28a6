"""One AdamW step of a real model, written once for jitnet and once for PyTorch.

`python -m bench.steps ENGINE MODEL THREADS` takes a few steps and reports its memory. So that
it holds only one engine, each is imported where it is used.
"""

import json
import sys
from pathlib import Path

import numpy as np

from bench.once import megabytes

MODELS = ("resnet18_batchnorm", "minilm")
BATCH, LENGTH, WIDTH, CLASSES = 8, 64, 384, 4
RATE = 1e-5
CHECKED_STEPS = 3


def batch_for(name):
    """The model's inputs, and then the labels."""
    generator = np.random.default_rng(0)
    if name != "minilm":
        images = generator.standard_normal((BATCH, 3, 224, 224), np.float32)
        return images, generator.integers(0, 1000, BATCH)
    ids = generator.integers(1000, 30000, (BATCH, LENGTH))
    mask = np.arange(LENGTH) < np.linspace(LENGTH // 2, LENGTH, BATCH)[:, None]
    return ids, mask.astype(np.int64), np.zeros_like(ids), generator.integers(0, CLASSES, BATCH)


def head_weights():
    """The weight and bias of the classifier on MiniLM's first token."""
    weight = np.random.default_rng(1).normal(0, 0.05, (CLASSES, WIDTH))
    return weight.astype(np.float32), np.zeros(CLASSES, np.float32)


def jitnet_step(path):
    """The jitted step for the model at `path`, and its batch: `step(*batch)` gives the loss."""
    import jitnet as jn

    name, model = Path(path).parent.name, jn.load(path, mode="train").train()
    head = [jn.Variable(x) for x in head_weights()] if name == "minilm" else []
    optimizer = jn.optim.AdamW([*model.parameters(), *head], lr=RATE)

    @jn.jit
    def step(*batch):
        optimizer.zero_grad()
        output = model(*batch[:-1])
        loss = jn.nn.cross_entropy(jn.linear(output[:, 0], *head) if head else output, batch[-1])
        loss.backward()
        optimizer.step()
        return loss

    return step, tuple(map(jn.tensor, batch_for(name)))


def torch_step(path):
    """The same in eager PyTorch. MiniLM's file has no Dropout nodes, so its twin drops nothing."""
    import torch
    from torch.nn import functional

    from bench import zoo

    name = Path(path).parent.name
    model = zoo.torch_twin(name).train(name != "minilm")
    head = [torch.tensor(x, requires_grad=True) for x in head_weights()] if name == "minilm" else []
    optimizer = torch.optim.AdamW([*model.parameters(), *head], lr=RATE)

    def step(*batch):
        optimizer.zero_grad()
        output = model(*batch[:-1])
        logits = functional.linear(output[:, 0], *head) if head else output
        loss = functional.cross_entropy(logits, batch[-1])
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, tuple(map(torch.from_numpy, batch_for(name)))


def first_losses(step, batch):
    """The losses of a few steps. All but the first depend on the gradients and the update."""
    return [step(*batch).item() for _ in range(CHECKED_STEPS)]


def main():
    engine, path, threads = sys.argv[1:]
    if engine == "jitnet":
        import jitnet as jn
        import jitnet.graph

        jn.set_threads(int(threads))
    else:
        from bench import zoo

        zoo.torch.set_num_threads(int(threads))
    imported = megabytes("VmRSS")
    losses = first_losses(*{"jitnet": jitnet_step, "torch": torch_step}[engine](path))
    print(json.dumps({"losses": losses, "imported": imported, "peak": megabytes("VmHWM")}))


if __name__ == "__main__":
    main()
