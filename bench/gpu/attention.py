"""Attention in float16 on a GPU, alone and with its gradients, beside PyTorch's fused kernels."""

import contextlib
import itertools
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import jitnet as jn
from bench.gpu import timing
from bench.support import harness
from jitnet.compiler.symbolic.shape_env import ShapeEnv
from jitnet.eager.jit.explain import plans_of

TOKENS, WIDTH = 16384, 2048
"""Over the whole batch, and over all heads."""
LENGTHS = 128, 512, 1024, 4096
PEERS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def operands(length: int, features: int, count: int = 3) -> list[torch.Tensor]:
    """Queries, keys and values, and perhaps the gradient of the result."""
    shape = TOKENS // length, WIDTH // features, length, features
    return [torch.randn(shape, device="cuda", dtype=torch.float16) for _ in range(count)]


def race(ours: timing.Call, theirs: timing.Call, rounds: int) -> tuple[float, float, str]:
    """The seconds of jitnet and of the fastest peer, and which that is."""
    found = []
    for name, peer in PEERS.items():
        with contextlib.suppress(RuntimeError), sdpa_kernel(peer):
            found.append((*timing.on_device(ours, theirs, rounds=rounds, count=5), name))
    return min(found, key=lambda pair: pair[1])


def times(length: int, features: int, causal: bool, rounds: int) -> tuple[float, float, str]:
    """The `race` of the forward pass."""
    given = operands(length, features)
    theirs = partial(scaled_dot_product_attention, is_causal=causal)
    function = jn.jit(partial(jn.scaled_dot_product_attention, is_causal=causal))
    ours = partial(function, *map(jn.from_dlpack, given))
    timing.checked_error("attention", ours()[-1], theirs(*(x[-1].double() for x in given)), 1e-3)
    return race(ours, partial(theirs, *given), rounds)


def jitnet_step(causal: bool):
    """The result and the three gradients, from the operands and the result's own gradient."""

    def step(q, k, v, d_out):
        results = []

        def loss(*given):
            results.append(jn.scaled_dot_product_attention(*given, is_causal=causal))
            return (results[0] * d_out).sum()

        gradients = jn.grad(loss, (0, 1, 2))(q, k, v)
        return *results, *gradients

    return step


def torch_step(q, k, v, d_out, causal: bool) -> tuple[torch.Tensor, ...]:
    """The same in PyTorch."""
    given = [x.detach().requires_grad_() for x in (q, k, v)]
    result = scaled_dot_product_attention(*given, is_causal=causal)
    return result.detach(), *torch.autograd.grad(result, given, d_out)


def torch_peak(call: timing.Call) -> int:
    """The most bytes that `call` holds at once, with its results."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def training_row(length: int, features: int, causal: bool, rounds: int) -> tuple[object, ...]:
    """The figures of both passes together. Their work counts as seven GEMMs."""
    given, step = operands(length, features, 4), jn.jit(jitnet_step(causal))
    ours, theirs = partial(step, *map(jn.from_dlpack, given)), partial(torch_step, *given, causal)
    exact = torch_step(*(x[-1, -2:].double() for x in given), causal)
    for actual, expected in zip(ours(), exact, strict=True):
        timing.checked_error("a gradient", torch.from_dlpack(actual)[-1, -2:], expected, 1e-3)
    own, other, peer = race(ours, theirs, rounds)
    [plan] = plans_of(step, *ours.args)
    results = sum(x.nbytes for x in given)  # they are as large as the operands
    peak = plan.assign_buffers(ShapeEnv([])).arena + results
    with sdpa_kernel(PEERS[peer]):
        peaks = peak / 1e6, torch_peak(theirs) / 1e6
    work = 14e-12 * TOKENS * length * WIDTH / (1 + causal)
    return 1e3 * own, work / own, peer, other / own, *peaks


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    timing.print_hardware()
    title, case = f"over {TOKENS:,} tokens of width {WIDTH:,}", ("length", "head", "mask")
    table = harness.Table(f"Attention {title}", *case, "TFLOP/s", "fastest peer", "ratio")
    for features, causal, length in itertools.product((64, 128), (False, True), LENGTHS):
        ours, theirs, peer = times(length, features, causal, options.rounds)
        work = 4e-12 * TOKENS * length * WIDTH / (1 + causal)
        table.row(length, features, "causal" * causal, work / ours, peer, theirs / ours)
    columns = "ms", "TFLOP/s", "fastest peer", "ratio", "peak MB", "peer's MB"
    table = harness.Table(f"Attention and its gradients {title}", *case, *columns)
    for features, causal, length in itertools.product((32, 64, 128), (False, True), LENGTHS):
        figures = training_row(length, features, causal, options.rounds)
        table.row(length, features, "causal" * causal, *figures)


if __name__ == "__main__":
    main()
