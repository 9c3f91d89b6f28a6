"""First and second derivatives of ops and nodes at zeros, ties, kinks and saturation.

The values are closed forms. Where there is no derivative, they are the ones that PyTorch takes.
"""

import numpy as np
import pytest
from devices import COMPILED
from onnx_texts import parsed_with

import jitnet as jn
import jitnet.lang as jl

INF = np.inf


def node(text, shape=(-1,), opset=21, **constants):
    """The function of one ONNX node, whose input `x` is a vector in another shape."""
    arrays = {name: np.float64(value) for name, value in constants.items()}
    proto = parsed_with(f"g (double[] x) => (double[] y) {{ y = {text} }}", opset, **arrays)
    return lambda x: jn.load(proto, "reference")(x.reshape(shape))


def bce(*targets):
    return lambda p: jn.nn.binary_cross_entropy(p, np.float64(targets), reduction="none")


def on_image(function, *shape):
    return lambda x: function(x.reshape(1, 1, *shape))


def sampled(settings):
    """Reads the row [0, 1, 4] at one horizontal coordinate."""
    text = f"GridSample <align_corners = 1, {settings}> (image, x)"
    read = node(text, (1, 1, 1, 2), image=[[[[0, 1, 4]]]])
    return lambda x: read(jn.concatenate([x, jn.zeros_like(x)]))


rounded = jn.op(lambda x: jl.straight_through(jl.round(x), x * x))
TIE = [[0.25, -0.25], [-0.25, 0.25]]
UNIT = [[0, -1], [-1, -1]]  # of (a + b) / hypot(a, b) at (1, 0)

# Each has a point, and there the gradient and the Hessian of the sum of its results. A Hessian
# that is a vector is a diagonal.
CASES = {
    "straight_through": (rounded, [0.25], [0.5], [2]),
    "relu6": (jn.relu6, [0, 3, 6], [0, 1, 0], 0),
    "hardswish": (jn.hardswish, [-3, 0, 3], [0, 0.5, 1], [0, 1 / 3, 0]),
    "leaky_relu": (jn.leaky_relu, [0], [0.01], 0),
    "elu": (lambda x: jn.elu(x, 2.0), [0, 1000, -1000], [2, 1, 0], 0),
    "celu": (lambda x: jn.celu(x, 2.0), [0, -2], [1, 1 / np.e], [0, 0.5 / np.e]),
    "softplus": (jn.softplus, [-1000, 0, 1000], [0, 0.5, 1], [0, 0.25, 0]),
    "silu": (jn.silu, [-1000, 0, 1000], [0, 0.5, 1], [0, 0.5, 0]),
    "clip": (lambda x: jn.clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0], 0),
    "clip from below": (lambda x: jn.clip(x, 0) ** 2, [-1, 0], [0, 0], [0, 2]),
    "clip by a tensor": (lambda x: jn.clip(x[0], None, x[1]), [1, 1], [1, 0], 0),
    "Clip": (node("Clip(x, a, b)", a=0, b=1), [-1, 0, 1, 2], [0, 1, 1, 0], 0),
    "maximum": (lambda x: jn.maximum(x, np.zeros(())), [-1, 0, 1], [0, 0.5, 1], 0),
    "Min": (node("Min(x, a)", a=0), [-1, 0, 1], [1, 0.5, 0], 0),
    "logaddexp": (lambda x: jn.logaddexp(x[0], x[1]), [1000, 1000], [0.5, 0.5], TIE),
    "logaddexp of -inf": (lambda x: jn.logaddexp(x[0], x[1]), [-INF, 0], [0, 1], 0),
    "logcumsumexp": (jn.logcumsumexp, [0, 0], [1.5, 0.5], TIE),
    "logsumexp": (jn.logsumexp, [0, 0, -INF], [0.5, 0.5, 0], np.pad(TIE, (0, 1))),
    "cross_entropy": (
        lambda x: jn.nn.cross_entropy(x[None], [0]),
        [0, 0, -INF],
        [-0.5, 0.5, 0],
        np.pad(TIE, (0, 1)),
    ),
    "std": (jn.std, [0.1] * 3, [0] * 3, 0),
    "std beside a mean": (lambda x: x.mean() + x.std(), [0, 0], [0.5, 0.5], 0),
    "var": (jn.var, [1, 1], [0, 0], 2 * np.array(TIE)),
    "l2_penalty": (jn.nn.l2_penalty, [0, -1], [0, -2], [2, 2]),
    "mse_loss": (lambda x: jn.nn.mse_loss(x, np.ones(2)), [1, 1], [0, 0], [1, 1]),
    "normalize": (lambda x: jn.normalize(x, axis=0), [1, 0], [0, 1], UNIT),
    "normalize zeros": (lambda x: jn.normalize(x, axis=0), [0, 0], [1e12, 1e12], 0),
    "normalize below one": (lambda x: jn.normalize(x, 0.5, 0)[1], [1, 0], [0, 1], -np.eye(2)[::-1]),
    "ReduceL2": (node("ReduceL2(x)"), [0, 0], [0, 0], 0),
    "MeanVarianceNormalization": (
        lambda x: node("MeanVarianceNormalization <axes = [0]> (x)")(x)[0],
        [1, 1],
        [5e8, -5e8],
        0,
    ),
    "lp_pool of zeros": (on_image(lambda x: jn.lp_pool(x, 3, 2), 2), [0, 0], [0, 0], 0),
    "lp_pool": (on_image(lambda x: jn.lp_pool(x, 2, 2), 2), [2, 0], [1, 0], [0, 0.5]),
    "MaxPool2d": (on_image(jn.nn.MaxPool2d(2), 2, 2), [0, 1, 1, 1], [0, 1, 0, 0], 0),
    "max_pool squared": (on_image(lambda x: jn.max_pool(x, 2) ** 2, 2), [0, 0], [0, 0], [2, 0]),
    "max_pool padded": (on_image(lambda x: jn.max_pool(x, 3, 1, 1), 3), [-INF] * 3, [2, 1, 0], 0),
    "adaptive_max_pool": (on_image(lambda x: jn.adaptive_max_pool(x, 2), 3), [1] * 3, [1, 1, 0], 0),
    "GlobalMaxPool": (node("GlobalMaxPool(x)", (1, 1, 3)), [0, 1, 1], [0, 1, 0], 0),
    "bce, certain and wrong": (bce(1, 0), [0, 1], [-1e12, 1e12], [1e24, 1e24]),
    "bce, certain and right": (bce(0, 1), [0, 1], [0, 0], 0),
    "bce": (bce(1, 1), [1e-40, 0.25], [-1e12, -4], [1e24, 16]),
    "bce with logits": (
        lambda x: jn.nn.binary_cross_entropy_with_logits(x, np.ones(3), reduction="sum"),
        [-1000, 0, 1000],
        [-1, -0.5, 0],
        [0, 0.25, 0],
    ),
    "Det of zeros": (node("Det(x)", (2, 2)), [0] * 4, [0] * 4, np.diag([1, -1, -1, 1])[::-1]),
    "GridSample at a border": (sampled('padding_mode = "border"'), [-1], [0], 0),
    "GridSample in a mirror": (sampled('padding_mode = "reflection"'), [2], [-3], 0),
    "GridSample on a sample": (sampled('mode = "cubic"'), [0], [3], [7.5]),
}


@pytest.mark.parametrize("name", CASES)
def test_derivatives_at_a_special_point(name):
    function, point, gradient, hessian = CASES[name]
    x, basis = jn.tensor(point, "float64", "reference"), np.eye(len(point))
    first = jn.grad(lambda x: function(x).sum())
    np.testing.assert_allclose(first(x).numpy(), gradient, 1e-6, 1e-12)
    rows = [jn.grad(lambda x, row=row: (first(x) * row).sum())(x).numpy() for row in basis]
    expected = hessian if np.ndim(hessian) == 2 else basis * hessian
    np.testing.assert_allclose(rows, expected, 1e-6, 1e-12)


def test_a_compiled_max_pool_gives_each_gradient_to_the_first_maximum():
    x = np.random.default_rng(0).integers(0, 2, (2, 3, 9, 9)).astype("f4")
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-1)
    expected = np.zeros_like(padded)
    for n, c, i, j in np.ndindex(2, 3, 5, 5):
        row, column = divmod(padded[n, c, 2 * i :, 2 * j :][:3, :3].argmax(), 3)
        expected[n, c, 2 * i + row, 2 * j + column] += 1
    gradient = jn.jit(jn.grad(lambda x: jn.max_pool(x, 3, 2, 1).sum()))
    found = gradient(jn.tensor(x, device=COMPILED))
    np.testing.assert_array_equal(found.numpy(), expected[..., 1:-1, 1:-1])
