"""The wait for a first result: cold beside torch.compile, and warm beside onnxruntime."""

import compileall
import statistics
from pathlib import Path

from bench import models
from bench.support import harness, processes

COLD_MODELS = ("minilm", "resnet50")


def time_cold(paths: dict[str, Path]) -> None:
    table = harness.Table(
        "Empty caches: jitnet's import, load and first run, and torch.compile's first call alone",
        *("model", "kernels", "jitnet s", "torch.compile s", "share of torch.compile's time"),
    )
    for name, path in paths.items():
        expected = processes.expected_outputs(path)
        with harness.empty_cache() as folder:
            ours = processes.once("jitnet", path, expected)
            # Inductor keeps its precompiled headers in the temporary folder, whatever it is told.
            caches = {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor", "TMPDIR": folder}
            peer = processes.once("torch", path, expected, **caches)["seconds"]
        table.row(name, ours["compiles"], ours["seconds"], peer, ours["seconds"] / peer)


def time_warm(paths: dict[str, Path], rounds: int) -> None:
    table = harness.Table(
        "A full cache: the whole process, from start to exit",
        *("model", "jitnet s", "onnxruntime s", "time over onnxruntime's"),
    )
    shares = []
    for name, path in paths.items():
        bound = models.bound_of(path, harness.inputs_of(path))
        own, peer = processes.warm_medians(path, "process", rounds, bound=bound)
        shares.append(own / peer)
        table.row(name, own, peer, own / peer)
    print(f"\nGeometric mean {statistics.geometric_mean(shares):.2f}, worst {max(shares):.2f}.")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--only", choices=["cold", "warm"], help="run one of the two parts")
    args = parser.parse_args()
    compileall.compile_dir(harness.ROOT / "jitnet", quiet=2)  # as pip has done for the peers
    paths = harness.built(args.models, models.MODELS)
    if args.only != "warm":
        time_cold({name: paths[name] for name in COLD_MODELS})
    if args.only != "cold":
        time_warm(paths, args.rounds)
    print(f"\nEvery engine has {harness.thread_count(processes.THREADS)}.")
    harness.print_hardware("onnxruntime", "torch")


if __name__ == "__main__":
    main()
