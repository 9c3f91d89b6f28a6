"""FlashAttention skips the tiles that any mask rules out, forward and backward."""

import numpy as np
import pytest
from devices import gpu, normal

import jitnet as jn
import jitnet.lang as jl
from jitnet.compiler.options import OPTIONS

LENGTH, WIDTH = 200, 16
DOCUMENTS = np.repeat([3, 1, 2], [130, 10, 60])
LAYOUT = np.array([[1, 0, 0, 1], [0, 1, 0, 0], [0, 0, 1, 0], [1, 0, 0, 1]], bool)
MASKS = {
    "window": (lambda _, i, j: (j <= i) & (j > i - 50), DOCUMENTS),
    "documents": (lambda doc, i, j: (j <= i) & (doc[i] == doc[j]), DOCUMENTS),
    "layout": (lambda layout, i, j: layout[i // 64, j // 64], LAYOUT),
    "prefix": (lambda _, i, j: (j < 10) | (j // 32 == i // 32), DOCUMENTS),
}
"""Whether query i sees key j. The first 64 queries see no key from 130 to 191."""


def step_of(sees):
    @jn.op
    def attend(q, k, v, data):
        def score(i, j):
            dot = jl.sum(q[i, d] * k[j, d] for d in jl.range(WIDTH))
            return jl.where(sees(data, i, j), 5 * jl.tanh(dot / 20), -jl.inf)

        def process(i, d):
            mixed = jl.sum(jl.exp(score(i, j)) * v[j, d] for j in jl.range(LENGTH))
            return mixed / jl.sum(jl.exp(score(i, j)) for j in jl.range(LENGTH))

        return jl.compute(q.shape, process)

    @jn.jit
    def step(dy, q, k, v, data):
        gradient = jn.grad(lambda *x: (attend(*x, data) * dy).sum(), (0, 1, 2))
        return attend(q, k, v, data), *gradient(q, k, v)

    return step


@pytest.mark.parametrize(
    ("mask", "capability"), [*((mask, 90) for mask in MASKS), ("documents", 80)]
)
def test_a_masked_tile_is_never_read(mask, capability):
    (sees, data), arrays = MASKS[mask], normal(4, LENGTH, WIDTH).astype("float16")
    step = step_of(sees)
    exact = step(*(jn.tensor(x, device="reference") for x in (*arrays.astype("f4"), data)))
    with OPTIONS.override(min_block_mask=0):
        tensors = [jn.tensor(x, device=gpu(capability)) for x in (*arrays, data)]
        assert [x.schedule for x in jn.explain(step, *tensors)].count("attention") == 4
        for actual, expected in zip(step(*tensors), exact, strict=True):
            np.testing.assert_allclose(actual.numpy(), expected.numpy(), atol=1e-2)
        arrays[3, 130:192] = np.nan  # which a weight of zero would spread
        tensors[3] = jn.tensor(arrays[3], device=gpu(capability))
        assert np.isfinite(step(*tensors)[0].numpy()[:64]).all()


def test_the_scores_are_not_stored_if_the_result_is_computed_after_the_gradient():
    def step(q, k, v):
        attend = jn.scaled_dot_product_attention
        return jn.grad(lambda q: (attend(q, k, v) ** 2).sum())(q), attend(q, k, -v)

    kernels = jn.explain(step, *normal(3, 2, 256, 64).astype("float16"), arch="sm_90")
    assert "contraction" not in [kernel.schedule for kernel in kernels]
