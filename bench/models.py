"""Real ONNX models beside onnxruntime and OpenVINO."""

import statistics
import sys
from functools import partial
from pathlib import Path

import jitnet as jn
from bench.support import charts, harness

FLOAT_MODELS = (
    *("resnet50", "resnet18", "mobilenet_v2", "unet"),
    *("minilm", "dinov2_small", "distilgpt2", "bilstm_tagger"),
)
MODELS = (*FLOAT_MODELS, "minilm_quantized")


def openvino_peer(model: Path, threads: int) -> harness.Run:
    """OpenVINO at its best for one request at a time, and kept to float32."""
    sys.modules.setdefault("openvino.tools.ovc", None)  # the converter sends usage statistics
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    compiled = openvino.Core().compile_model(
        model, "CPU", settings | {"INFERENCE_NUM_THREADS": threads}
    )
    names, request = [x.any_name for x in compiled.outputs], compiled.create_infer_request()

    def run(inputs: harness.Arrays) -> harness.Arrays:
        results = request.infer(inputs, share_inputs=True, share_outputs=True)
        return dict(zip(names, results.values(), strict=True))

    return run


def bound_of(path: Path, inputs: harness.Arrays) -> float:
    """The usual tolerance or, for a quantized model, how far onnxruntime is from the original."""
    name = path.parent.name
    if not name.endswith("_quantized"):
        return harness.TOLERANCE
    [original] = harness.built(path.parents[1], [name.removesuffix("_quantized")]).values()
    return harness.error_of(*(harness.peer(x, 1)(inputs) for x in (path, original)))


def compare(table: harness.Table, path: Path, threads: int, rounds: int) -> tuple[float, float]:
    """Adds a model's row, and returns its speed beside onnxruntime and beside the faster peer."""
    name, model, inputs = path.parent.name, jn.load(path), harness.inputs_of(path)
    engines = model.run, harness.peer(path, threads), openvino_peer(path, threads)
    ours, *theirs = (partial(engine, inputs) for engine in engines)
    expected, bound = theirs[0](), bound_of(path, inputs)
    error = harness.checked_error(name, ours(), expected, bound)
    own, *peers = harness.race(ours, *theirs, rounds=rounds)
    model.release()
    speeds = peers[0] / own, min(peers) / own
    table.row(name, f"{error:.1e}", *(1e3 * seconds for seconds in (own, *peers)), *speeds)
    return speeds


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help="models (default: all)")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the speeds in")
    args = parser.parse_args()
    paths, series = harness.built(args.models, args.names or MODELS), {}
    for threads in harness.THREADS:
        jn.set_threads(threads)
        table = harness.Table(
            f"Models on {harness.thread_count(threads)}",
            *("model", "error", "jitnet ms", "onnxruntime ms", "OpenVINO ms"),
            *("speed beside onnxruntime", "beside the faster"),
        )
        speeds = [compare(table, path, threads, args.rounds) for path in paths.values()]
        means = map(statistics.geometric_mean, zip(*speeds, strict=True))
        table.row("**geometric mean**", *[""] * 4, *means)
        series[harness.thread_count(threads)] = [speed for _, speed in speeds]
    if args.chart:
        charts.draw(args.chart, list(paths), series, "the faster of onnxruntime and OpenVINO")
    harness.print_hardware("onnxruntime", "openvino")


if __name__ == "__main__":
    main()
