"""The narrow types against ml_dtypes, byte for byte."""

import ml_dtypes
import numpy as np
import pytest
from devices import in_new_process, on_each_device, runner
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import jitnet as jn
import jitnet.lang as jl
from jitnet.compiler.ir.dtypes import SUB_BYTE, sub_byte_format
from jitnet.compiler.ir.expr import walk
from jitnet.eager.jit.explain import plans_of

FLOATS = [name for name in SUB_BYTE if name.startswith("float")]
INTEGERS = [name for name in SUB_BYTE if name not in FLOATS]
BYTES = np.arange(256, dtype=np.uint8)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def cast(x, dtype, device="reference"):
    return jn.tensor(x, device=device).astype(dtype).numpy()


def assert_same_bytes(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual.view(np.uint8), expected.view(np.uint8))


def every_rounding():
    """Each float32 with up to seven fraction bits, and its two neighbours: so every tie."""
    bits = np.arange(1 << 16, dtype=np.uint32) << 16
    return np.concatenate([bits, bits + 1, bits - 1]).view(np.float32)


@on_each_device
@pytest.mark.parametrize("name", SUB_BYTE)
def test_every_byte_decodes(name, device):
    x = BYTES.view(getattr(ml_dtypes, name))
    actual, expected = cast(x, "float32", device), x.astype(np.float32)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(
        np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0])
    )


@on_each_device
@pytest.mark.parametrize("name", FLOATS)
def test_every_tie_rounds(name, device):
    x = every_rounding()
    assert_same_bytes(cast(x, name, device), x.astype(getattr(ml_dtypes, name)))


@on_each_device
@pytest.mark.parametrize("name", INTEGERS)
def test_integers_truncate_and_wrap(name, device):
    x = np.arange(-300, 300, 0.75, dtype=np.float32)
    assert_same_bytes(cast(x, name, device), np.int32(x).astype(getattr(ml_dtypes, name)))


ANY_TYPE = st.sampled_from([*SUB_BYTE, "bool", "uint8", "int64", "float16", "bfloat16", "float64"])


@settings(max_examples=80, derandomize=True, deadline=None)
@given(arrays(np.float32, array_shapes(min_dims=0, min_side=0)), ANY_TYPE, ANY_TYPE)
def test_a_folded_cast_is_the_cast_of_a_kernel(numbers, source, target):
    x = cast(numbers, source)
    folded = runner(lambda _: jl.cast(jl.constant(x), target), "reference")(numbers)
    assert folded.dtype.name == target
    np.testing.assert_array_equal(np.float64(cast(x, target)), np.float64(folded))


@pytest.mark.parametrize("name", FLOATS)
def test_finfo(name):
    info = ml_dtypes.finfo(getattr(ml_dtypes, name))
    assert jl.finfo(name) == (info.bits, float(info.eps), float(info.max))


@on_each_device
@pytest.mark.parametrize("name", ["int4", "float8_e4m3fn"])
def test_arithmetic_and_movement_keep_the_type(name, device):
    x = np.arange(-6, 6).reshape(3, 4).astype(getattr(ml_dtypes, name))
    tensor, wide = jn.tensor(x, device=device), x.astype(np.float32)
    assert_same_bytes(
        (tensor * tensor + 1).numpy(),
        (np.float32((wide * wide).astype(x.dtype)) + 1).astype(x.dtype),
    )
    assert_same_bytes(jn.concatenate([tensor.T, tensor.T]).numpy(), np.concatenate([x.T, x.T]))
    np.testing.assert_array_equal((tensor < 1).numpy(), wide < 1)


@on_each_device
def test_a_constant_operand_of_a_product_is_packed(device):
    w = (np.arange(40 * 24).reshape(40, 24) % 9 - 4).astype(ml_dtypes.float8_e5m2)
    x = np.arange(5 * 40, dtype=np.float32).reshape(5, 40)

    def product(x):
        weights = jl.constant(w)
        return jl.compute(
            (5, 24), lambda i, j: jl.sum(x[i, k] * weights[k, j] for k in jl.range(40))
        )

    np.testing.assert_array_equal(runner(product, device)(x), x @ np.float32(w))


def test_a_scatter_combines_numbers_and_not_bytes():
    def total(base, updates):
        return jl.scatter(base, (3,), lambda i: ((0,), updates[i]))

    base, updates = (np.array(x, ml_dtypes.float8_e4m3fn) for x in ([1, 2], [0.5, -4, 8]))
    assert runner(total, "reference")(base, updates).tolist() == [5.5, 2]


def test_a_cast_passes_its_gradient_on():
    x = jn.Variable(np.float32([0.3, 1.7]), device="reference")
    (x.astype("float8_e4m3fn").astype("float32") * 2).sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_bits_are_read_only_at_their_own_width():
    x = np.array([-1, 3], ml_dtypes.int4)
    assert runner(lambda x: jl.bitcast(x, "uint4"), "reference")(x).tolist() == [15, 3]
    with pytest.raises(jn.DTypeError, match="bits of int4 as uint8"):
        runner(lambda x: jl.bitcast(x, "uint8"), "reference")(x)


def test_no_backend_meets_a_narrow_type():
    op = jn.op(lambda x: jl.cast(jl.where(x > 0, x, 1), "float6_e3m2fn"))
    [plan] = plans_of(op, jn.tensor([1, -2], "int4"))
    [kernel] = [launch.kernel for launch in plan.launches]
    assert not any(
        sub_byte_format(part.dtype) for part in (*walk(kernel.roots), kernel.stores[0].target)
    )


def test_other_types_do_not_import_ml_dtypes():
    script = """
        import sys, jitnet as jn
        jn.tensor([1.0], device="reference").astype("int8")
        print("ml_dtypes" in sys.modules)
    """
    assert in_new_process(script).strip() == "False"
