"""Single kernels on a GPU: memory-bound ones beside a copy, and a user's matmul beside cuBLAS."""

import statistics
from functools import partial

import torch
from torch.nn import functional

import jitnet as jn
import jitnet.lang as jl
from bench.gpu import timing
from bench.support import harness

ELEMENTS = 3 << 26
STREAMS = {
    "add": (1024, 2, jn.add, torch.add),
    "GELU": (1024, 1, jn.gelu, functional.gelu),
    "row sum": (1024, 1, lambda x: x.sum(1), lambda x: x.sum(1)),
    "column sum": (1024, 1, lambda x: x.sum(0), lambda x: x.sum(0)),
    **{
        f"softmax of {n}": (n, 1, partial(jn.softmax, axis=1), partial(torch.softmax, dim=1))
        for n in (128, 4096)
    },
    **{
        f"LayerNorm of {n}": (
            n,
            1,
            lambda x: jn.layer_norm(x, x.shape[1:]),
            lambda x: functional.layer_norm(x, x.shape[1:]),
        )
        for n in (384, 4096)
    },
}
"""The length of a row, the number of operands, and the function in jitnet and in PyTorch."""
GEMMS = [(n, n, n) for n in (1024, 2048, 4096, 8192)]
GEMMS += [(8192, 2304, 768), (8192, 3072, 768), (8192, 768, 3072), (8192, 1536, 384)]


@jn.op
def matmul(a, b):
    def process(i, j):
        return jl.sum(a[i, k] * b[k, j] for k in jl.range(a.shape[1]))

    return jl.compute((a.shape[0], b.shape[1]), process)


def streams(rounds: int) -> None:
    """Memory-bound kernels."""
    columns = "type", "TB/s", "share of a copy", "PyTorch's share"
    table = harness.Table(f"Maps and rows of {ELEMENTS:,} elements", "kernel", *columns)
    for dtype, bound in ((torch.float32, 1e-5), (torch.float16, 1e-3)):
        for name, (length, count, ours, theirs) in STREAMS.items():
            operands = [
                torch.randn(ELEMENTS // length, length, device="cuda", dtype=dtype)
                for _ in range(count)
            ]
            run = partial(jn.jit(ours), *map(jn.from_dlpack, operands))
            timing.checked_error(
                name, result := run(), theirs(*(x.double() for x in operands)), bound
            )
            copy = partial(torch.empty_like(operands[0]).copy_, operands[0])
            times = timing.on_device(run, partial(theirs, *operands), copy, rounds=rounds, count=5)
            moved, limit = (
                count * operands[0].nbytes + result.nbytes,
                2 * operands[0].nbytes / times[2],
            )
            rates = [moved / seconds for seconds in times[:2]]
            table.row(name, result.dtype, rates[0] / 1e12, *(rate / limit for rate in rates))


def gemm_times(shape, dtype, precision, bound, rounds):
    """The seconds of jitnet and of PyTorch; then of both with a bias and GELU."""
    m, n, k = shape
    a, b, bias = (torch.randn(size, device="cuda", dtype=dtype) for size in ((m, k), (k, n), (n,)))
    a /= k**0.5
    shared, exact = [jn.from_dlpack(x) for x in (a, b, bias)], a.double() @ b.double()
    plain = partial(jn.jit(matmul, precision), *shared[:2])
    fused = partial(jn.jit(lambda a, b, bias: jn.gelu(matmul(a, b) + bias), precision), *shared)
    timing.checked_error(f"matmul {shape}", plain(), exact, bound)
    timing.checked_error(f"matmul and GELU {shape}", fused(), functional.gelu(exact + bias), bound)
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    calls = plain, lambda: a @ b, fused, lambda: functional.gelu(torch.addmm(bias, a, b))
    return timing.on_device(*calls, rounds=rounds, count=10)


def gemms(rounds: int) -> None:
    """A user's matmul."""
    columns = "type", "TFLOP/s", "cuBLAS", "ratio", "ratio with bias and GELU"
    table, ratios = harness.Table("A user's matmul", "M x N x K", *columns), []
    cases = [(shape, "float16", torch.float16, 32, 1e-3) for shape in GEMMS]
    cases += [(GEMMS[2], "tf32", torch.float32, "tf32", 1e-3)]
    cases += [(GEMMS[2], "float32", torch.float32, 32, 1e-5)]
    for shape, name, *how in cases:
        ours, theirs, fused, separate = gemm_times(shape, *how, rounds)
        work = 2e-12 * shape[0] * shape[1] * shape[2]
        ratios += [(theirs / ours, separate / fused)]
        table.row(" x ".join(map(str, shape)), name, work / ours, work / theirs, *ratios[-1])
    means = map(statistics.geometric_mean, zip(*ratios[: len(GEMMS)], strict=True))
    table.row("geometric mean", "float16", "", "", *means)


def integer_gemms(rounds: int) -> None:
    """The same matmul on int8, with int32 results."""
    table = harness.Table("A user's matmul of int8", "M x N x K", "TOP/s", "cuBLAS", "ratio")
    for m, n, k in GEMMS[1:4]:
        widened = jn.jit(lambda a, b: matmul(a.astype("int32"), b.T.astype("int32")))
        a, b = (torch.randint(-128, 128, (x, k), device="cuda", dtype=torch.int8) for x in (m, n))
        calls = partial(widened, *map(jn.from_dlpack, (a, b))), partial(torch._int_mm, a, b.T)
        timing.checked_error(f"int8 matmul {m, n, k}", calls[0](), calls[1](), 0)
        ours, theirs = timing.on_device(*calls, rounds=rounds, count=10)
        work = 2e-12 * m * n * k
        table.row(f"{m} x {n} x {k}", work / ours, work / theirs, theirs / ours)


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    timing.print_hardware()
    streams(options.rounds)
    gemms(options.rounds)
    integer_gemms(options.rounds)


if __name__ == "__main__":
    main()
