"""One library on one engine: python -m bench.libraries.jobs ENGINE LIBRARY FOLDER OUT.npz

`jitnet.ort.install()` is the only difference between the engines.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np

from bench.libraries import inputs

ROOT = Path(__file__).parents[2]
MINILM = "Xenova/all-MiniLM-L6-v2"


def magika(folder):
    from magika import Magika

    names = "README.md", "Makefile", "pyproject.toml", "bench/once.py", "tests/emulation/gpu.c"
    model, paths = Magika(), [ROOT / name for name in names]
    results = [*model.identify_paths(paths), model.identify_bytes(json.dumps(names).encode())]
    return {"labels": [str(x.output.label) for x in results], "scores": [x.score for x in results]}


def fastembed(folder):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, True, ModelSource(hf=MINILM), dim=384)
    model = TextEmbedding(MINILM, cache_dir=str(folder / "fastembed"), threads=2)
    return {
        "documents": list(model.embed(inputs.SENTENCES, batch_size=4)),
        "query": list(model.query_embed("When does the boat go?")),
    }


def optimum(folder):
    """An encoder, a decoder and an encoder-decoder, each with and without an IOBinding."""
    import torch
    from optimum import onnxruntime as classes
    from transformers import AutoTokenizer

    batch = AutoTokenizer.from_pretrained(MINILM)(
        inputs.SENTENCES, padding=True, return_tensors="pt"
    )
    encoder = classes.ORTModelForFeatureExtraction.from_pretrained(
        MINILM, subfolder="onnx", file_name="model.onnx"
    )
    results = {}
    for encoder.use_io_binding in False, True:
        results[f"states {encoder.use_io_binding}"] = encoder(**batch).last_hidden_state
    prompt = torch.arange(2, 16).reshape(2, 7)
    kinds = {"gpt2": classes.ORTModelForCausalLM, "t5": classes.ORTModelForSeq2SeqLM}
    for name, kind in kinds.items():
        model = kind.from_pretrained(inputs.exported(folder, name))
        for model.use_io_binding in False, True:
            output = model.generate(
                input_ids=prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=6,
                output_logits=True,
                return_dict_in_generate=True,
            )
            results[f"{name} tokens {model.use_io_binding}"] = output.sequences
            results[f"{name} logits {model.use_io_binding}"] = torch.stack(output.logits)
    return {name: tensor.numpy() for name, tensor in results.items()}


def read_pages(engine, pages):
    results = [engine(page) for page in pages]
    return {
        "texts": [text for result in results for text in result.txts],
        "scores": [score for result in results for score in result.scores],
        "boxes": np.concatenate([result.boxes for result in results]),
    }


def rapidocr(folder):
    from rapidocr import RapidOCR

    return read_pages(RapidOCR(), inputs.pages())


def silero_vad(folder):
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, audio = load_silero_vad(onnx=True), torch.from_numpy(inputs.speech(folder))
    return {
        "spans": [(x["start"], x["end"]) for x in get_speech_timestamps(audio, model)],
        "16 kHz": model.audio_forward(audio, inputs.RATE).numpy(),
        "8 kHz": model.audio_forward(torch.stack([audio[::2], audio.flip(0)[::2]]), 8000).numpy(),
    }


def faster_whisper(folder):
    from faster_whisper.vad import VadOptions, get_speech_timestamps, get_vad_model

    audio = inputs.speech(folder)
    spans = get_speech_timestamps(audio, VadOptions(min_silence_duration_ms=300))
    return {
        "spans": [(x["start"], x["end"]) for x in spans],
        "probabilities": get_vad_model()(audio[: 512 * 100]),
    }


JOBS = {
    job.__name__.replace("_", "-"): job
    for job in (magika, fastembed, optimum, rapidocr, silero_vad, faster_whisper)
}


def select(engine):
    if engine == "jitnet":
        import jitnet.ort

        jitnet.ort.install()


def check_engine(engine):
    """Exits unless this engine, and no other, has run."""
    has_native = "onnxruntime_pybind11_state" in Path("/proc/self/maps").read_text()
    launches = sys.modules["jitnet"].stats().launches if "jitnet" in sys.modules else 0
    if (has_native, launches > 0) != (engine == "onnxruntime", engine == "jitnet"):
        sys.exit(f"the job did not run on {engine} alone")


def main():
    engine, library, folder, destination = sys.argv[1:]
    start = time.perf_counter()
    select(engine)
    np.savez(destination, **JOBS[library](Path(folder)))
    check_engine(engine)
    print(json.dumps({"seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main()
