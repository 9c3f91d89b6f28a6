"""The `kinds` in PyTorch. Each function takes the arguments of the op of its name."""

import torch
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from bench.gpu.user_ops.kinds import CAP, in_window


def _seen(q, is_seen):
    places = torch.arange(q.shape[2], device=q.device)
    return is_seen(places[:, None], places)


def _in_document(doc):
    return lambda i, j: (j <= i) & (doc[i] == doc[j])


def _capped(score, *_):
    return CAP * torch.tanh(score / CAP)


def causal(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def window(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, _seen(q, in_window))


def documents(q, k, v, doc):
    return functional.scaled_dot_product_attention(q, k, v, _seen(q, _in_document(doc)))


def capped_window(q, k, v):
    scores = _capped(q @ k.mT * q.shape[3] ** -0.5)
    return scores.masked_fill(~_seen(q, in_window), -torch.inf).softmax(-1) @ v


def _flex(q, is_seen, change=None):
    """FlexAttention. Its block mask is built here, so that is not timed."""
    length = q.shape[2]
    mask = create_block_mask(lambda b, h, i, j: is_seen(i, j), None, None, length, length, q.device)
    return lambda q, k, v, *_: flex_attention(q, k, v, change, mask)


FLEX = {
    "causal": lambda q, k, v: _flex(q, lambda i, j: j <= i),
    "window": lambda q, k, v: _flex(q, in_window),
    "documents": lambda q, k, v, doc: _flex(q, _in_document(doc)),
    "capped_window": lambda q, k, v: _flex(q, in_window, _capped),
}
"""For an op's name, a function from its operands to its twin on FlexAttention."""


def recurrence(a, b):
    """A scan by doubling, in log2(length) steps."""
    for shift in (1 << n for n in range((a.shape[1] - 1).bit_length())):
        earlier_a, earlier_b = (functional.pad(x, (0, 0, shift, -shift)) for x in (a, b))
        a, b = a * earlier_a, a * earlier_b + b
    return b


def experts(x, w, expert):
    """Every expert for every token, which needs no group sizes on the host."""
    every = (x @ w.transpose(0, 1).flatten(1)).unflatten(1, (len(w), -1))
    return every.take_along_dim(expert[:, None, None], 1)[:, 0]


def sampling(x, at):
    grid = at.flip(-1) * (2 / (x.shape[3] - 1)) - 1
    return functional.grid_sample(x, grid, align_corners=True)


def neighbour_sum(x, ptr, col):
    return functional.embedding_bag(col, x, ptr, mode="sum", include_last_offset=True)


def nearest(a, b):
    return (a[:, :, None] - b[:, None]).square().sum(-1).min(-1).values


def norm_rope(x, gain, cos, sin):
    normed = functional.rms_norm(x, x.shape[2:], gain, 1e-6)
    low, high = normed.chunk(2, -1)
    return normed * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]
