"""Ops that carry a state: scans and loops."""

import jitnet as jn
import jitnet.lang as jl
from bench.user_ops.case import Case, generator, normal, uniform


@jn.op
def mamba(u, dt, A, B, C):
    """Mamba's selective scan."""
    (b, L, D), N = u.shape, A.shape[1]
    h = jl.scan(
        (b, L, D, N),
        1,
        0.0,
        lambda s, i, t, d, n: (
            jl.exp(dt[i, t, d] * A[d, n]) * s + dt[i, t, d] * B[i, t, n] * u[i, t, d]
        ),
    )
    return jl.compute(
        (b, L, D), lambda i, t, d: jl.sum(h[i, t, d, n] * C[i, t, n] for n in jl.range(N))
    )


def mamba_inputs(batch=2, length=512, width=256, states=16):
    rng = generator()
    return (
        normal(rng, batch, length, width),
        uniform(rng, batch, length, width, low=0.001, high=0.1),
        -uniform(rng, width, states, low=0.5, high=8),
        normal(rng, batch, length, states),
        normal(rng, batch, length, states),
    )


@jn.op
def deltanet(q, k, v, beta):
    """DeltaNet, whose state is a matrix that each step mixes."""
    (H, L, K), V = q.shape, v.shape[2]

    def body(t, S):
        err = jl.compute(
            (H, V), lambda h, b: v[h, t, b] - jl.sum(k[h, t, a] * S[h, a, b] for a in jl.range(K))
        )
        new = jl.compute(
            (H, K, V), lambda h, a, b: S[h, a, b] + beta[h, t] * k[h, t, a] * err[h, b]
        )
        return new, jl.compute(
            (H, V), lambda h, b: jl.sum(q[h, t, a] * new[h, a, b] for a in jl.range(K))
        )

    _, out = jl.unfold(L, jl.compute((H, K, V), lambda h, a, b: 0.0), body)
    return jl.compute((H, L, V), lambda h, t, b: out[t, h, b])


def deltanet_inputs(heads=8, length=256, width=64):
    rng = generator()
    q, k, v = (normal(rng, heads, length, width, scale=0.12) for _ in "qkv")
    return q, k, v, uniform(rng, heads, length)


def softmin(*xs):
    m = jl.stop_gradient(jl.minimum(jl.minimum(xs[0], xs[1]), xs[2]))
    return m - jl.log(sum(jl.exp(m - x) for x in xs))


@jn.op
def soft_dtw(D):
    """Soft dynamic time warping over a batch of cost matrices."""
    B, N, M = D.shape

    def row(i, up):
        def cell(left, b, j):
            diagonal = jl.where((i == 0) & (j == 0), 0.0, jl.load(up, (b, j - 1), other=1e9))
            return D[b, i, j] + softmin(left, up[b, j], diagonal)

        return jl.scan((B, M), 1, 1e9, cell)

    last = jl.loop(N, jl.compute((B, M), lambda b, j: 1e9), row)
    return jl.compute((B,), lambda b: last[b, M - 1])


def soft_dtw_inputs(batch=32, length=128):
    return (uniform(generator(), batch, length, length),)


@jn.op
def heat(u, kappa, *, steps=100):
    """Explicit steps of the heat equation on a periodic grid."""
    Y, X = u.shape
    return jl.loop(
        steps,
        u,
        lambda u: jl.compute(
            (Y, X),
            lambda i, j: (
                u[i, j]
                + kappa[i, j]
                * (
                    u[(i + 1) % Y, j]
                    + u[(i - 1) % Y, j]
                    + u[i, (j + 1) % X]
                    + u[i, (j - 1) % X]
                    - 4 * u[i, j]
                )
            ),
        ),
    )


def heat_inputs(size=256):
    return normal(generator(), size, size), uniform(generator(), size, size, high=0.2)


CASES = {
    "mamba": Case(mamba, mamba_inputs, {"length": 11, "width": 6, "states": 4}, peer_loops=True),
    "deltanet": Case(
        deltanet, deltanet_inputs, {"heads": 2, "length": 7, "width": 5}, peer_loops=True
    ),
    "soft_dtw": Case(soft_dtw, soft_dtw_inputs, {"batch": 2, "length": 6}, peer_loops=True),
    "heat": Case(heat, heat_inputs, {"size": 7}, {"steps": 4}, peer_loops=True),
}
