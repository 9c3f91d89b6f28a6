"""Greedy decoding from distilgpt2 with a key-value cache, beside onnxruntime."""

import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from tokenizers import Tokenizer

import jitnet as jn
from bench.support import harness
from examples.generate import generate

PROMPT = "The lighthouse keeper opened the door and"
WARM_UP = 4  # tokens


def check(path: Path, prompt: list[int], count: int) -> str:
    """Compares the logits of every step and the tokens, and says how many kernels they took."""
    model, peer, errors = jn.load(path), harness.peer(path, jn.get_threads()), []

    def checked_run(inputs: harness.Arrays) -> harness.Arrays:
        outputs = model.run(inputs)
        errors.append(harness.checked_error("distilgpt2", outputs, peer(inputs)))
        return outputs

    stream = generate(checked_run, prompt)
    tokens, early = list(islice(stream, WARM_UP)), jn.stats().compiles
    tokens += islice(stream, count)
    if tokens != (expected := list(islice(generate(peer, prompt), len(tokens)))):
        sys.exit(f"the tokens are {tokens}, but onnxruntime's are {expected}")
    return (
        f"All {len(tokens)} tokens are onnxruntime's. Largest error: {max(errors):.1e}. "
        f"Compiles: {early} up to token {WARM_UP}, {jn.stats().compiles - early} after it."
    )


def under_way(run: harness.Run, prompt: list[int]) -> Iterator[int]:
    """The stream of tokens, past its warm-up."""
    stream = generate(run, prompt)
    for _ in range(WARM_UP):
        next(stream)
    return stream


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--tokens", type=harness.positive, default=200, help="tokens to time")
    args = parser.parse_args()
    [path] = harness.built(args.models, ["distilgpt2_cached"]).values()
    prompt = Tokenizer.from_file(str(path.with_name("tokenizer.json"))).encode(PROMPT).ids
    with harness.empty_cache():
        summary = check(path, prompt, args.tokens)
        table = harness.Table(
            f"Decoding tokens {WARM_UP + 1} to {WARM_UP + args.tokens} from distilgpt2",
            *("threads", "text", "jitnet tokens/s", "onnxruntime tokens/s", "speed"),
        )
        for threads in harness.THREADS:
            jn.set_threads(threads)
            engines = jn.load(path).run, harness.peer(path, threads)
            for text in ("first", "second"):  # in the first, every length is a new one
                streams = [under_way(run, prompt) for run in engines]
                own, peer = harness.race_in_steps(*streams, steps=args.tokens, rounds=args.rounds)
                table.row(threads, text, args.tokens / own, args.tokens / peer, peer / own)
    print(f"\n{summary}")
    harness.print_hardware("onnxruntime")


if __name__ == "__main__":
    main()
