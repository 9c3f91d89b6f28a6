"""Ops as a user writes them: plain index functions, one for each schedule."""

import numpy as np

import jitnet as jn
import jitnet.lang as jl


@jn.op
def axpy(x, y):
    return jl.compute(x.shape, lambda *i: jl.fma(x[i], 3, y[i]))


@jn.op
def softmax(x):
    def process(i, j):
        top = jl.max(x[i, k] for k in jl.range(x.shape[1]))
        return jl.exp(x[i, j] - top) / jl.sum(jl.exp(x[i, k] - top) for k in jl.range(x.shape[1]))

    return jl.compute(x.shape, process)


@jn.op
def matmul(a, b):
    def process(i, j):
        return jl.sum(a[i, k] * b[k, j] for k in jl.range(a.shape[1]))

    return jl.compute((a.shape[0], b.shape[1]), process)


@jn.op
def conv2d(x, w):
    """With a margin of one."""
    (batch, channels, height, width), (filters, _, down, across) = x.shape, w.shape

    def process(n, f, i, j):
        return jl.sum(
            jl.load(x, (n, c, i + u - 1, j + v - 1), other=0) * w[f, c, u, v]
            for c in jl.range(channels)
            for u in jl.range(down)
            for v in jl.range(across)
        )

    return jl.compute((batch, filters, height + 3 - down, width + 3 - across), process)


@jn.op
def decay(x):
    """A recurrence down the columns."""
    return jl.scan(x.shape, 0, 0, lambda state, i, j: jl.fma(state, 0.5, x[i, j]))


def numpy_softmax(x):
    weights = np.exp(x.astype(float))
    return weights / weights.sum(1, keepdims=True)


def numpy_conv2d(x, w):
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, w.shape[2:], (2, 3))
    return np.einsum("ncijuv,fcuv->nfij", windows, w)


def numpy_decay(x):
    lag = np.subtract.outer(np.arange(len(x)), np.arange(len(x)))
    return np.tril(0.5 ** abs(lag)) @ x
