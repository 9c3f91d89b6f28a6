"""Ops on images and on sets of points."""

import numpy as np

import jitnet as jn
import jitnet.lang as jl
from bench.user_ops.case import Case, generator, normal, uniform


def bilinear(x, n, c, py, px):
    y0, x0 = jl.floor(py), jl.floor(px)
    fy, fx = py - y0, px - x0
    iy, ix = jl.cast(y0, "int32"), jl.cast(x0, "int32")
    return sum(
        jl.load(x, (n, c, iy + a, ix + b)) * (fy if a else 1 - fy) * (fx if b else 1 - fx)
        for a in range(2)
        for b in range(2)
    )


@jn.op
def deform_conv(x, off, w):
    """A deformable 3 x 3 convolution."""
    (N, C, Y, X), filters = x.shape, w.shape[0]

    def process(n, o, i, j):
        return jl.sum(
            w[o, c, t]
            * bilinear(
                x, n, c, i + t // 3 - 1 + off[n, t, i, j, 0], j + t % 3 - 1 + off[n, t, i, j, 1]
            )
            for c in jl.range(C)
            for t in jl.range(9)
        )

    return jl.compute((N, filters, Y, X), process)


def deform_conv_inputs(batch=2, channels=64, size=33):
    rng = generator()
    return (
        normal(rng, batch, channels, size, size),
        normal(rng, batch, 9, size, size, 2),
        normal(rng, channels, channels, 9, scale=0.05),
    )


@jn.op
def bilateral(x, *, R=3, ss=2.0, sr=0.3):
    """A bilateral filter of radius `R`, with spatial and range deviations `ss` and `sr`."""
    C, Y, X = x.shape

    def near(c, y, z, a, b):
        return x[c, jl.clip(y + a, 0, Y - 1), jl.clip(z + b, 0, X - 1)]

    def weight(y, z, a, b):
        d = jl.sum((near(c, y, z, a, b) - x[c, y, z]) ** 2 for c in jl.range(C))
        return jl.exp(-(a * a + b * b) / (2 * ss * ss) - d / (2 * sr * sr))

    def process(c, y, z):
        top = jl.sum(
            weight(y, z, a, b) * near(c, y, z, a, b)
            for a in jl.range(-R, R + 1)
            for b in jl.range(-R, R + 1)
        )
        return top / jl.sum(
            weight(y, z, a, b) for a in jl.range(-R, R + 1) for b in jl.range(-R, R + 1)
        )

    return jl.compute(x.shape, process)


def bilateral_inputs(size=256):
    return (uniform(generator(), 3, size, size),)


@jn.op
def chamfer(a, b):
    """The chamfer distance between two point clouds."""

    def d(i, j):
        return jl.sum((a[i, c] - b[j, c]) ** 2 for c in jl.range(3))

    n, m = a.shape[0], b.shape[0]
    return jl.compute(
        (),
        lambda: (
            jl.sum(jl.min(d(i, j) for j in jl.range(m)) for i in jl.range(n)) / n
            + jl.sum(jl.min(d(i, j) for i in jl.range(n)) for j in jl.range(m)) / m
        ),
    )


def chamfer_inputs(points=2048):
    rng = generator()
    return normal(rng, points, 3), normal(rng, points, 3)


@jn.op
def splat(mu, conic, opacity, colour, *, size=64):
    """Gaussian splatting, alpha-composited from front to back."""

    def process(y, x, c):
        def step(g, state):
            total, through = state
            dx, dy = x - mu[g, 0], y - mu[g, 1]
            alpha = opacity[g] * jl.exp(
                -0.5 * (conic[g, 0] * dx * dx + conic[g, 2] * dy * dy) - conic[g, 1] * dx * dy
            )
            return total + through * alpha * colour[g, c], through * (1 - alpha)

        return jl.fold(mu.shape[0], (0.0, 1.0), step)[0]

    return jl.compute((size, size, 3), process)


def splat_inputs(gaussians=512, size=64):
    rng = generator()
    conic = uniform(rng, gaussians, 3, low=0.005, high=0.01) * np.float32([1, 0.2, 1])
    mu, opacity = uniform(rng, gaussians, 2, high=size), uniform(rng, gaussians, high=0.2)
    return mu, conic, opacity, uniform(rng, gaussians, 3)


@jn.op
def nbody(p, mass):
    """The gravitational acceleration of each body."""

    def process(i, c):
        def pull(j):
            r2 = jl.sum((p[j, a] - p[i, a]) ** 2 for a in jl.range(3)) + 0.01
            return mass[j] * (p[j, c] - p[i, c]) * jl.rsqrt(r2) / r2

        return jl.sum(pull(j) for j in jl.range(p.shape[0]))

    return jl.compute(p.shape, process)


def nbody_inputs(bodies=1536):
    return normal(generator(), bodies, 3), uniform(generator(), bodies)


CASES = {
    "deform_conv": Case(deform_conv, deform_conv_inputs, {"channels": 3, "size": 5}),
    "bilateral": Case(bilateral, bilateral_inputs, {"size": 9}),
    "chamfer": Case(chamfer, chamfer_inputs, {"points": 21}),
    "splat": Case(splat, splat_inputs, {"gaussians": 7, "size": 6}, {"size": 6}),
    "nbody": Case(nbody, nbody_inputs, {"bodies": 21}),
}
