"""Greedy decoding from distilgpt2 with a key-value cache.

    pip install ".[bench]"
    python examples/generate.py "The lighthouse keeper"

The cache grows with every token. Once jitnet has seen it change, its length is an argument of the
kernels, and nothing more is compiled.
"""

import argparse
import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import jitnet as jn

HERE = Path(__file__).parent
LAYERS, HEADS, HEAD_SIZE, CONTEXT = 6, 12, 64, 1024
SLOTS = [f"{layer}.{kind}" for layer in range(LAYERS) for kind in ("key", "value")]


def generate(run, prompt):
    """The tokens that follow `prompt`, until the context is full. `run` is the model's."""
    past = {f"past.{slot}": np.zeros((1, HEADS, 0, HEAD_SIZE), np.float32) for slot in SLOTS}
    new = prompt
    for length in range(len(prompt), CONTEXT + 1):
        mask = np.ones((1, length), np.int64)
        outputs = run({"input_ids": np.array([new]), "attention_mask": mask, **past})
        past = {f"past.{slot}": outputs[f"present.{slot}"] for slot in SLOTS}
        new = [int(outputs["logits"][0, -1].argmax())]
        yield new[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The lighthouse keeper opened the door and")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    parser.add_argument("--folder", type=Path, default=HERE / "models" / "distilgpt2_cached")
    args = parser.parse_args()
    if not args.prompt or args.tokens < 0:
        parser.error("the prompt must not be empty, nor --tokens negative")

    path = args.folder / "model.onnx"
    if not path.exists():
        print(f"Exporting distilgpt2 to {args.folder}, once.", file=sys.stderr)
        subprocess.run([sys.executable, HERE / "export_distilgpt2.py", path], check=True)
    model = jn.load(path)
    tokenizer = Tokenizer.from_file(str(args.folder / "tokenizer.json"))

    print(args.prompt, end="", flush=True)
    tokens = generate(model.run, tokenizer.encode(args.prompt).ids)
    for token in itertools.islice(tokens, args.tokens):
        print(tokenizer.decode([token]), end="", flush=True)
    print()


if __name__ == "__main__":
    main()
