"""Ops written as a user would write them, beside numpy's BLAS and onnxruntime."""

from collections.abc import Callable
from functools import partial

import numpy as np
from onnx import helper
from threadpoolctl import threadpool_limits

import jitnet as jn
import jitnet.lang as jl
from bench.support import harness

SIZE = 1024
# batch, channels, filters, height and width, taps, stride
CONVOLUTIONS = ((2, 64, 64, 56, 3, 1), (2, 256, 256, 14, 3, 1), (2, 3, 64, 224, 7, 2))


@jn.op
def matmul(a, b):
    def process(i, j):
        return jl.sum(a[i, k] * b[k, j] for k in jl.range(a.shape[1]))

    return jl.compute((a.shape[0], b.shape[1]), process)


@jn.op
def conv2d(x, w, *, stride=1, pad=0):
    (batch, channels, height, width), (filters, _, rows, columns) = x.shape, w.shape

    def process(n, f, i, j):
        return jl.sum(
            jl.load(x, (n, c, i * stride + r - pad, j * stride + s - pad), other=0) * w[f, c, r, s]
            for c in jl.range(channels)
            for r in jl.range(rows)
            for s in jl.range(columns)
        )

    sizes = (height + 2 * pad - rows) // stride + 1, (width + 2 * pad - columns) // stride + 1
    return jl.compute((batch, filters, *sizes), process)


def compare(
    table: harness.Table,
    name: str,
    ours: Callable[[], jn.Tensor],
    theirs: Callable[[], np.ndarray],
    depth: int,
    rounds: int,
) -> None:
    """Adds the row of a contraction that sums `depth` products for each element."""
    expected = theirs()
    error = harness.checked_error(name, ours(), expected)
    own, peer = harness.race(ours, theirs, rounds=rounds)
    work = 2e-9 * depth * expected.size
    table.row(name, jn.get_threads(), f"{error:.1e}", work / own, work / peer, peer / own)


def time_matmul(rounds: int) -> None:
    table = _table("A user's matmul, packing included", "numpy")
    a, b = harness.normal(2, SIZE, SIZE)
    ours, theirs = partial(matmul, jn.tensor(a), jn.tensor(b)), partial(np.matmul, a, b)
    for threads in harness.THREADS:
        jn.set_threads(threads)
        with threadpool_limits(threads, "blas"):
            compare(table, f"{SIZE} cubed", ours, theirs, SIZE, rounds)


def time_convolutions(rounds: int) -> None:
    table = _table("A user's convolution; only onnxruntime packs its weights ahead", "onnxruntime")
    for batch, channels, filters, size, taps, stride in CONVOLUTIONS:
        x = harness.normal(batch, channels, size, size)
        w = harness.normal(filters, channels, taps, taps)
        ours = partial(conv2d, jn.tensor(x), jn.tensor(w), stride=stride, pad=taps // 2)
        node = helper.make_node("Conv", "xw", "y", strides=[stride] * 2, pads=[taps // 2] * 4)
        model = harness.graph_model([node], {"x": x}, {"w": w})
        name = f"{list(x.shape)} by {list(w.shape)}, stride {stride}"
        for threads in harness.THREADS:
            jn.set_threads(threads)
            theirs = partial(_only_output, harness.peer(model, threads), x)
            compare(table, name, ours, theirs, w[0].size, rounds)


def _only_output(run: harness.Run, x: np.ndarray) -> np.ndarray:
    return run({"x": x})["y"]


def _table(title: str, peer: str) -> harness.Table:
    columns = "size", "threads", "error", "jitnet GFLOP/s", f"{peer} GFLOP/s", "speed"
    return harness.Table(title, *columns)


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    time_matmul(args.rounds)
    time_convolutions(args.rounds)
    harness.print_hardware("onnxruntime")
    blas = np.show_config("dicts")["Build Dependencies"]["blas"]
    print(f"numpy's BLAS is {blas['name']} {blas.get('version', '')}.")


if __name__ == "__main__":
    main()
