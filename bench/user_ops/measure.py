"""Checks and times one op: `python -m bench.user_ops.measure MODULE NAME ROUNDS SECONDS`.

It prints a line of JSON for each side as that ends, so a gradient that fails leaves the forward
pass's figures. SIGALRM ends the process if jitnet's first call takes over SECONDS.
"""

import json
import resource
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch

import jitnet as jn
from bench.support import harness
from bench.user_ops.case import Operands

THREADS = max(harness.THREADS)
MEMORY_LIMIT = 8 << 30  # bytes
TOLERANCE = 1e-3
BLOCK = 0.15  # seconds

Call = Callable[[], list[Any]]


def gradients(function: Callable, operands: Sequence, variables: Sequence, cotangent: Any) -> list:
    """A forward and a backward pass, in either engine."""
    for variable in variables:
        variable.grad = None
    function(*operands).backward(cotangent)
    return [variable.grad for variable in variables]


def call_of(
    function: Callable, arrays: Operands, cotangent: Any, tensor: Callable, variable: Callable
) -> Call:
    """A call that gives the output or, with a cotangent, the gradient of each float32 operand."""
    if cotangent is None:
        operands = [tensor(array) for array in arrays]
        return lambda: [function(*operands)]
    operands = [(variable if array.dtype == np.float32 else tensor)(array) for array in arrays]
    variables = [x for x, array in zip(operands, arrays, strict=True) if array.dtype == np.float32]
    return partial(gradients, function, operands, variables, tensor(cotangent))


jitnet_call = partial(call_of, tensor=jn.tensor, variable=jn.Variable)
torch_call = partial(
    call_of, tensor=torch.tensor, variable=partial(torch.tensor, requires_grad=True)
)


def results_of(call: Call) -> dict[int, Any]:
    return {position: result.numpy() for position, result in enumerate(call())}


def measure(module: str, name: str, rounds: int, limit: int) -> None:
    case = import_module(f"bench.user_ops.{module}").CASES[name]
    eager = getattr(import_module(f"bench.user_ops.peers.{module}"), name)
    peers = [eager] if case.peer_loops else [eager, torch.compile(eager, dynamic=False)]
    arrays = case.inputs()
    shape = eager(*map(torch.tensor, arrays)).shape
    cotangents = {
        "forward": None,
        "gradient": np.random.default_rng(1).standard_normal(shape, np.float32),
    }
    for side in case.sides:
        ours = jitnet_call(case.op, arrays, cotangents[side])
        theirs = [torch_call(peer, arrays, cotangents[side]) for peer in peers]
        expected = results_of(theirs[0])
        signal.alarm(limit)
        harness.checked_error("jitnet", results_of(ours), expected, TOLERANCE)
        signal.alarm(0)
        for compiled in theirs[1:]:
            harness.checked_error("torch.compile", results_of(compiled), expected, TOLERANCE)
        own, *others = harness.race(ours, *theirs, rounds=rounds, block=BLOCK)
        print(json.dumps({side: [own, min(others)]}), flush=True)


def main() -> None:
    module, name, rounds, limit = sys.argv[1:]
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    jn.set_threads(THREADS)
    torch.set_num_threads(THREADS)
    measure(module, name, int(rounds), int(limit))


if __name__ == "__main__":
    main()
