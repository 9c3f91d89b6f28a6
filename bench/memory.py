"""Memory: the peak beside onnxruntime's, the drift over many runs, and the size of the arena."""

from pathlib import Path

import jitnet as jn
from bench import models, serving
from bench.support import harness, processes
from jitnet.compiler.symbolic.shape_env import ShapeEnv
from jitnet.eager.jit.explain import plans_of

PEAK_MODELS = ("resnet50", "distilgpt2")
LIGHT_MODEL = "bilstm_tagger"  # which gets fifty times the runs


def measure_peaks(paths: dict[str, Path], rounds: int) -> None:
    table = harness.Table(
        "Peak resident memory of a warm process",
        *("model", "jitnet MB", "onnxruntime MB", "share of onnxruntime's"),
    )
    for name in PEAK_MODELS:
        own, peer = processes.warm_medians(paths[name], "peak", rounds)
        table.row(name, own, peer, own / peer)


def measure_drift(paths: dict[str, Path], base: int) -> None:
    table = harness.Table(
        "Resident memory over many runs with changing shapes",
        *("model", "runs", "shapes", "compiles", "MB after a tenth", "after half", "at the end"),
    )
    for name in serving.RANGES:
        runs = 50 * base if name == LIGHT_MODEL else base
        harness.in_process("bench.serving", paths[name], min(runs, 20))  # fills the kernel cache
        _, report = harness.in_process("bench.serving", paths[name], runs)
        first, half, last = (report["resident"][tenth - 1] for tenth in (1, 5, 10))
        table.row(name, f"{runs:,}", report["shapes"], report["compiles"], first, half, last)


def arena_of(model: jn.Model, inputs: harness.Arrays) -> tuple[int, int]:
    """The bytes of a new model's arena, and the most that are alive in it at once."""
    plans, sizes = plans_of(model, **inputs), ShapeEnv([])  # a first plan has no symbolic sizes
    arena = max(plan.assign_buffers(sizes).arena for plan in plans)
    return arena, max(plan.largest_live_set(sizes) for plan in plans)


def measure_arenas(paths: dict[str, Path]) -> None:
    table = harness.Table(
        "The arena, and the most bytes that are alive at once",
        *("model", "arena MB", "largest live set MB", "ratio"),
    )
    for name in models.FLOAT_MODELS:
        model, inputs = jn.load(paths[name]), harness.inputs_of(paths[name])
        harness.checked_error(name, model.run(inputs), processes.expected_outputs(paths[name]))
        arena, live = arena_of(model, inputs)
        table.row(name, arena / 1e6, live / 1e6, arena / live)
        model.release()


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--runs", type=harness.positive, default=2000, help="runs for the drift")
    parser.add_argument("--only", choices=["peak", "drift", "arena"], help="run one of the parts")
    args = parser.parse_args()
    paths = harness.built(args.models, models.FLOAT_MODELS)
    if args.only in (None, "peak"):
        measure_peaks(paths, args.rounds)
    if args.only in (None, "arena"):
        measure_arenas(paths)
    if args.only in (None, "drift"):
        measure_drift(paths, args.runs)
    harness.print_hardware("onnxruntime")


if __name__ == "__main__":
    main()
