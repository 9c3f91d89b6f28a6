"""Matrix multiplications with an unusual operand or reader."""

import numpy as np

import jitnet as jn
import jitnet.lang as jl
from bench.user_ops.case import Case, generator, normal, uniform


@jn.op
def linear_ce(x, w, y):
    """A linear layer and its cross-entropy, fused."""
    (N, D), V = x.shape, w.shape[0]

    def logit(i, c):
        return jl.sum(x[i, d] * w[c, d] for d in jl.range(D))

    def process(i):
        m = jl.max(logit(i, c) for c in jl.range(V))
        return m + jl.log(jl.sum(jl.exp(logit(i, c) - m) for c in jl.range(V))) - logit(i, y[i])

    return jl.compute((N,), process)


def linear_ce_inputs(rows=512, width=256, classes=8192):
    rng = generator()
    x, w = normal(rng, rows, width), normal(rng, classes, width, scale=0.05)
    return x, w, rng.integers(0, classes, rows)


@jn.op
def moe(x, w, expert):
    """The grouped matrix multiplication of a mixture of experts."""
    return jl.compute(
        (x.shape[0], w.shape[2]),
        lambda t, o: jl.sum(x[t, k] * w[expert[t], k, o] for k in jl.range(x.shape[1])),
    )


def moe_inputs(tokens=2048, width=256, outputs=512, experts=8):
    rng = generator()
    x, w = normal(rng, tokens, width), normal(rng, experts, width, outputs, scale=0.06)
    return x, w, np.sort(rng.integers(0, experts, tokens))


@jn.op
def int4_matmul(x, packed, scale):
    """A matrix multiplication that dequantizes 4-bit weights, in groups of 128."""

    def weight(o, k):
        return (jl.cast((packed[o, k // 2] >> (k % 2 * 4)) & 15, "float32") - 8) * scale[
            o, k // 128
        ]

    return jl.compute(
        (x.shape[0], packed.shape[0]),
        lambda i, o: jl.sum(x[i, k] * weight(o, k) for k in jl.range(x.shape[1])),
    )


def int4_matmul_inputs(rows=1, width=2048, outputs=2048):
    rng = generator()
    x = normal(rng, rows, width)
    packed = rng.integers(0, 256, (outputs, width // 2), dtype=np.uint8)
    return x, packed, uniform(rng, outputs, width // 128, high=0.02)


CASES = {
    "linear_ce": Case(linear_ce, linear_ce_inputs, {"rows": 9, "width": 8, "classes": 37}),
    "moe": Case(moe, moe_inputs, {"tokens": 19, "width": 8, "outputs": 6, "experts": 3}),
    "int4_matmul": Case(
        int4_matmul, int4_matmul_inputs, {"width": 256, "outputs": 7}, differentiable=False
    ),
}
