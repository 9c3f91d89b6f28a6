"""The type of a scatter's result, and the type in which it accumulates."""

import numpy as np
import pytest
from devices import on_each_device, runner
from properties import assert_equal

import jitnet as jn
import jitnet.lang as jl

LOW_PRECISION = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
COUNT = 4096  # a sum of ones stops at 2,048 in float16, and at 256 in bfloat16


@pytest.mark.parametrize(
    ("start", "given", "dtype", "expected"),
    [
        (0, None, "float16", "float16"),
        (0, None, "float32", "float32"),
        (0, None, "float64", "float64"),
        (0.1, None, "float64", "float64"),
        (0, None, "uint8", "int64"),
        (False, None, "int32", "int32"),
        (1, "int32", "float32", "float32"),
        (0, "float32", "float64", "float32"),
    ],
)
def test_the_updates_promote_a_base_that_could_not_hold_them(start, given, dtype, expected):
    def total(x):
        return jl.scatter(jl.compute(1, lambda _: start, given), 2, lambda k: (0, x[k]))

    x = np.array([200.5, 100.25]).astype(dtype)
    exact = start + float(x[0]) + float(x[1])
    assert_equal(runner(total, "reference")(x), np.array([exact], expected))


def test_fractions_scattered_into_integers_are_kept():
    x = jn.zeros(2, "int64", device="reference")
    assert jn.scatter(x, 0, [0, 0], jn.tensor([0.5, 0.25], device="reference"), "add").tolist() == [
        0.75,
        0,
    ]
    assert jn.scatter(x, 0, [0, 0], 1.0).dtype == "int64"


@on_each_device
def test_a_segment_sum_accumulates_in_float32(device):
    total = jn.segment_sum(jn.ones(COUNT, "bfloat16", device=device), np.zeros(COUNT, "int64"), 1)
    assert total.dtype == jl.as_dtype("bfloat16")
    assert total.astype("float32").tolist() == [COUNT]


@LOW_PRECISION
def test_other_scatters_accumulate_in_float32(dtype):
    one, indices = jn.ones(1, dtype, device="reference"), np.zeros(COUNT, "int64")
    assert float(jn.scatter(one * 0, 0, indices, 1, "add")[0]) == COUNT
    assert float(jn.scatter_nd(one * 0, indices[:, None], 1, "add")[0]) == COUNT
    factors = jn.tensor([1024, 1024, 1 / 1024, 1 / 1024], dtype, device="reference")
    assert float(jn.scatter(one, 0, indices[:4], factors, "mul")[0]) == 1


@LOW_PRECISION
def test_gradients_of_gathers_accumulate_in_float32(dtype):
    def looped(x):
        return jl.loop(300, jl.constant([0.0]), lambda state: state + x * 7)

    one, indices = jn.ones(1, dtype, device="reference"), np.zeros(COUNT, "int64")
    assert float(jn.grad(lambda x: jn.take(x, indices).sum())(one)[0]) == COUNT
    assert float(jn.grad(lambda x: jn.op(looped)(x).sum())(one)[0]) == float((one * 2100)[0])
