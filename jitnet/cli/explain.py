"""`jitnet explain`: print each stage from a model's nodes to the assembly of its kernels."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Sequence
from typing import Any

from jitnet.cli import files, graphviz, models, reports
from jitnet.cli.options import STAGES
from jitnet.eager.jit.explain import KernelInfo, explain
from jitnet.errors import ArgumentError
from jitnet.graph import Node

_TEXTS = ("formula", "source", "assembly")
_TABLES = {
    "nodes": {
        "name": ("node", ""),
        "type": ("type", ""),
        "inputs": ("inputs", ""),
        "outputs": ("outputs", ""),
    },
    "kernels": {
        "kernel": ("#", "d"),
        "schedule": ("schedule", ""),
        "ops": ("ops", ""),
        "writes": ("writes", ""),
        "operations": ("operations", ",d"),
        "bytes": ("bytes", ",d"),
        "reason": ("stored because", ""),
        "nodes": ("nodes", ""),
    },
}


def execute(options: argparse.Namespace) -> None:
    """Print the requested stages; by default, all that the device has."""
    model = models.loaded(options, options.graphviz)
    with models.fed(model, options) as feeds:
        kernels = explain(model, feeds, arch=options.arch)
    chosen, nodes = dict(enumerate(kernels)), model.nodes
    if options.kernel is not None:
        if options.kernel not in chosen:
            raise ArgumentError(f"no kernel {options.kernel}: there are {len(kernels)}, from 0 on")
        chosen = {options.kernel: kernels[options.kernel]}
        nodes = [node for node in nodes if node.label in kernels[options.kernel].nodes]
    if options.graphviz:
        with files.created(options.graphviz) as file:
            file.write(graphviz.to_dot(kernels).encode())
    is_interpreted = model.device == "reference" and not options.arch
    stages = options.stage or (STAGES[:-2] if is_interpreted else STAGES)
    report = {"nodes": list(map(_node, nodes))} if "nodes" in stages else {}
    report["kernels"] = _kernels(chosen, [stage for stage in _TEXTS if stage in stages])
    if options.json:
        reports.print_json(report)
    else:
        _print(report, stages)


def _node(node: Node) -> dict[str, Any]:
    return {"name": node.label, "type": node.kind, "inputs": node.inputs, "outputs": node.outputs}


def _kernels(kernels: dict[int, KernelInfo], texts: Sequence[str]) -> list[dict[str, Any]]:
    """A row for each kernel. Launches with equal keys share their `texts`, generated once."""
    rows, firsts = [], dict[str, dict[str, Any]]()
    for number, kernel in kernels.items():
        first = firsts.get(kernel.key)
        row = {
            "kernel": number,
            "key": kernel.key,
            "same_as": first and first["kernel"],
            "schedule": kernel.schedule,
            "ops": kernel.key.partition("|")[0],
            "reads": [buffer.form for buffer in kernel.reads],
            "writes": [buffer.form for buffer in kernel.writes],
            "operations": kernel.operations,
            "bytes": kernel.bytes,
            "reason": kernel.reason,
            "nodes": kernel.nodes,
            **{text: first[text] if first else getattr(kernel, text) for text in texts},
        }
        if not kernel.key.endswith("|"):  # with no digest, equal keys prove nothing
            firsts.setdefault(kernel.key, row)
        rows.append(row)
    return rows


def _print(report: reports.Row, stages: Collection[str]) -> None:
    for stage, columns in _TABLES.items():
        if stage in stages:
            print(f"== {stage}\n\n{reports.table(report[stage], columns)}\n")
    for row in report["kernels"]:
        for stage in (stage for stage in _TEXTS if stage in stages):
            text = row[stage] if row["same_as"] is None else f"As in kernel {row['same_as']}."
            print(f"== {stage} of kernel {row['kernel']}: {row['key']}\n\n{text.rstrip()}\n")
