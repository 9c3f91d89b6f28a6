"""A loaded model, and `load`."""

from __future__ import annotations

import contextvars
import gc
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jitnet import trees
from jitnet.backends import interruption
from jitnet.compiler.dtypes import FLOAT32, Array
from jitnet.eager.base import TensorBase
from jitnet.errors import ArgumentError, InputError, ModelError
from jitnet.graph import feeds
from jitnet.graph.analysis import execution_subgraph
from jitnet.graph.executor import Executor, Settings, on_device, on_host
from jitnet.graph.reading import ModelSource, read_graph
from jitnet.graph.structure import Graph, Node, TensorInfo
from jitnet.graph.support import Converters
from jitnet.graph.tracer import Tracer
from jitnet.lang.tracing import ACTIVE
from jitnet.lang.values import Value, as_value
from jitnet.runtime.bounded import Bounded
from jitnet.runtime.plans import Plan
from jitnet.runtime.registry import backend_of
from jitnet.runtime.usage import USAGE


class _Route:
    """The way from one set of feeds to one list of fetches."""

    def __init__(
        self, graph: Graph, fed: tuple[str, ...], fetched: Any, settings: Settings
    ) -> None:
        part = execution_subgraph(graph, fed, fetched)
        optional = {info.name for info in graph.inputs if info.optional}
        if missing := [name for name in part.missing_inputs if name not in optional]:
            raise InputError(
                f"missing input{'s' * (len(missing) > 1)} {', '.join(map(repr, missing))}"
            )
        self.nodes, self.outputs, self.absent = part.nodes, part.outputs, part.missing_inputs
        self.infos = [_info(graph, name) for name in fed]
        self.executor = Executor(graph, fed + self.absent, part.outputs, settings)
        self._accepted: Bounded[tuple[Any, ...], bool] = Bounded(256)

    def arguments(self, values: Iterable[Any]) -> list[Any]:
        """`values`, checked, converted and on the device."""
        backend, arguments, shapes = self.executor.backend, [], []
        for info, value in zip(self.infos, values, strict=True):
            if type(value) is np.ndarray and value.dtype is info.dtype and not info.sequence:
                value = backend.write(value)
            elif isinstance(value, TensorBase) and value.dtype == info.dtype and not info.sequence:
                value = value._on(backend)
            else:
                value = on_device(feeds.converted(info, value), backend)
            arguments.append(value)
            shapes.append(getattr(value, "shape", None))
        if (key := tuple(shapes)) not in self._accepted:
            feeds.check_shapes(
                (i, s) for i, s in zip(self.infos, shapes, strict=True) if s is not None
            )
            self._accepted.remember(key, True)
        return arguments + [None] * len(self.absent) if self.absent else arguments

    def run(self, values: Iterable[Any]) -> list[Any]:
        """The fetches as arrays that share memory with nothing else."""
        arguments = self.arguments(values)
        results = on_host(self.executor.run(arguments), self.executor.backend)
        taken = set(map(id, arguments))
        taken.update(id(item) for value in arguments if type(value) is list for item in value)
        return [_own(result, taken) for result in results]


def _own(value: Any, taken: set[int]) -> Any:
    if type(value) is not np.ndarray:
        return value and [_own(item, taken) for item in value]
    if id(value) in taken or value.base is not None or not value.flags.writeable:
        return value.copy()
    taken.add(id(value))
    return value


def _info(graph: Graph, name: str) -> TensorInfo:
    if name in graph.constants and name not in graph.declared:
        return TensorInfo(name, graph.constants[name].dtype)
    info = graph.declared.get(name, TensorInfo(name))
    # Exporters leave stale shapes on inner tensors, so only a real input's is held against a feed.
    return next((i for i in graph.inputs if i.name == name), replace(info, shape=None))


class Model:
    """An ONNX graph that is ready to run, from any number of threads."""

    def __init__(self, graph: Graph, settings: Settings) -> None:
        backend_of(settings.device)
        self._graph: Graph | None = graph
        self._settings = settings
        self._routes: Bounded[tuple[Any, ...], _Route] = Bounded(32)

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
        execution_subgraph(self.graph, [tensor], [tensor])  # refuses an unknown name
        return self.graph.producers.get(tensor)

    def consumers(self, tensor: str) -> list[Node]:
        """The nodes that read a tensor."""
        self.producer(tensor)
        return [node for node in self.graph.nodes if tensor in node.reads]

    def constant(self, name: str) -> Array:
        """A weight or other constant, read-only."""
        if name not in self.graph.constants:
            raise InputError(f"the model has no constant {name!r}")
        return self.graph.constants[name]

    def _route(self, inputs: Mapping[str, Any], outputs: Iterable[str] | None) -> _Route:
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            names = ", ".join(repr(info.name) for info in self.graph.inputs)
            raise InputError(
                f"inputs are a dict with the keys {names}, not a {type(inputs).__name__}"
            )
        key = (
            tuple(inputs),
            outputs if outputs is None or isinstance(outputs, str) else tuple(outputs),
        )
        route = self._routes.recall(key)
        return route or self._routes.remember(key, _Route(self.graph, *key, self._settings))

    def run(
        self, inputs: Mapping[str, Any], outputs: Iterable[str] | None = None
    ) -> dict[str, Any]:
        """The tensors `outputs` by name. Any tensor can be fed or fetched; only those between run."""
        route = self._route(inputs, outputs)
        return dict(zip(route.outputs, route.run(inputs.values()), strict=True))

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
        inputs = self._named(args, kwargs)
        route, tensor = self._route(inputs, None), TensorBase.concrete
        if (trace := ACTIVE.get()) is None:
            results = trees.map_leaves(
                lambda a: a if a is None else tensor.of_array(a, self.device),
                route.run(inputs.values()),
            )
        else:
            results = self._traced(route, inputs)
            if trace.origin is None:
                results = trees.map_leaves(
                    lambda v: v if v is None else tensor(v, trace.device), results
                )
        return results[0] if len(results) == 1 else tuple(results)

    __call__ = forward

    def _traced(self, route: _Route, inputs: Mapping[str, Any]) -> list[Any]:
        values = trees.map_leaves(lambda x: x if x is None else as_value(x), dict(inputs))
        pairs = zip(route.infos, values.values(), strict=True)
        feeds.check_shapes((info, x.shape) for info, x in pairs if isinstance(x, Value))
        known = {**self.graph.constants, **dict.fromkeys(route.absent), **values}
        tracer = Tracer(self._settings.converters, known)
        for node in route.nodes:
            tracer.add(node)
        return [tracer[name] for name in route.outputs]

    def plans(self, /, *args: Any, **kwargs: Any) -> list[Plan]:
        """The plans that these inputs would run, for `explain`."""
        inputs = self._named(args, kwargs)
        route, plans = self._route(inputs, None), list[Plan]()
        route.executor.run(route.arguments(inputs.values()), plans)
        return plans

    def prepare(self, shapes: Mapping[str, Sequence[int]] | Sequence[Any] | None = None) -> None:
        """Compiles ahead for inputs of `shapes`, a dict by name; or for each of a list of dicts.

        An input whose declared shape is fixed may be left out. Two dicts that differ in a dynamic
        axis prepare for all sizes.
        """
        for one in [shapes or {}] if isinstance(shapes or {}, Mapping) else shapes or ():
            assert isinstance(one, Mapping)
            fixed = {i.name: i.shape for i in self.graph.inputs if _is_fixed(i.shape)}
            inputs = {
                name: np.zeros(shape or (), _info(self.graph, name).dtype or FLOAT32)
                for name, shape in {**fixed, **one}.items()
            }
            route = self._route(inputs, None)
            route.executor.run(route.arguments(inputs.values()), [], compiled=True)

    def prune(self, outputs: Iterable[str], inputs: Iterable[str] | None = None) -> Model:
        """The model from `inputs` to `outputs`, sharing this one's weights.

        Those of this model's inputs that are still needed are kept.
        """
        graph = self.graph
        part = execution_subgraph(graph, inputs or (), outputs)
        kept = [info.name for info in graph.inputs if info.name in part.missing_inputs]
        fed = tuple(_info(graph, name) for name in (*part.inputs, *kept))
        fetched = tuple(graph.declared.get(name, TensorInfo(name)) for name in part.outputs)
        read = {name for node in part.nodes for name in node.reads}.union(part.outputs)
        constants = {n: a for n, a in graph.constants.items() if n in read and n not in part.inputs}
        return Model(Graph(part.nodes, fed, fetched, constants, graph.declared), self._settings)

    def to(self, device: str) -> Model:
        """Moves the model to `device`, and returns it."""
        backend_of(device)
        self._settings, self._routes = replace(self._settings, device=device), Bounded(32)
        return self

    def release(self) -> None:
        """Frees the weights and the plans. The model cannot be used afterwards."""
        self._graph, self._routes = None, Bounded(32)
        gc.collect()  # a plan's graph of nodes has cycles

    def __repr__(self) -> str:
        if self._graph is None:
            return "<released jitnet model>"
        sides = (", ".join(info.name for info in side) for side in (self.inputs, self.outputs))
        return f"<jitnet model on {self.device}: {' -> '.join(sides)}>"


def _is_fixed(shape: Sequence[Any] | None) -> bool:
    return shape is not None and all(isinstance(size, int) for size in shape)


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
    graph, converters = read_graph(source), Converters(ops or {})
    converters.check(graph)
    pinned = frozenset([keep_on_cpu] if isinstance(keep_on_cpu, str) else keep_on_cpu)
    names = {
        name
        for inner in graph.all_graphs()
        for name in (*inner.names, *(n.name for n in inner.nodes))
    }
    if unknown := sorted(pinned - names):
        raise InputError(
            f"keep_on_cpu names {unknown}, which are no nodes or constants of the model"
        )
    for array in graph.constants.values():
        USAGE.add(array.nbytes)
        weakref.finalize(array, USAGE.remove, array.nbytes).atexit = False
    return Model(graph, Settings(device, converters, optimize, pinned))
