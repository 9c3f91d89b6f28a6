"""`jitnet run`: run a model once."""

from __future__ import annotations

import argparse

from jitnet.cli import archives, checking, inputs, models, reports
from jitnet.eager.ops.rng import seed
from jitnet.errors import ArgumentError


def execute(options: argparse.Namespace) -> bool:
    """Run the model, save and check its outputs if asked, and list them."""
    if options.tolerance and not options.check:
        raise ArgumentError("--tolerance is for --check, which was not given")
    model = models.loaded(options, options.output)
    with models.fed(model, options) as feeds:
        if options.check:
            seed(inputs.SEED)
        results = model.run(feeds)
    if options.output:
        archives.write(options.output, archives.flattened(results))
    verdict = checking.check(model, feeds, results, options) if options.check else None
    if options.json:
        outputs = [{"name": name, **reports.outline(x)} for name, x in results.items()]
        check = {"check": verdict._asdict()} if verdict else {}
        reports.print_json({"outputs": outputs, **check})
    else:
        lines = [reports.described(*pair) for pair in results.items()]
        print(*lines, *([verdict] if verdict else []), sep="\n")
    return verdict is not None and not verdict.passed
