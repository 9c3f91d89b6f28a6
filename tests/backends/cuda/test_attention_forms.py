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
    for features in (24, 48)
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


def check(form, features):
    """Compares with the interpreter in float64, and returns the four attention kernels."""
    _, dtype, precision, bound = FORMS[form]
    arrays = list(normal(4, 1, 140, features, dtype=dtype))
    step = jn.jit(training_step(windowed), precision)
    tensors = [jn.tensor(x, device=gpu(80)) for x in arrays]
    exact = jn.jit(training_step(windowed))(*(jn.tensor(x, "f8", "reference") for x in arrays))
    first, *later = ([x.numpy() for x in step(*tensors)] for _ in range(10 if HAS_GPU else 1))
    assert max(error(x, y.numpy()) for x, y in zip(first, exact, strict=True)) < bound
    assert all(np.array_equal(first, again) for again in later)
    kernels = flash_kernels(step, *tensors)
    assert len(kernels) == 4
    return kernels


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(select, "_is_filled", lambda *_: True)
    monkeypatch.setattr(select, "_is_profitable", lambda *_: True)


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(
    ("form", "shape", "features"),
    [pytest.param(*case, marks=() if case in EMULATED else needs_gpu) for case in ALL],
    ids=str,
)
def test_each_tile_gives_the_result_and_its_gradients(monkeypatch, form, shape, features):
    monkeypatch.setitem(select.SHAPES, FORMS[form][0], [shape])
    monkeypatch.setattr(select, "_MAX_REGISTERS", 1024)
    for kernel in check(form, features):
        assert f"block_m={shape[0]}, block_n={shape[1]}" in kernel.source


@needs_gpu
@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("features", [72, 128])
def test_wide_heads(form, features):
    check(form, features)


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
    kernels = flash_kernels(step, *np.zeros((4, 16, 4096, features), dtype), arch=arch)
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


@pytest.mark.parametrize(
    ("shape", "is_fused"),
    [
        ((256, 128, 64), True),
        ((4, 128, 64), False),
        ((256, 128, 128), False),
        ((1, 16384, 128), True),
    ],
    ids=str,
)
def test_a_float32_gradient_recomputes_the_scores_for_speed_or_for_memory(shape, is_fused):
    step = training_step(jn.scaled_dot_product_attention)
    assert len(flash_kernels(step, *np.zeros((4, *shape), "f4"), arch="sm_80")) == 4 * is_fused
