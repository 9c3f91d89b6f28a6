"""Small Hugging Face models with random weights, each with a batch that gives a loss."""

from __future__ import annotations

from typing import Any

import torch
import transformers as hf

WORDS, CLASSES = 1000, 10
NAMES = "bert", "gpt2", "llama", "t5", "vit", "resnet", "convnext", "swin"


def _models(width: int) -> dict[str, tuple[Any, Any]]:
    blocks = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 4}
    blocks["intermediate_size"] = 4 * width
    stages = {"hidden_sizes": [width // 2, width], "depths": [1, 1], "num_labels": CLASSES}
    plain = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    text = {"vocab_size": WORDS, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
    gpt2 = {"n_embd": width, "n_layer": 2, "n_head": 4, "n_positions": 256}
    gpt2 |= dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    t5 = {"d_model": width, "d_kv": width // 4, "d_ff": 4 * width, "num_layers": 1, "num_heads": 4}
    t5 |= {"dropout_rate": 0.0, "decoder_start_token_id": 0}
    swin = {"embed_dim": width // 2, "depths": [2, 1], "num_heads": [2, 4], "window_size": 4}
    swin |= {"drop_path_rate": 0.0, "num_labels": CLASSES}
    vit = {"image_size": width // 2, "patch_size": 8, "num_labels": CLASSES}
    return {
        "bert": (hf.BertForMaskedLM, hf.BertConfig(**blocks, **plain, **text)),
        "gpt2": (hf.GPT2LMHeadModel, hf.GPT2Config(**gpt2, **text)),
        "llama": (hf.LlamaForCausalLM, hf.LlamaConfig(**blocks, **text, num_key_value_heads=2)),
        "t5": (hf.T5ForConditionalGeneration, hf.T5Config(**t5, **text)),
        "vit": (hf.ViTForImageClassification, hf.ViTConfig(**blocks, **vit)),
        "resnet": (
            hf.ResNetForImageClassification,
            hf.ResNetConfig(**stages, embedding_size=width // 4),
        ),
        "convnext": (hf.ConvNextForImageClassification, hf.ConvNextConfig(**stages, num_stages=2)),
        "swin": (hf.SwinForImageClassification, hf.SwinConfig(**swin, image_size=width // 2)),
    }


def build(name: str, width: int, batch: int, device: str) -> tuple[Any, dict[str, Any]]:
    """A model in training mode, without dropout, and its keyword arguments.

    `width` is its hidden size. Sequences have half as many tokens, and images half as many rows.
    "gpt2-small" is that model at its own size, on 1,024 tokens.
    """
    torch.manual_seed(0)
    if name == "gpt2-small":
        dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        kind, config, length = hf.GPT2LMHeadModel, hf.GPT2Config(use_cache=False, **dropout), 1024
    else:
        (kind, config), length = _models(width)[name], width // 2
    model = kind(config).to(device).train()
    if name.startswith("gpt2"):
        model.loss_type = "ForCausalLM"  # or it logs a warning, at which Dynamo breaks the graph
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.randn(batch, 3, length, length)}
        inputs["labels"] = torch.randint(CLASSES, (batch,))
    else:
        inputs = {
            key: torch.randint(config.vocab_size, (batch, length))
            for key in ("input_ids", "labels")
        }
        if name in ("bert", "t5"):
            inputs["attention_mask"] = (
                torch.arange(length) < length - torch.arange(batch)[:, None]
            ).long()
    return model, {key: x.to(device) for key, x in inputs.items()}
