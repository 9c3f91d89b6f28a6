"""Exports distilgpt2 with a key-value cache: python examples/export_distilgpt2.py MODEL"""

import sys
from pathlib import Path

import torch
import transformers as hf

REPOSITORY = "distilbert/distilgpt2"


class Step(torch.nn.Module):
    """New tokens and the past keys and values in; logits and the longer keys and values out."""

    def __init__(self):
        super().__init__()
        self.model = hf.AutoModelForCausalLM.from_pretrained(REPOSITORY)

    def forward(self, input_ids, attention_mask, past):
        cache = hf.DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = self.model(input_ids, cache, attention_mask=attention_mask, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def export(path):
    """Writes the model to `path`, and tokenizer.json beside it."""
    step = Step().eval()
    config = step.model.config
    slots = [f"{layer}.{kind}" for layer in range(config.n_layer) for kind in ("key", "value")]
    past = [torch.zeros(2, config.n_head, 5, config.n_embd // config.n_head) for _ in slots]
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")  # an interrupted export must not look finished
    tokenizer = hf.AutoTokenizer.from_pretrained(REPOSITORY)
    tokenizer.backend_tokenizer.save(str(path.with_name("tokenizer.json")))
    torch.onnx.export(
        step,
        (torch.ones(2, 3, dtype=torch.int64), torch.ones(2, 5 + 3, dtype=torch.int64), past),
        partial,
        input_names=["input_ids", "attention_mask", *(f"past.{slot}" for slot in slots)],
        output_names=["logits", *(f"present.{slot}" for slot in slots)],
        dynamic_shapes=(
            {0: "batch", 1: "new"},
            {0: "batch", 1: "total"},
            [{0: "batch", 2: "past"} for _ in slots],
        ),
        external_data=False,
        verbose=False,
    )
    partial.replace(path)


if __name__ == "__main__":
    export(Path(sys.argv[1]))
