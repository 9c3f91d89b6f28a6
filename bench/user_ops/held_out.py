"""Ten ops that are kept aside during tuning, to show whether the compiler's rules are general."""

import math

import numpy as np

import jitnet as jn
import jitnet.lang as jl
from bench.user_ops.case import Case, generator, graph, normal, uniform


@jn.op
def graph_attention(ptr, col, q, k, v):
    """Dot-product attention of each node over its neighbours in a CSR graph."""
    D = q.shape[1]

    def score(i, e):
        return jl.sum(q[i, d] * k[col[e], d] for d in jl.range(D)) * D**-0.5

    def process(i, f):
        start, stop = ptr[i], ptr[i + 1]
        top = jl.max(score(i, e) for e in jl.range(start, stop))
        total = jl.sum(jl.exp(score(i, e) - top) for e in jl.range(start, stop))
        return jl.sum(
            jl.exp(score(i, e) - top) / total * v[col[e], f] for e in jl.range(start, stop)
        )

    return jl.compute(v.shape, process)


def graph_attention_inputs(nodes=8000, width=32, degree=12):
    rng = generator()
    return *graph(rng, nodes, degree), *(normal(rng, nodes, width) for _ in "qkv")


@jn.op
def max_sim(queries, passages):
    """ColBERT's late interaction: each query token scores its best match in a passage."""
    (A, S, D), (B, T, _) = queries.shape, passages.shape

    def similarity(a, s, b, t):
        return jl.sum(queries[a, s, d] * passages[b, t, d] for d in jl.range(D))

    def process(a, b):
        return jl.sum(jl.max(similarity(a, s, b, t) for t in jl.range(T)) for s in jl.range(S))

    return jl.compute((A, B), process)


def max_sim_inputs(queries=16, passages=48, length=128, width=64):
    rng = generator()
    # On a grid of 1/1024 the dot products are exact, so both engines find the same winners.
    return tuple(
        np.round(normal(rng, *shape, width, scale=128)) / 1024
        for shape in ((queries, length // 4), (passages, length))
    )


@jn.op
def chebyshev(x, coefficients):
    """A learned activation for each channel: a Chebyshev series, by Clenshaw's recurrence."""
    degree = coefficients.shape[0] - 1

    def process(i, c):
        t = jl.tanh(x[i, c])

        def step(k, state):
            last, before = state
            return coefficients[degree - k, c] + 2 * t * last - before, last

        last, before = jl.fold(degree, (0.0, 0.0), step)
        return coefficients[0, c] + t * last - before

    return jl.compute(x.shape, process)


def chebyshev_inputs(rows=4096, channels=256, degree=16):
    rng = generator()
    return normal(rng, rows, channels), normal(rng, degree + 1, channels, scale=0.2)


@jn.op
def block_sparse_attention(q, k, v, layout):
    """Attention over the blocks that a boolean layout keeps for each head."""
    H, L, D = q.shape
    block = L // layout.shape[1]

    def score(h, i, j):
        dot = jl.sum(q[h, i, d] * k[h, j, d] for d in jl.range(D))
        return jl.where(layout[h, i // block, j // block], dot / jl.sqrt(D), -jl.inf)

    s = jl.compute((H, L, L), score)

    def logsumexp(h, i):
        top = jl.max(s[h, i, j] for j in jl.range(L))
        return top + jl.log(jl.sum(jl.exp(s[h, i, j] - top) for j in jl.range(L)))

    lse = jl.compute((H, L), logsumexp)
    return jl.compute(
        q.shape,
        lambda h, i, d: jl.sum(jl.exp(s[h, i, j] - lse[h, i]) * v[h, j, d] for j in jl.range(L)),
    )


def block_sparse_attention_inputs(heads=4, blocks=16, block=64, width=64):
    rng = generator()
    layout = (rng.random((heads, blocks, blocks)) < 0.15) | np.eye(blocks, dtype=bool)
    return *(normal(rng, heads, blocks * block, width) for _ in "qkv"), layout


@jn.op
def prefix_attention(q, k, v, *, prefix=128):
    """Grouped-query attention in base 2, which is causal after a prefix that all tokens see."""
    H, L, D = q.shape
    group, scale = H // k.shape[0], D**-0.5 * math.log2(math.e)

    def score(h, i, j):
        dot = jl.sum(q[h, i, d] * scale * k[h // group, j, d] for d in jl.range(D))
        return jl.where((j < prefix) | (j <= i), dot, -jl.inf)

    top = jl.compute((H, L), lambda h, i: jl.max(score(h, i, j) for j in jl.range(L)))
    e = jl.compute((H, L, L), lambda h, i, j: jl.exp2(score(h, i, j) - top[h, i]))

    def process(h, i, d):
        mixed = jl.sum(e[h, i, j] * v[h // group, j, d] for j in jl.range(L))
        return mixed / jl.sum(e[h, i, j] for j in jl.range(L))

    return jl.compute(q.shape, process)


def prefix_attention_inputs(heads=8, groups=2, length=768, width=64):
    rng = generator()
    return tuple(normal(rng, count, length, width) for count in (heads, groups, groups))


@jn.op
def multi_lora(x, down, up, adapter):
    """The low-rank update of each token by its own adapter. The tokens come in any order."""
    (T, K), (_, N, R) = x.shape, up.shape

    def process(t, n):
        a = adapter[t]
        return jl.sum(
            up[a, n, r] * jl.sum(down[a, r, k] * x[t, k] for k in jl.range(K)) for r in jl.range(R)
        )

    return jl.compute((T, N), process)


def multi_lora_inputs(tokens=4096, width=512, rank=32, adapters=12):
    rng = generator()
    down = normal(rng, adapters, rank, width, scale=0.05)
    up = normal(rng, adapters, width, rank, scale=0.2)
    return normal(rng, tokens, width), down, up, rng.integers(0, adapters, tokens)


@jn.op
def radial_kan(x, centres, w):
    """A Kolmogorov-Arnold layer whose basis functions are Gaussians."""
    N, K, G = w.shape

    def process(i, n):
        return jl.sum(
            w[n, k, g] * jl.exp(-((2 * (x[i, k] - centres[g])) ** 2))
            for k in jl.range(K)
            for g in jl.range(G)
        )

    return jl.compute((x.shape[0], N), process)


def radial_kan_inputs(rows=1024, width=192, centres=8):
    rng = generator()
    grid = np.linspace(-2, 2, centres, dtype=np.float32)
    return normal(rng, rows, width), grid, normal(rng, width, width, centres, scale=0.05)


@jn.op
def gated_linear_attention(q, k, v, gate):
    """Linear attention whose state decays by a gate for each key channel."""
    (H, L, K), V = q.shape, v.shape[2]
    state = jl.scan(
        (H, L, K, V), 1, 0.0, lambda s, h, t, a, b: gate[h, t, a] * s + k[h, t, a] * v[h, t, b]
    )
    return jl.compute(
        v.shape, lambda h, t, b: jl.sum(q[h, t, a] * state[h, t, a, b] for a in jl.range(K))
    )


def gated_linear_attention_inputs(heads=8, length=1024, width=64):
    rng = generator()
    q, k, v = (normal(rng, heads, length, width, scale=0.3) for _ in "qkv")
    return q, k, v, uniform(rng, heads, length, width, low=0.9)


@jn.op
def codebook_entropy(x, codes):
    """The entropy of each row's soft assignment to a codebook."""
    (N, D), C = x.shape, codes.shape[0]
    logits = jl.compute((N, C), lambda i, c: jl.sum(x[i, d] * codes[c, d] for d in jl.range(D)))

    def process(i):
        top = jl.stop_gradient(jl.max(logits[i, c] for c in jl.range(C)))
        lse = top + jl.log(jl.sum(jl.exp(logits[i, c] - top) for c in jl.range(C)))
        return -jl.sum(jl.exp(logits[i, c] - lse) * (logits[i, c] - lse) for c in jl.range(C))

    return jl.compute((N,), process)


def codebook_entropy_inputs(rows=512, width=64, codes=4096):
    rng = generator()
    return normal(rng, rows, width), normal(rng, codes, width, scale=0.25)


@jn.op
def cost_volume(first, second, *, radius=3):
    """Optical flow's correlation of each pixel with a window of the next frame."""
    (N, C, Y, X), side = first.shape, 2 * radius + 1

    def process(n, y, x, a, b):
        row, column = y + a - radius, x + b - radius
        return (
            jl.sum(first[n, c, y, x] * jl.load(second, (n, c, row, column)) for c in jl.range(C))
            / C
        )

    return jl.compute((N, Y, X, side, side), process)


def cost_volume_inputs(batch=2, channels=48, size=64):
    rng = generator()
    return tuple(normal(rng, batch, channels, size, size) for _ in range(2))


CASES = {
    "graph_attention": Case(
        graph_attention, graph_attention_inputs, {"nodes": 17, "width": 5, "degree": 3}
    ),
    "max_sim": Case(
        max_sim, max_sim_inputs, {"queries": 2, "passages": 3, "length": 12, "width": 7}
    ),
    "chebyshev": Case(chebyshev, chebyshev_inputs, {"rows": 7, "channels": 5, "degree": 4}),
    "block_sparse_attention": Case(
        block_sparse_attention,
        block_sparse_attention_inputs,
        {"heads": 2, "blocks": 5, "block": 4, "width": 8},
    ),
    "prefix_attention": Case(
        prefix_attention,
        prefix_attention_inputs,
        {"heads": 4, "length": 19, "width": 8},
        {"prefix": 5},
    ),
    "multi_lora": Case(
        multi_lora, multi_lora_inputs, {"tokens": 19, "width": 9, "rank": 4, "adapters": 3}
    ),
    "radial_kan": Case(radial_kan, radial_kan_inputs, {"rows": 9, "width": 6, "centres": 4}),
    "gated_linear_attention": Case(
        gated_linear_attention,
        gated_linear_attention_inputs,
        {"heads": 2, "length": 24, "width": 5},
    ),
    "codebook_entropy": Case(
        codebook_entropy, codebook_entropy_inputs, {"rows": 9, "width": 8, "codes": 37}
    ),
    "cost_volume": Case(cost_volume, cost_volume_inputs, {"channels": 3, "size": 6}, {"radius": 2}),
}
