"""FlashAttention without `wgmma`: on `mma.sync` in 16 bits and tf32, and on FMAs in float32."""

import re

import numpy as np
import pytest
from devices import HAS_GPU, gpu, needs_gpu, normal

import jitnet as jn
from jitnet.backends.cuda.codegen.attention import select
from jitnet.backends.cuda.targets import ARCHITECTURES

FORMS = {
    "float16": ("mma.sync", "float16", 32, 2e-3),
    "bfloat16": ("mma.sync", "float32", "bf16", 1e-2),
    "tf32": ("mma.sync", "float32", "tf32", 2e-3),
    "float32": ("fma", "float32", 32, 2e-6),
}
"""The atom, the operands' type, the precision, and the bound on the error."""
EMULATED = [
    ("float16", (128, 32, 128, False), 24),
    ("tf32", (64, 16, 128, True), 24),
    ("float32", (64, 16, 128, False), 24),
]
"""The other tiles and head sizes would take too long without a card."""
ALL = [
    (form, shape, features)
    for form, (atom, *_) in FORMS.items()
    for shape in select.SHAPES[atom]
    for features in (24, 72)
]


def windowed(q, k, v):
    ahead = jn.arange(k.shape[-2]) - jn.arange(q.shape[-2])[:, None]
    scores = jn.where(ahead <= 0, jn.where(ahead > -40, q @ k.mT / 5, -np.inf), -np.inf)
    return jn.softmax(scores, -1) @ v


def training_step(attend):
    """The result and its three gradients. The fourth operand is the gradient of the result."""

    def step(q, k, v, d_out):
        results = []

        def loss(*operands):
            results.append(attend(*operands))
            return (results[0] * d_out).sum()

        return *jn.grad(loss, (0, 1, 2))(q, k, v), *results

    return step


def flash_kernels(function, *operands, arch=None):
    return [x for x in jn.explain(function, *operands, arch=arch) if x.schedule == "attention"]


def error(actual, exact):
    return np.linalg.norm(actual.astype("f8") - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize(
    ("form", "shape", "features"),
    [pytest.param(*case, marks=() if case in EMULATED else needs_gpu) for case in ALL],
    ids=str,
)
def test_each_tile_gives_the_result_and_its_gradients(monkeypatch, form, shape, features):
    atom, dtype, precision, bound = FORMS[form]
    monkeypatch.setitem(select.SHAPES, atom, [shape])
    monkeypatch.setattr(select, "_is_filled", lambda *_: True)
    monkeypatch.setattr(select, "_MAX_REGISTERS", 1024)
    arrays = list(normal(4, 1, 140, features, dtype=dtype))
    step = jn.jit(training_step(windowed), precision)
    tensors = [jn.tensor(x, device=gpu(80)) for x in arrays]
    kernels = flash_kernels(step, *tensors)
    assert [f"block_m={shape[0]}, block_n={shape[1]}" in x.source for x in kernels] == [True] * 4
    exact = jn.jit(training_step(windowed))(*(jn.tensor(x, "f8", "reference") for x in arrays))
    first, *later = ([x.numpy() for x in step(*tensors)] for _ in range(10 if HAS_GPU else 1))
    assert max(error(x, y.numpy()) for x, y in zip(first, exact, strict=True)) < bound
    assert all(np.array_equal(first, again) for again in later)


def test_float32_scores_may_be_huge():
    q, k, v = normal(3, 1, 64, 16)
    tensors = [jn.tensor(x, device=gpu(80)) for x in (q * 1e6, k * 1e6, v)]
    attend = jn.jit(lambda *x: jn.scaled_dot_product_attention(*x))
    assert flash_kernels(attend, *tensors)
    assert error(attend(*tensors).numpy(), v[:, (q @ k.mT)[0].argmax(-1)]) < 1e-6


@pytest.mark.parametrize("arch", ["sm_80", "sm_86"])
@pytest.mark.parametrize(("form", "features"), [("float16", 256), ("tf32", 128), ("float32", 128)])
def test_wide_heads_fit_the_shared_memory_of_each_card(arch, form, features):
    _, dtype, precision, _ = FORMS[form]
    step = jn.jit(training_step(jn.scaled_dot_product_attention), precision)
    kernels = flash_kernels(step, *np.zeros((4, 32, 1024, features), dtype), arch=arch)
    limit = ARCHITECTURES[arch].shared_bytes
    assert [x._scheduled.shared_bytes <= limit for x in kernels] == [True] * 4


@pytest.mark.parametrize(
    ("arch", "precision", "instruction"),
    [
        ("sm_120", 16, r"mma\.sync.*f16"),
        ("sm_90", "tf32", r"mma\.sync.*tf32"),
        ("sm_90", 32, "fma"),
    ],
)
def test_each_precision_gets_its_instruction(arch, precision, instruction):
    attend = jn.jit(lambda *x: jn.scaled_dot_product_attention(*x), precision)
    [kernel] = flash_kernels(attend, *normal(3, 1, 64, 16), arch=arch)
    assert re.search(instruction, kernel.assembly)
    assert ("mma" in kernel.assembly) == ("mma" in instruction)


@pytest.mark.parametrize(("heads", "queries", "keys"), [(512, 1, 1024), (1, 1024, 1024)])
def test_float32_is_not_fused_where_that_would_leave_the_gpu_idle(heads, queries, keys):
    q, k = np.zeros((heads, queries, 16), "f4"), np.zeros((heads, keys, 16), "f4")
    assert not flash_kernels(lambda *x: jn.scaled_dot_product_attention(*x), q, k, k, arch="sm_80")
