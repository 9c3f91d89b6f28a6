"""From a file to a model."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jitnet.compiler.passes.mixed_precision import as_precision
from jitnet.errors import ArgumentError, InputError
from jitnet.graph.execution.complex_lowering import complex_names
from jitnet.graph.execution.executor import Settings
from jitnet.graph.io.importer import read_graph
from jitnet.graph.io.proto import ModelSource, ParsedModel
from jitnet.graph.model import Model
from jitnet.graph.ops.resolver import Converters
from jitnet.graph.training.named_copies import separate_merged
from jitnet.graph.training.parameters import ParameterStore
from jitnet.graph.training.untying import untie
from jitnet.runtime.devices import backend_of, canonical_device
from jitnet.runtime.memory_stats import USAGE


def load(
    source: ModelSource,
    device: str = "cpu",
    mode: str = "inference",
    precision: int | str = 32,
    *,
    optimize: bool = True,
    keep_on_cpu: Iterable[str] = (),
    ops: Mapping[str, Callable[..., Any]] | None = None,
) -> Model:
    """Loads an ONNX model from a path, from bytes or from a ModelProto.

    `mode="train"` makes its weights Variables. `precision` is as in `jit`.
    `optimize=False` runs it node by node, unfused.
    `keep_on_cpu` names nodes or constants that stay on the host. `ops` maps "domain::Name" to the
    op for a custom node.
    """
    if mode not in ("inference", "train"):
        raise ArgumentError(f"mode must be 'inference' or 'train', not {mode!r}")
    lowered, device = as_precision(precision), canonical_device(device)
    backend_of(device)  # refuses an unknown device before a large file is read
    converters = Converters(ops or {})
    document, trains = ParsedModel(source), mode == "train"
    if trains:
        separate_merged(document)
    graph = read_graph(document, converters)
    converters.check(graph)
    if untied := untie(document, graph) if trains else []:
        graph = read_graph(document, converters)
    complex_names(graph)  # refuses a node that cannot take its complex input
    pinned = frozenset([keep_on_cpu] if isinstance(keep_on_cpu, str) else keep_on_cpu)
    if pinned and (unknown := sorted(pinned - graph.labels)):
        raise InputError(
            f"keep_on_cpu names {unknown}, which are no nodes or constants of the model"
        )
    for array in (array for inner in graph.all_graphs() for array in inner.constants.values()):
        USAGE.add(array.nbytes)
        weakref.finalize(array, USAGE.remove, array.nbytes).atexit = False
    settings = Settings(device, converters, optimize, pinned, lowered)
    return Model(graph, settings, ParameterStore(document, graph, device, trains, untied))
