"""The library's ops: as ONNX's own node where that means the same, and else as their formula."""

import numpy as np
import pytest

import jitnet as jn
import jitnet.lang as jl
from jitnet.kernels import recurrent

NUMBERS = np.random.default_rng(1)


def weight(*shape):
    return NUMBERS.standard_normal(shape).astype("float32") / 2


W, GROUPED, B, SCALE = weight(4, 4, 3, 3), weight(4, 2, 3, 2), weight(4), weight(4) ** 2 + 1
SQUARE, ROW, INDICES = weight(4, 4), weight(4), np.array([[3, -1], [0, 0]])


def last(x):
    return x.transpose(0, 2, 3, 1)


# The node that each must have. None where ONNX's node would mean something else.
IMAGES = [
    ("Conv", lambda x: jn.conv(x, W, B, stride=2, padding=1)),
    ("Conv", lambda x: jn.conv(x, GROUPED, padding=[(0, 2), (1, 0)], dilation=2, groups=2)),
    ("Conv", lambda x: jn.conv(x, W, stride=2, padding="same")),
    ("Conv", lambda x: jn.conv(x, W, padding=-1)),
    (None, lambda x: jn.conv(x.astype("float64"), W, B, padding=1)),
    ("ConvTranspose", lambda x: jn.conv_transpose(x, GROUPED, B, 2, 1, 1, groups=2)),
    (None, lambda x: jn.conv_transpose(x, W, stride=1, output_padding=1, dilation=2)),
    ("MaxPool", lambda x: jn.max_pool(x, 3, 2, 1, ceil_mode=True)),
    (None, lambda x: jn.max_pool(x, 3, 2, "same")),
    ("MaxPool", lambda x: jn.max_pool(jn.pad(-abs(x), [(0, 0), (0, 0), (1, 1), (1, 1)]), 2)),
    (None, lambda x: jn.max_pool_with_indices(x, 2)),
    ("AveragePool", lambda x: jn.avg_pool(x, 3, 2, 1)),
    ("AveragePool", lambda x: jn.avg_pool(x, 3, 2, 1, ceil_mode=True, count_include_pad=False)),
    ("AveragePool", lambda x: jn.avg_pool(x, 3, 2, ceil_mode=True, dilation=2)),
    (None, lambda x: jn.avg_pool(x, 3, 2, 1, ceil_mode=True)),
    ("MaxPool", lambda x: jn.max_pool(x, 10, ceil_mode=True)),
    ("GlobalAveragePool", lambda x: jn.adaptive_avg_pool(x, 1)),
    ("GlobalMaxPool", lambda x: jn.adaptive_max_pool(x, 1)),
    (None, lambda x: jn.adaptive_avg_pool(x, 3)),
    ("BatchNormalization", lambda x: jn.batch_norm(x, B, SCALE, None, B)),
    (None, lambda x: jn.batch_norm(x, None, None, SCALE, B)),
    ("LayerNormalization", lambda x: jn.layer_norm(last(x), 4, SCALE)),
    ("InstanceNormalization", lambda x: jn.instance_norm(x, SCALE, B)),
    ("InstanceNormalization", lambda x: jn.group_norm(x, 2, SCALE, B)),
    (None, lambda x: jn.rms_norm(last(x), 4, SCALE)),
    (None, lambda x: jn.local_response_norm(x, 3)),
    ("Softmax", lambda x: jn.softmax(x, 1)),
    (None, lambda x: jn.softmax(x, (2, 3))),
    ("LogSoftmax", jn.log_softmax),
    ("Gelu", lambda x: jn.gelu(x, "tanh")),
    ("Relu", jn.relu),
    ("Clip", lambda x: jn.relu6(x * 5)),
    ("Sigmoid", jn.silu),
    ("LeakyRelu", lambda x: jn.leaky_relu(x, 0.2)),
    (None, lambda x: jn.prelu(x, B)),
    ("Selu", lambda x: (jn.selu(x), jn.elu(x, 0.5), jn.hardsigmoid(x), jn.hardswish(x))),
    (None, lambda x: (jn.mish(x), jn.softplus(x), jn.glu(x, 1))),
    ("Resize", lambda x: jn.interpolate(x, scale_factor=3)),
    ("Resize", lambda x: jn.interpolate(x, (5, 12), mode="bilinear", align_corners=True)),
    ("Resize", lambda x: jn.interpolate(x, scale_factor=2, mode="bicubic")),
    (None, lambda x: jn.interpolate(x, (5, 12))),
    (None, lambda x: jn.interpolate(x, scale_factor=0.5, mode="bilinear", antialias=True)),
    ("MatMul", lambda x: jn.linear(last(x), SQUARE, ROW)),
    ("Gemm", lambda x: jn.linear(x.mean((2, 3)), SQUARE, ROW)),
    ("MatMul", lambda x: jn.einsum("nchw,ndhw->ncd", x, x)),
    ("MatMul", lambda x: jn.scaled_dot_product_attention(x, x, x, is_causal=True)),
    ("MatMul", lambda x: jn.tensordot(x, SQUARE, (1, 0))),
    ("Sub", lambda x: jn.diff(x, 2, 2, prepend=0.5)),
    (None, lambda x: jn.meshgrid(x[0, 0, 0], x[0, 0, :, 0])),
    ("Loop", lambda x: jn.searchsorted(jn.sort(x), x[..., ::2], "right")),
    ("Conv", jn.nn.Conv2d(4, 2, 3, padding=(1, 2), padding_mode="reflect", device="reference")),
    ("Concat", lambda x: jn.concatenate([x, 2 * x], 2)),
    (None, lambda x: jn.pad(x, [(0, 0), (0, 0), (2, 1), (1, 3)], mode="reflect")),
    (None, lambda x: jn.pixel_shuffle(x, 2)),
    ("Gather", lambda x: jn.take(x, INDICES, 1)),
    ("ArgMax", lambda x: (jn.argmax(x, 2), jn.argmin(x, 1, keepdims=True))),
    ("CumSum", lambda x: (jn.cumsum(x, 3, exclusive=True, reverse=True), jn.cumsum(x > 0))),
    ("Loop", lambda x: jn.cumprod(x, 2)),
    ("TopK", lambda x: (jn.topk(jn.round(x), 2, 1), jn.argsort(x, 2))),
    ("ScatterElements", lambda x: jn.scatter(x, 1, jn.argmax(x, 1, keepdims=True), 0)),
]


@pytest.mark.parametrize(("node", "net"), IMAGES)
def test_an_op_holds_at_every_image_size(node, net, exported, normal):
    file = exported(net, normal(2, 4, 8, 7), dynamic_axes={0: {0: "n", 2: "h", 3: "w"}})
    assert node is None or node in file.ops
    file.check(normal(3, 4, 9, 10))


def test_float16_is_computed_in_float32(exported, normal):
    w16, x = W.astype("float16"), normal(2, 4, 5, 5).astype("float16")
    file = exported(lambda x: jn.softmax(jn.relu(jn.conv(x, w16, padding=1)) + x, 1), x)
    assert file.weights["w16"].dtype == "float16"
    file.check(x, tolerance=2e-3)


@pytest.mark.parametrize(
    ("node", "layer", "gates", "settings"),
    [
        ("RNN", recurrent.rnn, 1, {}),
        ("GRU", recurrent.gru, 3, {"reverse": True}),
        ("GRU", recurrent.gru, 3, {"reset_after": False}),
        ("LSTM", recurrent.lstm, 4, {}),
        ("Loop", recurrent.lstm, 4, {"coupled": True, "reverse": True}),
        ("Loop", recurrent.rnn, 1, {"activations": [jl.sin]}),
    ],
)
def test_recurrent_layers(node, layer, gates, settings, exported, normal):
    weights = weight(gates * 3, 4), weight(gates * 3, 3), weight(gates * 3)
    net = jn.op(lambda x: layer(x, *map(jl.constant, weights), **settings))
    file = exported(net, normal(5, 2, 4), dynamic_axes={"x": [0, 1]})
    assert node in file.ops
    file.check(normal(7, 3, 4))
