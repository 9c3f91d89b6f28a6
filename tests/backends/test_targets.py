"""One generator serves AVX2, AVX-512 and NEON: each compiles, and each width runs here."""

import re

import numpy as np
import pytest
import user_ops
from devices import normal, with_vectors_of
from properties import assert_close

import jitnet as jn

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
