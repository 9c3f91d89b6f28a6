"""Attention with few queries, whose keys are split into chunks, against numpy in float64."""

import numpy as np
import pytest
from devices import gpu, normal

import jitnet as jn


def attention(q, k, v, lengths):
    seen = jn.arange(k.shape[2], device=k.device) < lengths[:, None, None, None]
    return jn.scaled_dot_product_attention(q, k, v, seen)


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"), [("cpu", "float32", 2e-6), ("gpu", "float16", 2e-3)]
)
def test_partial_and_empty_chunks_merge_to_the_softmax(device, dtype, tolerance):
    device, lengths = gpu() if device == "gpu" else device, np.array([600, 257, 1, 0])
    q, k = normal(4, 6, 1, 32, dtype=dtype), normal(4, 2, 600, 32, dtype=dtype)
    v = k[:, :, ::-1].copy()
    operands = [jn.tensor(x, device=device) for x in (q, k, v, lengths)]
    step = jn.jit(attention)
    assert any("chunk of the keys" in kernel.reason for kernel in jn.explain(step, *operands))
    k, v = (np.repeat(x.astype(float), 3, axis=1) for x in (k, v))
    odds = np.exp(q @ k.mT / 32**0.5) * (np.arange(600) < lengths[:, None, None, None])
    expected = odds @ v / np.maximum(odds.sum(-1, keepdims=True), 1e-300)
    np.testing.assert_allclose(step(*operands).numpy(), expected, 0, tolerance)
