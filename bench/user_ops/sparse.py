"""Ops whose ranges and destinations come from data."""

import jitnet as jn
import jitnet.lang as jl
from bench.user_ops.case import Case, generator, graph, normal, uniform


@jn.op
def spmm(ptr, col, val, x):
    """A CSR matrix times a dense one."""
    return jl.compute(
        (ptr.shape[0] - 1, x.shape[1]),
        lambda i, f: jl.sum(val[e] * x[col[e], f] for e in jl.range(ptr[i], ptr[i + 1])),
    )


def spmm_inputs(rows=20_000, width=64, degree=16):
    rng = generator()
    ptr, col = graph(rng, rows, degree)
    return ptr, col, normal(rng, len(col)), normal(rng, rows, width)


@jn.op
def segment_softmax(s, seg, *, n=20000):
    """A softmax within each of `n` segments, by scatter, as in graph attention."""
    E, H = s.shape
    m = jl.scatter(
        jl.compute((n, H), lambda i, h: -jl.inf),
        (E, H),
        lambda e, h: ((seg[e], h), s[e, h]),
        combine="max",
    )
    p = jl.compute((E, H), lambda e, h: jl.exp(s[e, h] - jl.stop_gradient(m[seg[e], h])))
    z = jl.scatter(
        jl.compute((n, H), lambda i, h: 0.0), (E, H), lambda e, h: ((seg[e], h), p[e, h])
    )
    return jl.compute((E, H), lambda e, h: p[e, h] / z[seg[e], h])


def segment_softmax_inputs(edges=320_000, segments=20_000, heads=8):
    rng = generator()
    return normal(rng, edges, heads), rng.integers(0, segments, edges)


@jn.op
def histogram(x, *, bins=256):
    """Counts of values between 0 and 1, in equal bins."""
    return jl.scatter(
        jl.compute((bins,), lambda b: 0),
        x.shape,
        lambda i: ((jl.clip(jl.cast(x[i] * bins, "int32"), 0, bins - 1),), 1),
    )


def histogram_inputs(count=4_000_000):
    return (uniform(generator(), count),)


CASES = {
    "spmm": Case(spmm, spmm_inputs, {"rows": 23, "width": 5, "degree": 3}),
    "segment_softmax": Case(
        segment_softmax, segment_softmax_inputs, {"edges": 41, "segments": 7, "heads": 3}, {"n": 7}
    ),
    "histogram": Case(histogram, histogram_inputs, {"count": 1000}, differentiable=False),
}
