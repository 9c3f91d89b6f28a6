"""Fits a small network to a curve, with each rank taking a share of every batch.

    pip install ".[mpi]" mpich
    mpiexec -n 2 python examples/data_parallel.py

Without mpiexec it runs as one process, and prints the same losses.
"""

import numpy as np

import jitnet as jn
from jitnet import distributed

BATCH, STEPS = 240, 200


def main():
    jn.seed(0)
    net = jn.nn.Sequential(jn.nn.Linear(1, 32), jn.nn.Tanh(), jn.nn.Linear(32, 1))
    optimizer = distributed.DataParallel(jn.optim.SGD(net.parameters(), lr=0.02, momentum=0.9))

    @jn.jit
    def step(x, y):
        optimizer.zero_grad()
        loss = jn.nn.mse_loss(net(x), y)
        loss.backward()
        optimizer.step()
        return loss

    generator = np.random.default_rng(0)  # every rank draws the same batches
    for number in range(1, STEPS + 1):
        x = generator.uniform(-3, 3, (BATCH, 1)).astype(np.float32)
        loss = step(*distributed.shard(x, np.sin(x), drop_last=True))
        if number % 50 == 0:
            mean = distributed.average(loss)  # which every rank must call
            if distributed.rank() == 0:
                print(f"step {number:>3}: loss {mean:.4f}")


if __name__ == "__main__":
    main()
