"""Greedy decoding from SmolLM2-135M in four bits and float32, beside onnxruntime and llama.cpp.

llama.cpp takes part if `llama_cpp` is installed, at the better of its two kinds of attention.
"""

import statistics
import sys
import time
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import jitnet as jn
from bench.support import decoders, harness, language_models

CONTEXTS = (32, 1024)
KINDS = ("int4", "fp32")
CHECKED_TOKENS = 32
LOOKUPS = ("Gather", "GatherBlockQuantized", "GroupQueryAttention")


def check(files: dict[str, Path]) -> None:
    """The float32 tokens must be onnxruntime's, and the four-bit logits about as near."""
    prompts = [decoders.prompt_of(length) for length in (8, 16, *CONTEXTS)]
    exact = decoders.Onnxruntime(files["fp32"], max(harness.THREADS))
    engines = decoders.Jitnet(files["fp32"], max(harness.THREADS)), exact
    ours, theirs = (list(islice(x.tokens(prompts[0]), CHECKED_TOKENS)) for x in engines)
    if ours != theirs:
        sys.exit(f"the float32 tokens are {ours}, but onnxruntime's are {theirs}")
    expected, errors = [exact.logits(prompt) for prompt in prompts], {}
    for engine in engines_for(files, "int4", max(harness.THREADS))[:3]:
        logits = [engine.logits(prompt) for prompt in prompts]
        errors[type(engine).__name__] = harness.error_of(logits, expected)
    if errors["Jitnet"] > 1.25 * errors["Onnxruntime"]:
        sys.exit(f"the four-bit logits are too far from the float model's: {errors}")
    listed = ", ".join(f"{name} {error:.3f}" for name, error in errors.items())
    print(f"All {len(ours)} float32 tokens are onnxruntime's. Error of four-bit logits: {listed}.")


def engines_for(files: dict[str, Path], kind: str, threads: int) -> list:
    engines = [decoders.Jitnet(files[kind], threads), decoders.Onnxruntime(files[kind], threads)]
    others = (decoders.LlamaCpp, decoders.LlamaCppFlash) if "gguf" in files else ()
    return engines + [engine(files["gguf"], threads) for engine in others if kind == "int4"]


def bytes_read(path: Path, context: int) -> int:
    """For one token: the weights that are not only looked up, and the filled part of the cache."""
    model = jn.load(path)
    names = {name for x in model.nodes if x.op_type not in LOOKUPS for name in x.inputs}
    weights = sum(model.constant(name).nbytes for name in names & model.graph.constants.keys())
    layers = [x for x in model.nodes if x.op_type == "GroupQueryAttention"]
    features = 2 * model.constant(layers[0].inputs[7]).shape[1]  # the rotation has half as many
    return weights + sum(2 * 4 * x.attributes["kv_num_heads"] * features for x in layers) * context


def bandwidth(rounds: int) -> float:
    """The bytes per second of summing a gigabyte, on the present number of threads."""
    x = jn.ones((1 << 10, 1 << 18))
    return x.nbytes / harness.race(lambda: x.sum(1), rounds=rounds)[0]


def speeds(engines: list, context: int, tokens: int, rounds: int) -> list[tuple[float, float]]:
    """Each engine's tokens per second in the prompt and after it. The engines take turns."""
    prompt, samples = decoders.prompt_of(context), [[] for _ in engines]
    for _ in range(rounds + 1):
        for engine, own in zip(engines, samples, strict=True):
            time.sleep(harness.PAUSE)
            step = engine.tokens(prompt).__next__
            own.append((context / harness.seconds(step), 1 / harness.seconds(step, tokens)))
    return [tuple(map(statistics.median, zip(*own[1:], strict=True))) for own in samples]


def compared(ours: float, peer: float, *others: float) -> list:
    """jitnet's figure, and then onnxruntime's and llama.cpp's best, each with the ratio."""
    return [ours, peer, ours / peer, *([max(others), ours / max(others)] if others else "--")]


def measure_speeds(files: dict[str, Path], kinds: list[str], tokens: int, rounds: int) -> None:
    peers = "jitnet", "onnxruntime", "speed", "llama.cpp", "speed"
    table = harness.Table(
        f"Tokens per second, over the {tokens} after a prompt",
        *("weights", "threads", "context", *peers, "GB/s", "share of bandwidth"),
    )
    prompts = []
    for kind in kinds:
        for threads in harness.THREADS:
            engines, most = engines_for(files, kind, threads), bandwidth(rounds)
            for context in CONTEXTS:
                reading, decoding = zip(*speeds(engines, context, tokens, rounds), strict=True)
                rate = decoding[0] * bytes_read(files[kind], context + tokens // 2)
                case = kind, threads, context
                table.row(*case, *compared(*decoding), rate / 1e9, f"{rate / most:.0%}")
                prompts.append((*case, *compared(*reading)))
    table = harness.Table(
        "Tokens per second in the prompt", "weights", "threads", "context", *peers
    )
    for row in prompts:
        table.row(*row)


def measure_peaks(files: dict[str, Path], kinds: list[str]) -> None:
    table = harness.Table(
        "Peak resident MB of a warm process",
        *("weights", "context", "jitnet", "onnxruntime", "share", "llama.cpp", "share"),
    )
    for kind in kinds:
        runs = [("Jitnet", files[kind]), ("Onnxruntime", files[kind])]
        runs += [("LlamaCpp", files["gguf"])] if kind == "int4" and "gguf" in files else []
        harness.in_process(decoders.__name__, *runs[0], 1, CONTEXTS[0])  # fills the kernel cache
        for context in CONTEXTS:
            reports = (harness.in_process(decoders.__name__, *x, 1, context)[1] for x in runs)
            table.row(kind, context, *compared(*(report["peak"] for report in reports)))


def main() -> None:
    parser = harness.parser(__doc__)
    add = parser.add_argument
    add("--repository", default="HuggingFaceTB/SmolLM2-135M", help="a Llama on Hugging Face")
    add("--folder", type=Path, help="where its files are built (default: under --models)")
    add("--kind", choices=KINDS, help="measure only these weights")
    add("--only", choices=["check", "time", "peak"], help="run one of the parts")
    add("--tokens", type=harness.positive, default=32, help="tokens to time after each prompt")
    args = parser.parse_args()
    folder = (args.folder or args.models / args.repository.split("/")[-1].lower()).absolute()
    kinds, has_llama = [args.kind] if args.kind else list(KINDS), bool(find_spec("llama_cpp"))
    needed = [*(KINDS if args.only in (None, "check") else kinds), *["gguf"] * has_llama]
    files = {kind: language_models.built(args.repository, folder, kind) for kind in needed}
    if args.only in (None, "check"):
        check(files)
    if args.only in (None, "time"):
        measure_speeds(files, kinds, args.tokens, args.rounds)
    if args.only in (None, "peak"):
        measure_peaks(files, kinds)
    harness.print_hardware("onnxruntime", *["llama_cpp_python"] * has_llama)


if __name__ == "__main__":
    main()
