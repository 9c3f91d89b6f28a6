"""Well-known architectures with seeded random weights, in PyTorch and as ONNX files."""

from __future__ import annotations

import sys
from pathlib import Path

import torch
import transformers as hf

from bench import zoo

TOKENS = 128


def _resnet50() -> torch.nn.Module:
    """With the small residual branches and the fitting statistics that training would leave."""
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            torch.nn.init.constant_(
                module.weight, 0.2 if name.endswith("layer.2.normalization") else 1
            )
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    return zoo.Positional(model, ["pixel_values"], "logits")


def _minilm() -> torch.nn.Module:
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    quiet = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = hf.BertModel(hf.BertConfig(**sizes, **quiet), add_pooling_layer=False)
    return zoo.Positional(model, ["input_ids", "attention_mask"], "last_hidden_state")


def _vit() -> torch.nn.Module:
    model = hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000))
    return zoo.Positional(model, ["pixel_values"], "logits")


NETWORKS = {"ResNet-50": _resnet50, "MiniLM": _minilm, "ViT-B16": _vit}


def module(name: str) -> torch.nn.Module:
    """The network in PyTorch, on the CPU."""
    torch.manual_seed(0)
    return NETWORKS[name]().eval()


def inputs(name: str, batch: int) -> list[torch.Tensor]:
    """A batch for the network. Texts are padded to one length."""
    generator = torch.Generator().manual_seed(batch)
    if name != "MiniLM":
        return [torch.randn(batch, 3, 224, 224, generator=generator)]
    ids = torch.randint(1000, 30000, (batch, TOKENS), generator=generator)
    lengths = torch.randint(TOKENS // 2, TOKENS, (batch, 1), generator=generator)
    return [ids, (torch.arange(TOKENS) < lengths).long()]


def exported(name: str, models: Path) -> Path:
    """The network's file, with its batch axis dynamic and its BatchNormalization nodes kept."""
    path = models / f"random_{name}" / "model.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        network = module(name)
        arrays = {n: x.numpy() for n, x in zip(network.names, inputs(name, 2), strict=True)}
        export = zoo.Export(
            network.model,
            arrays,
            "last_hidden_state" if name == "MiniLM" else "logits",
            zoo.BATCH,
            dynamo=False,
            fold=False,
        )
        export.write(partial := path.with_suffix(".partial"))
        partial.rename(path)
    return path


if __name__ == "__main__":
    exported(sys.argv[2], Path(sys.argv[1]))
