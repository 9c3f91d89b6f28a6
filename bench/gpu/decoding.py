"""Greedy decoding from a Llama of 1.2 billion weights, beside torch.compile with a static cache.

The weights are random, and exact in four bits, so that all forms of the model must agree.
"""

import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional

import jitnet as jn
from bench.gpu import timing
from bench.support import harness

DEVICE = "cuda"
LAYERS, WIDTH, HIDDEN, WORDS = 16, 2048, 8192, 128256
HEADS, SHARED, FEATURES = 32, 8, 64
CONTEXTS, BLOCK, EPSILON = (256, 8192), 32, 1e-5
TEXT, TOKENS, TOLERANCE = (5, 17, 3, 11), 64, 3e-2
SHAPES = {
    "qkv": (WIDTH, (HEADS + 2 * SHARED) * FEATURES),
    "out": (HEADS * FEATURES, WIDTH),
    "gate": (WIDTH, HIDDEN),
    "up": (WIDTH, HIDDEN),
    "down": (HIDDEN, WIDTH),
}


def make_weights():
    """The tables, each matrix as (inputs, outputs), and its four-bit codes and their scale."""
    random, codes = np.random.default_rng(0), {}
    shapes = {f"{name}{n}": shape for n in range(LAYERS) for name, shape in SHAPES.items()}
    angles = np.arange(2 * max(CONTEXTS))[:, None] * 5e5 ** (-np.arange(0, FEATURES, 2) / FEATURES)
    weights = {"cos": np.cos(angles), "sin": np.sin(angles), "norm": np.ones(WIDTH)}
    weights["embedding"] = random.standard_normal((WORDS, WIDTH), np.float32)
    weights = {name: array.astype(np.float16) for name, array in weights.items()}
    for name, shape in (shapes | {"head": (WIDTH, WORDS)}).items():
        scale = 2.0 ** -round(np.log2(8 * shape[0] ** 0.5))
        codes[name] = random.integers(1, 16, shape, np.uint8), scale
        weights[name] = ((np.arange(16) - 8) * scale).astype(np.float16)[codes[name][0]]
    return weights, codes


def forward(m, w, caches, token, position, attend):
    """The logits and the next token, in `m`: torch or jitnet. Both operands have the shape (1,)."""
    x, cos, sin, half = w["embedding"][token], w["cos"][position], w["sin"][position], FEATURES // 2
    seen = m.arange(caches[0][0].shape[2], device=DEVICE)[None] <= position

    def norm(x):
        return (jn if m is jn else functional).rms_norm(x, (WIDTH,), w["norm"], EPSILON)

    def rotated(x):
        low, high = x[..., :half], x[..., half:]
        return m.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

    for n, (keys, values) in enumerate(caches):
        heads = (norm(x) @ w[f"qkv{n}"]).reshape(1, -1, 1, FEATURES)
        keys[:, :, position] = rotated(heads[:, HEADS:-SHARED])
        values[:, :, position] = heads[:, -SHARED:]
        x = x + attend(rotated(heads[:, :HEADS]), keys, values, seen).reshape(1, -1) @ w[f"out{n}"]
        y = norm(x)
        gate, up = y @ w[f"gate{n}"], y @ w[f"up{n}"]
        x = x + (gate * m.sigmoid(gate) * up) @ w[f"down{n}"]
    logits = norm(x) @ w["head"]
    return logits, logits.argmax(-1)


def torch_fused(q, k, v, seen):
    return functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)


def torch_spelled_out(q, k, v, seen):
    scores = q.reshape(1, SHARED, -1, FEATURES) @ k.mT * FEATURES**-0.5
    return scores.masked_fill(~seen, -torch.inf).softmax(-1) @ v


def torch_step(weights, context, attend, compiles=True):
    def cache():
        zeros = torch.zeros(1, SHARED, context, FEATURES, dtype=torch.float16, device=DEVICE)
        torch._dynamo.mark_static_address(zeros)
        return zeros

    caches = [(cache(), cache()) for _ in range(LAYERS)]

    def step(token, position):
        return forward(torch, weights, caches, token, position, attend)

    return torch.compile(step, mode="reduce-overhead", dynamic=False) if compiles else step


def jitnet_step(weights, context):
    zeros = np.zeros((1, SHARED, context, FEATURES), np.float16)
    caches = [[jn.Variable(zeros, False, device=DEVICE) for _ in "kv"] for _ in range(LAYERS)]
    attend = jn.scaled_dot_product_attention
    return jn.jit(lambda token, position: forward(jn, weights, caches, token, position, attend))


def write_onnx(path, weights, codes=None):
    """The model as onnxruntime-genai would write it; with `codes`, in four bits."""
    nodes, constants = [], {name: weights[name] for name in ("embedding", "norm", "cos", "sin")}
    constants["one"] = np.array(1, np.int32)

    def op(kind, *inputs, more=(), **attributes):
        nodes.append(helper.make_node(kind, inputs, [f"t{len(nodes)}", *more], **attributes))
        return nodes[-1].output[0]

    def linear(x, name):
        if codes is None:
            constants[name] = weights[name]
            return op("MatMul", x, name)
        (numbers, scale), (k, n) = codes[name], weights[name].shape
        constants[name] = (numbers[::2] | numbers[1::2] << 4).T.reshape(n, -1, BLOCK // 2)
        constants[f"{name}.scales"] = np.full((n, k // BLOCK), scale, np.float16)
        settings = {"K": k, "N": n, "bits": 4, "block_size": BLOCK, "domain": "com.microsoft"}
        return op("MatMulNBits", x, name, f"{name}.scales", **settings)

    def norm(x):
        return op("RMSNormalization", x, "norm", epsilon=EPSILON)

    x = op("Gather", "embedding", "input_ids")
    slots = [[f"{n}.key", f"{n}.value"] for n in range(LAYERS)]
    settings = {"num_heads": HEADS, "kv_num_heads": SHARED, "do_rotary": 1}
    for n, own in enumerate(slots):
        past, present = ([f"{side}.{slot}" for slot in own] for side in ("past", "present"))
        inputs = (
            linear(norm(x), f"qkv{n}"),
            "",
            "",
            *past,
            "seqlens_k",
            "total_seq_len",
            "cos",
            "sin",
        )
        y = op("GroupQueryAttention", *inputs, more=present, domain="com.microsoft", **settings)
        x = op("Add", x, linear(y, f"out{n}"))
        gate, up = linear(y := norm(x), f"gate{n}"), linear(y, f"up{n}")
        x = op("Add", x, linear(op("Mul", op("Mul", gate, op("Sigmoid", gate)), up), f"down{n}"))
    logits, info, types = linear(norm(x), "head"), helper.make_tensor_value_info, onnx.TensorProto

    def caches(side):
        shape = ["batch", SHARED, side, FEATURES]
        return [info(f"{side}.{slot}", types.FLOAT16, shape) for own in slots for slot in own]

    inputs = [info("input_ids", types.INT64, ["batch", "new"]), *caches("past")]
    inputs += [info("seqlens_k", types.INT32, ["batch"]), info("total_seq_len", types.INT32, [])]
    outputs = [info(logits, types.FLOAT16, ["batch", "new", WORDS]), *caches("present")]
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph(nodes, "llama", inputs, outputs), opset_imports=opsets
    )
    for name, array in constants.items():
        model.graph.initializer.add().CopyFrom(numpy_helper.from_array(array, name))
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")


def operands(m, token, position):
    return [m.tensor([number], device=DEVICE) for number in (token, position)]


def logits_after_text(m, step):
    return [step(*operands(m, token, n))[0] for n, token in enumerate(TEXT)][-1]


def decoder_seconds(decoder, context, rounds):
    """For one token of `generate`, the median over texts that end near `context`."""
    samples = []
    for _ in range(rounds):
        decoder.reset()
        tokens = decoder.generate([1] * (context - TOKENS - 17), TOKENS + 17)
        list(islice(tokens, 17))
        samples.append(timing.seconds(tokens.__next__, TOKENS))
    return float(np.median(samples))


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--peak", type=float, default=4800, help="the card's GB/s (an H200's)")
    parser.add_argument("--context", type=int, choices=CONTEXTS, help="only this one")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    weights, codes = make_weights()
    theirs = {name: torch.from_numpy(x).to(DEVICE) for name, x in weights.items()}
    for weight in theirs.values():  # or each replay of a CUDA graph would copy it first
        torch._dynamo.mark_static_address(weight)
    ours = {name: jn.tensor(x, device=DEVICE) for name, x in weights.items()}
    expected = logits_after_text(torch, torch_step(theirs, len(TEXT), torch_fused, compiles=False))
    count = sum(weights[name].size for name in codes)
    columns = "form", "context", "error", "ms", "torch.compile ms", "speed-up", "share of bandwidth"
    table = harness.Table(f"One token from {count / 1e9:.2f} billion weights", *columns)
    with tempfile.TemporaryDirectory() as folder:
        decoders = {}
        for form, own in ("Decoder, float16", None), ("Decoder, four bits", codes):
            write_onnx(path := Path(folder, f"{len(decoders)}.onnx"), weights, own)
            decoders[form] = jn.Decoder(path, max(CONTEXTS), DEVICE)
        for context in [args.context] if args.context else CONTEXTS:
            step, last = jitnet_step(ours, context), (1, context - 1)
            logits = {"jit, float16": logits_after_text(jn, step)}
            calls = [partial(step, *operands(jn, *last))]
            for attend in torch_fused, torch_spelled_out:
                calls.append(partial(torch_step(theirs, context, attend), *operands(torch, *last)))
            own, *peers = timing.race(*calls, rounds=args.rounds)
            seconds = {"jit, float16": own}
            for form, decoder in decoders.items():
                decoder.reset()
                logits[form] = [decoder([part]) for part in (TEXT[:-1], TEXT[-1:])][-1]
                seconds[form] = decoder_seconds(decoder, context, args.rounds)
            for form, taken in seconds.items():
                error = timing.checked_error(form, logits[form], expected, TOLERANCE)
                size = count * (2 if "16" in form else 0.5 + 2 / BLOCK)
                size += 2 * 2 * LAYERS * SHARED * FEATURES * context
                share = f"{size / taken / args.peak / 1e9:.0%}"
                table.row(form, context, f"{error:.0e}", *timing.compared(taken, min(peers)), share)
    timing.print_hardware()


if __name__ == "__main__":
    main()
