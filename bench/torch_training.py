"""Training steps of Hugging Face architectures under torch.compile, beside eager and Inductor.

A step is the loss and its gradients, in float32 on the CPU and under bfloat16 autocast on a GPU.
The first step is timed in a new process, with empty caches.
"""

from __future__ import annotations

import argparse
import copy
import json
import os
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import torch

import jitnet as jn
from bench.gpu import timing
from bench.support import architectures, harness

TOLERANCES = {"cpu": 1e-3, "cuda": 1e-1}


def parse() -> argparse.Namespace:
    parser = harness.parser(__doc__)
    add, names = parser.add_argument, architectures.NAMES
    add("names", nargs="*", default=names, help=f"of {', '.join(names)} and gpt2-small")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--width", type=harness.positive, default=256, help="the hidden size, a multiple of 64")
    add("--batch", type=harness.positive, default=8)
    add("--eager-only", action="store_true", help="leave Inductor out")
    add("--first-step-of", help=argparse.SUPPRESS)
    return parser.parse_args()


def stepper(engine: str, model: Any, inputs: dict[str, Any]) -> Callable[[], list[Any]]:
    """A function that takes one step in a copy of `model`, and returns the gradients."""
    forward = model = copy.deepcopy(model)
    if engine == "jitnet":
        forward = torch.compile(model, backend=jn.torch.backend, options={"fallback": False})
    elif engine != "eager":
        forward = torch.compile(model, mode="reduce-overhead" if "graphs" in engine else None)
    parameters, on_gpu = list(model.parameters()), model.device.type == "cuda"

    def step() -> list[Any]:
        for x in parameters:
            x.grad = None
        with torch.autocast("cuda", torch.bfloat16, enabled=on_gpu):
            loss = forward(**inputs).loss
        loss.backward()
        return [x.grad for x in parameters]

    return step


def first_step(engine: str, name: str, options: argparse.Namespace) -> float:
    """Its seconds in a new process, which leaves its kernels in the caches."""
    sizes = "--device", options.device, "--width", options.width, "--batch", options.batch
    return harness.in_process(__spec__.name, name, *sizes, "--first-step-of", engine)[1]


def measure(name: str, options: argparse.Namespace) -> tuple[object, ...]:
    compilers = ["jitnet"] if options.eager_only else ["jitnet", "Inductor"]
    first = [first_step(engine, name, options) for engine in compilers]
    graphs = ["Inductor, graphs"] * (options.device == "cuda" and not options.eager_only)
    built = architectures.build(name, options.width, options.batch, options.device)
    torch.compiler.reset()
    steps = {engine: stepper(engine, *built) for engine in (*compilers, *graphs, "eager")}
    ours, exact = (torch.cat([x.flatten() for x in steps[e]()]) for e in ("jitnet", "eager"))
    if not (error := (ours - exact).norm() / exact.norm()) <= TOLERANCES[options.device]:
        sys.exit(f"the gradients of {name} are wrong: their relative error is {error:.1e}")
    for step in steps.values():
        step()
    race = timing.race if options.device == "cuda" else harness.race
    times = dict(zip(steps, race(*steps.values(), rounds=options.rounds), strict=True))
    own, peer = times.pop("jitnet"), min(times, key=times.__getitem__)
    return *[*first, ""][:2], 1e3 * own, peer, times[peer] / own


def main() -> None:
    options = parse()
    warnings.simplefilter("ignore")
    if engine := options.first_step_of:
        built = architectures.build(*options.names, options.width, options.batch, options.device)
        clock = timing.seconds if options.device == "cuda" else harness.seconds
        print(json.dumps(clock(stepper(engine, *built))))
        return
    timing.print_hardware() if options.device == "cuda" else harness.print_hardware("torch")
    columns = "first step, s", "Inductor's, s", "step, ms", "fastest peer", "speed"
    table, speeds = (
        harness.Table("Training (speed: the peer's time over ours)", "model", *columns),
        [],
    )
    for name in options.names:
        with harness.empty_cache(), tempfile.TemporaryDirectory() as folder:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
            table.row(name, *(row := measure(name, options)))
        speeds.append(row[-1])
    table.row("geometric mean", "", "", "", "", statistics.geometric_mean(speeds))


if __name__ == "__main__":
    main()
