"""A whole process that runs one model once: python -m bench.once ENGINE MODEL THREADS OUT.npz

Its time and memory are what is measured, so it imports nothing but the one engine.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np

TORCH_MODELS = {
    "minilm": ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", "last_hidden_state"),
    "resnet50": ("AutoModelForImageClassification", "microsoft/resnet-50", "logits"),
}


def run_jitnet(path, inputs, threads):
    """The clock covers the import and the load as well."""
    start = time.perf_counter()
    import jitnet as jn

    load = jn.load  # which imports the ONNX layer
    report = {"imports": megabytes("VmRSS")}
    jn.set_threads(threads)
    outputs = load(path).run(inputs)
    report["seconds"] = time.perf_counter() - start
    return outputs, report | {"compiles": jn.stats().compiles}


def run_onnxruntime(path, inputs, threads):
    import onnxruntime

    report = {"imports": megabytes("VmRSS")}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True)), report


def run_torch(path, inputs, threads):
    """The clock covers only the first call of the compiled module."""
    import torch
    import transformers

    torch.set_num_threads(threads)
    kind, repository, output = TORCH_MODELS[path.parent.name]
    module = torch.compile(getattr(transformers, kind).from_pretrained(repository).eval())
    tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
    start = time.perf_counter()
    with torch.no_grad():
        result = module(**tensors)[output]
    return {output: result.numpy()}, {"seconds": time.perf_counter() - start}


ENGINES = {"jitnet": run_jitnet, "onnxruntime": run_onnxruntime, "torch": run_torch}


def megabytes(field):
    """This process's "VmRSS" or its peak, "VmHWM". `getrusage` would count the parent's too."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 / 1e6 for line in lines if line.startswith(field))


def main():
    engine, model, threads, destination = sys.argv[1:]
    inputs = dict(np.load(Path(model).with_name("inputs.npz")))
    outputs, report = ENGINES[engine](Path(model), inputs, int(threads))
    np.savez(destination, **outputs)
    report["peak"] = megabytes("VmHWM")
    if "imports" in report:
        report["above imports"] = report["peak"] - report["imports"]
    print(json.dumps(report))


if __name__ == "__main__":
    main()
