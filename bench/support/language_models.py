"""Builds a Llama-like model's files: python -m bench.support.language_models REPOSITORY FOLDER KIND

A kind is "fp32" or "int4", for onnxruntime-genai's builder, or "gguf" for llama.cpp.
"""

import json
import subprocess
import sys
from pathlib import Path

FILES = {"fp32": "fp32/model.onnx", "int4": "int4/model.onnx", "gguf": "q4_0.gguf"}


def built(repository: str, folder: Path, kind: str) -> Path:
    """The file of one kind. Another process builds it, so this one never holds torch."""
    if not (path := folder / FILES[kind]).exists():
        command = [sys.executable, "-m", __spec__.name, repository, folder, kind]
        if subprocess.run(command, cwd=Path(__file__).parents[2], stdout=sys.stderr).returncode:
            sys.exit(f"could not build {path}")
    return path


def write_gguf(source: Path, path: Path) -> None:
    """Every matrix is in Q4_0, the embedding too, as in the four-bit ONNX file."""
    import gguf
    from safetensors.torch import load_file

    config = json.loads((source / "config.json").read_text())
    heads, shared = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(shared)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(float(config["rope_theta"]))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for file in sorted(source.glob("*.safetensors")):
        for name, tensor in load_file(file).items():
            array, own = tensor.float().numpy(), names.get_name(name, try_suffixes=[".weight"])
            if count := {"q_proj": heads, "k_proj": shared}.get(name.split(".")[-2]):
                # llama.cpp rotates neighbours, and transformers a feature of each half.
                array = array.reshape(count, 2, -1, array.shape[1]).swapaxes(1, 2)
                array = array.reshape(tensor.shape)
            kind = gguf.GGMLQuantizationType["Q4_0" if array.ndim == 2 else "F32"]
            writer.add_tensor(own, gguf.quants.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    from huggingface_hub import snapshot_download

    repository, folder, kind = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
    if not (source := folder / "hf").exists():
        snapshot_download(repository, local_dir=source, allow_patterns=["*.json", "*.safetensors"])
    if kind == "gguf":
        write_gguf(source, folder / FILES[kind])
        return
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu", "-p", kind]
    places = ["-i", source, "-o", folder / kind, "-c", folder / "cache_dir"]
    subprocess.run([*builder, *places], check=True)


if __name__ == "__main__":
    main()
