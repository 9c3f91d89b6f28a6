"""The steps of random programs, each written twice: as an index function, and in numpy.

All elements are small whole numbers, so every order of summation gives the same bits, and a
compiled program must equal numpy's answer exactly.
"""

import functools
import operator

import numpy as np

import jitnet.lang as jl

IN_NUMPY = {}
"""For each step, the function that says the same of float64 arrays."""


def means(function):
    def register(step):
        IN_NUMPY[step] = function
        return step

    return register


def put(items, axis, *new):
    """`items` with the one at `axis` replaced by any number of others."""
    return (*items[:axis], *new, *items[axis + 1 :])


def along(axis, part):
    return (*[slice(None)] * axis, part)


def padded(x, axis, before, after, other=0):
    return np.pad(x, put([(0, 0)] * x.ndim, axis, (before, after)), constant_values=other)


@means(np.transpose)
def transpose(x, axes):
    shape = [x.shape[axis] for axis in axes]
    return jl.compute(shape, lambda *i: x[tuple(i[axes.index(a)] for a in range(x.ndim))])


def reshaped(x, shape):
    return jl.compute(shape, lambda *i: x[jl.unravel(jl.ravel(i, shape), x.shape)])


def merged(shape, axis):
    return (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])


@means(lambda x, axis: x.reshape(merged(x.shape, axis)))
def merge(x, axis):
    return reshaped(x, merged(x.shape, axis))


@means(lambda x, like: x.reshape(like.shape))
def reshape_like(x, like):
    return reshaped(x, like.shape)


def cut(x, axis, size, inner):
    count = x.shape[axis] // size
    return put(x.shape, axis, *((count, size) if inner else (size, count)))


@means(lambda x, axis, size, inner: x[along(axis, slice(x.shape[axis] // size * size))].reshape(
    cut(x, axis, size, inner)
))  # fmt: skip
def split(x, axis, size, inner):
    shape = cut(x, axis, size, inner)

    def process(*i):
        return x[(*i[:axis], i[axis] * shape[axis + 1] + i[axis + 1], *i[axis + 2 :])]

    return jl.compute(shape, process)


@means(lambda x, axis, start, step: x[along(axis, slice(start, None, step))])
def stride(x, axis, start, step):
    length = jl.maximum(x.shape[axis] - start + step - 1, 0) // step
    return jl.compute(
        put(x.shape, axis, length), lambda *i: x[put(i, axis, start + i[axis] * step)]
    )


@means(np.flip)
def flip(x, axis):
    return jl.compute(x.shape, lambda *i: x[put(i, axis, x.shape[axis] - 1 - i[axis])])


@means(np.roll)
def roll(x, shift, axis):
    return jl.compute(x.shape, lambda *i: x[put(i, axis, (i[axis] - shift) % x.shape[axis])])


@means(lambda x, axis: np.diagonal(x, 0, axis, -1))
def diagonal(x, axis):
    shape = (*put(x.shape[:-1], axis), jl.minimum(x.shape[axis], x.shape[-1]))
    return jl.compute(shape, lambda *i: x[(*i[:axis], i[-1], *i[axis:])])


@means(np.repeat)
def repeat(x, repeats, axis):
    shape = put(x.shape, axis, x.shape[axis] * repeats)
    return jl.compute(shape, lambda *i: x[put(i, axis, i[axis] // repeats)])


@means(lambda x, axis, size: np.repeat(np.expand_dims(x, axis), size, axis))
def broadcast(x, axis, size):
    return jl.compute((*x.shape[:axis], size, *x.shape[axis:]), lambda *i: x[put(i, axis)])


@means(padded)
def pad(x, axis, before, after, other):
    shape = put(x.shape, axis, before + x.shape[axis] + after)
    return jl.compute(shape, lambda *i: jl.load(x, put(i, axis, i[axis] - before), other))


@means(lambda *parts, axis: np.concatenate(parts, axis))
def concat(*parts, axis):
    def process(*i):
        start, element = 0, 0
        for part in parts:
            here = put(i, axis, i[axis] - start)
            element = jl.where(i[axis] >= start, jl.load(part, here), element)
            start = start + part.shape[axis]
        return element

    return jl.compute(put(parts[0].shape, axis, sum(x.shape[axis] for x in parts)), process)


@means(lambda x, places, axis: np.take(x, places.astype(int) % max(x.shape[axis], 1), axis))
def take(x, places, axis):
    def process(*i):
        return x[put(i, axis, jl.cast(places[i[axis]], "int64") % x.shape[axis])]

    return jl.compute(put(x.shape, axis, places.shape[0]), process)


@means(lambda x, dtype: x)
def cast(x, dtype):
    return jl.cast(x, dtype)


FORMULAS = {
    "relu": lambda m, x: m.maximum(x, 0),
    "affine": lambda m, x: 1 - 2 * x,
    "wrap": lambda m, x: x % 5 - 2,
    "tanh": lambda m, x: m.round(m.tanh(x) * 4),
    "exp": lambda m, x: m.round(m.exp(m.clip(x, -2, 2))),
    "add": lambda m, x, y: x + y,
    "sub": lambda m, x, y: x - y,
    "mul": lambda m, x, y: x * y,
    "minimum": lambda m, x, y: m.minimum(x, y),
    "select": lambda m, x, y: m.where(x > y, x + 1, -y),
}


@means(lambda *xs, formula: FORMULAS[formula](np, *xs))
def elementwise(*xs, formula):
    return jl.elementwise(functools.partial(FORMULAS[formula], jl), *xs)


@means(lambda x, axis: np.where(
    np.indices(x.shape)[axis] <= np.indices(x.shape)[-1], x, np.indices(x.shape)[0] % 3
))  # fmt: skip
def triangle(x, axis):
    return jl.compute(x.shape, lambda *i: jl.where(i[axis] <= i[-1], x[i], i[0] % 3))


def points(shape):
    """Every index within `shape`, for a reduction to run over."""
    if not shape:
        yield ()
        return
    for first in jl.range(shape[0]):
        for others in points(shape[1:]):
            yield (first, *others)


@means(lambda x, how, axes, keep: getattr(np, how)(
    x, axes[0] if how == "argmax" else axes, keepdims=keep
))  # fmt: skip
def reduce(x, how, axes, keep):
    kept = [axis for axis in range(x.ndim) if keep or axis not in axes]

    def process(*i):
        def read(k):
            index = dict(zip(kept, i, strict=True)) | dict(zip(axes, k, strict=True))
            return x[tuple(index[axis] for axis in range(x.ndim))]

        return getattr(jl, how)(read(k) for k in points([x.shape[axis] for axis in axes]))

    return jl.compute([1 if axis in axes else x.shape[axis] for axis in kept], process)


@means(lambda x, axis: x - np.max(x, axis, keepdims=True) + np.sum(x, axis, keepdims=True))
def centre(x, axis):
    def process(*i):
        def line():
            return (x[put(i, axis, k)] for k in jl.range(x.shape[axis]))

        return x[i] - jl.max(line()) + jl.sum(line())

    return jl.compute(x.shape, process)


def weighed(x, axes):
    weights = FORMULAS["exp"](np, x - np.max(x, axes, keepdims=True))
    return weights * np.sum(weights, axes, keepdims=True)


@means(weighed)
def weigh(x, axes):
    """A softmax in whole numbers."""
    weights = elementwise(x - reduce(x, "max", axes, True), formula="exp")
    return weights * reduce(weights, "sum", axes, True)


@means(lambda *xs, spec: np.einsum(spec, *xs))
def contract(*xs, spec):
    given, result = spec.split("->")
    names = given.split(",")
    sizes = dict(zip("".join(names), (n for x in xs for n in x.shape), strict=True))
    summed = [name for name in sizes if name not in result]

    def process(*i):
        def term(k):
            index = dict(zip([*result, *summed], [*i, *k], strict=True))
            reads = (x[tuple(map(index.get, own))] for x, own in zip(xs, names, strict=True))
            return functools.reduce(operator.mul, reads)

        return jl.sum(term(k) for k in points([sizes[name] for name in summed]))

    return jl.compute([sizes[name] for name in result], process)


def positions(length, taps, step, margin):
    return (length + 2 * margin - taps) // step + 1


def windows(x, axis, taps, step, margin):
    """What each tap of a window sees."""
    count = positions(x.shape[axis], taps, step, margin)
    if count < 0:
        raise ValueError("the window is too long")
    wide = padded(x, axis, margin, margin)
    return [np.take(wide, np.arange(count) * step + tap, axis) for tap in range(taps)]


@means(lambda x, how, **window: getattr(np, how)(windows(x, **window), 0))
def pool(x, how, axis, taps, step, margin):
    def process(*i):
        places = (i[axis] * step + tap - margin for tap in jl.range(taps))
        return getattr(jl, how)(jl.load(x, put(i, axis, place)) for place in places)

    return jl.compute(put(x.shape, axis, positions(x.shape[axis], taps, step, margin)), process)


def convolved(x, w, step, margin):
    """`x` is [..., channels, height, width]; `w` is [filters, group channels, down, across]."""
    if (groups := x.shape[-3] // max(w.shape[1], 1)) > 1:
        pairs = zip(np.split(x, groups, -3), np.split(w, groups), strict=True)
        return np.concatenate([convolved(*pair, step, margin) for pair in pairs], -3)
    rows = windows(x, x.ndim - 2, w.shape[2], step, margin)
    patches = [windows(row, x.ndim - 1, w.shape[3], step, margin) for row in rows]
    return np.einsum("uv...chw,fcuv->...fhw", patches, w)


@means(convolved)
def convolve(x, w, step, margin):
    def process(*i):
        *batch, f, row, column = i
        first = f // (w.shape[0] // groups) * w.shape[1] if groups > 1 else 0
        return jl.sum(
            jl.load(x, (*batch, first + c, row * step + u - margin, column * step + v - margin))
            * w[f, c, u, v]
            for c, u, v in points(w.shape[1:])
        )

    groups = 1 if x.shape[-3] == w.shape[1] else x.shape[-3] // w.shape[1]
    image = [positions(x.shape[axis], w.shape[axis], step, margin) for axis in (-2, -1)]
    return jl.compute((*x.shape[:-3], w.shape[0], *image), process)


def spread(x, w, step):
    result = np.zeros((*x.shape[:-2], w.shape[1], x.shape[-1] * step + w.shape[2]))
    for tap in range(w.shape[2]):
        places = np.arange(x.shape[-1]) * step + tap
        result[..., places] += np.einsum("...ci,cf->...fi", x, w[:, :, tap])
    return result


@means(spread)
def convolve_transposed(x, w, step):
    def process(*i):
        *batch, f, place = i
        return jl.sum(
            jl.where((place - t) % step == 0, jl.load(x, (*batch, c, (place - t) // step)), 0)
            * w[c, f, t]
            for c, t in points((w.shape[0], w.shape[2]))
        )

    return jl.compute((*x.shape[:-2], w.shape[1], x.shape[-1] * step + w.shape[2]), process)


@means(lambda x, axis, how: np.cumsum(x, axis))
def running_sum(x, axis, how):
    if how == "scan":
        return jl.scan(x.shape, axis, 0, lambda total, *i: total + x[i])

    def process(*i):
        if how == "fold":
            return jl.fold(i[axis] + 1, 0, lambda k, total: total + x[put(i, axis, k)])
        return jl.sum(x[put(i, axis, k)] for k in jl.range(i[axis] + 1))

    return jl.compute(x.shape, process)


@means(lambda x, axis, part: (np.sort, np.argsort)[part](x, axis, kind="stable"))
def sort(x, axis, part):
    return jl.sort(x, axis)[part]


def scattered(x, places, axis, combine):
    result = x.copy()
    targets = places.astype(int) % max(x.shape[axis], 1)
    merge = {"add": np.add, "max": np.maximum, "set": lambda old, new: new}[combine]
    for source, target in enumerate(targets):
        there = along(axis, target)
        result[there] = merge(result[there], x[along(axis, source)] + 1)
    return result


@means(scattered)
def scatter(x, places, axis, combine):
    def step(*i):
        return put(i, axis, jl.cast(places[i[axis]], "int64") % x.shape[axis]), x[i] + 1

    return jl.scatter(x, x.shape, step, combine)


@means(lambda x, dtype, step: np.clip(x * step, np.iinfo(dtype).min, np.iinfo(dtype).max))
def narrow(x, dtype, step):
    return jl.cast(jl.cast(jl.clip(x * step, *jl.limits(np.dtype(dtype))), dtype), x.dtype)


@means(lambda x, w: functools.reduce(lambda state, matrix: state @ matrix % 7, w, x))
def recur(x, w):
    """Each round has a matrix of its own."""

    def body(k, state):
        def process(*i):
            total = jl.sum(state[(*i[:-1], c)] * w[k, c, i[-1]] for c in jl.range(w.shape[1]))
            return jl.cast(total % 7, x.dtype)

        return jl.compute(x.shape, process)

    return jl.loop(w.shape[0], x, body)


def iterated(x, axis, rounds):
    state = x
    for k in range(x.shape[axis] % 4 + rounds):
        state = (np.flip(state, axis) + np.sum(state, axis, keepdims=True) + x + k) % 7
    return state


@means(iterated)
def iterate(x, axis, rounds):
    def body(k, state):
        wide = jl.cast(state, "float32")
        return jl.cast((flip(wide, axis) + reduce(wide, "sum", (axis,), True) + x + k) % 7, x.dtype)

    return jl.loop(x.shape[axis] % 4 + rounds, x, body)
