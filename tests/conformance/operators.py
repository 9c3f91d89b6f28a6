"""Writes docs/operators.md from the table of converters, or checks that it is current."""

import argparse
import collections
import difflib
import itertools
import sys
from pathlib import Path

import onnx

from jitnet.graph.ir.graph import OnnxNode
from jitnet.graph.ops import registry, scan_steps
from jitnet.graph.ops.resolver import OLDEST_OPSET, Converters

from . import samples, slopes
from .cases import node_cases

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
RELEASE = onnx.__version__.rpartition(".")[0]
HEADER = f"""\
# Operators

The node types that `jn.load` takes, as of onnx {RELEASE}. This page is written by
`python -m tests.conformance.operators`. [Reliability](reliability.md#conformance) says how they are
tested, and [Running models](models.md#notes-on-nodes) has notes on some of them.

- **opsets** are the first at which the node is supported, and those that changed it. All between
  and after are supported too. An asterisk marks a node that runs by its body in the standard.
- **gradient** names the inputs whose derived gradient is other than zero and agrees with finite
  differences, on onnx's cases or on a small example. With "none", the inputs or the results are not
  floats, or the result is a step function. An optional input that no example feeds is not named.
"""


def _schemas():
    found = collections.defaultdict(list)
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda s: s.since_version):
        found[schema.domain, schema.name].append(schema)
    return found


SCHEMAS = _schemas()


def versions(domain, op_type):
    """The node type's schemas that are in force from the oldest supported opset on, by opset."""
    oldest = 1 if domain else OLDEST_OPSET
    return {max(s.since_version, oldest): s for s in SCHEMAS.get((domain, op_type), ())}


def opsets(domain, op_type):
    """The column of opsets, which is empty if the node type is not supported."""
    converters = Converters({})

    def marked(opset, schema):
        node = OnnxNode(op_type, (), (), domain=domain, opset=opset)
        if converters.find(node) or converters.fits(node):  # the second has If, Loop and their kin
            return str(opset)
        return f"{opset}*" * (schema.has_function or schema.has_context_dependent_function)

    own = {converter.since: None for converter in registry.CONVERTERS.get((domain, op_type), ())}
    marks = itertools.starmap(marked, (versions(domain, op_type) or own).items())
    return ", ".join(filter(None, marks))


def node_types():
    """Every domain and type that the standard or the table of converters has."""
    return sorted(kind for kind in {*SCHEMAS, *registry.CONVERTERS} if kind[0] != scan_steps.DOMAIN)


def _examples():
    """Models of one node with their feeds, by node type: our own first, then onnx's newest."""
    found = collections.defaultdict(list)
    cases = sorted(node_cases(), key=lambda case: -case.model.opset_import[0].version)
    fed = (
        (c.model, dict(zip((x.name for x in c.model.graph.input), c.data_sets[0][0], strict=False)))
        for c in cases
        if "_expanded" not in c.name and len(c.model.graph.node) == 1
    )
    for model, feeds in itertools.chain(*samples.SAMPLES, fed):
        node = model.graph.node[-1]
        found[node.domain, node.op_type].append((model, feeds))
    return found


def _input_names(domain, op_type):
    if schemas := SCHEMAS.get((domain, op_type)):
        return [parameter.name for parameter in schemas[-1].inputs]
    parameters = registry.CONVERTERS[domain, op_type][-1].parameters.values()
    return [p.name for p in parameters if p.kind <= p.VAR_POSITIONAL]


def _gradient(domain, op_type, examples):
    if not examples:
        return "not checked"
    try:
        positions = slopes.differentiable_inputs(examples)
    except Exception as error:
        error.add_note(f"while checking the gradient of {op_type}")
        raise
    names = _input_names(domain, op_type)  # the last may stand for any number of inputs
    named = (
        "what its subgraphs read" if k == slopes.CAPTURED else names[min(k, len(names) - 1)]
        for k in positions
    )
    return ", ".join(dict.fromkeys(named)) or "none"


def page():
    examples, sections = _examples(), [HEADER]
    for domain, kinds in itertools.groupby(node_types(), key=lambda kind: kind[0]):
        columns = {op_type: opsets(domain, op_type) for _, op_type in kinds}
        rows = (
            f"| {op_type} | {known} | {_gradient(domain, op_type, examples[domain, op_type])} |\n"
            for op_type, known in columns.items()
            if known
        )
        table = "| node | opsets | gradient |\n|---|---|---|\n" + "".join(rows)
        sections += [f"## {domain or 'ai.onnx'}\n", table]
        if missing := [op_type for op_type, known in columns.items() if not known]:
            sections.append(f"Not supported: {', '.join(missing)}.\n")
    return "\n".join(sections)


def main():
    parser = argparse.ArgumentParser("python -m tests.conformance.operators", description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; fail if it differs")
    if not parser.parse_args().check:
        PAGE.write_text(page())
    elif f"onnx {RELEASE}." not in (written := PAGE.read_text()):
        print(f"{PAGE.name} is for another release than onnx {RELEASE}, and was not checked")
    elif changes := list(difflib.unified_diff(written.splitlines(), page().splitlines(), n=0)):
        sys.exit("\n".join([f"{PAGE.name} is out of date; run {parser.prog}", *changes[2:]]))


if __name__ == "__main__":
    main()
