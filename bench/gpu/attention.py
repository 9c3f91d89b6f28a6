"""Attention in float16 on a GPU, beside the fastest of PyTorch's fused kernels."""

import contextlib
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import jitnet as jn
from bench import harness
from bench.gpu import timing

TOKENS, WIDTH = 16384, 2048
"""Over the whole batch, and over all heads."""
PEERS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def operands(length: int, features: int) -> list[torch.Tensor]:
    """Queries, keys and values."""
    shape = TOKENS // length, WIDTH // features, length, features
    return [torch.randn(shape, device="cuda", dtype=torch.float16) for _ in range(3)]


def times(length: int, features: int, causal: bool, rounds: int) -> tuple[float, float, str]:
    """The seconds of jitnet and of the fastest peer, and which that is."""
    given = operands(length, features)
    theirs = partial(scaled_dot_product_attention, is_causal=causal)
    function = jn.jit(partial(jn.scaled_dot_product_attention, is_causal=causal))
    ours = partial(function, *map(jn.from_dlpack, given))
    timing.checked_error("attention", ours()[-1], theirs(*(x[-1].double() for x in given)), 1e-3)
    found = []
    for name, peer in PEERS.items():
        with contextlib.suppress(RuntimeError), sdpa_kernel(peer):
            found.append(
                (*timing.on_device(ours, partial(theirs, *given), rounds=rounds, count=5), name)
            )
    return min(found, key=lambda pair: pair[1])


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    timing.print_hardware()
    title = f"Attention over {TOKENS:,} tokens of width {WIDTH:,}"
    table = harness.Table(title, "length", "head", "mask", "TFLOP/s", "fastest peer", "ratio")
    for features in (64, 128):
        for causal in (False, True):
            for length in (128, 512, 1024, 4096):
                ours, theirs, peer = times(length, features, causal, options.rounds)
                work = 4e-12 * TOKENS * length * WIDTH / (1 + causal)
                table.row(length, features, "causal" * causal, work / ours, peer, theirs / ours)


if __name__ == "__main__":
    main()
