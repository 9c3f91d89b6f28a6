"""Convolution against numpy, and its transpose against the definition of an adjoint."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx_models import assert_same, normal
from properties import NUMBERS, assert_close, exact, for_all
from sampling import examples

from jitnet import conv, conv_transpose
from jitnet.errors import ArgumentError, ShapeError
from jitnet.kernels.convolution import fold


@st.composite
def layers(draw):
    """An input, a weight, and settings under which the window fits."""
    rank, groups = draw(st.integers(1, 3)), draw(st.integers(1, 3))

    def each(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    kernel, dilation = each(1, 3), each(1, 3)
    plane = (np.array(kernel) - 1) * dilation + each(1, 7)
    x = normal(draw(st.integers(1, 2)), groups * draw(st.sampled_from([1, 3])), *plane)
    weight = normal(groups * draw(st.sampled_from([1, 2, 9])), x.shape[1] // groups, *kernel)
    padding = tuple(zip(each(0, 2), each(0, 2), strict=True))
    return (
        x,
        weight,
        {"stride": each(1, 4), "padding": padding, "dilation": dilation, "groups": groups},
    )


def numpy_conv(x, weight, stride, padding, dilation, groups):
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), *padding])
    spans = (np.array(weight.shape[2:]) - 1) * dilation + 1
    views = np.lib.stride_tricks.sliding_window_view(padded, spans, range(2, x.ndim))
    views = views[..., *(slice(None, None, step) for step in (*stride, *dilation))]
    depth = [1, *range(x.ndim, views.ndim)], range(1, weight.ndim)
    pairs = zip(np.split(views, groups, 1), np.split(weight, groups), strict=True)
    return np.moveaxis(np.concatenate([np.tensordot(v, w, depth) for v, w in pairs], -1), -1, 1)


@examples(10)
@given(layers(), st.sampled_from([("float32", 2e-5), ("float64", 1e-12), ("float16", 2e-3)]))
def test_conv_follows_numpy(layer, precision):
    (x, weight, options), (dtype, tolerance) = layer, precision
    x, weight, bias = x.astype(dtype), weight.astype(dtype), normal(len(weight), dtype=dtype)
    expected = numpy_conv(x, weight, **options) + bias.reshape(-1, *[1] * (x.ndim - 2))
    assert_same(conv(x, weight, bias, **options), expected.astype(dtype), tolerance, tolerance)


@examples(10)
@given(layers())
def test_conv_transpose_is_the_adjoint(layer):
    x, weight, options = layer
    forward = numpy_conv(x, weight, **options)
    y = normal(*forward.shape)
    spans = (np.array(weight.shape[2:]) - 1) * options["dilation"] + 1
    unread = (x.shape[2:] + np.sum(options["padding"], 1) - spans) % options["stride"]
    back = np.asarray(conv_transpose(y, weight, output_padding=unread.tolist(), **options))
    assert back.shape == x.shape
    assert np.vdot(back, x.astype(float)) == pytest.approx(np.vdot(forward, y), rel=1e-4, abs=1e-3)


@for_all(cpu=1)
def test_fold_adds_each_window_back(case):
    rank, lead = case.pick(2, 1, 3), (case.pick(2, 0), case.pick(3, 1))
    kernel, stride, dilation, before, after = case.random.integers([1, 1, 1, 0, 0], 4, (rank, 5)).T
    spans = (kernel - 1) * dilation + 1
    size = spans + case.random.integers(0, 5, rank)
    counts = (before + size + after - spans) // stride + 1
    blocks = case.array((*lead, *kernel, *counts), NUMBERS[:2], special=True)
    padded = np.zeros((*lead, *(before + size + after)), exact(blocks).dtype)
    for tap in np.ndindex(*kernel):
        starts = np.array(tap) * dilation
        with np.errstate(invalid="ignore"):
            padded[..., *map(slice, starts, starts + counts * stride, stride)] += blocks[:, :, *tap]
    x = blocks.reshape(lead[0], lead[1] * kernel.prod(), counts.prod())
    actual = case.run(fold, x, size, kernel, dilation, np.transpose([before, after]), stride)
    assert_close(actual, padded[..., *map(slice, before, before + size)], x.dtype, scale=10)


def test_an_empty_batch_gives_an_empty_result():
    assert conv(normal(0, 2, 5), normal(3, 2, 2)).shape == (0, 3, 4)
    assert conv_transpose(normal(0, 3, 5), normal(3, 2, 2)).shape == (0, 2, 6)


@pytest.mark.parametrize(
    ("weight", "options", "error", "message"),
    [
        ((2, 3, 3), {}, ShapeError, "takes 3 channels"),
        ((2, 4, 3, 3), {}, ShapeError, "weight of 3 axes"),
        ((2, 4, 7), {}, ShapeError, "window of 7 elements"),
        ((3, 2, 3), {"groups": 2}, ArgumentError, "groups must divide"),
        ((2, 4, 3), {"stride": 0}, ArgumentError, "stride must be at least 1"),
        ((2, 4, 3), {"dilation": (1, 1)}, ArgumentError, "each of 1 spatial axes"),
        ((2, 4, 3), {"padding": "full"}, ArgumentError, "'full'"),
    ],
)
def test_mistakes_are_named(weight, options, error, message):
    with pytest.raises(error, match=message):
        conv(normal(1, 4, 5), normal(*weight), **options)
