"""The cost of a call that has next to nothing to compute, beside onnxruntime and numpy."""

from collections.abc import Callable
from functools import partial

import numpy as np
from onnx import helper

import jitnet as jn
import jitnet.lang as jl
from bench.support import harness

X, Y = harness.normal(2, 4, 4)
NODES = {"Relu": {"x": X}, "Add": {"x": X, "y": Y}}


@jn.op
def product(a, b):
    return jl.compute(a.shape, lambda *index: a[index] * b[index])


def compare(
    table: harness.Table,
    name: str,
    ours: Callable[[], object],
    theirs: Callable[[], object],
    rounds: int,
) -> None:
    own, peer = harness.race(ours, theirs, rounds=rounds, block=0.1)
    table.row(name, 1e6 * own, 1e6 * peer, own / peer)


def time_models(rounds: int) -> None:
    table = _table("A model of one node, on 4 x 4 floats", "onnxruntime")
    for op_type, inputs in NODES.items():
        model = harness.graph_model([helper.make_node(op_type, list(inputs), ["out"])], inputs)
        ours = partial(jn.load(model).run, inputs)
        theirs = partial(harness.session(model, 1).run, ["out"], inputs)
        harness.checked_error(op_type, ours()["out"], theirs()[0])
        compare(table, op_type, ours, theirs, rounds)


def time_eager(rounds: int) -> None:
    table = _table("An eager op, on 4 x 4 floats", "numpy")
    x, y = jn.tensor(X), jn.tensor(Y)
    calls = {
        "`x + y`": (lambda: x + y, lambda: X + Y),
        "`x * 2.5`": (lambda: x * 2.5, lambda: X * 2.5),
        "`exp(x)`": (lambda: jn.exp(x), lambda: np.exp(X)),
        "`x @ y`": (lambda: x @ y, lambda: X @ Y),
        "`x.sum(1)`": (lambda: x.sum(1), lambda: X.sum(1)),
        "a user's `x * y`": (lambda: product(x, y), lambda: X * Y),
    }
    for name, (ours, theirs) in calls.items():
        harness.checked_error(name, ours(), theirs())
        compare(table, name, ours, theirs, rounds)


def _table(title: str, peer: str) -> harness.Table:
    return harness.Table(title, "call", "jitnet µs", f"{peer} µs", f"time over {peer}'s")


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    time_models(args.rounds)
    time_eager(args.rounds)
    harness.print_hardware("onnxruntime")


if __name__ == "__main__":
    main()
