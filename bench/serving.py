"""A process that serves changing shapes: python -m bench.serving MODEL RUNS

It prints its resident megabytes after each tenth of the runs.
"""

import json
import sys
from pathlib import Path

import numpy as np

import jitnet as jn
from bench.once import megabytes

# The least and the greatest size of each dynamic axis.
RANGES = {
    "resnet50": ((1, 2),),
    "distilgpt2": ((1, 3), (2, 32)),
    "minilm": ((1, 4), (2, 96)),
    "bilstm_tagger": ((1, 8), (2, 128)),
}


def resized(inputs, sizes):
    """The inputs, repeated or cut to new leading sizes."""
    return {name: np.resize(x, (*sizes, *x.shape[len(sizes) :])) for name, x in inputs.items()}


def main():
    path, runs = Path(sys.argv[1]), int(sys.argv[2])
    model, inputs = jn.load(path), dict(np.load(path.with_name("inputs.npz")))
    least, greatest = zip(*RANGES[path.parent.name], strict=True)
    for sizes in (least, greatest, least):
        model.run(resized(inputs, sizes))
    draws = np.random.default_rng(0).integers(least, greatest, (runs, len(least)), endpoint=True)
    resident = []
    for tenth in np.array_split(draws, 10):
        for sizes in tenth:
            model.run(resized(inputs, sizes))
        resident.append(megabytes("VmRSS"))
    shapes = len(np.unique(draws, axis=0))
    print(json.dumps({"resident": resident, "shapes": shapes, "compiles": jn.stats().compiles}))


if __name__ == "__main__":
    main()
