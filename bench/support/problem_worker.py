"""Compiles, checks and times one KernelBench problem, as a worker of `bench.kernelbench`.

It reports in lines of JSON: first that all is compiled, and, once a line of input has granted it
the machine, the times.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import json
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import jitnet as jn
from bench.gpu import timing
from bench.support import harness
from bench.support.problems import Problem
from jitnet.runtime.devices import backend_of

TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
WIDER = {torch.float32: torch.float64, torch.float16: torch.float32, torch.bfloat16: torch.float32}
WORTH_A_GRAPH = 0.2  # seconds of a call, below which its launches may be what takes the time


def cast(inputs: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    return [x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs]


def with_signs(x: Any) -> Any:
    """KernelBench's inputs are all positive, which hides the other branch of each relu."""
    if not (torch.is_tensor(x) and x.is_floating_point()):
        return x
    return torch.where(torch.rand_like(x) < 0.5, -x, x)


def error_of(actual: Any, expected: Any) -> float:
    """The norm of the difference over the norm. NaN and infinities must be in the same places."""
    errors = []
    for x, y in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if x.shape != y.shape:
            return float("inf")
        y = y if y.is_floating_point() else y.double()
        same = (x == y.to(x.dtype)) & ~x.isfinite() | x.isnan() & y.isnan()
        parts = (y - x).masked_fill_(same, 0), y.masked_fill(same, 0)
        difference, norm = (float(torch.linalg.vector_norm(part)) for part in parts)
        errors.append(difference / norm if norm else difference)
    return float(torch.tensor(errors).max())


class Trial:
    """One problem in each engine."""

    def __init__(self, problem: Problem, options: argparse.Namespace) -> None:
        self._problem, self._options, self.notes = problem, options, list[str]()
        self._dtype = getattr(torch, options.dtype)
        with torch.device(options.device):
            self._model = problem.model().to(self._dtype)
        if self._dtype != torch.float32 and not self._runs_in_eager():
            self.notes.append(f"eager PyTorch fails or overflows in {options.dtype}: it is float32")
            self._dtype = torch.float32
            with torch.device(options.device):
                self._model = problem.model()
        settings = {"fallback": False, "freeze": options.freeze}
        self._ours = torch.compile(
            self._model, backend=jn.torch.backend, dynamic=False, options=settings
        )
        self._peers: dict[str, Callable] = {}

    def _inputs(self) -> list[Any]:
        torch.set_default_dtype(self._dtype)  # some inputs take gigabytes
        with torch.device(self._options.device):
            inputs = cast(self._problem.inputs(), self._dtype)
        torch.set_default_dtype(torch.float32)
        return inputs

    def _runs_in_eager(self) -> bool:
        try:
            results = tree_leaves(copy.deepcopy(self._model)(*self._inputs()))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # it makes float32 tensors of its own
            return False
        return not any(x.isnan().any() for x in results)

    def compile(self) -> dict[str, float]:
        """The seconds that each compiler takes for its first call."""
        inputs, before = self._inputs(), jn.stats().launches
        seconds = {"jitnet": harness.seconds(partial(self._ours, *inputs))}
        self._ours(*inputs)  # a model that changes its own state may be compiled again
        if jn.stats().launches == before:
            sys.exit("Dynamo gave the backend nothing to compile")
        if not self._options.check_only:
            self._peers["eager"] = copy.deepcopy(self._model)
        # By default Dynamo leaves a recurrent layer to eager PyTorch. Inductor would unroll it.
        is_recurrent = any(isinstance(x, torch.nn.RNNBase) for x in self._model.modules())
        if not (self._options.check_only or self._options.eager_only or is_recurrent):
            compiled = torch.compile(self._peers["eager"], dynamic=False)
            try:
                seconds["Inductor"] = harness.seconds(partial(compiled, *inputs))
            except Exception as error:
                self.notes.append(f"Inductor is left out: {str(error).splitlines()[0]}")
            else:
                self._peers["Inductor"] = compiled
        return seconds

    def check(self) -> None:
        """Our error beside eager PyTorch in a wider type must be small, or near eager's own."""
        given = self._inputs()
        for label, inputs in ("its own", given), ("signed", [*map(with_signs, given)]):
            eager = copy.deepcopy(self._model)  # which has the state that our call starts from
            wide = WIDER[self._dtype]
            actual = self._ours(*inputs)
            bound = TOLERANCES[self._dtype]
            expected = copy.deepcopy(eager)(*inputs)
            if not error_of(actual, expected) <= bound:
                exact = eager.to(wide)(*cast(inputs, wide))
                error, own = error_of(actual, exact), error_of(expected, exact)
                if not error <= max(bound, 3 * own):
                    sys.exit(f"wrong on {label} inputs: an error of {error:.1e}, eager's {own:.1e}")

    def times(self) -> dict[str, float]:
        """The seconds of a call in each engine."""
        inputs, rounds = self._inputs(), self._options.rounds
        calls = {
            name: partial(f, *inputs) for name, f in {"jitnet": self._ours, **self._peers}.items()
        }
        if self._options.device == "cpu":
            return dict(
                zip(calls, harness.race(*calls.values(), rounds=rounds, block=0.1), strict=True)
            )
        for name in [*calls]:
            if timing.seconds(calls[name], 3) < WORTH_A_GRAPH:
                with contextlib.suppress(RuntimeError):  # it cannot be captured
                    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                        calls[name]()
                    calls[f"{name}, graph"] = graph.replay
        return dict(zip(calls, timing.race(*calls.values(), rounds=rounds), strict=True))


def main() -> None:
    name, settings = sys.argv[1:]
    options = argparse.Namespace(**json.loads(settings))
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = torch._dynamo.config.allow_rnn = True
    problem = Problem(Path(options.folder, f"{name}.py"))
    if options.shrink:
        problem.shrink(options.shrink * 1e9)
    trial = Trial(problem, options)
    first_calls = trial.compile()
    backend_of(options.device).trim()
    torch.cuda.empty_cache()
    print(json.dumps({"compiled": True}), flush=True)
    if sys.stdin.readline():
        print(json.dumps({"times": first_calls, "notes": trial.notes}), flush=True)
        trial.check()
        times = {} if options.check_only else trial.times()
        print(json.dumps({"times": times, "notes": []}), flush=True)


if __name__ == "__main__":
    main()
