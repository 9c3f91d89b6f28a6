"""The com.microsoft nodes of quantized models, against onnxruntime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx_models import assert_same, check_model, microsoft_model, node_model, normal, oracle
from onnx_texts import parsed_with
from onnxruntime import quantization

import jitnet as jn
from jitnet.compiler import constants

NETWORK = """g (float[N, 3, 7, 7] x) => (float[N, 5] y) <int64[2] flat = {0, -1}> {
    a = Conv<pads = [1, 1, 1, 1]>(x, filters)
    leaky = LeakyRelu(a)
    gate = Sigmoid(a)
    gated = Mul(leaky, gate)
    sum = Add(gated, a)
    both = Concat<axis = 1>(sum, gate)
    pooled = AveragePool<kernel_shape = [3, 3]>(both)
    means = GlobalAveragePool(pooled)
    rows = Reshape(means, flat)
    hidden = MatMul(rows, first)
    scores = Gemm<transB = 1>(hidden, second, bias)
    y = Softmax(scores)
}"""
"""Each average is over an odd number of integers, so that none ends in a tie."""
FEEDS = {"x": normal(4, 3, 7, 7)}


class Calibration(list):
    def get_next(self):
        return self.pop() if self else None


@pytest.mark.parametrize(
    "options",
    [
        {"per_channel": True},
        {"weight_type": quantization.QuantType.QInt4},
        {"quant_format": quantization.QuantFormat.QOperator, "per_channel": True},
        {
            "activation_type": quantization.QuantType.QUInt16,
            "extra_options": {"UseQDQContribOps": True},
        },
    ],
)
def test_what_the_static_quantizer_writes(options, tmp_path):
    shapes = {"filters": (4, 3, 3, 3), "first": (8, 6), "second": (5, 6), "bias": (5,)}
    model = parsed_with(NETWORK, **{name: normal(*shape) / 2 for name, shape in shapes.items()})
    del model.opset_import[1]
    onnx.save(model, path := tmp_path / "model.onnx")
    quantization.quantize_static(path, path, Calibration([FEEDS]), **options)
    check_model(onnx.load(path), FEEDS, device="reference")


def octets(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def scaled(*shape):
    return octets(*shape), np.float32(0.021), np.uint8(120)


RESULT = np.float32(0.033), np.uint8(99)
COLUMNS = abs(normal(4)) / 9


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("QLinearWhere", [normal(5) > 0, *scaled(3, 5), *scaled(5), *RESULT], {}),
        ("QLinearGlobalAveragePool", [*scaled(2, 3, 3, 4), *RESULT], {"channels_last": 1}),
        (
            "QLinearAveragePool",
            [*scaled(1, 5, 5, 2), *RESULT],
            {"channels_last": 1, "kernel_shape": [3, 3]},
        ),
        (
            "QLinearAveragePool",
            [*scaled(1, 2, 6, 6), *RESULT],
            {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1},
        ),
        ("QGemm", [*scaled(3, 6), *scaled(6, 4), None, RESULT[0]], {}),
        ("QGemm", [*scaled(3, 6), *scaled(6, 4), None, None, RESULT[1]], {}),
        ("QGemm", [*scaled(6, 3), *scaled(6, 4)], {"transA": 1, "alpha": 0.5}),
        (
            "DynamicQuantizeMatMul",
            [normal(2, 3, 6), octets(6, 4), COLUMNS, octets(4), normal(4)],
            {},
        ),
        (
            "MatMulIntegerToFloat",
            [octets(3, 6), octets(6, 4), 0.5, COLUMNS, octets(), octets(4)],
            {},
        ),
    ],
)
def test_nodes(op_type, inputs, attributes):
    check_model(*microsoft_model(op_type, *inputs, **attributes), device="reference")


@pytest.mark.parametrize(
    ("bits", "zeros", "device"),
    [
        (4, None, "cpu"),
        (4, "packed", "reference"),
        (4, "float", "reference"),
        (8, "packed", "reference"),
        (2, None, "reference"),
    ],
)
def test_matmul_n_bits(bits, zeros, device):
    zero = {None: None, "packed": octets(5, -(-3 * bits // 8)), "float": normal(5, 3) + 7}[zeros]
    inputs = normal(2, 3, 40), octets(5, 3, 2 * bits), abs(normal(5, 3)) / 99, zero, None, normal(5)
    model = microsoft_model("MatMulNBits", *inputs, K=40, N=5, bits=bits, block_size=16)
    check_model(*model, device=device, atol=1e-5)


@pytest.mark.parametrize("bias", [None, normal(4)])
@pytest.mark.parametrize("shape", [(0, 2, 8), (4, 0, 0)])
def test_matmul_n_bits_with_empty_weights(shape, bias):
    inputs = normal(2, 32), octets(*shape), normal(0, 2), None, None, bias
    model = microsoft_model("MatMulNBits", *inputs, K=32, N=4, block_size=16)
    check_model(*model, device="reference")


def test_matmul_n_bits_with_shuffled_groups():
    groups = np.random.default_rng(0).permutation(np.arange(32, dtype=np.int32) // 16)
    inputs = normal(3, 32), octets(5, 2, 8), abs(normal(5, 2)), None, groups
    check_model(
        *microsoft_model("MatMulNBits", *inputs, K=32, N=5, block_size=16),
        device="reference",
        atol=1e-4,
    )


@pytest.mark.parametrize("packed", [False, True])
def test_gather_block_quantized(packed):
    data, zeros = (octets(6, 24), octets(6, 2)) if packed else (octets(6, 48), octets(6, 3))
    inputs = [data, np.int64([[4, -1, 0], [6, -6, -7]]), abs(normal(6, 3)), zeros]
    model, feeds = microsoft_model("GatherBlockQuantized", *inputs, block_size=16)
    for position in () if packed else (3, 0):  # onnxruntime cannot be fed 4-bit arrays
        name = model.graph.input.pop(position).name
        weights = feeds.pop(name).astype(ml_dtypes.int4)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    check_model(model, feeds, device="reference")


def test_a_quantized_lstm_is_the_lstm_of_its_weights():
    x, w, r = normal(4, 2, 3), octets(2, 3, 8), octets(2, 2, 8)
    scale, zero = abs(normal(2, 8)) / 200, np.full((2, 8), 128, np.uint8)
    settings = {"hidden_size": 2, "direction": "bidirectional"}
    model, feeds = microsoft_model(
        "DynamicQuantizeLSTM", x, w, r, *[None] * 5, scale, zero, scale, zero, **settings
    )
    real = [((np.float32(q) - 128) * scale[:, None]).swapaxes(1, 2).copy() for q in (w, r)]
    [actual] = jn.load(model, device="reference").run(feeds).values()
    assert_same(actual, oracle(*node_model("LSTM", x, *real, opset=21, **settings))[0])
    assert_same(actual, oracle(model, feeds)[0], atol=0.02)  # which also rounds x and the states


def test_softmax_of_an_old_opset_spans_the_later_axes():
    result = np.float32(1 / 256), np.uint8(0)
    model, feeds = microsoft_model("QLinearSoftmax", *scaled(2, 3, 2), *result, axis=1)
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", 11))
    check_model(model, feeds, device="reference")


def with_initializers(model, feeds, positions):
    """The same model and feeds, with the inputs at `positions` made constant."""
    for name in {f"input{position}" for position in positions} & set(feeds):
        model.graph.input.remove(next(x for x in model.graph.input if x.name == name))
        model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(name), name))
    return model, feeds


def attention_model(features=8, dtype="uint8", each=(), mask=None, past=None, **attributes):
    """Weights have seven bits, since onnxruntime's sums saturate on AVX2."""
    width, zeros = 3 * features, attributes.pop("zeros", True)
    weights, zero = ((octets(*x).view(dtype) // 2) for x in ((features, width), each))
    inputs = octets(2, 3, features), weights, normal(width), 0.01, abs(normal(*each)) / 99
    inputs += mask, *((np.uint8(120), zero) if zeros else (None, None)), past
    outputs = 1 if past is None else 2
    return microsoft_model("QAttention", *inputs, num_heads=2, outputs=outputs, **attributes)


@pytest.mark.parametrize(
    "settings",
    [
        {"zeros": False, "scale": 0.1},
        {"dtype": "int8", "each": (24,), "mask": np.int32([2, 3])},
        {"each": (1,), "mask": np.int32([3, 2, 1, 0]), "mask_filter_value": -3.0},
        {"each": (24,), "mask": np.int32([[1, 0, 1], [1, 1, 0]]), "unidirectional": 1},
        {"past": normal(2, 2, 2, 5, 4), "unidirectional": 1},
    ],
)
def test_quantized_attention(settings):
    check_model(*attention_model(**settings), device="reference", atol=1e-5)


def test_quantized_attention_projects_in_integers():
    model, feeds = with_initializers(*attention_model(96, "int8", (288,)), [1, 2, 4, 7])
    check_model(model, feeds, atol=1e-4)
    kernels = jn.explain(jn.load(model), **feeds, arch="avx2")
    assert any("pmaddubsw" in kernel.source for kernel in kernels)


def embedding_model(dtype, has_segments=True, mask=None, words=9, features=8):
    ids = np.int32([[4, 0, 8], [7, 7, 1]])
    shapes = (words, features), (5, features), (2, features), (features,)
    tables = [octets(*shape).view(dtype) for shape in shapes]
    tables.append(tables[-1][::-1].copy())
    scales, zeros = [0.02, 0.01, 0.03, 0.004, 0.005], [*octets(5).view(dtype)]
    if not has_segments:
        tables[2] = scales[2] = zeros[2] = None
    inputs = ids, ids % 2 if has_segments else None, *tables, mask, *scales, *zeros
    return microsoft_model("QEmbedLayerNormalization", *inputs, outputs=2, epsilon=1e-3)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(
    ("has_segments", "mask"), [(True, np.int32([[1, 1, 0], [1, 0, 1]])), (False, None)]
)
def test_quantized_embeddings(dtype, has_segments, mask):
    check_model(*embedding_model(dtype, has_segments, mask), device="reference", atol=1e-5)


def test_a_quantized_embedding_table_stays_bytes():
    model, feeds = with_initializers(
        *embedding_model("uint8", words=999, features=64), range(2, 18)
    )
    loaded, before = jn.load(model), set(constants._FOLDED)
    assert_same(loaded.run(feeds)["output0"], oracle(model, feeds)[0], atol=1e-5)
    assert sum(x.nbytes for key, x in constants._FOLDED.items() if key not in before) < 999 * 64


def test_bad_quantized_transformer_nodes_are_refused():
    inputs = octets(2, 3, 8), octets(8, 16), normal(16), 0.5, 0.5
    flat, feeds = microsoft_model("QAttention", *inputs, num_heads=2)
    with pytest.raises(jn.ShapeError, match="3 \\* hidden"):
        jn.load(flat, "reference").run(feeds)
    unscaled, feeds = embedding_model("uint8")
    unscaled.graph.node[0].input[10] = ""
    with pytest.raises(jn.ArgumentError, match="needs its scale"):
        jn.load(unscaled, "reference").run(feeds)
