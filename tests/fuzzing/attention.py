"""Random ways to write attention, which a GPU runs in blocks, against numpy in float64."""

from typing import NamedTuple

import numpy as np

import jitnet as jn

LENGTHS = (1, 2, 7, 16, 63, 64, 65, 100, 127, 128, 129, 200, 257, 320)
WIDTHS = (1, 8, 16, 20, 24, 32, 33, 64, 64, 72, 80, 128, 136, 256)
FORMATS = [("float16", 32, 4e-3), ("bfloat16", 32, 3e-2), ("float32", 16, 4e-3)]
FORMATS += [("float32", "bf16", 3e-2), ("float32", 32, 1e-5)]


class Form(NamedTuple):
    spelled_out: bool
    heads_inside: bool
    """Whether the operands are [batch, length, heads, features], as a projection leaves them."""
    mask: str | None
    window: tuple[int, int] | None
    """How many keys a query sees before and after its own place."""
    residual: bool
    has_softmax: bool
    """Without one, the weights are a pointwise function of the scores."""

    def __call__(self, m, q, k, v, mask):
        """Attention in `m`, which is numpy or jitnet."""
        if self.heads_inside:
            q, k, v = (m.swapaxes(x, 1, 2) for x in (q, k, v))
        is_built_in = self.has_softmax and self.window in (None, (999, 0))
        if m is jn and is_built_in and not self.spelled_out:
            mask = mask if self.mask else None
            y = jn.scaled_dot_product_attention(q, k, v, mask, is_causal=bool(self.window))
        else:
            y = self.weights(m, q @ k.mT * q.shape[-1] ** -0.5, mask) @ v
        y = y + v[:, :, :1] if self.residual else y
        return m.swapaxes(y, 1, 2) if self.heads_inside else y

    def weights(self, m, scores, mask):
        if self.mask:
            scores = scores + mask if self.mask == "added" else m.where(mask, scores, -np.inf)
        if self.window:
            ahead = m.arange(scores.shape[-1]) - m.arange(scores.shape[-2])[:, None]
            scores = m.where(
                (ahead >= -self.window[0]) & (ahead <= self.window[1]), scores, -np.inf
            )
        if not self.has_softmax:
            return (m.tanh(scores) + 1) / scores.shape[-1]
        if m is jn:
            weights = jn.softmax(scores, -1)
        else:
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            weights /= weights.sum(-1, keepdims=True)
        return m.where(m.isnan(weights), 0, weights)


def check_attention(random, device, report):
    """One form of attention at two sets of lengths."""
    pick, numbers = random.choice, np.random.default_rng(random.randrange(1000))
    windows = [None, None, None, (999, 0), (999, 0), (pick([0, 5, 70]), pick([0, 3, 64]))]
    masks, flags = [None, None, "added", "boolean", "padding"], [True, False]
    form = Form(
        pick(flags), pick(flags), pick(masks), pick(windows), pick(flags), pick([*flags, True])
    )
    (dtype, precision, tolerance), features, heads = pick(FORMATS), pick(WIDTHS), pick([1, 2, 3])
    columns, shared = pick([features, features, pick(WIDTHS)]), pick([heads, heads, 1])
    attend = jn.jit(lambda *operands: form(jn, *operands), precision)
    tokens = pick([None, None, None, 1, 2])  # as in decoding
    for _ in range(2):
        batch, queries, keys = pick([1, 2]), tokens or pick(LENGTHS), pick(LENGTHS)
        shapes = [(heads, queries, features), (shared, keys, features), (shared, keys, columns)]
        report(f"{form}, {dtype} at precision={precision!r}, {batch} of {shapes}")
        # Quarters, whose products no half rounds by much.
        arrays = [numbers.integers(-4, 5, (batch, *shape)) / 4 for shape in shapes]
        arrays = [x.swapaxes(1, 2) for x in arrays] if form.heads_inside else arrays
        mask = numbers.integers(-2, 3, (batch, 1, 1 if form.mask == "padding" else queries, keys))
        mask = mask * 1.0 if form.mask == "added" else mask > pick([-2, 1])
        tensors = (
            jn.tensor(x, x.dtype if x.dtype == bool else dtype, device) for x in (*arrays, mask)
        )
        with np.errstate(invalid="ignore"):
            expected = form(np, *arrays, mask)
        actual = attend(*tensors).numpy().astype(float)
        np.testing.assert_allclose(actual, expected, 0, tolerance, strict=True)
