"""Jobs at two sizes, one ten times the other. Time and memory should grow no faster than the work.

Each runs in a new process, after a small run that compiles its kernels.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import jitnet as jn
import jitnet.lang as jl
from bench.once import megabytes
from bench.support import harness
from jitnet import nn

Run = Callable[[int], object]


def new_shapes() -> Run:
    layer = jn.jit(lambda x, w: jn.softmax(x @ w, -1))

    def run(count: int) -> None:
        for n in range(count):
            rows, inner = divmod(n, 100)
            y = layer(np.ones((rows + 2, inner + 2), "f"), np.ones((inner + 2, 8), "f"))
            assert np.allclose(y, 1 / 8)

    return run


def training_steps() -> Run:
    net = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 4))
    optimizer, x = jn.optim.AdamW(net.parameters()), harness.normal(16, 32)

    def run(count: int) -> None:
        for _ in range(count):
            optimizer.zero_grad()
            nn.cross_entropy(net(x), np.arange(16) % 4).backward()
            optimizer.step()
        assert net(x).argmax(1).tolist() == [0, 1, 2, 3] * 4 or count < 500

    return run


def tape_length() -> Run:
    def run(count: int) -> None:
        y = x = jn.Variable(np.ones(256, "f"))
        for _ in range(count):
            y = y + x
        y.sum().backward()
        assert np.all(x.grad.numpy() == count + 1)

    return run


def loop_steps() -> Run:
    net = nn.LSTM(64, 64)

    def run(count: int) -> None:
        net(np.ones((count, 4, 64), "f"))[0].mean().backward()
        assert all(np.isfinite(x.grad).all() for x in net.parameters())

    return run


def attention_tokens() -> Run:
    @jn.op
    def attention(q, k, v):
        def process(i, d):
            def weight(j):
                return jl.exp(jl.sum(q[i, e] * k[j, e] for e in jl.range(64)) / 8)

            total = jl.sum(weight(j) * v[j, d] for j in jl.range(i + 1))
            return total / jl.sum(weight(j) for j in jl.range(i + 1))

        return jl.compute(v.shape, process)

    def run(count: int) -> None:
        x, v = harness.normal(count, 64) / 2, jn.Variable(np.ones((count, 64), "f"))
        (y := attention(x, x, v)).sum().backward()
        assert np.allclose(y.detach(), 1, atol=1e-4)

    return run


class Job(NamedTuple):
    """What makes a run, its usual size, and the factor by which ten times that adds work."""

    make: Callable[[], Run]
    size: int
    work: int = 10


JOBS = {
    "new shapes": Job(new_shapes, 1_000),
    "eager training steps": Job(training_steps, 1_000),
    "ops on the tape": Job(tape_length, 10_000),
    "LSTM steps, with gradients": Job(loop_steps, 2_000),
    "causal attention's tokens, with a gradient": Job(attention_tokens, 2_000, work=100),
}


def measure(name: str, size: int) -> tuple[float, float]:
    """The seconds of a run, and the megabytes by which it raises the peak."""
    run = JOBS[name].make()
    for small in 300, 301:
        run(small)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmHWM")
    return harness.seconds(lambda: run(size)), megabytes("VmHWM") - before


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    if run := parser.parse_args().run:
        print(json.dumps(measure(run[0], int(run[1]))))
        return
    columns = "size", "s", "MB", "work grows", "time grows", "MB at ten times the size"
    table = harness.Table("Ten times the job", "job", *columns)
    for name, (_, size, work) in JOBS.items():
        runs = (harness.in_process(__spec__.name, "--run", name, n)[1] for n in (size, 10 * size))
        (seconds, memory), (longer, more) = runs
        table.row(name, f"{size:,}", seconds, memory, work, longer / seconds, more)
    harness.print_hardware()


if __name__ == "__main__":
    main()
