"""A process that reads the six pages: python -m bench.libraries.ocr_once ENGINE THREADS OUT.npz

It reads them three times, so that the report can tell first calls from steady ones.
"""

import collections
import dataclasses
import json
import sys
import time
from pathlib import Path

import numpy as np

from bench.libraries import inputs, jobs

MODELS = {"_det": "detector", "_cls": "classifier", "_rec": "recognizer"}
"""By a part of the file's name."""


def timed(method, label, totals):
    """`method` of a session, with its seconds added to `totals[label(session)]`."""

    def call(session, *arguments, **keywords):
        start = time.perf_counter()
        result = method(session, *arguments, **keywords)
        totals[label(session)] += time.perf_counter() - start
        return result

    return call


def model_of(session):
    return next(name for part, name in MODELS.items() if part in Path(session._model_path).name)


def main():
    engine, threads, destination = sys.argv[1:]
    pages, start = list(inputs.pages()), time.perf_counter()
    jobs.select(engine)
    from onnxruntime import InferenceSession
    from rapidocr import RapidOCR

    report, totals = {"imports": time.perf_counter() - start}, collections.Counter()
    InferenceSession.__init__ = timed(InferenceSession.__init__, lambda _: "loading", totals)
    InferenceSession.run = timed(InferenceSession.run, model_of, totals)
    reader = RapidOCR(params={"EngineConfig.onnxruntime.intra_op_num_threads": int(threads)})
    np.savez(destination, **jobs.read_pages(reader, pages))
    report |= {"total": time.perf_counter() - start, **totals}
    counts = dataclasses.asdict(sys.modules["jitnet"].stats()) if engine == "jitnet" else {}
    jobs.read_pages(reader, pages)
    start = time.perf_counter()
    totals.clear()
    jobs.read_pages(reader, pages)
    report |= {f"steady {name}": seconds for name, seconds in totals.items()}
    jobs.check_engine(engine)
    print(json.dumps(report | counts | {"steady total": time.perf_counter() - start}))


if __name__ == "__main__":
    main()
