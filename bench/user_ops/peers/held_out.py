"""The ten held-out ops in PyTorch."""

import math

import torch
from torch.nn import functional


def graph_attention(ptr, col, q, k, v):
    row = torch.repeat_interleave(ptr.diff(), output_size=len(col))
    s = (q.index_select(0, row) * k.index_select(0, col)).sum(1) * q.shape[1] ** -0.5
    top = s.new_full((len(q),), -torch.inf).scatter_reduce(0, row, s.detach(), "amax")
    e = (s - top.index_select(0, row)).exp()
    mixed = functional.embedding_bag(
        col, v, ptr, mode="sum", per_sample_weights=e, include_last_offset=True
    )
    return mixed / torch.zeros_like(top).index_add(0, row, e)[:, None]


def max_sim(queries, passages):
    similarities = queries.flatten(0, 1) @ passages.flatten(0, 1).T
    return similarities.view(*queries.shape[:2], *passages.shape[:2]).amax(3).sum(1)


def chebyshev(x, coefficients):
    t, (constant, *rest) = x.tanh(), coefficients.unbind(0)
    doubled, last, before = 2 * t, 0.0, 0.0
    for coefficient in reversed(rest):
        last, before = coefficient + doubled * last - before, last
    return constant + t * last - before


def block_sparse_attention(q, k, v, layout):
    block = q.shape[1] // layout.shape[1]
    mask = layout.repeat_interleave(block, 2).repeat_interleave(block, 1)
    return functional.scaled_dot_product_attention(q[None], k[None], v[None], mask[None])[0]


def prefix_attention(q, k, v, prefix=128):
    j = torch.arange(q.shape[1], device=q.device)
    mask = (j < prefix) | (j <= j[:, None])
    return functional.scaled_dot_product_attention(
        q[None], k[None], v[None], mask, enable_gqa=True
    )[0]


def multi_lora(x, down, up, adapter):
    order = adapter.argsort()
    groups = x.index_select(0, order).split(torch.bincount(adapter, minlength=len(up)).tolist())
    updates = [
        rows @ a.T @ b.T for rows, a, b in zip(groups, down.unbind(0), up.unbind(0), strict=True)
    ]
    return torch.cat(updates).index_select(0, order.argsort())


def radial_kan(x, centres, w):
    basis = torch.exp(-4 * (x[..., None] - centres).square())
    return basis.flatten(1) @ w.flatten(1).T


def gated_linear_attention(q, k, v, gate):
    """The chunked form: attention within each chunk, and a recurrence from chunk to chunk."""
    chunk = math.gcd(q.shape[1], 64)
    q, k, v, gate = (x.unflatten(1, (-1, chunk)) for x in (q, k, v, gate))
    decay = gate.log().cumsum(2).exp()
    q, k, whole = q * decay, k / decay, decay[:, :, -1, :, None]
    added = whole * (k.mT @ v)
    states = [torch.zeros_like(added[:, 0])]
    for fade, new in zip(whole.unbind(1)[:-1], added.unbind(1)[:-1], strict=True):
        states.append(fade * states[-1] + new)
    return ((q @ k.mT).tril() @ v + q @ torch.stack(states, 1)).flatten(1, 2)


def codebook_entropy(x, codes):
    log_p = (x @ codes.T).log_softmax(1)
    return -(log_p.exp() * log_p).sum(1)


def cost_volume(first, second, radius=3):
    (Y, X), side = first.shape[2:], 2 * radius + 1
    padded = functional.pad(second, (radius,) * 4)
    costs = [
        (first * padded[..., a : a + Y, b : b + X]).mean(1)
        for a in range(side)
        for b in range(side)
    ]
    return torch.stack(costs, -1).unflatten(-1, (side, side))
