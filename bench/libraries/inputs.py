"""What the libraries are given: pages of text, speech, and small exported models."""

import json
from pathlib import Path

import numpy as np

SENTENCES = [
    "The ferry leaves the harbour at seven.",
    "Invoice 20417 is due on 3 March.",
    "Bring two litres of water and a map of the northern trail.",
    "Closed on Sundays",
    "A compiler turns index functions into fused kernels.",
    "Platform 9, departure 14:35",
]
PAGE_SIZES = (640, 480), (800, 600), (1024, 768), (640, 480), (960, 320), (560, 900)
RATE = 16_000

_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_PHRASES = "ðə fˈɛɹi lˈiːvz ðə hˈɑːɹbɚ æt sˈɛvən.", "bɹˈɪŋ tˈuː lˈiːɾɚz ʌv wˈɔːɾɚ."  # noqa: RUF001


def pages():
    """Six images of five sizes, with three to six lines of text each."""
    from PIL import Image, ImageDraw, ImageFont

    for number, (width, height) in enumerate(PAGE_SIZES):
        image = Image.new("RGB", (width, height), "white")
        font, count = ImageFont.load_default(width // 32), 3 + number % 4
        for row in range(count):
            place = 20 + 6 * row, (row + 0.4) * height / count
            ImageDraw.Draw(image).text(place, SENTENCES[(number + row) % 6], "black", font)
        yield np.asarray(image)


def speech(folder: Path):
    """Two phrases between pauses, as a Piper voice says them under onnxruntime."""
    if not (path := folder / "speech.npy").exists():
        import onnxruntime
        from huggingface_hub import hf_hub_download

        files = (hf_hub_download("rhasspy/piper-voices", _VOICE + end) for end in ("", ".json"))
        voice = onnxruntime.InferenceSession(next(files))
        settings = json.loads(Path(next(files)).read_text())
        step, parts = settings["audio"]["sample_rate"] / RATE, [np.zeros(RATE)]
        for phrase in _PHRASES:
            ids = [settings["phoneme_id_map"][x][0] for x in "_".join(f"^{phrase}$")]
            feeds = {"input": [ids], "input_lengths": [len(ids)], "scales": [0.0, 1.0, 0.0]}
            wave = voice.run(None, feeds)[0].ravel()
            parts += np.interp(np.arange(0, wave.size, step), np.arange(wave.size), wave), parts[0]
        audio = np.concatenate(parts)
        noise = np.random.default_rng(0).normal(0, 1e-3, audio.size)
        np.save(path, (audio + noise).astype(np.float32))
    return np.load(path)


def exported(folder: Path, name: str):
    """The folder of a small "gpt2" or "t5" with random weights, as optimum exports it."""
    if not (target := folder / name).exists():
        import torch
        import transformers
        from optimum.exporters.onnx import onnx_export_from_model

        torch.manual_seed(0)
        tokens = {"vocab_size": 300, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
        if name == "gpt2":
            sizes = {"n_embd": 64, "n_layer": 2, "n_head": 4, "initializer_range": 0.2}
            model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **tokens))
        else:
            sizes = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 1, "num_heads": 4}
            config = transformers.T5Config(**sizes, **tokens, decoder_start_token_id=0)
            model = transformers.T5ForConditionalGeneration(config)
        task = "text-generation-with-past" if name == "gpt2" else "text2text-generation-with-past"
        onnx_export_from_model(model.eval(), partial := folder / f"{name}.partial", task=task)
        partial.rename(target)
    return target
