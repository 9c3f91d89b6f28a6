"""Published models beside onnxruntime: the same answers, and roughly how long they take.

It runs the zoo, some of it after onnxruntime's optimizers, and a detector, a speech model and an
encoder-decoder from both of torch's exporters, each of those at two sizes. The files that it makes
go to <models>/published. The times are for orientation: `bench.models` measures with care.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import transformers as hf
from huggingface_hub import hf_hub_download
from onnx.reference import ReferenceEvaluator
from onnxruntime.transformers.optimizer import optimize_model
from safetensors.torch import load_file
from torch import nn

import jitnet as jn
from bench import zoo
from bench.support import harness
from bench.support.harness import Arrays

DETR = "facebook/detr-resnet-50"
WAV2VEC2 = "facebook/wav2vec2-base-960h"
FLAN_T5 = "google/flan-t5-small"
FROM_TIMM = {
    r"^(conv|bn)1": r"embedder.embedder.\1",
    r"^layer(\d)\.(\d)": lambda found: f"encoder.stages.{int(found[1]) - 1}.layers.{found[2]}",
    r"(conv|bn)(\d)": lambda found: f"layer.{int(found[2]) - 1}.{found[1]}",
    r"downsample\.0": "shortcut.conv",
    r"downsample\.1": "shortcut.bn",
    r"\.conv\.": ".convolution.",
    r"\.bn\.": ".normalization.",
}
"""From timm's names for the weights of a ResNet to those of transformers, in order."""


@dataclass
class Source:
    """A pretrained module, its dynamic axes by input and output, and inputs of two sizes."""

    module: Callable[[], nn.Module]
    axes: dict[str, zoo.Axes]
    inputs: Callable[[], list[Arrays]]


def detr() -> nn.Module:
    """The detector on transformers' own ResNet, since timm's would need torchvision."""
    config = hf.DetrConfig.from_pretrained(DETR)
    config.backbone_config = hf.ResNetConfig(out_features=["stage4"])
    model = hf.DetrForObjectDetection.from_pretrained(DETR, config=config)
    backbone, prefix = {}, "model.backbone.conv_encoder.model."
    for name, weight in load_file(hf_hub_download(DETR, "model.safetensors")).items():
        if name.startswith(prefix):
            name = name.removeprefix(prefix)
            for pattern, replacement in FROM_TIMM.items():
                name = re.sub(pattern, replacement, name)
            backbone[name] = weight
    model.model.backbone.model.load_state_dict(backbone)
    return model


def flan_t5() -> nn.Module:
    """With attention spelled out, since the dynamo exporter fails on its fused form."""
    settings = {"use_cache": False, "attn_implementation": "eager"}
    return hf.T5ForConditionalGeneration.from_pretrained(FLAN_T5, **settings)


def photographs(batch: int, height: int, width: int) -> Arrays:
    """Images whose first one is padded on the right."""
    pixels = zoo.images(batch, max(height, width))["pixel_values"][..., :height, :width]
    mask = np.ones((batch, height, width), np.int64)
    mask[0, :, -width // 5 :] = 0
    return {"pixel_values": np.float32(pixels * mask[:, None]), "pixel_mask": mask}


def recordings(batch: int, samples: int) -> Arrays:
    """Normalised noise with a rising tone in it."""
    waves = np.sin(np.linspace(10, 100, samples) ** 2) + 0.3 * harness.normal(batch, samples)
    return {"input_values": np.float32(waves / waves.std())}


def translations(*prompts: str, length: int) -> Arrays:
    """Padded prompts, and `length` tokens of each for the decoder."""
    tokenizer = hf.AutoTokenizer.from_pretrained(FLAN_T5)
    tokens = tokenizer(list(prompts), padding=True, return_tensors="np")
    inputs = {name: tokens[name].astype(np.int64) for name in ("input_ids", "attention_mask")}
    started = np.pad(inputs["input_ids"], [(0, 0), (1, 0)])
    return inputs | {"decoder_input_ids": started[:, :length].copy()}


SOURCES = {
    "detr": Source(
        detr,
        {
            "pixel_values": zoo.BATCH_IMAGE,
            "pixel_mask": {0: "batch", 1: "height", 2: "width"},
            "logits": zoo.BATCH,
            "pred_boxes": zoo.BATCH,
        },
        lambda: [photographs(2, 320, 416), photographs(1, 487, 350)],
    ),
    "wav2vec2": Source(
        lambda: hf.Wav2Vec2ForCTC.from_pretrained(WAV2VEC2),
        {"input_values": {0: "batch", 1: "samples"}, "logits": {0: "batch", 1: "frames"}},
        lambda: [recordings(2, 16_000), recordings(1, 53_123)],
    ),
    "flan_t5": Source(
        flan_t5,
        {
            "input_ids": zoo.BATCH_SEQUENCE,
            "attention_mask": zoo.BATCH_SEQUENCE,
            "decoder_input_ids": {0: "batch", 1: "answer"},
            "logits": {0: "batch", 1: "answer"},
        },
        lambda: [
            translations(*zoo.SENTENCES, length=7),
            translations(" ".join(zoo.SENTENCES * 4), length=30),
        ],
    ),
}


def with_transformer_fusions(original: Path, path: Path, kind: str) -> None:
    """Writes what onnxruntime's optimizer for transformers makes of a file."""
    optimize_model(str(original), kind, opt_level=0).save_model_to_file(str(path))


def with_session_fusions(original: Path, path: Path) -> None:
    """Writes the graph that a session runs, short of the layouts that suit only this machine."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(original, options, providers=["CPUExecutionProvider"])


OPTIMIZED = {
    "minilm_optimized": ("minilm", functools.partial(with_transformer_fusions, kind="bert")),
    "distilgpt2_optimized": (
        "distilgpt2",
        functools.partial(with_transformer_fusions, kind="gpt2"),
    ),
    "minilm_session": ("minilm", with_session_fusions),
    "distilgpt2_session": ("distilgpt2", with_session_fusions),
    "mobilenet_v2_session": ("mobilenet_v2", with_session_fusions),
}
EXPORTED = [f"{name}_{exporter}" for name in SOURCES for exporter in ("legacy", "dynamo")]
NAMES = [*zoo.MODELS, *OPTIMIZED, *EXPORTED]


def written(path: Path, write: Callable[[Path], None]) -> Path:
    """`path`, made by `write` unless it is there. It appears only once it is whole."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write(partial := path.with_name("partial.onnx"))
        partial.replace(path)
    return path


def prepared(models: Path, name: str) -> tuple[Path, list[Arrays]]:
    """A model's file, and the inputs to check it on."""
    path = models / "published" / f"{name}.onnx"
    if name in zoo.MODELS:
        path = harness.built(models, [name])[name]
        return path, [harness.inputs_of(path)]
    if name in OPTIMIZED:
        base, optimize = OPTIMIZED[name]
        original, inputs = prepared(models, base)
        return written(path, lambda to: optimize(original, to)), inputs
    base, _, exporter = name.rpartition("_")
    source, dynamo = SOURCES[base], exporter == "dynamo"
    inputs = source.inputs()
    written(path, lambda to: zoo.export(source.module(), inputs[0], source.axes, to, dynamo))
    return path, inputs


def error(actual: Arrays, expected: Arrays) -> float:
    """The norm of the difference over the norm, for the output where that is largest."""
    errors = [
        np.linalg.norm(np.float64(actual[name]) - x) / np.linalg.norm(x)
        if actual[name].shape == x.shape
        else np.inf
        for name, x in expected.items()
    ]
    return float(np.max(errors))


def evaluated(path: Path, inputs: Arrays) -> Arrays:
    """What onnx's numpy evaluator gives. Unlike onnxruntime, it rounds each half as it is made."""
    evaluator = ReferenceEvaluator(str(path))
    with np.errstate(over="ignore"):  # a masked score may reach minus infinity
        return dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))


ROUNDED: dict[str, Callable[[Path, Arrays], Arrays]] = {
    "minilm_fp16": evaluated,
    "minilm_quantized": lambda path, inputs: harness.peer(path, 1)(inputs),
}
"""The files that round MiniLM, each with another engine that rounds where the file says."""


def bound_of(models: Path, name: str, inputs: Arrays) -> float:
    """The usual tolerance or, for a file that rounds, how far that takes it from the original."""
    if name not in ROUNDED:
        return harness.TOLERANCE
    paths = harness.built(models, [name, "minilm"])
    return error(ROUNDED[name](paths[name], inputs), harness.peer(paths["minilm"], 1)(inputs))


def check(
    table: harness.Table, models: Path, name: str, threads: int, rounds: int
) -> Iterator[bool]:
    """Adds a row for each input, and says whether its error is within the bound."""
    path, cases = prepared(models, name)
    model, peer = jn.load(path), harness.peer(path, threads)
    for inputs in cases:
        ours, theirs = functools.partial(model.run, inputs), functools.partial(peer, inputs)
        first, expected = harness.seconds(ours), theirs()
        found, bound = error(ours(), expected), bound_of(models, name, inputs)
        shape = " x ".join(map(str, next(iter(inputs.values())).shape))
        times = (1e3 * seconds for seconds in harness.race(ours, theirs, rounds=rounds, block=0.1))
        table.row(name, shape, f"{found:.1e}", f"{bound:.1e}", first, *times)
        yield found <= bound
    model.release()


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(NAMES))
    parser.add_argument("--threads", type=harness.positive, default=1, help="for both engines")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in NAMES]:
        parser.error(f"unknown: {', '.join(unknown)}; choose from {', '.join(NAMES)}")
    jn.set_threads(args.threads)
    table = harness.Table(
        f"Beside onnxruntime, on {harness.thread_count(args.threads)}",
        *("model", "input", "error", "bound", "first call, s", "jitnet, ms", "onnxruntime, ms"),
    )
    failed = []
    for name in args.names or NAMES:
        with harness.empty_cache():
            if not all(list(check(table, args.models, name, args.threads, args.rounds))):
                failed.append(name)
    harness.print_hardware("onnxruntime", "torch", "transformers")
    if failed:
        sys.exit(f"outside the bound: {', '.join(failed)}")


if __name__ == "__main__":
    main()
