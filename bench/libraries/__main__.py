"""Checks that libraries give the same results after `jitnet.ort.install()` as on onnxruntime."""

import sys

from bench.libraries import comparison, jobs
from bench.support import harness


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("libraries", nargs="*", help=f"some of {', '.join(jobs.JOBS)}")
    options = parser.parse_args()
    if unknown := set(options.libraries) - set(jobs.JOBS):
        parser.error(f"there is no library {unknown.pop()!r}")
    (folder := options.models.absolute() / "libraries").mkdir(parents=True, exist_ok=True)
    table, failures = harness.Table("Libraries", "library", "results", "largest relative error"), []
    for library in options.libraries or jobs.JOBS:
        try:  # onnxruntime goes first, since it also makes the inputs
            expected, _ = comparison.run(jobs.__name__, "onnxruntime", library, folder)
            actual, _ = comparison.run(jobs.__name__, "jitnet", library, folder)
            error = comparison.largest_error(library, actual, expected)
            table.row(library, len(expected), f"{error:.1e}")
        except SystemExit as failure:
            table.row(library, "failed", "")
            failures.append(str(failure))
    sys.exit("\n\n".join(failures) or None)


if __name__ == "__main__":
    main()
