"""Kinds of op for which people reach for Triton, and their inputs."""

import numpy as np

import jitnet as jn
import jitnet.lang as jl
from bench.user_ops import gemms
from bench.user_ops.case import generator, graph, normal, uniform
from bench.user_ops.geometry import bilinear

WINDOW, CAP = 512, 30.0


def _attention(q, k, v, is_seen, change=lambda score: score):
    _, _, L, D = q.shape

    def score(b, h, i, j):
        dot = jl.sum(q[b, h, i, d] * k[b, h, j, d] for d in jl.range(D))
        return jl.where(is_seen(i, j), change(dot * D**-0.5), -jl.inf)

    def process(b, h, i, d):
        m = jl.max(score(b, h, i, j) for j in jl.range(L))
        z = jl.sum(jl.exp(score(b, h, i, j) - m) for j in jl.range(L))
        return jl.sum(jl.exp(score(b, h, i, j) - m) * v[b, h, j, d] for j in jl.range(L)) / z

    return jl.compute(q.shape, process)


def in_window(i, j):
    """Whether query `i` sees key `j`, in either library."""
    return (j <= i) & (j > i - WINDOW)


@jn.op
def causal(q, k, v):
    """Causal attention."""
    return _attention(q, k, v, lambda i, j: j <= i)


@jn.op
def window(q, k, v):
    """Causal attention in a sliding window."""
    return _attention(q, k, v, in_window)


@jn.op
def documents(q, k, v, doc):
    """Causal attention within each of several packed documents."""
    return _attention(q, k, v, lambda i, j: (j <= i) & (doc[i] == doc[j]))


@jn.op
def capped_window(q, k, v):
    """Sliding-window attention whose scores are capped by a tanh."""
    return _attention(q, k, v, in_window, lambda score: CAP * jl.tanh(score / CAP))


def attention_inputs(batch=2, heads=16, length=4096, width=64):
    rng = generator()
    return tuple(normal(rng, batch, heads, length, width).astype(np.float16) for _ in "qkv")


def documents_inputs(count=8, length=4096, **sizes):
    doc = np.searchsorted(np.sort(generator().integers(0, length, count - 1)), np.arange(length))
    return *attention_inputs(length=length, **sizes), doc


@jn.op
def recurrence(a, b):
    """The linear recurrence h[t] = a[t] * h[t - 1] + b[t]."""
    return jl.scan(a.shape, 1, 0.0, lambda h, n, t, d: a[n, t, d] * h + b[n, t, d])


def recurrence_inputs(batch=2, length=8192, width=512):
    rng = generator()
    return uniform(rng, batch, length, width, low=0.9), normal(rng, batch, length, width)


def experts_inputs(tokens=8192, width=1024):
    """Those of `gemms.moe` in float16, with the tokens in any order."""
    x, w, expert = gemms.moe_inputs(tokens, width, width)
    return x.astype(np.float16), w.astype(np.float16), generator().permutation(expert)


@jn.op
def sampling(x, at):
    """Bilinear sampling of an image at the places `at`, in pixels. Outside it is zero."""

    def process(n, c, i, j):
        return bilinear(x, n, c, at[n, i, j, 0], at[n, i, j, 1])

    return jl.compute((*x.shape[:2], *at.shape[1:3]), process)


def between_pixels(places):
    """`places`, moved off the integers, where the gradient of bilinear sampling jumps."""
    return (np.floor(64 * places) + 0.5) / 64


def sampling_inputs(batch=4, channels=32, size=256):
    rng = generator()
    grid = np.moveaxis(np.indices((size, size), np.float32), 0, -1)
    at = grid + normal(rng, batch, size, size, 2, scale=4)
    return normal(rng, batch, channels, size, size), between_pixels(at)


@jn.op
def neighbour_sum(x, ptr, col):
    """The sum of each node's neighbours in a CSR graph."""
    return jl.compute(
        x.shape, lambda i, f: jl.sum(x[col[e], f] for e in jl.range(ptr[i], ptr[i + 1]))
    )


def neighbour_sum_inputs(rows=100_000, width=128, degree=20):
    rng = generator()
    return normal(rng, rows, width), *graph(rng, rows, degree)


@jn.op
def nearest(a, b):
    """The squared distance from each point of `a` to the nearest of `b`."""

    def distance(n, i, j):
        return jl.sum((a[n, i, c] - b[n, j, c]) ** 2 for c in jl.range(3))

    return jl.compute(
        a.shape[:2], lambda n, i: jl.min(distance(n, i, j) for j in jl.range(b.shape[1]))
    )


def nearest_inputs(batch=8, points=4096):
    rng = generator()
    return normal(rng, batch, points, 3), normal(rng, batch, points, 3)


@jn.op
def norm_rope(x, gain, cos, sin):
    """An RMS norm of each head, and then a rotary position embedding of its two halves."""
    D = x.shape[2]

    def process(t, h, d):
        scale = jl.rsqrt(jl.sum(x[t, h, e] ** 2 for e in jl.range(D)) / D + 1e-6)
        other = (d + D // 2) % D
        turned = jl.where(d < D // 2, -1, 1) * x[t, h, other] * gain[other]
        return scale * (x[t, h, d] * gain[d] * cos[t, d] + turned * sin[t, d])

    return jl.compute(x.shape, process)


def norm_rope_inputs(tokens=8192, heads=32, width=128):
    rng = generator()
    angles = np.arange(tokens)[:, None] * np.tile(1e4 ** (-np.arange(0, width, 2) / width), 2)
    tables = (wave(angles).astype(np.float32) for wave in (np.cos, np.sin))
    return normal(rng, tokens, heads, width), uniform(rng, width, low=0.5, high=1.5), *tables
