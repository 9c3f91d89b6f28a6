"""Tiny language models in the forms that exporters write, and onnxruntime's logits for them."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

WORDS, WIDTH, FEATURES, POSITIONS = 50, 32, 16, 600
FORMS = ("genai", "optimum", "torch", "fused")
"""GroupQueryAttention; Concat with position_ids; Concat, with positions from the past's length;
and MultiHeadAttention."""


class Builder:
    def __init__(self, dtype):
        self.nodes, self.constants, self.dtype = [], [], np.dtype(dtype)
        self.random = np.random.default_rng(0)

    def constant(self, value):
        value = np.asarray(value)
        value = value.astype(self.dtype) if value.dtype.kind == "f" else value
        self.constants.append(numpy_helper.from_array(value, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weight(self, *shape, scale=None):
        return self.constant(self.random.standard_normal(shape) * (scale or shape[0] ** -0.5))

    def __call__(self, op, *inputs, outputs=None, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        outputs = outputs or [f"t{len(self.nodes)}"]
        self.nodes.append(helper.make_node(op, names, outputs, **attributes))
        return outputs[0]


def decoder(form, heads=4, shared=2, layers=2, dtype="float32", features=FEATURES, batch="batch"):
    """A ModelProto. `shared` is the number of heads of keys and values."""
    op, shared = Builder(dtype), heads if form == "fused" else shared
    element = helper.np_dtype_to_tensor_dtype(op.dtype)
    past, present = ("past", "present") if form == "torch" else ("past_key_values", "present")
    slots = [f"{layer}.{kind}" for layer in range(layers) for kind in ("key", "value")]
    x = op("Gather", op.weight(WORDS, WIDTH, scale=1), "input_ids")
    total = op("Gather", op("Shape", "attention_mask"), 1)
    before = op("Gather", op("Shape", f"{past}.0.key"), 2)
    if form != "genai":
        positions = "position_ids" if form != "torch" else op("Range", before, total, 1)
        x = op("Add", x, op("Gather", op.weight(POSITIONS, WIDTH, scale=1), positions))
    attend = _ATTENTION[form](op, total, before, heads, shared, features)
    for layer in range(layers):
        parts = [op("MatMul", x, op.weight(WIDTH, n * features)) for n in (heads, shared, shared)]
        own = slots[2 * layer : 2 * layer + 2]
        y = attend(*parts, *([f"{side}.{slot}" for slot in own] for side in (past, present)))
        x = op("Add", x, op("MatMul", y, op.weight(heads * features, WIDTH)))
        x = op("Add", x, op("Tanh", op("MatMul", x, op.weight(WIDTH, WIDTH))))
    op("MatMul", x, op.weight(WIDTH, WORDS), outputs=["logits"])

    def caches(side, length):
        shape = [batch, shared, length, "head" if form == "genai" else features]
        return [helper.make_tensor_value_info(f"{side}.{slot}", element, shape) for slot in slots]

    lengths = {"input_ids": "new", "attention_mask": "total"}
    lengths |= {"position_ids": "new"} if form in ("optimum", "fused") else {}
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, [batch, length])
        for name, length in lengths.items()
    ]
    logits = helper.make_tensor_value_info("logits", element, [batch, "new", WORDS])
    sides = inputs + caches(past, "past"), [logits, *caches(present, "total")[::-1]]
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(op.nodes, form, *sides, op.constants)
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def _grouped(op, total, _, heads, shared, features):
    last = op("Sub", op("ReduceSum", "attention_mask", [1], keepdims=0), 1)
    lengths = [op("Cast", x, to=TensorProto.INT32) for x in (last, total)]
    angles = np.arange(POSITIONS)[:, None] * 100.0 ** -np.linspace(0, 1, features // 2)
    tables = op.constant(np.cos(angles)), op.constant(np.sin(angles))
    settings = {"num_heads": heads, "kv_num_heads": shared, "do_rotary": 1}

    def attend(q, k, v, past, present):
        inputs, outputs = (q, k, v, *past, *lengths, *tables), [f"{q}.y", *present]
        return op(
            "GroupQueryAttention", *inputs, outputs=outputs, domain="com.microsoft", **settings
        )

    return attend


def _fused(op, _total, _before, heads, *_):
    def attend(q, k, v, past, present):
        inputs, outputs = (q, k, v, "", "attention_mask32", "", *past), [f"{q}.y", *present]
        settings = {"num_heads": heads, "unidirectional": 1, "domain": "com.microsoft"}
        return op("MultiHeadAttention", *inputs, outputs=outputs, **settings)

    op("Cast", "attention_mask", to=TensorProto.INT32, outputs=["attention_mask32"])
    return attend


def _spelled_out(op, total, before, heads, shared, features):
    queries = op("Unsqueeze", op("Range", before, total, 1), [1])
    given = op("Cast", op("Unsqueeze", "attention_mask", [1, 2]), to=TensorProto.BOOL)
    seen = op("And", op("LessOrEqual", op("Range", 0, total, 1), queries), given)
    bias = op("Where", seen, 0.0, float(np.finfo(op.dtype).min))

    def split(x, count):
        return op("Transpose", op("Reshape", x, [0, 0, count, features]), perm=[0, 2, 1, 3])

    def repeated(x):
        copies = op("Expand", op("Unsqueeze", x, [2]), [1, 1, heads // shared, 1, 1])
        return op("Reshape", copies, [0, heads, -1, features])

    def attend(q, k, v, past, present):
        k, v = (
            repeated(op("Concat", old, split(new, shared), axis=2, outputs=[name]))
            for old, new, name in zip(past, (k, v), present, strict=True)
        )
        scores = op("MatMul", split(q, heads), op("Transpose", k, perm=[0, 1, 3, 2]))
        weights = op("Softmax", op("Add", op("Mul", scores, features**-0.5), bias), axis=-1)
        y = op("Transpose", op("MatMul", weights, v), perm=[0, 2, 1, 3])
        return op("Reshape", y, [0, 0, heads * features])

    return attend


_ATTENTION = {"genai": _grouped, "optimum": _spelled_out, "torch": _spelled_out, "fused": _fused}


def expected_logits(model, ids, features=FEATURES):
    """onnxruntime's logits after each token of `ids`, from one run with an empty cache."""
    session, ids = onnxruntime.InferenceSession(model.SerializeToString()), np.array(ids)
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    for info in session.get_inputs()[2:]:
        if info.name == "position_ids":
            feeds[info.name] = np.broadcast_to(np.arange(ids.shape[1]), ids.shape).copy()
        else:
            feeds[info.name] = np.zeros((len(ids), info.shape[1], 0, features), "f4")
    return session.run(["logits"], feeds)[0]
