"""A loaded model, and `load`."""

from __future__ import annotations

import contextvars
import gc
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from jitnet import trees
from jitnet.backends import interruption
from jitnet.compiler.dtypes import FLOAT32, Array
from jitnet.eager.base import TensorBase
from jitnet.errors import ArgumentError, InputError, ModelError
from jitnet.graph.analysis import execution_subgraph
from jitnet.graph.executor import Settings
from jitnet.graph.reading import ModelSource, read_graph
from jitnet.graph.routes import Route
from jitnet.graph.structure import Graph, Node, TensorInfo, listed
from jitnet.graph.support import Converters
from jitnet.lang.tracing import ACTIVE
from jitnet.runtime.bounded import Bounded
from jitnet.runtime.plans import Plan
from jitnet.runtime.registry import backend_of
from jitnet.runtime.usage import USAGE

Shapes: TypeAlias = Mapping[str, Sequence[int]]

_MOST_ROUTES = 32


class Model:
    """An ONNX graph that is ready to run, from any number of threads."""

    def __init__(self, graph: Graph, settings: Settings) -> None:
        self._graph: Graph | None = graph
        self._settings = settings
        self._routes: Bounded[tuple[Any, ...], Route] = Bounded(_MOST_ROUTES)

    @property
    def graph(self) -> Graph:
        """The nodes and constants, for the functions of `jitnet.graph`."""
        if self._graph is None:
            raise ModelError("this model has been released; load it again")
        return self._graph

    @property
    def device(self) -> str:
        """Where it runs."""
        return self._settings.device

    @property
    def inputs(self) -> list[TensorInfo]:
        """What must be fed."""
        return list(self.graph.inputs)

    @property
    def outputs(self) -> list[TensorInfo]:
        """What is fetched, unless others are asked for."""
        return list(self.graph.outputs)

    @property
    def nodes(self) -> list[Node]:
        """All nodes, in the order in which they run. Those that hold a constant are constants."""
        return list(self.graph.nodes)

    def producer(self, tensor: str) -> Node | None:
        """The node that makes a tensor; None for an input or a constant."""
        self.graph.require(tensor)
        return self.graph.producers.get(tensor)

    def consumers(self, tensor: str) -> list[Node]:
        """The nodes that read a tensor."""
        self.graph.require(tensor)
        return list(self.graph.consumers.get(tensor, ()))

    def constant(self, name: str) -> Array:
        """A weight or other constant, read-only."""
        if name not in self.graph.constants:
            raise InputError(f"the model has no constant {name!r}")
        return self.graph.constants[name]

    def _route(self, inputs: Mapping[str, Any], outputs: Iterable[str] | None = None) -> Route:
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise InputError(
                f"inputs are a dict with the keys {listed(self.graph.inputs)}, "
                f"not a {type(inputs).__name__}"
            )
        if outputs is not None:
            outputs = (outputs,) if isinstance(outputs, str) else tuple(outputs)
        routes, key = self._routes, (tuple(inputs), outputs)
        return routes.recall(key) or routes.remember(key, Route(self.graph, *key, self._settings))

    def run(
        self, inputs: Mapping[str, Any], outputs: Iterable[str] | None = None
    ) -> dict[str, Any]:
        """The tensors `outputs` by name. Any tensor can be fed or fetched; only those between run."""
        return self._route(inputs, outputs).run(inputs)

    async def run_async(
        self, inputs: Mapping[str, Any], outputs: Iterable[str] | None = None
    ) -> dict[str, Any]:
        """`run` on another thread. Cancelling it stops the run between two kernels."""
        import asyncio  # slow to import, and whoever awaits this has it already

        context, stop = contextvars.copy_context(), threading.Event()
        context.run(interruption.STOP.set, stop)
        try:
            return await asyncio.to_thread(context.run, self.run, inputs, outputs)
        finally:
            stop.set()

    def _named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        names = [info.name for info in self.graph.inputs]
        if len(args) == 1 and isinstance(args[0], Mapping):
            return {**args[0], **kwargs}
        if len(args) > len(names):
            raise InputError(f"the model takes {len(names)} inputs, {names}, but got {len(args)}")
        if twice := [name for name in names[: len(args)] if name in kwargs]:
            raise InputError(f"the input {twice[0]!r} is given both by position and by name")
        return {**dict(zip(names, args, strict=False)), **kwargs}

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """The outputs for inputs by position or by name: a tensor, or a tuple of them."""
        inputs, trace = self._named(args, kwargs), ACTIVE.get()
        if trace is None:
            results = _tensors(
                list(self.run(inputs).values()), TensorBase.concrete.of_array, self.device
            )
        else:
            results = self._route(inputs).trace(inputs)
            if trace.origin is None:  # under `jit`, and not inside an op
                results = _tensors(results, TensorBase.concrete, trace.device)
        return results[0] if len(results) == 1 else tuple(results)

    __call__ = forward

    def plans(self, /, *args: Any, **kwargs: Any) -> list[Plan]:
        """The plans that these inputs would run, for `explain`."""
        inputs = self._named(args, kwargs)
        return self._route(inputs).plans(inputs)

    def prepare(self, shapes: Shapes | Iterable[Shapes] | None = None) -> None:
        """Compiles ahead for inputs of `shapes`, a dict by name; or for each of a list of dicts.

        An input whose declared shape is fixed may be left out. Two dicts that differ in a dynamic
        axis prepare for all sizes. Where the model's course depends on data, zeros decide it.
        """
        fixed = {info.name: info.shape for info in self.graph.inputs if _is_fixed(info)}
        for given in [shapes or {}] if shapes is None or isinstance(shapes, Mapping) else shapes:
            if not isinstance(given, Mapping):
                raise InputError(f"shapes are a dict by the input's name, not {given!r}")
            pairs = {**fixed, **given}.items()
            inputs = {name: _zeros(self.graph.info(name), shape) for name, shape in pairs}
            self._route(inputs).plans(inputs, compiled=True)

    def prune(self, outputs: Iterable[str], inputs: Iterable[str] | None = None) -> Model:
        """The model from `inputs` to `outputs`, sharing this one's weights.

        Those of this model's inputs that are still needed are kept.
        """
        graph = self.graph
        part = execution_subgraph(graph, inputs or (), outputs)
        missing = set(part.missing_inputs)
        kept = [info.name for info in graph.inputs if info.name in missing]
        fed = tuple(map(graph.info, (*part.inputs, *kept)))
        fetched = tuple(graph.declared.get(name, TensorInfo(name)) for name in part.outputs)
        read = {name for node in part.nodes for name in node.reads}.union(part.outputs)
        read.difference_update(part.inputs)
        constants = {name: array for name, array in graph.constants.items() if name in read}
        given = frozenset(part.inputs)
        nodes = tuple(_without_outputs(node, given) for node in part.nodes)
        return Model(Graph(nodes, fed, fetched, constants, graph.declared), self._settings)

    def to(self, device: str) -> Model:
        """Moves the model to `device`, and returns it."""
        backend_of(device)
        self._settings, self._routes = replace(self._settings, device=device), Bounded(_MOST_ROUTES)
        return self

    def release(self) -> None:
        """Frees the weights and the plans. The model cannot be used afterwards."""
        self._graph, self._routes = None, Bounded(_MOST_ROUTES)
        gc.collect()  # a plan's graph of nodes has cycles

    def __repr__(self) -> str:
        if self._graph is None:
            return "<released jitnet model>"
        sides = (", ".join(info.name for info in side) for side in (self.inputs, self.outputs))
        return f"<jitnet model on {self.device}: {' -> '.join(sides)}>"


def _tensors(results: list[Any], tensor: Callable[[Any, str], Any], device: str) -> Any:
    return trees.map_leaves(lambda x: None if x is None else tensor(x, device), results)


def _is_fixed(info: TensorInfo) -> bool:
    if info.shape is None or info.sequence:
        return False
    return all(isinstance(size, int) for size in info.shape)


def _zeros(info: TensorInfo, shape: Any) -> Any:
    """A stand-in for an input. That of a sequence is given by a list of shapes."""
    try:
        if info.sequence:
            return [np.zeros(item, info.dtype or FLOAT32) for item in shape]
        return np.zeros(shape, info.dtype or FLOAT32)
    except (TypeError, ValueError):
        raise InputError(f"{shape!r} is no shape for the input {info.name!r}") from None


def _without_outputs(node: Node, names: frozenset[str]) -> Node:
    """`node`, no longer making those of `names` that are now fed."""
    if names.isdisjoint(node.outputs):
        return node
    return replace(node, outputs=tuple("" if name in names else name for name in node.outputs))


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

    `optimize=False` runs it node by node, unfused. `keep_on_cpu` names nodes or constants that
    stay on the host. `ops` maps "domain::Name" to the op for a custom node.
    """
    if mode != "inference":
        raise ArgumentError(f"mode must be 'inference', not {mode!r}")
    if precision != 32:
        raise ArgumentError(f"precision must be 32, not {precision!r}")
    backend_of(device)  # refuses an unknown device before a large file is read
    converters = Converters(ops or {})
    graph = read_graph(source, converters)
    converters.check(graph)
    pinned = frozenset([keep_on_cpu] if isinstance(keep_on_cpu, str) else keep_on_cpu)
    if pinned and (unknown := sorted(pinned - graph.labels)):
        raise InputError(
            f"keep_on_cpu names {unknown}, which are no nodes or constants of the model"
        )
    for array in (array for inner in graph.all_graphs() for array in inner.constants.values()):
        USAGE.add(array.nbytes)
        weakref.finalize(array, USAGE.remove, array.nbytes).atexit = False
    return Model(graph, Settings(device, converters, optimize, pinned))
