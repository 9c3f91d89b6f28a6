"""Compiles, checks and times one op: `python -m bench.gpu.user_ops.measure NAME ROUNDS LIMIT`.

It reports in lines of JSON. The first says that all is compiled. It then waits for a line of input,
which grants it the GPU, and reports each side as that ends. So a gradient that fails leaves the
forward pass's figures.
"""

import json
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

import jitnet as jn
from bench.gpu import timing
from bench.gpu.steps import jitnet_step, torch_step
from bench.gpu.user_ops.cases import CASES, GpuCase
from jitnet.eager.jit.explain import plans_of

WIDER = {torch.float16: torch.float32, torch.float32: torch.float64}
TOLERANCE, FLOAT16_TOLERANCE = 1e-3, 2e-3
RUNS = 10  # that must give the same bits
BLOCK, SLOW = 0.02, 0.2  # seconds of a timed block, and of a call that gets only one


def report(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


class PeerTimeout(BaseException):
    """Not an Exception, so that torch.compile does not take it for a fault of its own."""


class Side:
    """The op alone or with its gradient, in each engine."""

    def __init__(
        self,
        case: GpuCase,
        name: str,
        operands: Sequence[Any],
        limit: int,
        earlier: "Side | None" = None,
    ) -> None:
        """A peer that takes over `limit` seconds to compile is left out from then on."""
        self.name, self._notes, self._limit = name, [], limit
        variables = operands[: len(operands) - case.tables] if name == "gradient" else ()
        wanted = [n for n, x in enumerate(variables) if x.is_floating_point()]
        op, twin = (partial(function, **case.statics) for function in (case.op, case.twin))
        tensors = [jn.from_dlpack(x) for x in operands]
        like = next(x for x in operands if x.is_floating_point())
        cotangent = like.new_empty(shape_of(op, tensors)).normal_()
        self._arguments = cotangent, *operands
        self._ours = partial(jitnet_step(op, wanted), jn.from_dlpack(cotangent), *tensors)
        for plan in plans_of(self._ours.func, *self._ours.args):
            plan.compile()
        self._peers = {"eager": partial(torch_step, twin, wanted)}
        if not (case.peer_loops or (earlier and "compiled" not in earlier._peers)):
            self._compile("compiled", twin, wanted)
        if case.flex:
            self._compile("FlexAttention", case.flex(*operands), wanted)

    def _compile(self, name: str, twin: Callable, wanted: Sequence[int]) -> None:
        step = partial(torch_step, torch.compile(twin, dynamic=False), wanted)
        try:
            signal.signal(signal.SIGALRM, self._give_up)
            signal.alarm(self._limit)
            step(*self._arguments)
        except (Exception, PeerTimeout) as error:
            self._notes.append(f"{name} PyTorch is left out: {str(error).splitlines()[0]}")
        else:
            self._peers[name] = step
        signal.alarm(0)
        torch.cuda.empty_cache()

    def _give_up(self, *_: object) -> None:
        raise PeerTimeout(f"it did not compile in {self._limit} s")

    def measure(self, rounds: int) -> None:
        """Checks all engines against eager PyTorch in a wider type, and then times them."""
        wide = (x.to(WIDER.get(x.dtype, x.dtype)) for x in self._arguments)
        expected = self._peers["eager"](*wide)
        torch.cuda.empty_cache()
        bound = FLOAT16_TOLERANCE if self._arguments[0].dtype == torch.float16 else TOLERANCE
        first = [torch.from_dlpack(x) for x in self._ours()]
        for actual, exact in zip(first, expected, strict=True):
            timing.checked_error("jitnet", actual, exact, bound)
        for _ in range(RUNS - 1):
            if not all(map(torch.equal, first, map(torch.from_dlpack, self._ours()))):
                sys.exit("jitnet gave other bits in a later run")
        times = {"jitnet": seconds_of(self._ours, rounds)}
        for name, step in self._peers.items():
            call = partial(step, *self._arguments)
            if not (error := max(map(timing.error_of, call(), expected))) <= bound:
                self._notes.append(f"{name} PyTorch has a relative error of {error:.1e}")
            times[name] = seconds_of(call, rounds)
        report(side=self.name, times=times, notes=self._notes)


def shape_of(op: Callable, tensors: Sequence[Any]) -> tuple[int, ...]:
    """The shape of the op's result, from a trace that is not run."""
    shapes = []
    plans_of(lambda *given: shapes.append(op(*given).shape), *tensors)
    return tuple(shapes[0])


def seconds_of(call: timing.Call, rounds: int) -> float:
    """The time on the device. A slow call gets fewer runs."""
    if (once := timing.seconds(call)) > SLOW:
        return min(once, timing.seconds(call))
    count = min(max(round(BLOCK / timing.seconds(call, 2)), 1), 10)
    return timing.on_device(call, rounds=rounds, count=count)[0]


def main() -> None:
    name, rounds, limit = sys.argv[1:]
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    case = CASES[name]
    operands = [torch.tensor(array, device="cuda") for array in case.inputs()]
    sides: list[Side] = []
    for side in case.sides:
        sides.append(Side(case, side, operands, int(limit), *sides))
    torch.cuda.synchronize()
    report(compiled=True)
    if sys.stdin.readline():
        for side in sides:
            side.measure(int(rounds))


if __name__ == "__main__":
    main()
