"""Every schedule and every family of ops compiles to a cubin. That needs no GPU."""

import re
import subprocess

import numpy as np
import pytest
import user_ops
from devices import normal

import jitnet as jn
import jitnet.lang as jl
from jitnet.backends.cuda.llvm.toolchain import assembly, object_code
from jitnet.backends.cuda.runtime import packages
from jitnet.backends.cuda.targets import ARCHITECTURES, Target

pytest.importorskip("cuda.bindings")

ROWS, IMAGE, HEADS = normal(64, 64), normal(2, 8, 12, 12), normal(1, 2, 16, 8)
FLOAT16, INDICES = ROWS.astype("float16"), np.arange(64) % 7
BYTES = ROWS.astype("int8")


def compiled(function, *operands, arch="sm_90"):
    kernels = jn.explain(function, *operands, arch=arch)
    for kernel in kernels:
        assert f"|cuda:{arch}|" in kernel.key
        assert object_code(kernel.source, ARCHITECTURES[arch]).startswith(b"\x7fELF")
    return kernels


@pytest.mark.parametrize(
    ("arch", "operand", "precision", "instruction"),
    [
        ("sm_90", FLOAT16, 32, r"wgmma\.mma_async.*f16"),
        ("sm_90", ROWS, "bf16", r"wgmma\.mma_async.*bf16"),
        ("sm_90", ROWS, "tf32", r"mma\.sync.*tf32"),
        ("sm_90", ROWS, 32, r"fma\.rn\.f32"),
        ("sm_80", FLOAT16, 32, r"mma\.sync.*f16"),
        ("sm_120", ROWS, 16, r"mma\.sync.*f16"),
        ("sm_90", BYTES, 32, r"wgmma\.mma_async.*s32\.s8"),
        ("sm_80", BYTES, 32, r"mma\.sync.*s32\.s8"),
        ("sm_75", FLOAT16, 32, r"fma\.rn\.f32"),
    ],
)
def test_a_users_matmul_gets_the_best_mma_atom_that_its_precision_allows(
    arch, operand, precision, instruction
):
    def square(x):
        x = x.astype("int32") if operand is BYTES else x
        return user_ops.matmul(x, x)

    [kernel] = compiled(jn.jit(square, precision), operand, arch=arch)
    assert kernel.schedule == "contraction"
    assert re.search(instruction, kernel.assembly)
    assert ("mma" in kernel.assembly) == ("mma" in instruction)


@pytest.mark.parametrize(
    ("function", "schedule"),
    [(lambda x: jn.gelu(x * 0.1), "map"), (user_ops.softmax, "row"), (jn.cumsum, "ordered")],
)
def test_float32_stays_float32_and_in_registers(function, schedule):
    *_, kernel = compiled(lambda x: function(x), ROWS)  # the op may have symbolic sizes by now
    assert kernel.schedule == schedule
    assert not re.search(r"\.f64|\.local", kernel.assembly)
    assert schedule == "ordered" or re.search(r"ld\.global\.(v4\.b32|v2\.b64)", kernel.assembly)


def test_the_end_of_a_ragged_map_is_not_moved_byte_by_byte():
    """That is slow, and ptxas 13.0 also takes the low byte of a float to be its value."""
    [kernel] = compiled(lambda x: x * 2, normal(1001))
    assert "global.b8" not in kernel.assembly


@pytest.mark.parametrize(
    ("capability", "ptx_target"), [(72, 70), (88, 88), (107, 103), (110, 110), (130, 121)]
)
def test_any_card_gets_ptx_of_a_generation_that_llvm_knows(capability, ptx_target):
    [kernel] = jn.explain(lambda x: x @ x, FLOAT16, arch="sm_86" if capability > 80 else "sm_70")
    ptx = assembly(kernel.source, Target.typical(capability))
    assert f".target sm_{ptx_target}" in ptx
    assert float(re.search(r"\.version (\S+)", ptx)[1]) >= 8
    if f"'sm_{capability}'" in subprocess.check_output([packages.assembler(), "-h"], text=True):
        assert object_code(kernel.source, Target.typical(capability)).startswith(b"\x7fELF")


def test_the_key_changes_with_the_assembler(monkeypatch, tmp_path):
    def key():
        return jn.explain(jn.op(lambda x: -x), ROWS, arch="sm_90")[0].key

    before, ptxas = key(), tmp_path / "ptxas"
    ptxas.write_text("#!/bin/sh\necho 'release 13.9, V13.9.1'")
    ptxas.chmod(0o700)
    assert key() == before
    monkeypatch.setattr(packages, "assembler", lambda: ptxas)
    monkeypatch.setattr(packages, "fingerprint", packages.fingerprint.__wrapped__)
    assert key() != before


FAMILIES = {
    "activations": (jn.mish, ROWS),
    "attention": (jn.scaled_dot_product_attention, HEADS, HEADS, HEADS),
    "pixel shuffle": (lambda x: jn.pixel_shuffle(x, 2), IMAGE),
    "sampling": (lambda x: jn.multinomial(abs(x), 2), ROWS),
    "convolution": (jn.conv_transpose, IMAGE, normal(8, 8, 3, 3)),
    "creation": (lambda x: x + jn.eye(64), ROWS),
    "diagonals": (jn.tril, ROWS),
    "fourier": (jn.rfft, normal(3, 8)),
    "gradients": (jn.grad(lambda x: jn.take(x, INDICES, 0).std()), ROWS),
    "indexing": (lambda x: jn.segment_sum(x, INDICES, 7), ROWS),
    "library math": (jn.arctan2, ROWS.astype("float64"), ROWS.astype("float64")),
    "losses": (jn.nn.cross_entropy, ROWS, INDICES),
    "movement": (lambda x: jn.pad(x.T, 2, "reflect"), ROWS),
    "float8": (lambda x: x.astype("float8_e4m3fn"), ROWS),
    "normalization": (jn.instance_norm, IMAGE),
    "pooling": (lambda x: jn.max_pool_with_indices(x, 3, 2, 1), IMAGE),
    "matmul": (jn.matmul, ROWS.astype("int32"), ROWS.astype("int32")),
    "random": (lambda x: x + jn.randn(64), ROWS),
    "reductions": (jn.logsumexp, FLOAT16),
    "resampling": (lambda x: jn.interpolate(x, scale_factor=1.5, mode="bilinear"), IMAGE),
    "selection": (lambda x: jn.topk(x, 3), ROWS),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family(family):
    assert compiled(*FAMILIES[family])


def test_a_masked_lane_that_divides_zero_by_zero_leaves_no_nan_in_the_code():
    @jn.op
    def least(w):
        return jl.compute((5,), lambda i: jl.min(w[i % 2] for _ in jl.range(2)))

    gradient = jn.grad(lambda w, dy: (least(w) * dy).sum())
    kernels = jn.explain(gradient, np.ones(2), np.ones(5), arch="sm_90")
    assert not any("0d7FF8000000000000" in kernel.assembly for kernel in kernels)


def test_an_aligned_vector_may_be_loaded_under_a_constant_mask():
    source = """THREADS = 32
def kernel(x0: "f64*", out0: "f64*", thread: "thread", block: "block"):
    store_aligned(out0, 0, load_aligned(x0, 0, 2) + load_where(x0, 0, tail_mask(1, 2)), 2)
"""
    assert object_code(source, ARCHITECTURES["sm_90"]).startswith(b"\x7fELF")
