"""What each rank of a test's job runs: python ranks.py SCENE"""

import os
import sys

import numpy as np

import jitnet as jn
from jitnet import distributed


def trained(jitted, device, clipped):
    """The weights and losses after a few steps on this rank's shard of each batch."""
    jn.seed(distributed.rank())  # the ranks start apart
    net = jn.nn.Sequential(jn.nn.Linear(6, 6), jn.nn.Linear(6, 6)).to(device)
    net.freeze("0.bias")
    sgd = jn.optim.SGD(net.parameters(), lr=0.5)
    optimizer = distributed.DataParallel(sgd, bucket_bytes=200)
    scheduler = jn.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def step(x, y):
        optimizer.zero_grad()
        loss = jn.nn.mse_loss(net(x), y)
        loss.backward()
        if clipped:
            optimizer.average_gradients()
            jn.optim.clip_grad_norm(net.parameters(), 0.1)
        optimizer.step(average=not clipped)
        scheduler.step()
        return loss

    step, random, losses = jn.jit(step) if jitted else step, np.random.default_rng(0), []
    for length in (8, 12, 4) if clipped else (8, 8, 8):
        batch = random.standard_normal((2, length, 6), np.float32)
        loss = step(*(jn.tensor(x, device=device) for x in distributed.shard(*batch)))
        losses.append(distributed.average(loss).item())
    return np.concatenate([losses, *(p.numpy().ravel() for p in net.parameters())])


def float16_mean():
    """Each rank's gradient fits into float16, but their sum does not."""
    weight = jn.Variable(np.zeros(2, np.float16), device="reference")
    weight.grad = np.array([60000, distributed.rank()], np.float16)
    distributed.DataParallel(jn.optim.SGD([weight], lr=1)).average_gradients()
    return weight.grad.numpy()


def refusal():
    """The error of a step for which one rank lacks a gradient. The job can go on after it."""
    try:
        step_unless(lambda weights: setattr(weights[1], "grad", None))
    except jn.DistributedError as error:
        return str(error)
    return "none"


def train():
    np.savez(
        f"{distributed.rank()}-of-{distributed.size()}",
        eager=trained(jitted=False, device="reference", clipped=False),
        jitted=trained(jitted=True, device="cpu", clipped=False),
        clipped=trained(jitted=True, device="reference", clipped=True),
        refusal=refusal(),
        float16_mean=float16_mean(),
        threads=jn.get_threads(),
        local_rank=distributed.local_rank(),
        share=distributed.shard({"x": np.arange(5)}, drop_last=True)["x"],
    )


def step_unless(mishap):
    """Takes a step, but for rank 1, which first meets with `mishap`."""
    weights = [jn.Variable(np.ones(2, np.float32), device="reference") for _ in range(3)]
    optimizer = distributed.DataParallel(jn.optim.SGD(weights, lr=1))
    sum(weights).sum().backward()
    if distributed.rank() == 1:
        mishap(weights)
    optimizer.step()


SCENES = {
    "train": train,
    "mean": lambda: print(
        f"{distributed.average(float(distributed.rank())).item()} of {distributed.size()}"
    ),
    "raise": lambda: step_unless(lambda weights: 1 / 0),
    "early": lambda: 1 / 0 if os.environ["PMI_RANK"] == "1" else distributed.barrier(),
    "exit": lambda: step_unless(lambda weights: sys.exit(0)),
}

if __name__ == "__main__":
    SCENES[sys.argv[1]]()
