"""RapidOCR on six images of five sizes, in a new process, with an empty and a full kernel cache."""

import statistics

from bench.libraries import comparison, ocr_once
from bench.support import harness

THREADS = max(harness.THREADS)
_MODELS = list(ocr_once.MODELS.values())
_ROWS = ["total", "imports", "loading", *_MODELS, *(f"steady {x}" for x in ("total", *_MODELS))]


def main():
    parser = harness.parser(__doc__)
    parser.set_defaults(rounds=3)
    rounds = parser.parse_args().rounds
    peers, warm = [], []
    with harness.empty_cache():
        first, cold = comparison.run(ocr_once.__name__, "jitnet", THREADS)
        for _ in range(rounds):
            expected, report = comparison.run(ocr_once.__name__, "onnxruntime", THREADS)
            peers.append(report)
            actual, report = comparison.run(ocr_once.__name__, "jitnet", THREADS)
            warm.append(report)
            for results in first, actual:
                comparison.largest_error("RapidOCR", results, expected)
    title = f"RapidOCR, seconds for six images on {harness.thread_count(THREADS)}"
    table = harness.Table(title, "", "jitnet, cold", "jitnet, warm", "onnxruntime")
    for row in _ROWS:
        table.row(row, *(statistics.median(x[row] for x in runs) for runs in ([cold], warm, peers)))
    for count in "traces", "compiles":
        table.row(f"number of {count}", cold[count], warm[-1][count], "")
    harness.print_hardware("onnxruntime", "rapidocr")


if __name__ == "__main__":
    main()
