"""`jitnet inspect`: summarize a model, even one that cannot be run."""

from __future__ import annotations

import argparse
from collections import Counter
from typing import Any

from jitnet.cli import reports
from jitnet.errors import UnsupportedError
from jitnet.graph.execution.complex_lowering import complex_names
from jitnet.graph.io.importer import read_graph
from jitnet.graph.io.proto import ParsedModel
from jitnet.graph.ir.graph import OnnxGraph
from jitnet.graph.ir.interface import TensorInfo
from jitnet.graph.ops.resolver import Converters

_TENSORS = {"name": ("name", ""), "type": ("type", "")}
_TABLES = {
    "inputs": _TENSORS | {"name": ("input", "")},
    "outputs": _TENSORS | {"name": ("output", "")},
    "operators": {"name": ("operator", ""), "nodes": ("nodes", ",d")},
    "parameters": {
        "dtype": ("parameters", ""),
        "tensors": ("tensors", ",d"),
        "elements": ("elements", ",d"),
        "bytes": ("bytes", ",d"),
    },
}


def execute(options: argparse.Namespace) -> None:
    """List the model's inputs, outputs, operators and constants, and what is unsupported."""
    parsed, converters = ParsedModel(options.model, outline=True), Converters({})
    graph, proto = read_graph(parsed, converters), parsed.proto
    kinds = Counter(node.kind for inner in graph.all_graphs() for node in inner.nodes)
    report: dict[str, Any] = {
        "producer": f"{proto.producer_name} {proto.producer_version}".strip(),
        "opsets": {entry.domain or "ai.onnx": entry.version for entry in proto.opset_import},
        "inputs": list(map(_tensor, graph.inputs)),
        "outputs": list(map(_tensor, graph.outputs)),
        "operators": [{"name": kind, "nodes": count} for kind, count in kinds.most_common()],
        "parameters": _parameters(graph),
        "unsupported": _unsupported(graph, converters),
    }
    (reports.print_json if options.json else _print)(report)


def _print(report: reports.Row) -> None:
    opsets = ", ".join(f"{domain} {version}" for domain, version in report["opsets"].items())
    producer = f"; written by {report['producer']}" if report["producer"] else ""
    print(reports.printable(f"Opsets: {opsets}{producer}"), end="\n\n")
    for name, columns in _TABLES.items():
        if report[name]:
            print(reports.table(report[name], columns), end="\n\n")
    heading = "Unsupported:" if report["unsupported"] else "All of it is supported."
    print(heading, *map(reports.printable, report["unsupported"]), sep="\n  ")


def _tensor(info: TensorInfo) -> dict[str, Any]:
    dtype = None if info.dtype is None else "string" if info.dtype.hasobject else info.dtype.name
    sizes = ", ".join("?" if size is None else str(size) for size in info.shape or ())
    kind = "optional " * info.optional + "sequence of " * info.sequence
    spelled = f"{kind}{dtype or '?'}" + ("" if info.shape is None else f"[{sizes}]")
    return vars(info) | {"dtype": dtype, "type": spelled}


def _parameters(graph: OnnxGraph) -> list[dict[str, Any]]:
    """Totals of the constants by dtype, largest first."""
    arrays = {id(x): x for inner in graph.all_graphs() for x in inner.constants.values()}
    totals: dict[str, Counter[str]] = {}
    for array in arrays.values():
        dtype = "string" if array.dtype.hasobject else array.dtype.name
        total = totals.setdefault(dtype, Counter())
        total.update(tensors=1, elements=array.size, bytes=array.nbytes)
    ranked = sorted(totals, key=lambda dtype: -totals[dtype]["bytes"])
    return [{"dtype": dtype, **totals[dtype]} for dtype in ranked]


def _unsupported(graph: OnnxGraph, converters: Converters) -> list[str]:
    """The reasons why `load` would refuse the graph, split out of its error message."""
    try:
        converters.check(graph)
        complex_names(graph)
    except UnsupportedError as error:
        return str(error).split("\n  ")[1:] or [str(error)]
    return []
