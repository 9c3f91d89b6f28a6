"""What the docs' examples are given, and independent answers for what they compute.

A check runs after the blocks under its heading. It gets the names that the page has defined so far,
and the section's output as `printed`.
"""

import json
import re
import unittest
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
from devices import in_new_process, normal
from numpy.lib.stride_tricks import sliding_window_view
from onnx.backend.test.case.test_case import TestCase
from onnx.reference import ReferenceEvaluator
from onnx_texts import parsed_with

import jitnet as jn
from jitnet.backends.cpu.targets import host

ENCODER = """encoder (int64[batch, length] input_ids) => (float[batch, length, 4] other) {
    inner = Gather(table, input_ids)
    other = Neg(inner)
}"""
BACKBONE = """backbone (float[batch, 4] images) => (float[batch, 2048] features) {
    features = MatMul(images, weight)
}"""
NAMED_LAYERS = """named (int64[1] ids) => (float[1, 4] y) {
    ["embeddings.words"] x = Gather(table, ids)
    ["/encoder/layer.0/MatMul"] hidden = MatMul(x, first)
    ["/encoder/layer.4/MatMul"] y = MatMul(hidden, last)
}"""
TABLE, IDS = normal(8, 4), np.arange(8)[None, ::-1].copy()


def an_encoder():
    onnx.save(parsed_with(ENCODER, table=TABLE), "model.onnx")
    np.savez("in.npz", input_ids=IDS)
    return {"ids": IDS, "h": normal(1, 8, 4)}


def an_encoder_and_a_decoder():
    import decoders  # it needs onnxruntime, which `make torch` lacks

    file = decoders.decoder("genai", layers=1)
    return an_encoder() | {
        "llama": jn.load(file, "reference"),
        "llama_in_onnxruntime": lambda ids: decoders.expected_logits(file, ids),
    }


def a_backbone():
    onnx.save(parsed_with(BACKBONE, weight=normal(4, 2048)), "resnet.onnx")
    first, last = normal(2, 4, 4)
    onnx.save(parsed_with(NAMED_LAYERS, table=TABLE, first=first, last=last), "encoder.onnx")
    return {"example_images": normal(2, 4), "batches": [(normal(2, 4), np.arange(2))] * 2}


GIVEN = {
    "README.md": an_encoder,
    "docs/deployment.md": an_encoder,
    "docs/models.md": an_encoder_and_a_decoder,
    "docs/training.md": a_backbone,
}
"""What makes the files and the names that a page takes its reader to have."""


def onnx_cases(kind):
    """One case in place of onnx's own, which take seconds to make."""
    model, x = parsed_with("relu (float[5] x) => (float[5] y) { y = Relu(x) }"), normal(5)
    case = TestCase("test_relu", "relu", None, None, model, [([x], [x.clip(0)])], kind, 0, 0)
    return [case] if kind == "node" else []


CHECKS = {}
"""By page and heading, each check and whether it needs the blocks that import torch."""


def checks(page, heading, needs_torch=False):
    def register(check):
        CHECKS.setdefault((page, heading), []).append((check, needs_torch))
        return check

    return register


def assert_close(actual, expected, tolerance=1e-5):
    """To within `tolerance` of the largest value."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * abs(expected).max())


def weights(module):
    return [np.asarray(parameter, float) for parameter in module.parameters()]


def softmax(x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def cross_entropy(logits, labels):
    return -np.log(softmax(logits)[np.arange(len(labels)), labels]).mean()


def conv2d(images, filters, bias):
    windows = sliding_window_view(np.asarray(images), filters.shape[2:], (2, 3))
    return np.einsum("nchwij,fcij->nfhw", windows, filters) + bias[:, None, None]


def in_onnx(path, **feeds):
    """The first output of a file, by onnx's own evaluator."""
    return ReferenceEvaluator(path).run(None, feeds)[0]


def assert_checkpoint_holds(module):
    saved = safetensors.numpy.load_file("run.safetensors").values()
    assert all(any(np.array_equal(x, y) for y in saved) for x in weights(module))


@checks("README.md", "jitnet")
def the_op_and_the_onnx_file(page):
    assert_close(page.w.grad, np.full((64, 32), 8))
    assert_close(page.outputs["other"], -TABLE[None, [5, 1, 3]])


@checks("README.md", "jitnet", needs_torch=True)
def the_pytorch_module(page):
    page.torch.testing.assert_close(page.y, page.net(page.torch.ones(8, 64)))


@checks("CONTRIBUTING.md", "An ONNX converter")
def the_new_converter(page):
    text = "g (double[3, 5] x, double[3, 5] y) => (z) { z = org.example.Distances(x, y) }"
    (model := parsed_with(text)).opset_import.add(domain="org.example", version=1)
    assert_close(jn.load(model, "reference")(page.x, page.y), abs(page.x[:, None] - page.y).sum(2))


@checks("CONTRIBUTING.md", "A backend")
def the_new_backend(page):
    assert_close(page.result, abs(page.x[:, None] - page.y).sum(2))
    assert "abs" in page.printed


@checks("docs/ops.md", "A first op")
def the_convolution(page):
    windows = sliding_window_view(page.x, 3, 2)[:, :, ::2]
    assert_close(page.y, np.einsum("ncit,fct->nfi", windows, page.w))


@checks("docs/ops.md", "Transforms")
def the_tangent_and_the_cotangent(page):
    w, x = np.asarray(page.w, float), np.asarray(page.batch)[0]
    jacobian = w / np.cosh(w @ x)[:, None] ** 2
    assert_close(page.y, np.tanh(w @ x))
    np.testing.assert_allclose(page.dy, jacobian.sum(1), atol=1e-5)
    np.testing.assert_allclose(page.dx, jacobian.sum(0), atol=1e-5)


@checks("docs/ops.md", "Per-sample gradients")
def the_gradients_of_the_last_layer(page):
    filters, shift, weight, bias = weights(page.net)
    features = conv2d(page.images, filters, shift).clip(0).reshape(16, -1)
    errors = softmax(features @ weight.T + bias) - np.eye(10)[page.labels]
    assert_close(page.gradients["3.weight"], errors[:, :, None] * features[:, None])


@checks("docs/ops.md", "checkpoint")
def the_gradients_of_checkpointed_blocks(page):
    """That of the last bias is the size of the batch, whatever dropout drew."""
    assert_close(page.blocks[-1][2].bias.grad, np.full(3, 5))
    assert all(np.asarray(p.grad).any() for block in page.blocks for p in block.parameters())


@checks("docs/tensors.md", "Complex numbers")
def the_filtered_signal(page):
    spectrum = np.fft.rfft(np.asarray(page.signal, float))
    assert_close(page.power, abs(spectrum) ** 2)
    assert_close(page.filtered, np.fft.irfft(spectrum * (page.a.numpy() + 1j * page.b.numpy())))


@checks("docs/pytorch.md", "Compiling a module", needs_torch=True)
def the_compiled_module(page):
    torch, parameters = page.torch, list(page.net.parameters())
    torch.testing.assert_close(page.fast(page.x), page.net(page.x))
    expected = torch.autograd.grad(page.net(page.x).sum(), parameters)
    torch.testing.assert_close([p.grad for p in parameters], expected)


@checks("docs/pytorch.md", "Ops in PyTorch", needs_torch=True)
def the_wrapped_op(page):
    torch, alpha, hidden = page.torch, page.alpha, page.net[0](page.x)
    expected = hidden + torch.sin(alpha * hidden) ** 2 / alpha
    with torch.no_grad():
        torch.testing.assert_close(page.layer(page.x), expected)
    results = page.snake(hidden.detach(), alpha), expected
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), alpha) for y in results))


@checks("docs/models.md", "Loading and running")
def the_three_calls(page):
    assert_close(page.results["other"], -TABLE[IDS])
    assert_close(page.part["other"], -page.h)
    assert_close(page.y, -TABLE[IDS])


@checks("docs/models.md", "Decoding")
def the_tokens_and_the_logits(page):
    assert_close(page.logits, page.llama_in_onnxruntime([[5, 17, 3], [8, 2, 9]])[:, -1], 1e-4)
    chances = softmax(page.llama_in_onnxruntime([[5, 17, 3, *page.tokens]])[0, 2:-1] / 0.7)
    assert len(page.tokens) == 8
    for row, token in zip(chances, page.tokens, strict=True):
        assert row[row > row[token]].sum() < 0.9 + 1e-4  # top_p kept it


@checks("docs/models.md", "A cache of your own")
def the_attention_over_the_cache(page):
    keys, values = (np.asarray(x, float) for x in (page.keys, page.values))
    assert_close(keys[:, :, 2], page.k)
    assert_close(values[:, :, 2], page.v)
    assert keys.any((0, 1, 3)).nonzero()[0].tolist() == [0, 1, 2]
    keys, values = (x[:, :, :3].repeat(4, 1) for x in (keys, values))
    assert_close(page.y, softmax(page.q.numpy() @ keys.mT / 8) @ values)


@checks("docs/models.md", "Layer lists")
def the_layer_list(page):
    (blobs := normal(216 + 8)).tofile("model.bin")
    image = normal(1, 3, 32, 32)
    padded = np.pad(image, [[0], [0], [1], [1]])
    expected = conv2d(padded, blobs[:216].reshape(8, 3, 3, 3), blobs[216:]).clip(0)
    assert_close(jn.load("model.json", "reference")(image), expected)


@checks("docs/deployment.md", "run")
def the_saved_output(page):
    assert_close(np.load("out.npz")["other"], -TABLE[IDS])
    assert "agree" in page.printed


@checks("docs/deployment.md", "bench")
def the_two_engines(page):
    assert "onnxruntime" in page.printed
    assert "0.0e+00" in page.printed.splitlines()[-1]  # their difference


@checks("docs/deployment.md", "profile")
def the_trace(page):
    assert "inner, other" in page.printed  # both nodes are in one kernel
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert sum(event["ph"] == "X" for event in events) == 20  # one kernel in each run


@checks("docs/deployment.md", "inspect")
def the_listing(page):
    assert {"input_ids", "other", "Gather", "Neg"} <= set(re.findall(r"\w+", page.printed))


@checks("docs/deployment.md", "explain")
def the_graph_and_the_source(page):
    assert Path("fused.dot").read_text().startswith("digraph")
    assert "def " in page.printed


@checks("docs/deployment.md", "Compiling ahead")
def the_folder_serves_a_new_process(page):
    script = """
        import numpy as np, jitnet as jn
        np.save("warm.npy", jn.load("model.onnx").run(dict(np.load("in.npz")))["other"])
        print(jn.stats().traces)
    """
    traces = int(in_new_process(script, JITNET_CACHE_DIR="jitnet-cache"))
    assert traces == 0 or "+avx2" not in host().features
    assert_close(np.load("warm.npy"), -TABLE[IDS])


@checks("docs/deployment.md", "In place of onnxruntime")
def the_sessions_outputs(page):
    assert_close(page.outputs[0], -TABLE[np.ones((1, 8), int)])


@checks("docs/deployment.md", "Buffers")
def the_bound_output(page):
    assert_close(page.result, -TABLE[np.zeros((1, 8), int)])


@checks("docs/deployment.md", "As an onnx.backend")
def the_generated_test_passes(page):
    result = unittest.TestResult()
    page.OnnxBackendNodeModelTest("test_relu_cpu").run(result)
    assert result.wasSuccessful() and not result.skipped, result.errors + result.failures


@checks("docs/training.md", "A training step")
def the_batch_is_learned(page):
    filters, shift, scale, offset, weight, bias = weights(page.net)
    maps = conv2d(page.images, filters, shift)
    maps = (maps - maps.mean((0, 2, 3), keepdims=True)) / maps.std((0, 2, 3), keepdims=True)
    features = (maps * scale[:, None, None] + offset[:, None, None]).clip(0).reshape(32, -1)
    loss = cross_entropy(features @ weight.T + bias, page.labels)
    assert loss < 0.01
    assert_close(page.loss, loss, 1e-2)
    assert_checkpoint_holds(page.net)


@checks("docs/training.md", "Variables")
def the_update_by_hand(page):
    before = safetensors.numpy.load_file("run.safetensors")
    for name, p in page.net.named_parameters():
        assert_close(p, before[f"model/{name}"] - 0.1 * p.grad.numpy(), 1e-6)


@checks("docs/training.md", "Fine-tuning an ONNX model")
def the_backbone_is_trained(page):
    assert page.losses[1] < page.losses[0]
    assert 0 < abs(weights(page.backbone)[0] - normal(4, 2048)).max() < 3e-4  # two steps of 1e-4


@checks("docs/training.md", "Freezing")
def only_the_last_layer_trains(page):
    assert [name for name, p in page.encoder.named_parameters() if p.requires_grad] == ["last"]


@checks("docs/training.md", "Exporting to ONNX")
def the_exported_network(page):
    (body, weight, bias), images = weights(page.net), normal(3, 4)
    assert_close(in_onnx("tuned.onnx", input=images), images @ body @ weight.T + bias)


@checks("docs/training.md", "Dynamic axes")
def the_exported_axes(page):
    x = normal(3, 5)
    assert_close(in_onnx("masked.onnx", x=x, mask=x > 0), x.clip(0))
    assert [info.shape for info in jn.load("fixed.onnx").inputs] == [(2, 8), (2, 8)]


@checks("docs/training.md", "Several machines")
def the_last_step_and_its_repeat(page):
    """The gradient is too small to be clipped, so the second block applies it once more."""
    saved, gradient = safetensors.numpy.load_file("run.safetensors"), page.net.weight.grad.numpy()
    weight, bias = (
        saved[f"model/{name}"] + 0.1 * p.grad.numpy() for name, p in page.net.named_parameters()
    )
    errors = page.x @ weight.T + bias - page.x[:, :4]
    assert_close(page.loss, np.mean(errors**2))
    assert_close(gradient, 2 * errors.T @ page.x / errors.size)
    assert_close(page.net.weight, weight - 0.2 * gradient)


@checks("docs/gpu.md", "GPUs and lower precision")
def the_layer_in_float16(page):
    assert_close(page.y, np.full((256, 256), 256))
    assert "wgmma" in page.printed


@checks("docs/architecture.md", "From an op to machine code")
def the_kernel_of_the_tour(page):
    assert page.kernel.schedule == "contraction"
    assert "ymm" in page.kernel.assembly


@checks("docs/tutorials/write-an-op.md", "Its speed")
def the_profile(page):
    assert page.timed.launches == 100
    assert page.timed.bytes == 100 * (2 * page.x.nbytes + page.weight.nbytes)


@checks("docs/tutorials/profile-a-model.md", "Run and profile a model")
def the_classifier(page):
    filters, shift, weight, bias = weights(page.net)
    maps = conv2d(np.pad(page.images, [[0], [0], [1], [1]]), filters, shift).clip(0)
    expected = maps.reshape(8, 32, 16, 2, 16, 2).max((3, 5)).reshape(8, -1) @ weight.T + bias
    assert_close(jn.load("classifier.onnx")(page.images), expected)


@checks("docs/tutorials/profile-a-model.md", "Where the time goes")
@checks("docs/tutorials/profile-a-model.md", "Why a tensor is stored")
def the_tables_name_the_nodes(page):
    assert "Conv" in page.printed and "MaxPool" in page.printed


@checks("docs/tutorials/fine-tune.md", "Fine-tune a model and save it")
def the_published_file(page):
    (first, shift, last, bias), x = weights(page.published), normal(3, 2)
    assert_close(in_onnx("published.onnx", input=x), (x @ first.T + shift).clip(0) @ last.T + bias)


@checks("docs/tutorials/fine-tune.md", "Keep the body")
def the_body(page):
    (first, shift, *_), x = weights(page.published), normal(3, 2)
    assert_close(page.body(x), (x @ first.T + shift).clip(0))
    assert len(page.body.parameters()) == 2


@checks("docs/tutorials/fine-tune.md", "Train")
def the_loss_falls(page):
    assert page.losses[-1] < page.losses[0] / 5


@checks("docs/tutorials/masked-attention.md", "The memory traffic")
def the_traffic(page):
    assert page.printed == "8 MiB are needed; step by step moves 392 MiB\n"
