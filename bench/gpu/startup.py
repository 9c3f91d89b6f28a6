"""The wait for a first result on a GPU, beside torch.compile, each in a new process."""

import argparse
import json

import torch

from bench.gpu import models, networks, timing
from bench.support import harness


@torch.no_grad()
def first_call(engine: str, name: str, path) -> float:
    """The clock starts with the imports done and the GPU open."""
    expected, calls = models.contenders(name, path, batch=1)
    seconds = timing.seconds(calls[engine])
    timing.checked_error(name, calls[engine](), expected, 1e-2)
    return seconds


def in_new_process(engine: str, name: str, options) -> float:
    """`first_call`, with every cache empty."""
    with harness.empty_cache() as folder:
        caches = dict.fromkeys(["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"], folder)
        arguments = "--models", options.models, "--once", engine, name
        return harness.in_process("bench.gpu.startup", *arguments, **caches)[1]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--once", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.once:
        engine, name = options.once
        print(json.dumps(first_call(engine, name, networks.exported(name, options.models))))
        return
    timing.print_hardware()
    table = harness.Table("Empty caches", "model", "jitnet s", "torch.compile s", "share")
    for name in networks.NETWORKS:
        networks.exported(name, options.models)
        ours, theirs = (in_new_process(engine, name, options) for engine in ("jitnet", "compiled"))
        table.row(name, ours, theirs, ours / theirs)


if __name__ == "__main__":
    main()
