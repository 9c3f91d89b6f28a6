"""The time to load and plan very large graphs, which should grow as their size does."""

import gc
import time
from collections import deque

import numpy as np
from onnx import helper

import jitnet as jn
from bench.support import harness
from jitnet.eager.jit.explain import plans_of

SIZES = (5_000, 10_000, 20_000, 50_000)
INPUTS = {"x": harness.normal(4, 16)}


def chain(size: int) -> bytes:
    """Each node reads the one before it."""
    steps = (("Mul", ["scale"]), ("Add", ["x"]), ("Tanh", []))
    nodes, last = [], "x"
    for number in range(size):
        op_type, others = steps[number % len(steps)]
        nodes.append(helper.make_node(op_type, [last, *others], [last := f"t{number}"]))
    return harness.graph_model(nodes, INPUTS, {"scale": np.array(0.5, np.float32)})


def wide(size: int) -> bytes:
    """Half of the nodes scale the input, each by its own weights, and the rest add up pairs."""
    rows = harness.normal(size // 2, 16)
    weights = {f"w{number}": row for number, row in enumerate(rows)}
    nodes = [helper.make_node("Mul", ["x", name], [f"x{name}"]) for name in weights]
    terms = deque(node.output[0] for node in nodes)
    while len(terms) > 1:
        terms.append(f"t{len(nodes)}")
        nodes.append(helper.make_node("Add", [terms.popleft(), terms.popleft()], [terms[-1]]))
    return harness.graph_model(nodes, INPUTS, weights)


def measure(table: harness.Table, name: str, size: int, content: bytes) -> None:
    """Adds a row, once the model that was timed has given the right answer."""
    gc.collect()
    start = time.perf_counter()
    model = jn.load(content)
    loaded = time.perf_counter()
    plans = plans_of(model, **INPUTS)
    planned = time.perf_counter()
    peer = harness.peer(content, 1)
    peer_seconds = time.perf_counter() - planned
    harness.checked_error(f"{name} of {size} nodes", model.run(INPUTS), peer(INPUTS))
    kernels = sum(len(plan.launches) for plan in plans)
    times = loaded - start, planned - loaded, 1e6 * (planned - start) / size
    table.row(name, f"{size:,}", f"{kernels:,}", *times, peer_seconds)
    model.release()


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--sizes", type=harness.positive, nargs="+", default=SIZES, help="nodes")
    args = parser.parse_args()
    table = harness.Table(
        "Loading and planning, without compiling",
        *("graph", "nodes", "launches", "load s", "plan s", "µs a node", "onnxruntime's load s"),
    )
    for build in (chain, wide):
        jn.load(build(10)).run(INPUTS)  # the first model pays for the imports
        for size in args.sizes:
            measure(table, build.__name__, size, build(size))
    harness.print_hardware("onnxruntime")


if __name__ == "__main__":
    main()
