"""One generator serves AVX2, AVX-512 and NEON: each compiles, and each width runs here."""

import re

import numpy as np
import pytest
import user_ops
from devices import in_new_process, normal, runner, with_vectors_of, without_fma
from properties import assert_close

import jitnet as jn
import jitnet.lang as jl

WIDEST_FMA = {
    "avx2": r"vfmadd\d+ps\s.*ymm",
    "avx512": r"vfmadd\d+ps\s.*zmm",
    "neon": r"fmla\s+v\d+\.4s",
}
CASES = {
    "map": (user_ops.axpy, lambda x, y: 3 * x + y, [(7, 131), (7, 131)]),
    "row": (user_ops.softmax, user_ops.numpy_softmax, [(7, 131)]),
    "contraction": (user_ops.matmul, np.matmul, [(29, 37), (37, 131)]),
    "contraction of windows": (
        user_ops.conv2d,
        user_ops.numpy_conv2d,
        [(2, 5, 9, 11), (67, 5, 3, 3)],
    ),
    "ordered": (user_ops.decay, user_ops.numpy_decay, [(7, 131)]),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("arch", WIDEST_FMA)
def test_each_schedule_compiles_to_the_targets_widest_fma(arch, case):
    op, _, shapes = CASES[case]
    kernel = jn.explain(jn.op(op.__wrapped__), *(normal(*s) for s in shapes), arch=arch)[-1]
    assert kernel.schedule == case.split()[0]
    assert re.search(WIDEST_FMA[arch], kernel.assembly)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("arch", WIDEST_FMA)
def test_each_vector_width_runs_here_at_exact_and_symbolic_sizes(arch, case):
    op, truth, shapes = CASES[case]
    op, device = jn.op(op.__wrapped__), with_vectors_of(arch)
    for change in {}, {131: 65, 67: 17, 7: 2, 29: 5, 37: 3}, {131: 3, 67: 1, 7: 9, 29: 1}:
        arrays = [normal(*(change.get(n, n) for n in shape)) for shape in shapes]
        actual = op(*(jn.tensor(x, device=device) for x in arrays))
        assert_close(actual, truth(*(x.astype(float) for x in arrays)), "float32", scale=4)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_matmul_without_fma_is_vectorized_and_calls_no_library(dtype):
    a, b = (jn.tensor(normal(*s), dtype, without_fma()) for s in [(29, 37), (37, 16)])
    assembly = jn.explain(jn.matmul, a, b)[-1].assembly
    assert re.search(r"\bmulp[sd]", assembly) and not re.search(r"\bfmaf?\b|hf2|sf2", assembly)
    assert_close(a @ b, a.numpy().astype(float) @ b.numpy().astype(float), dtype, scale=4)


def test_an_explicit_fma_rounds_only_once_without_the_instruction():
    x = normal(64)
    residual = runner(jl.fma, without_fma())(x, x, -(x * x))
    np.testing.assert_array_equal(residual, x.astype(float) ** 2 - x * x)


def test_float16_converts_exactly_without_f16c():
    convert = runner(jl.cast, without_fma())
    patterns = np.arange(1 << 16, dtype="uint16").view("float16")
    ordered = np.append(patterns[:0x7C00].astype("float32"), np.float32(2**16))
    ties = ((ordered[:-1] + ordered[1:]) / 2).view("int32")
    near = (ties[:, None] + np.int32([-1, 0, 1])).view("float32").ravel()
    with np.errstate(all="ignore"):
        floats = np.concatenate([patterns, near, -near, [1e-45, 7e4, 3e38]], dtype="float32")
        for x, dtype in (patterns, "float32"), (floats, "float16"):
            actual, expected = convert(x, dtype), x.astype(dtype)
            np.testing.assert_array_equal(actual, expected, strict=True)
            np.testing.assert_array_equal(np.signbit(actual), np.signbit(expected))


def test_on_windows_the_import_says_what_is_supported():
    source = """
        import sys
        sys.platform = "win32"
        try:
            import jitnet
        except ImportError as error:
            print(error)
    """
    assert "supports Linux" in in_new_process(source)


def test_each_target_has_keys_of_its_own():
    keys = {jn.explain(user_ops.softmax, normal(3, 99), arch=arch)[0].key for arch in WIDEST_FMA}
    assert len({key.split("|")[-1] for key in keys}) == 3


def test_unknown_targets_and_unfit_backends_are_refused():
    with pytest.raises(jn.DeviceError, match="avx2, avx512, neon"):
        jn.explain(user_ops.softmax, normal(3, 99), arch="z80")
    with pytest.raises(jn.DeviceError, match="lacks"):
        jn.register_backend("nothing", object())
    with pytest.raises(jn.DeviceError, match="already"):
        jn.register_backend("cpu", object())
