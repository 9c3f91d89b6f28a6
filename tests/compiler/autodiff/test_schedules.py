"""A derived gradient has the structure, and so the schedule, of a hand-written one."""

import numpy as np
import pytest

import jitnet as jn
import jitnet.lang as jl
from jitnet.testing import check_gradients


@jn.op
def convolve(x, w, *, stride=1, padding=0, dilation=1, groups=1):
    (batch, _, *image), (filters, channels, *window) = x.shape, w.shape

    def source(position, offset):
        return position * stride + offset * dilation - padding

    def process(n, f, i, j):
        first = f // (filters // groups) * channels
        return jl.sum(
            jl.load(x, (n, first + c, source(i, u), source(j, v)), other=0) * w[f, c, u, v]
            for c in jl.range(channels)
            for u in jl.range(window[0])
            for v in jl.range(window[1])
        )

    sizes = [
        (length + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
        for length, taps in zip(image, window, strict=True)
    ]
    return jl.compute((batch, filters, *sizes), process)


def zeros(*shape):
    return np.zeros(shape, "float32")


def schedules(f, operands, number):
    """Those of the kernels that give one operand's gradient, for any gradient of the result."""

    def gradient(cotangent, *operands):
        return jn.grad(lambda *xs: (f(*xs) * cotangent).sum(), number)(*operands)

    jitted, found = jn.jit(gradient), []
    for each in operands:
        cotangent = zeros(*result_shape(f, each))
        found.append([kernel.schedule for kernel in jn.explain(jitted, cotangent, *each)])
    return found


def result_shape(f, operands):
    shapes = []
    jn.explain(lambda *xs: shapes.append(f(*xs).shape), *operands)
    return shapes[0]


def is_one_contraction(found):
    """Maps may pad its operands, and a row may add up the pieces of a sum that was cut."""
    return [kind for kind in found if kind != "map"] in (["contraction"], ["contraction", "row"])


SETTINGS = [
    (3, {"stride": 2, "padding": 1}),
    (3, {"stride": 2, "padding": 1, "groups": 2}),
    (3, {"stride": 2, "padding": 2, "dilation": 2}),
    (3, {"stride": 3, "padding": 1, "dilation": 2, "groups": 2}),
    (7, {"stride": 2, "padding": 3}),
    (1, {"stride": 2}),
    (2, {"stride": 2, "padding": 1}),
    (3, {"padding": 1}),
]


@pytest.mark.parametrize("op", [jn.conv, convolve], ids=["built-in", "user's"])
@pytest.mark.parametrize(("taps", "settings"), SETTINGS, ids=str)
@pytest.mark.parametrize("number", [0, 1], ids=["input", "weight"])
def test_gradients_of_a_convolution_are_contractions(op, taps, settings, number):
    w = zeros(12, 8 // settings.get("groups", 1), taps, taps)
    exact_then_symbolic = [(zeros(2, 8, 14, 14), w), (zeros(3, 8, 19, 20), w)]
    for found in schedules(lambda x, w: op(x, w, **settings), exact_then_symbolic, number):
        assert is_one_contraction(found), found


@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize(
    ("f", "operands"),
    [
        (jn.matmul, (zeros(3, 9, 8), zeros(8, 12))),
        (jn.linear, (zeros(9, 8), zeros(12, 8))),
        (
            lambda x, w: jn.conv_transpose(x, w, stride=2, padding=1),
            (zeros(2, 8, 7, 7), zeros(8, 12, 3, 3)),
        ),
    ],
)
def test_gradients_of_matmuls_are_contractions(f, operands, number):
    [found] = schedules(f, [operands], number)
    assert is_one_contraction(found), found


@pytest.mark.parametrize(
    "f",
    [
        lambda x: jn.max_pool(x, 3, 2, 1),
        lambda x: jn.avg_pool(x, 2),
        lambda x: jn.pad(x, 1),
        lambda x: x[:, ::-1, 1::2].transpose(3, 0, 2, 1).reshape(-1, 3),
        lambda x: jn.pixel_shuffle(x, 2),
        lambda x: jn.concatenate([x, x], 1),
        lambda x: jn.repeat(x, 3, 2),
    ],
)
def test_windows_and_views_need_no_scatter(f):
    [found] = schedules(f, [(zeros(2, 4, 6, 6),)], 0)
    assert found
    assert "ordered" not in found


@pytest.mark.parametrize(("taps", "settings"), SETTINGS, ids=str)
def test_the_gradients_of_a_users_convolution_are_right(taps, settings):
    random = np.random.default_rng(0)
    shapes = (2, 4, 7, 8), (6, 4 // settings.get("groups", 1), taps, taps)
    operands = [jn.tensor(random.normal(size=shape), device="reference") for shape in shapes]
    check_gradients(convolve, *operands, **settings)


@pytest.mark.parametrize("shift", [3, -2, 23])
def test_the_gradient_of_a_rotation_is_the_opposite_rotation(shift):
    def loss(x, w):
        n = x.shape[0]
        return jl.compute((), lambda: jl.sum(x[(i + shift) % n] * w[i] for i in jl.range(n)))

    gradient = jn.jit(jn.grad(jn.op(loss)))
    for length in 7, 10, 1, 12:
        w = np.arange(length, dtype="f4")
        assert np.array_equal(gradient(w, w).numpy(), np.roll(w, shift))
    assert [kernel.schedule for kernel in jn.explain(gradient, w, w)] == ["map"]


def test_the_corners_of_an_interpolation_share_one_scatter():
    @jn.op
    def sampled(x, at, t):
        return jl.compute(
            (len(at), x.shape[1]),
            lambda i, c: x[at[i], c] * (1 - t[i]) + x[at[i] + 1, c] * t[i],
        )

    x, at, t = np.ones((5, 3), "f4"), np.array([3, 0, 3, 1]), np.float32([0.25, 0.5, 1, 0])
    gradient, expected = jn.jit(jn.grad(lambda *x: sampled(*x).sum())), np.zeros_like(x)
    np.add.at(expected, np.r_[at, at + 1], np.r_[1 - t, t][:, None])
    assert np.array_equal(gradient(x, at, t).numpy(), expected)
    assert [kernel.schedule for kernel in jn.explain(gradient, x, at, t)].count("ordered") == 1
