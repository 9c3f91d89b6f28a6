"""Products, rows and attention beside numpy, PyTorch and torch.compile, and beside the ceilings."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch.nn import functional

import jitnet as jn
from bench import ceilings
from bench.support import harness

# batch, rows, depth, columns
PRODUCTS = {
    "square": [(1, 256, 256, 256), (1, 1024, 1024, 1024), (1, 2048, 2048, 2048)],
    "skinny": [(1, 1, 2048, 2048), (1, 16, 2048, 2048), (1, 4096, 1024, 16)],
    "batched": [(48, 128, 64, 128), (8, 512, 512, 512)],
}
ROWS = (2048, 768)
HEADS = [(8, 128, 64), (8, 512, 64), (4, 2048, 64)]  # heads, tokens, features


class Case(NamedTuple):
    """One computation on each engine. numpy has no erf, and so no GELU."""

    name: str
    arrays: list[np.ndarray]
    ours: Callable[..., Any]
    torch: Callable[..., Any]
    numpy: Callable[..., Any] | None
    operations: int = 0
    """Those of its products. Without any, a copy is its ceiling."""


def softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def layer_norm(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    centered = x - x.mean(-1, keepdims=True)
    return centered / np.sqrt(np.square(centered).mean(-1, keepdims=True) + 1e-5) * weight + bias


def attention(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    return softmax(q @ k.mT / math.sqrt(q.shape[-1])) @ v


def cases() -> Iterator[Case]:
    for kind, sizes in PRODUCTS.items():
        for batch, rows, depth, columns in sizes:
            lead = (batch,) * (batch > 1)
            arrays = [harness.normal(*lead, rows, depth), -harness.normal(*lead, depth, columns)]
            name = f"{kind} {' x '.join(map(str, (*lead, rows, depth, columns)))}"
            operations = 2 * batch * rows * depth * columns
            yield Case(name, arrays, jn.matmul, torch.matmul, np.matmul, operations)
    x, affine = harness.normal(*ROWS), harness.normal(2, ROWS[-1])
    yield Case("softmax", [x], jn.softmax, partial(torch.softmax, dim=-1), softmax)
    norms = (
        lambda x, weight, bias, of=of: of.layer_norm(x, ROWS[-1:], weight, bias)
        for of in (jn, functional)
    )
    yield Case("LayerNorm", [x, *affine], *norms, layer_norm)
    yield Case("GELU", [x], jn.gelu, functional.gelu, None)
    for heads, tokens, features in HEADS:
        yield Case(
            f"attention {heads} x {tokens} x {features}",
            list(harness.normal(3, 1, heads, tokens, features)),
            *(of.scaled_dot_product_attention for of in (jn, functional)),
            attention,
            4 * heads * tokens * tokens * features,
        )


def compare(table: harness.Table, case: Case, rate: float, rounds: int) -> None:
    """Both compilers start afresh, and so compile for these exact sizes."""
    torch.compiler.reset()
    tensors = [torch.from_numpy(x) for x in case.arrays]
    calls = [
        partial(jn.jit(case.ours), *map(jn.tensor, case.arrays)),
        partial(case.torch, *tensors),
        partial(torch.compile(case.torch, dynamic=False), *tensors),
        *([partial(case.numpy, *case.arrays)] if case.numpy else []),
    ]
    expected = case.torch(*(x.double() for x in tensors)).numpy()
    for call in calls:
        result = call()
        harness.checked_error(case.name, getattr(result, "numpy", lambda x=result: x)(), expected)
    own, *peers = harness.race(*calls, rounds=rounds, block=0.15)
    floor = case.operations / rate or ceilings.copy_seconds(case.arrays[0])
    speeds = [peer / own for peer in peers]
    table.row(case.name, 1e3 * own, floor / own, *speeds, *[""] * (case.numpy is None))


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument(
        "-k", default="", metavar="TEXT", help="only the cases with this in their name"
    )
    args = parser.parse_args()
    for threads in harness.THREADS:
        jn.set_threads(threads)
        torch.set_num_threads(threads)
        rate = ceilings.operations_a_second(threads)
        table = harness.Table(
            f"{harness.thread_count(threads)}, whose multiply-adds reach {rate / 1e9:.0f} GFLOP/s",
            *("kernel", "jitnet ms", "share of the ceiling"),
            *("speed beside PyTorch", "torch.compile", "numpy"),
        )
        with threadpool_limits(threads, "blas"), torch.no_grad():
            for case in (case for case in cases() if args.k in case.name):
                compare(table, case, rate, args.rounds)
    harness.print_hardware("torch")
    blas = np.show_config("dicts")["Build Dependencies"]["blas"]
    print(f"numpy's BLAS is {blas['name']} {blas.get('version', '')}.")


if __name__ == "__main__":
    main()
