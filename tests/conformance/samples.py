"""Examples of the node types whose float inputs onnx's cases do not all feed."""

import numpy as np
from onnx import TensorProto, helper

from jitnet.graph.ops.resolver import NEWEST_OPSET

_DOMAINS = {"": "", "ml": "ai.onnx.ml", "ms": "com.microsoft", "train": "ai.onnx.preview.training"}
_RANDOM = np.random.default_rng(0)


def floats(*shape):
    return np.asarray(_RANDOM.uniform(0.2, 1, shape), "float32")


def codes(*shape):
    return np.asarray(_RANDOM.integers(0, 200, shape), "uint8")


def sample(kinds, *inputs, results=1, before=(), outer=None, **attributes):
    """A model and its feeds for each of `kinds`. A list is a sequence, and None is left out.

    The nodes `before` precede the one of that kind, and `outer` is fed for its subgraphs to read.
    """
    names = ["" if x is None else f"input{k}" for k, x in enumerate(inputs)]
    feeds = dict(zip([*names, "outer"], [*inputs, outer], strict=True))
    feeds = {name: x for name, x in feeds.items() if x is not None}
    outputs = [f"output{k}" for k in range(results)]
    opsets, examples = [helper.make_opsetid("", NEWEST_OPSET)], []
    for short, _, op_type in (kind.rpartition(":") for kind in kinds.split()):
        node = helper.make_node(op_type, names, outputs, domain=_DOMAINS[short], **attributes)
        graph = _graph([*before, node], feeds, outputs)
        examples.append((helper.make_model(graph, opset_imports=opsets), feeds))
    return examples


def _graph(nodes, feeds, outputs):
    def declared(name):
        if isinstance(feeds.get(name), list):
            return helper.make_tensor_sequence_value_info(name, TensorProto.UNDEFINED, None)
        return helper.make_empty_tensor_value_info(name)

    return helper.make_graph(nodes, "sample", [*map(declared, feeds)], [*map(declared, outputs)])


def stump(prefix):
    """The attributes of a tree with one split, whose leaves' names start with `prefix`."""
    nodes = {"treeids": [0, 0, 0], "nodeids": [0, 1, 2], "modes": ["BRANCH_LEQ", "LEAF", "LEAF"]}
    nodes |= {"featureids": [0, 0, 0], "values": [0.5, 0.0, 0.0]}
    nodes |= {"truenodeids": [1, 0, 0], "falsenodeids": [2, 0, 0]}
    leaves = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [0, 0], "weights": [0.2, 0.7]}
    parts = {"nodes": nodes, prefix: leaves}
    return {f"{part}_{name}": x for part in parts for name, x in parts[part].items()}


ROW, ROWS, STEPS, IMAGE = floats(4), floats(3, 4), floats(1, 3, 4), floats(1, 2, 4, 4)
ITEMS, TOKENS, STATE = [ROW, floats(4)], np.int32([[2, 0, 1]]), floats(1, 3, 2)
PAST, BIAS, LENGTHS = floats(1, 2, 2, 2), floats(1, 2, 3, 5), (np.int32([4]), np.array(5, "int32"))
SCALE, ZERO = floats(), np.array(3, "uint8")
QUANTIZED, MATRIX = (codes(1, 2, 4, 4), SCALE, ZERO), (codes(4, 4), SCALE, ZERO)
GATES = codes(1, 4, 8) % 6, codes(1, 2, 8) % 6, floats(1, 16), None, STATE, STATE, floats(1, 6)
SINE = helper.make_node("Sin", ["input0"], ["sine"])
BRANCH = _graph([helper.make_node("Sin", ["outer"], ["sine"])], {}, ["sine"])

SAMPLES = [
    sample("RandomUniform RandomNormal", shape=[2]),
    sample("RandomUniformLike RandomNormalLike Multinomial Optional SequenceConstruct Trilu", ROWS),
    sample("SequenceEmpty"),
    sample("SequenceLength SequenceErase", ITEMS),
    sample("SequenceAt", ITEMS, np.array(0)),
    sample("SequenceInsert", ITEMS, ROW),
    sample("ConcatFromSequence", ITEMS, axis=0),
    sample("If", np.array(True), outer=ROW, then_branch=BRANCH, else_branch=BRANCH),
    sample("Conv ConvTranspose", IMAGE, PAST.reshape(2, 2, 2, 1), floats(2)),
    sample("RNN", STEPS, floats(1, 2, 4), floats(1, 2, 2), floats(1, 4), None, STATE),
    sample("GRU", STEPS, floats(1, 6, 4), floats(1, 6, 2), floats(1, 12), None, STATE),
    sample("MaxRoiPool", IMAGE, np.float32([[0, 0, 0, 3, 2]]), pooled_shape=[2, 2]),
    sample("SimplifiedLayerNormalization ms:BiasGelu ms:FastGelu ms:BiasSplitGelu", STEPS, ROW),
    sample("train:Gradient", ROW, before=[SINE], xs=["input0"], y="sine"),
    sample("ml:Scaler", ROWS, offset=[1.0], scale=[2.0]),
    sample("ml:Normalizer", ROWS, norm="L2"),
    sample("ml:Imputer", ROWS, imputed_value_floats=[1.0]),
    sample("ml:FeatureVectorizer", ROWS, inputdimensions=[4]),
    sample("ml:OneHotEncoder", ROWS, cats_int64s=[0, 1]),
    sample("ml:CategoryMapper", TOKENS, cats_int64s=[0], cats_strings=["a"]),
    sample("ml:LinearRegressor", ROWS, coefficients=ROW),
    sample("ml:LinearClassifier", ROWS, results=2, coefficients=floats(8), classlabels_ints=[0, 1]),
    sample("ml:ZipMap", ROWS, classlabels_int64s=[0, 1, 2, 3]),
    sample("ml:TreeEnsembleRegressor", ROWS, **stump("target"), n_targets=1),
    sample(
        "ml:TreeEnsembleClassifier", ROWS, results=2, **stump("class"), classlabels_int64s=[0, 1]
    ),
    sample("ms:Gelu ms:QuickGelu", ROWS),
    sample("ms:FusedMatMul", ROWS, ROWS, transB=1),
    sample("ms:FusedGemm", ROWS, floats(4, 4), ROW, activation="Relu"),
    sample("ms:FusedConv", IMAGE, floats(2, 2, 1, 1), floats(2), IMAGE, activation="Relu"),
    sample("ms:BiasAdd", STEPS, ROW, STEPS),
    sample("ms:SkipLayerNormalization", STEPS, STEPS, ROW, ROW, ROW),
    sample("ms:SkipSimplifiedLayerNormalization", STEPS, STEPS, ROW, ROW),
    sample("ms:EmbedLayerNormalization", TOKENS, TOKENS, ROWS, ROWS, ROWS, ROW, ROW, results=2),
    sample(
        "ms:Attention", STEPS, floats(4, 12), floats(12), None, None, BIAS[..., :3], num_heads=2
    ),
    sample(
        "ms:Attention",
        STEPS,
        floats(4, 12),
        floats(12),
        None,
        np.stack([PAST] * 2),
        results=2,
        num_heads=2,
    ),
    sample(
        "ms:MultiHeadAttention",
        *[STEPS] * 3,
        floats(12),
        None,
        BIAS,
        PAST,
        PAST,
        results=3,
        num_heads=2,
    ),
    sample(
        "ms:GroupQueryAttention",
        *floats(3, 1, 3, 8),
        *floats(2, 1, 1, 2, 8),
        *LENGTHS,
        results=3,
        num_heads=1,
        kv_num_heads=1,
    ),
    sample("ms:RotaryEmbedding", floats(1, 2, 3, 4), np.int64(TOKENS), floats(3, 2), floats(3, 2)),
    sample("ms:QuantizeLinear", ROWS, SCALE, ZERO),
    sample("ms:DequantizeLinear", *QUANTIZED),
    sample("ms:QLinearAdd ms:QLinearMul", *QUANTIZED, *QUANTIZED, SCALE, ZERO),
    sample("ms:QLinearWhere", IMAGE > 0.5, *QUANTIZED, *QUANTIZED, SCALE, ZERO),
    sample("ms:QLinearConcat", SCALE, ZERO, *QUANTIZED, axis=0),
    sample("ms:QLinearSigmoid ms:QLinearLeakyRelu", *QUANTIZED, SCALE, ZERO),
    sample("ms:QLinearSoftmax", *QUANTIZED, SCALE, ZERO, opset=13),
    sample("ms:QLinearGlobalAveragePool", *QUANTIZED, SCALE, ZERO),
    sample("ms:QLinearAveragePool", *QUANTIZED, SCALE, ZERO, kernel_shape=[3, 3]),
    sample("ms:QGemm", *MATRIX, *MATRIX),
    sample("ms:MatMulIntegerToFloat", codes(3, 4), codes(4, 4), SCALE, SCALE, ZERO, ZERO, ROW),
    sample("ms:DynamicQuantizeMatMul", ROWS, *MATRIX, ROW),
    sample(
        "ms:MatMulNBits",
        floats(3, 16),
        codes(4, 1, 8),
        ROW,
        None,
        None,
        ROW,
        K=16,
        N=4,
        block_size=16,
    ),
    sample(
        "ms:QAttention",
        *(codes(1, 3, 4), codes(4, 12), floats(12), *[np.array(SCALE / 99)] * 2, None, ZERO, ZERO),
        np.stack([PAST] * 2),
        results=2,
        num_heads=2,
    ),
    sample(
        "ms:QEmbedLayerNormalization",
        *(TOKENS, TOKENS, *codes(3, 3, 4), *codes(2, 4), None, *[SCALE] * 5, *[ZERO] * 5),
        results=2,
    ),
    sample("ms:DynamicQuantizeLSTM", STEPS, *GATES, *[SCALE[None], ZERO[None]] * 2, hidden_size=2),
    sample("ms:GatherBlockQuantized", codes(3, 16), TOKENS, floats(3, 1), bits=8, block_size=16),
]
