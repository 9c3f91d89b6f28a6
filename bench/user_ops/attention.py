"""Attention in several spellings, and its rotary position embedding."""

import numpy as np

import jitnet as jn
import jitnet.lang as jl
from bench.user_ops.case import Case, generator, normal

WINDOW = 128


@jn.op
def attention(q, k, v):
    """Attention as one index function."""
    _, L, D = q.shape

    def score(h, i, j):
        return jl.sum(q[h, i, d] * k[h, j, d] for d in jl.range(D)) * D**-0.5

    def process(h, i, d):
        m = jl.max(score(h, i, j) for j in jl.range(L))
        z = jl.sum(jl.exp(score(h, i, j) - m) for j in jl.range(L))
        return jl.sum(jl.exp(score(h, i, j) - m) * v[h, j, d] for j in jl.range(L)) / z

    return jl.compute(q.shape, process)


@jn.op
def online_attention(q, k, v):
    """Attention as an online softmax."""
    _, L, D = q.shape

    def process(h, i, d):
        def step(j, state):
            m, z, total = state
            s = jl.sum(q[h, i, e] * k[h, j, e] for e in jl.range(D)) * D**-0.5
            n = jl.maximum(m, s)
            fade, p = jl.exp(m - n), jl.exp(s - n)
            return n, z * fade + p, total * fade + p * v[h, j, d]

        _, z, total = jl.fold(L, (-1e30, 0.0, 0.0), step)
        return total / z

    return jl.compute(q.shape, process)


def attention_inputs(heads=4, length=512, width=64):
    rng = generator()
    return tuple(normal(rng, heads, length, width) for _ in "qkv")


@jn.op
def swa_alibi(q, k, v, slope):
    """Causal sliding-window attention with ALiBi biases."""
    _, _, D = q.shape

    def score(h, i, j):
        return jl.sum(q[h, i, d] * k[h, j, d] for d in jl.range(D)) * D**-0.5 - slope[h] * (i - j)

    def process(h, i, d):
        lo = jl.maximum(i - WINDOW + 1, 0)
        m = jl.max(score(h, i, j) for j in jl.range(lo, i + 1))
        z = jl.sum(jl.exp(score(h, i, j) - m) for j in jl.range(lo, i + 1))
        return jl.sum(jl.exp(score(h, i, j) - m) * v[h, j, d] for j in jl.range(lo, i + 1)) / z

    return jl.compute(q.shape, process)


def swa_alibi_inputs(heads=4, length=1024, width=64):
    slope = (2.0 ** -np.arange(2, 2 * heads + 2, 2)).astype(np.float32)
    return *attention_inputs(heads, length, width), slope


@jn.op
def doc_attention(q, k, v, doc):
    """Causal attention within each of several packed documents."""
    H, L, D = q.shape
    s = jl.compute(
        (H, L, L),
        lambda h, i, j: jl.where(
            (doc[i] == doc[j]) & (j <= i),
            jl.sum(q[h, i, d] * k[h, j, d] for d in jl.range(D)) * D**-0.5,
            -jl.inf,
        ),
    )
    m = jl.compute((H, L), lambda h, i: jl.max(s[h, i, j] for j in jl.range(L)))
    z = jl.compute((H, L), lambda h, i: jl.sum(jl.exp(s[h, i, j] - m[h, i]) for j in jl.range(L)))
    p = jl.compute((H, L, L), lambda h, i, j: jl.exp(s[h, i, j] - m[h, i]) / z[h, i])
    return jl.compute(q.shape, lambda h, i, d: jl.sum(p[h, i, j] * v[h, j, d] for j in jl.range(L)))


def doc_attention_inputs(heads=4, length=1024, width=64, documents=6):
    rng = generator()
    q, k, v = (normal(rng, heads, length, width) for _ in "qkv")
    return q, k, v, np.sort(rng.integers(0, documents, length))


@jn.op
def rope(x):
    """Rotary position embedding of interleaved pairs."""
    D = x.shape[3]

    def process(b, h, t, d):
        angle = t * 10000.0 ** (-(d // 2 * 2) / D)
        return x[b, h, t, d] * jl.cos(angle) + jl.where(d % 2 == 0, -1, 1) * x[
            b, h, t, d ^ 1
        ] * jl.sin(angle)

    return jl.compute(x.shape, process)


def rope_inputs(batch=4, heads=8, length=1024, width=64):
    return (normal(generator(), batch, heads, length, width),)


CASES = {
    "attention": Case(attention, attention_inputs, {"heads": 2, "length": 19, "width": 8}),
    "online_attention": Case(
        online_attention, attention_inputs, {"heads": 2, "length": 19, "width": 8}
    ),
    "swa_alibi": Case(swa_alibi, swa_alibi_inputs, {"heads": 2, "length": WINDOW + 13, "width": 4}),
    "doc_attention": Case(
        doc_attention, doc_attention_inputs, {"heads": 2, "length": 29, "width": 8}
    ),
    "rope": Case(rope, rope_inputs, {"batch": 2, "heads": 2, "length": 9, "width": 6}),
}
