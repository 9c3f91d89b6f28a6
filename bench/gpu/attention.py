"""Attention on a GPU, alone and with its gradients, beside PyTorch's fused kernels."""

import contextlib
import itertools
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import jitnet as jn
from bench.gpu import timing
from bench.gpu.steps import jitnet_step, torch_step
from bench.support import harness
from jitnet.backends.cuda.backend import CudaBackend
from jitnet.compiler.symbolic.shape_env import ShapeEnv
from jitnet.eager.jit.explain import plans_of
from jitnet.runtime.devices import backend_of

TOKENS, WIDTH = 16384, 2048
"""Over the whole batch, and over all heads."""
LENGTHS = 128, 512, 1024, 4096
PEERS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
AS_SM_80 = "cuda-as-sm_80"
"""The card, with the instructions and the shared memory of an A100."""


class Form(NamedTuple):
    """One of jitnet's attention kernels, and what it is compared with."""

    title: str
    device: str = "cuda"
    dtype: torch.dtype = torch.float16
    precision: int | str = 32
    peers: Sequence[str] = tuple(PEERS)
    lengths: Sequence[int] = LENGTHS
    bound: float = 1e-3


_FLOAT32 = Form("in float32", dtype=torch.float32, peers=["efficient"], lengths=[1024])
FORMS = {
    "float16": Form("in float16"),
    "sm_80": Form("in float16, with the sm_80 kernels", AS_SM_80, peers=["flash"]),
    "tf32": _FLOAT32._replace(title="in tf32", precision="tf32"),
    "float32": _FLOAT32._replace(bound=1e-5),
}


def race(form: Form, ours: timing.Call, theirs: timing.Call, rounds: int) -> tuple:
    """The seconds of jitnet and of the fastest peer, and which that is."""
    found = []
    for name in form.peers:
        with contextlib.suppress(RuntimeError), sdpa_kernel(PEERS[name]):
            found.append((*timing.on_device(ours, theirs, rounds=rounds, count=5), name))
    return min(found, key=lambda pair: pair[1])


def checked_calls(
    form: Form, length: int, features: int, causal: bool, wanted: Sequence[int]
) -> tuple[partial, partial]:
    """jitnet's call and PyTorch's, which give the result and the `wanted` gradients."""
    shape = TOKENS // length, WIDTH // features, length, features
    given = [torch.randn(shape, device="cuda", dtype=form.dtype) for _ in range(4)]
    attend = partial(jn.scaled_dot_product_attention, is_causal=causal)
    tensors = (jn.from_dlpack(x).to(form.device) for x in given)
    ours = partial(jitnet_step(attend, wanted, form.precision), *tensors)
    theirs = partial(torch_step, partial(scaled_dot_product_attention, is_causal=causal), wanted)
    heads = (-1, slice(-2 if wanted else 0, None))  # those that are checked
    for actual, exact in zip(ours(), theirs(*(x[heads].double() for x in given)), strict=True):
        timing.checked_error("attention", torch.from_dlpack(actual)[heads], exact, form.bound)
    return ours, partial(theirs, *given)


def forward_row(form: Form, length: int, features: int, causal: bool, rounds: int) -> tuple:
    """The figures of the forward pass."""
    own, other, peer = race(form, *checked_calls(form, length, features, causal, ()), rounds)
    return 4e-12 * TOKENS * length * WIDTH / (1 + causal) / own, peer, other / own


def torch_peak(call: timing.Call) -> int:
    """The most bytes that `call` holds at once, with its results."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def training_row(form: Form, length: int, features: int, causal: bool, rounds: int) -> tuple:
    """The figures of both passes together. Their work counts as seven GEMMs."""
    ours, theirs = checked_calls(form, length, features, causal, (0, 1, 2))
    own, other, peer = race(form, ours, theirs, rounds)
    [plan] = plans_of(ours.func, *ours.args)
    results = 4 * TOKENS * WIDTH * form.dtype.itemsize
    peak = plan.assign_buffers(ShapeEnv([])).arena + results
    with sdpa_kernel(PEERS[peer]):
        peaks = peak / 1e6, torch_peak(theirs) / 1e6
    work = 14e-12 * TOKENS * length * WIDTH / (1 + causal)
    return 1e3 * own, work / own, peer, other / own, *peaks


def tables(form: Form, rounds: int) -> None:
    """Prints the table of the forward pass, and that with the gradients."""
    title = f"{form.title}, over {TOKENS:,} tokens of width {WIDTH:,}"
    case = "length", "head", "mask"
    table = harness.Table(f"Attention {title}", *case, "TFLOP/s", "fastest peer", "ratio")
    for features, causal, length in itertools.product((64, 128), (False, True), form.lengths):
        figures = forward_row(form, length, features, causal, rounds)
        table.row(length, features, "causal" * causal, *figures)
    columns = "ms", "TFLOP/s", "fastest peer", "ratio", "peak MB", "peer's MB"
    table = harness.Table(f"Attention and its gradients {title}", *case, *columns)
    for features, causal, length in itertools.product((32, 64, 128), (False, True), form.lengths):
        figures = training_row(form, length, features, causal, rounds)
        table.row(length, features, "causal" * causal, *figures)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--form", choices=FORMS, help="time only one form")
    options = parser.parse_args()
    timing.print_hardware()
    jn.register_backend(AS_SM_80, CudaBackend.on(backend_of("cuda").memory.driver, 80))
    for name in [options.form] if options.form else FORMS:
        tables(FORMS[name], options.rounds)


if __name__ == "__main__":
    main()
