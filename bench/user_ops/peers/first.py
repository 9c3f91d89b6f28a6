"""The first twenty ops in PyTorch."""

import torch
from torch.nn import functional

from bench.user_ops.attention import WINDOW


def attention(q, k, v):
    return functional.scaled_dot_product_attention(q[None], k[None], v[None])[0]


online_attention = attention


def swa_alibi(q, k, v, slope):
    i = torch.arange(q.shape[1], device=q.device)
    dist = i[:, None] - i
    s = q @ k.mT * q.shape[2] ** -0.5 - slope[:, None, None] * dist
    return s.masked_fill((dist < 0) | (dist >= WINDOW), -torch.inf).softmax(-1) @ v


def doc_attention(q, k, v, doc):
    return functional.scaled_dot_product_attention(
        q[None], k[None], v[None], (doc[:, None] == doc).tril()
    )[0]


def rope(x):
    L, D = x.shape[2:]
    t, d = torch.arange(L, device=x.device), torch.arange(0, D, 2, device=x.device)
    angle = t[:, None] * 10000.0 ** (-d / D)
    a, b, c, s = x[..., 0::2], x[..., 1::2], angle.cos(), angle.sin()
    return torch.stack([a * c - b * s, b * c + a * s], -1).flatten(-2)


def linear_ce(x, w, y):
    return functional.cross_entropy(x @ w.T, y, reduction="none")


def moe(x, w, expert):
    parts = x.split(torch.bincount(expert, minlength=len(w)).tolist())
    return torch.cat([p @ we for p, we in zip(parts, w.unbind(0), strict=True)])


def int4_matmul(x, packed, scale):
    q = torch.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1, 128).float() - 8
    return x @ (q * scale[..., None]).flatten(1).T


def deform_conv(x, off, w):
    N, C, Y, X = x.shape
    t = torch.arange(9, device=x.device)[:, None, None]
    py = torch.arange(Y, device=x.device)[:, None] + t // 3 - 1 + off[..., 0]
    px = torch.arange(X, device=x.device) + t % 3 - 1 + off[..., 1]
    grid = torch.stack([px * 2 / (X - 1) - 1, py * 2 / (Y - 1) - 1], -1).reshape(N, 9 * Y, X, 2)
    cols = functional.grid_sample(x, grid, align_corners=True).reshape(N, C * 9, Y * X)
    return (w.flatten(1) @ cols).reshape(N, -1, Y, X)


def bilateral(x, R=3, ss=2.0, sr=0.3):
    Y, X = x.shape[1:]
    p, top, bottom = functional.pad(x[None], (R,) * 4, mode="replicate")[0], 0, 0
    for a in range(-R, R + 1):
        for b in range(-R, R + 1):
            n = p[:, R + a : R + a + Y, R + b : R + b + X]
            w = torch.exp(-(a * a + b * b) / (2 * ss * ss) - ((n - x) ** 2).sum(0) / (2 * sr * sr))
            top, bottom = top + w * n, bottom + w
    return top / bottom


def chamfer(a, b):
    with torch.no_grad():
        d = torch.cdist(a, b)
        i, j = d.min(1).indices, d.min(0).indices
    return ((a - b[i]) ** 2).sum(1).mean() + ((b - a[j]) ** 2).sum(1).mean()


def splat(mu, conic, opacity, colour, size=64):
    p = torch.arange(size, device=mu.device)
    dx, dy = p[None, :, None] - mu[:, 0], p[:, None, None] - mu[:, 1]
    alpha = opacity * torch.exp(
        -0.5 * (conic[:, 0] * dx * dx + conic[:, 2] * dy * dy) - conic[:, 1] * dx * dy
    )
    return (functional.pad((1 - alpha).cumprod(-1)[..., :-1], (1, 0), value=1.0) * alpha) @ colour


def nbody(p, mass):
    d = p.T[:, None, :] - p.T[:, :, None]
    r2 = (d * d).sum(0) + 0.01
    return (d * (mass * r2.rsqrt() / r2)).sum(2).T


def mamba(u, dt, A, B, C):
    h, ys = u.new_zeros(u.shape[0], *A.shape), []
    for ut, dtt, Bt, Ct in zip(u.unbind(1), dt.unbind(1), B.unbind(1), C.unbind(1), strict=True):
        h = torch.exp(dtt[..., None] * A) * h + (dtt * ut)[..., None] * Bt[:, None]
        ys.append((h @ Ct[..., None])[..., 0])
    return torch.stack(ys, 1)


def deltanet(q, k, v, beta):
    S, out = q.new_zeros(q.shape[0], q.shape[2], v.shape[2]), []
    for qt, kt, vt, bt in zip(*(x.unbind(1) for x in (q, k, v, beta)), strict=True):
        err = vt - (kt[:, None] @ S)[:, 0]
        S = S + (bt[:, None] * kt)[..., None] * err[:, None]
        out.append((qt[:, None] @ S)[:, 0])
    return torch.stack(out, 1)


def soft_dtw(D):
    B, N, M = D.shape
    i = torch.arange(N, device=D.device)
    j = torch.arange(N + M - 1, device=D.device)[:, None] - i
    skew = D[:, i.expand_as(j), j.clamp(0, M - 1)].masked_fill((j < 0) | (j >= M), 1e9)
    p1 = p2 = D.new_full((B, N + 1), 1e9)
    p2 = torch.cat([D.new_zeros(B, 1), p2[:, 1:]], 1)
    for d in skew.unbind(1):
        p1, p2 = (
            functional.pad(
                d - torch.logsumexp(-torch.stack([p1[:, 1:], p1[:, :-1], p2[:, :-1]]), 0),
                (1, 0),
                value=1e9,
            ),
            p1,
        )
    return p1[:, N]


def heat(u, kappa, steps=100):
    for _ in range(steps):
        u = u + kappa * (u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u)
    return u


def spmm(ptr, col, val, x):
    return functional.embedding_bag(
        col, x, ptr, mode="sum", per_sample_weights=val, include_last_offset=True
    )


def segment_softmax(s, seg, n=20000):
    m = s.new_full((n, s.shape[1]), -torch.inf).scatter_reduce(
        0, seg[:, None].expand_as(s), s.detach(), "amax"
    )
    p = (s - m.index_select(0, seg)).exp()
    return p / torch.zeros_like(m).index_add(0, seg, p).index_select(0, seg)


def histogram(x):
    return torch.histc(x, 256, 0, 1)
