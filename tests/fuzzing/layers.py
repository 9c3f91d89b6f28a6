"""Random stacks of the library's layers, whose results and gradients must equal the oracle's."""

import itertools
import math
from typing import NamedTuple

import numpy as np

import jitnet as jn

CHANNELS = (1, 2, 3, 4, 8, 12, 16, 24, 32)
LENGTHS = {1: (9, 16, 33, 70), 2: (5, 8, 11, 16), 3: (3, 4, 6)}
MOST_ELEMENTS = 30_000
EPS = 0.1  # so that a norm over few elements stays well conditioned
NEIGHBOURS, ROUNDING = 12, 1e-6


class Layer(NamedTuple):
    name: str
    apply: object
    weights: tuple = ()
    """The shapes of the operands that follow the input."""


def called(op, *weights, **settings):
    return Layer(f"{op.__name__}({settings})", lambda *xs: op(*xs, **settings), weights)


def per_axis(pick, shape, *choices):
    return pick([(pick(choices),) * len(shape[2:]), tuple(pick(choices) for _ in shape[2:])])


def convolution(pick, shape):
    groups = pick([g for g in (1, 1, 1, 2, shape[1]) if shape[1] % g == 0])
    filters = pick(CHANNELS) if groups <= 2 else pick([1, 1, 2])
    window = per_axis(pick, shape, 1, 2, 3, 3, 3, 4, 5)
    stride, dilation = per_axis(pick, shape, 1, 1, 2, 3), per_axis(pick, shape, 1, 1, 1, 2)
    padding = tuple(pick([0, size // 2, size // 2]) for size in window)
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    bias = [(groups * filters,)] * pick([0, 1])
    if pick([False, False, True]):
        settings["output_padding"] = tuple(pick(range(step)) for step in stride)
        return called(jn.conv_transpose, (shape[1], filters, *window), *bias, **settings)
    return called(jn.conv, (groups * filters, shape[1] // groups, *window), *bias, **settings)


def pooling(pick, shape):
    if pick([False, False, False, True]):
        op = pick([jn.adaptive_avg_pool, jn.adaptive_max_pool])
        return called(op, output_size=per_axis(pick, shape, 1, 2, 3))
    window = per_axis(pick, shape, 2, 2, 3)
    settings = {"kernel_size": window, "stride": pick([None, 1, 2]), "padding": pick([0, 1])}
    return called(pick([jn.max_pool, jn.avg_pool]), **settings, ceil_mode=pick([False, True]))


def normalization(pick, shape):
    groups, affine = pick([g for g in (1, 2, 4) if shape[1] % g == 0]), [shape[1:2]] * 2
    others = (0, *range(2, len(shape)))

    def by_batch(x):
        return (x - x.mean(others, keepdims=True)) / jn.sqrt(x.var(others, keepdims=True) + EPS)

    return pick(
        [
            Layer(f"group_norm({groups})", lambda x, *w: jn.group_norm(x, groups, *w, EPS), affine),
            called(jn.instance_norm, *affine, eps=EPS),
            Layer("batch statistics", by_batch),
            Layer("layer_norm", lambda x: jn.layer_norm(x, x.shape[-1:], eps=EPS)),
            called(jn.local_response_norm, size=3, alpha=0.5),
            called(pick([jn.softmax, jn.log_softmax]), axis=pick(range(1, len(shape)))),
        ]
    )


def reduction(pick, shape):
    axis, op = pick(range(1, len(shape))), pick([jn.mean, jn.max, jn.min, jn.logsumexp, jn.var])
    return pick(
        [
            called(op, axis=axis, keepdims=True),
            Layer(f"less {op.__name__}({axis})", lambda x: x - op(x, axis, keepdims=True) / 2),
            called(
                jn.cumsum, axis=axis, exclusive=pick([False, True]), reverse=pick([False, True])
            ),
        ]
    )


def movement(pick, shape):
    axis, step = pick(range(1, len(shape))), pick([slice(1, None), slice(None, None, 2)])
    widths = [(0, 0)] * 2 + [(pick([0, 1, 2]), pick([0, 1])) for _ in shape[2:]]
    mode = pick(["nearest", ("linear", "bilinear", "trilinear")[len(shape) - 3]])
    return pick(
        [
            called(jn.pad, pad_width=widths, mode=pick(["constant", "reflect", "edge", "wrap"])),
            called(jn.interpolate, scale_factor=pick([2, 1.5]), mode=mode),
            called(jn.roll, shift=pick([-2, 1]), axis=axis),
            called(jn.flip, axis=axis),
            Layer(f"{step} of {axis}", lambda x: x[(slice(None),) * axis + (step,)]),
            Layer(f"swapaxes({axis}, -1)", lambda x: jn.swapaxes(x, axis, -1)),
        ]
    )


def branches(pick, shape):
    """A residual connection, a gate or a concatenation around a filter that keeps the shape."""
    size, join = pick([1, 3]), pick([jn.add, jn.multiply, lambda *xs: jn.concatenate(xs, 1)])
    return Layer(
        f"{join.__name__} with a filter of {size}",
        lambda x, w: join(x, jn.tanh(jn.conv(x, w, padding=size // 2))),
        [(shape[1], shape[1], *[size] * len(shape[2:]))],
    )


def dense_block(pick, shape):
    """Each layer reads the concatenation of all earlier results."""
    size, growth, is_nested = pick([1, 3]), pick([1, 4, 8]), pick([False, True])

    def block(x, *weights):
        features = [x := jn.tanh(x)]
        for w in weights:
            features.append(jn.conv(jn.tanh(x), w, padding=size // 2))
            x = jn.concatenate([x, features[-1]] if is_nested else features, 1)
        return x

    shapes = [(growth, shape[1] + n * growth, *[size] * len(shape[2:])) for n in range(3)]
    return Layer(f"dense block of {growth}, filters of {size}, {is_nested=}", block, shapes)


def attention(pick, shape):
    is_causal = pick([False, True])

    def attend(x, w):
        tokens = jn.swapaxes(x.reshape(*x.shape[:2], -1), 1, 2)
        q, k, v = (part[:, None] for part in jn.split(jn.tanh(jn.linear(tokens, w)), 3, -1))
        y = jn.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
        return jn.swapaxes(y[:, 0], 1, 2).reshape(x.shape)

    is_short = math.prod(shape[2:]) <= 256
    return (
        Layer(f"attention({is_causal=})", attend, [(3 * shape[1], shape[1])]) if is_short else None
    )


def activation(pick, shape):
    return called(pick([jn.relu, jn.gelu, jn.silu, jn.tanh, jn.elu]))


LAYERS = [convolution] * 5 + [normalization, activation, movement, pooling] * 2
LAYERS += [reduction, branches, dense_block, attention]


def drawn(random, numbers, shapes):
    """Layers that suit inputs of each of `shapes`, and their weights."""
    layers, weights, count = [], [], random.randint(2, 5)
    while len(layers) < count:
        if (layer := random.choice(LAYERS)(random.choice, shapes[0])) is None:
            continue
        own = [numbers.normal(size=x).astype("f") / math.prod(x[1:]) ** 0.5 for x in layer.weights]
        operands = ([np.zeros(shape, "f"), *own] for shape in shapes)
        try:
            results = [layer.apply(*on("oracle", arrays)).shape for arrays in operands]
        except jn.ShapeError:
            continue
        if len({x[1] for x in results}) == 1 and all(
            0 < math.prod(x) < MOST_ELEMENTS for x in results
        ):
            layers, weights, shapes = [*layers, layer], [*weights, own], results
    return layers, weights


def on(device, arrays):
    return [jn.tensor(x, device=device) for x in arrays]


def assert_equal_nearby(results, oracle, x, numbers, neighbours):
    """`results` must all be the oracle's at `x`, or at one point within rounding error of it.

    A gradient jumps at a near tie of a maximum, which rounding may decide either way.
    """
    scales = (np.float32(1 + ROUNDING * numbers.normal(size=x.shape)) for _ in range(neighbours))
    errors = []
    for point in itertools.chain([x], (x * scale for scale in scales)):
        try:
            for found, wanted in zip(results, map(np.asarray, oracle(point)), strict=True):
                allowed = 1e-4 * np.abs(wanted).max(initial=1)
                np.testing.assert_allclose(np.asarray(found), wanted, 0, allowed, strict=True)
            return
        except AssertionError as error:
            errors.append(error)
    raise errors[0]


def check_layers(random, device, report):
    """Inference with constant weights, or a gradient, at exact and then at symbolic sizes."""
    pick, numbers = random.choice, np.random.default_rng(random.randrange(2**32))
    rank, channels = pick([1, 2, 2, 2, 3]), pick(CHANNELS)
    shapes = [
        (pick([1, 2, 3]), channels, *(pick(LENGTHS[rank]) for _ in range(rank)))
        for _ in range(pick([1, 1, 2]))
    ]
    (layers, weights), trains = drawn(random, numbers, shapes), pick([False, True])
    report("\n".join([f"{shapes}, {trains=}", *(f"{x.name} {x.weights}" for x in layers)]))

    def net(x, weights):
        for layer, own in zip(layers, weights, strict=True):
            x = layer.apply(x, *own)
        return x

    def both(x, weights):
        y, pull = jn.vjp(net, x, weights)
        dx, slopes = pull(jn.cos(jn.arange(y.size).reshape(y.shape) * 1.0))
        return [y, jn.concatenate([part.reshape(-1) for own in ([dx], *slopes) for part in own])]

    def run_on(device):
        held = [on(device, own) for own in weights]
        step = jn.jit(both if trains else lambda x, _: [net(x, held)])
        return lambda x: step(jn.tensor(x, device=device), held * trains)

    actual, expected = run_on(device), run_on("oracle")
    for x in (numbers.normal(size=shape).astype("f") for shape in shapes):
        assert_equal_nearby(actual(x), expected, x, numbers, NEIGHBOURS * trains)
