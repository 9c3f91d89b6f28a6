"""Chats with SmolLM2.

    pip install ".[bench]"
    python examples/chat.py

The decoder keeps the conversation in its key-value cache, so each turn reads only what is new.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import jitnet as jn

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPENING = "<|im_start|>system\nYou are a helpful assistant."
TURN = "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def build(folder, weights):
    """Downloads the model, and has onnxruntime-genai write it as ONNX, with its tokenizer."""
    print(f"Building {REPOSITORY} in {folder}, once.", file=sys.stderr)
    source = snapshot_download(REPOSITORY, allow_patterns=["*.json", "model.safetensors"])
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", weights, "-e", "cpu"]
    places = ["-i", source, "-o", folder, "-c", folder / "cache_dir"]
    subprocess.run([*builder, *places], check=True, stdout=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, help="where the model is, or is to be built")
    parser.add_argument(
        "--weights",
        choices=["fp32", "int4"],
        default="fp32",
        help="int4 is faster, and answers worse",
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=256, help="the longest answer")
    parser.add_argument("--temperature", type=float, default=0.2)
    args = parser.parse_args()
    args.folder = args.folder or Path(__file__).parent / "models" / f"smollm2_{args.weights}"
    if not (args.folder / "tokenizer.json").exists():
        build(args.folder, args.weights)
    tokenizer = Tokenizer.from_file(str(args.folder / "tokenizer.json"))
    decoder = jn.Decoder(args.folder / "model.onnx", max_length=4096, device=args.device)
    stop = [tokenizer.token_to_id(name) for name in ("<|im_end|>", "<|endoftext|>")]

    print("> ", end="", flush=True)
    for line in sys.stdin:
        turn = tokenizer.encode(TURN.format(line.strip())).ids
        if not 0 < decoder.length <= decoder.max_length - len(turn) - args.tokens:
            decoder.reset()  # there is no room for an answer, so the conversation starts anew
            turn = tokenizer.encode(OPENING).ids + turn
        text = DecodeStream(skip_special_tokens=True)
        for token in decoder.generate(turn, args.tokens, args.temperature, top_p=0.9, stop=stop):
            print(text.step(tokenizer, token) or "", end="", flush=True)
        print("\n> ", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
