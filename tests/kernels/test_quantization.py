"""Quantization against numpy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx_models import assert_same, normal
from sampling import examples

import jitnet as jn
from jitnet.kernels import quantization


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
def test_ties_go_to_even_before_the_zero_point_and_extremes_saturate(dtype):
    x = np.float32([-np.inf, -1e9, -3, -1, 1, 3, 5, 1e9, np.inf])
    expected = np.clip(np.rint(x / 2) + 3, np.iinfo(dtype).min, np.iinfo(dtype).max)
    assert_same(jn.op(quantization.quantize)(x, 2.0, 3, dtype), expected.astype(dtype))


@examples(6)
@given(st.floats(-5, 5), st.floats(0, 100))
def test_a_dynamic_round_trip_is_within_half_a_step(shift, spread):
    x = np.float32(normal(50) * round(spread, 3) + round(shift, 3))
    q, scale, zero_point = jn.op(quantization.quantize_dynamic)(x)
    back = jn.op(quantization.dequantize)(q, scale, zero_point)
    assert_same(back, x, atol=0.5001 * float(np.asarray(scale)))
