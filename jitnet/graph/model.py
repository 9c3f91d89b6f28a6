"""`Model`, an ONNX graph that can be run, trained and saved, and `build`, which makes one."""

from __future__ import annotations

import contextvars
import copy
import gc
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from jitnet.backends import cancellation
from jitnet.compiler.ir.dtypes import Array
from jitnet.compiler.passes.mixed_precision import as_precision
from jitnet.eager.autograd.tape import RECORDING
from jitnet.eager.guards.observer import observing
from jitnet.eager.jit.decorator import Jit
from jitnet.eager.jit.specialization import SizeHint, as_size_hint
from jitnet.eager.jit.watching import watch
from jitnet.eager.tensors import Tensor
from jitnet.errors import ArgumentError, InputError, ModelError
from jitnet.graph import saving
from jitnet.graph.analysis import execution_subgraph
from jitnet.graph.branches import Run, specialized_run
from jitnet.graph.caching.models import ModelCache
from jitnet.graph.execution import binding
from jitnet.graph.execution.binding import Shapes
from jitnet.graph.execution.complex_lowering import complex_names
from jitnet.graph.execution.executor import Settings
from jitnet.graph.io.importer import read_graph
from jitnet.graph.io.proto import ModelSource, ParsedModel
from jitnet.graph.ir import subgraph
from jitnet.graph.ir.graph import OnnxGraph, OnnxNode, quoted_names
from jitnet.graph.ir.interface import TensorInfo
from jitnet.graph.ops.resolver import Converters
from jitnet.graph.training.modes import for_training
from jitnet.graph.training.parameters import LiftedGraph, ParameterStore
from jitnet.graph.training.prng_keys import with_keys
from jitnet.graph.training.untying import untie, untie_named
from jitnet.lang.tracing import ACTIVE, at_precision, current
from jitnet.nn.module import Module, Named
from jitnet.runtime.devices import backend_of, canonical_device
from jitnet.runtime.memory_stats import USAGE
from jitnet.runtime.plan import Plans
from jitnet.utils import pytree
from jitnet.utils.atomic import Sources
from jitnet.utils.lru import LRUCache

_MOST_RUNS = 32


class Model(Module):
    """An ONNX graph that is ready to run, from any number of threads.

    `jn.load` makes one. The constructor is not public.
    """

    def __init__(
        self,
        graph: OnnxGraph,
        settings: Settings,
        store: ParameterStore,
        pruned: bool = False,
        cache: ModelCache | None = None,
    ) -> None:
        self._cache = cache
        self._contents: LiftedGraph | None = LiftedGraph(graph, store)
        self._settings, self._pruned, self._training = settings, pruned, False
        self._runs: LRUCache[tuple[Any, ...], Run] = LRUCache(_MOST_RUNS)

    @property
    def _lifted(self) -> LiftedGraph:
        if self._contents is None:
            raise ModelError("this model has been released; load it again")
        return self._contents

    @property
    def graph(self) -> OnnxGraph:
        """The loaded graph, for the functions of `jitnet.graph`. Its members are not public."""
        return self._lifted.original

    @property
    def device(self) -> str:
        """The device that it runs on."""
        return self._settings.device

    @property
    def inputs(self) -> list[TensorInfo]:
        """The tensors that must be fed."""
        return list(self.graph.inputs)

    @property
    def outputs(self) -> list[TensorInfo]:
        """The tensors that a run returns by default."""
        return list(self.graph.outputs)

    @property
    def nodes(self) -> list[OnnxNode]:
        """All nodes in execution order. Constant nodes become constants, and are not listed."""
        return list(self.graph.nodes)

    def producer(self, tensor: str) -> OnnxNode | None:
        """The node that produces a tensor; None for an input or a constant."""
        self.graph.require(tensor)
        return self.graph.producers.get(tensor)

    def consumers(self, tensor: str) -> list[OnnxNode]:
        """The nodes that read a tensor."""
        self.graph.require(tensor)
        return list(self.graph.consumers.get(tensor, ()))

    def constant(self, name: str) -> Array:
        """A weight or other constant, read-only."""
        if name not in self.graph.constants:
            raise InputError(f"the model has no constant {name!r}")
        weight = self._lifted.store.weight(self.graph.constants[name])
        return weight.array() if weight else self.graph.constants[name]

    def own_parameters(self) -> Named:
        """The weights, under the file's names. There are none unless `mode` was "train"."""
        return {w.name: w.variable for w in self._lifted.weights if not w.is_statistic}.items()

    def own_buffers(self) -> Named:
        """The running statistics."""
        return [(w.name, w.variable) for w in self._lifted.weights if w.is_statistic]

    def _own_aliases(self) -> Named:
        """Each weight under the names of the nodes that read it, and of its tied copies."""
        return [(alias, w.variable) for w in self._lifted.weights for alias in w.aliases]

    def _source_files(self) -> Sources:
        return self._contents.store.parsed.sources if self._contents else {}

    def _own_origins(self) -> dict[str, str]:
        return {w.name: w.origin for w in self._lifted.weights if w.origin}

    def _prepared(
        self,
        inputs: Mapping[str, Any],
        outputs: Iterable[str] | None = None,
        training: bool = False,
    ) -> tuple[Run, Mapping[str, Any]]:
        """Returns the cached callable for these feeds and fetches, and all of its feeds."""
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise InputError(
                f"inputs are a dict with the keys {quoted_names(self.graph.inputs)}, "
                f"not a {type(inputs).__name__}"
            )
        if outputs is not None:
            outputs = (outputs,) if isinstance(outputs, str) else tuple(outputs)
        lifted, runs, fed = self._lifted, self._runs, inputs
        if is_lifted := training or lifted.reads_variables():
            fed = {**lifted.variables, **inputs}
        if keys := lifted.keys.next_inputs(training and "Dropout" in lifted.mode_dependent):
            fed = {**fed, **keys}
        key = tuple(inputs), outputs, is_lifted, training
        if (prepared := runs.lookup(key)) is None:
            for name in (*inputs, *(outputs or ())):
                self.graph.require(name)
            graph = lifted.graph if is_lifted else self.graph
            if training:
                graph = for_training(graph, lifted.variables, self._settings.converters)
            graph = with_keys(graph, self._settings.converters) if keys else graph
            settings = self._settings
            if self._cache and graph is self.graph and not is_lifted:
                settings = replace(settings, plans=self._cache.plans(self.device))
            prepared = runs.put(key, specialized_run(graph, tuple(fed), outputs, settings))
        return prepared, fed

    def run(
        self, inputs: Mapping[str, Any], outputs: Iterable[str] | None = None
    ) -> dict[str, Any]:
        """Computes the tensors `outputs`, with the current weights and always as in `eval()`.

        Returns them by name. Any tensor can be fed or fetched; only the nodes between run.
        """
        prepared, fed = self._prepared(inputs, outputs)
        return prepared.run(fed)

    def _run(
        self, inputs: Mapping[str, Any], outputs: Iterable[str] | None, as_tensors: bool = False
    ) -> dict[str, Any]:
        prepared, fed = self._prepared(inputs, outputs)
        return prepared.run(fed, as_tensors)

    async def run_async(
        self, inputs: Mapping[str, Any], outputs: Iterable[str] | None = None
    ) -> dict[str, Any]:
        """`run` on another thread. Cancelling it stops the run between two kernels."""
        import asyncio  # slow to import, and whoever awaits this has it already

        context, stop = contextvars.copy_context(), threading.Event()
        context.run(cancellation.STOP.set, stop)
        try:
            return await asyncio.to_thread(context.run, self.run, inputs, outputs)
        finally:
            stop.set()

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """The outputs for inputs by position or by name: a tensor, or a tuple of them."""
        inputs = binding.by_name(self.graph, args, kwargs)
        if ACTIVE.get() is not None:
            results = self._traced(inputs)
        elif self._in_training_mode() or self._needs_gradients(inputs):
            results = self._jitted(binding.operands(self.graph, inputs, self.device))
        else:
            prepared, fed = self._prepared(inputs)
            results = list(prepared.run(fed, as_tensors=True).values())
        return results[0] if len(results) == 1 else tuple(results)

    def _in_training_mode(self) -> bool:
        return self.training and bool(self._lifted.mode_dependent)

    def _needs_gradients(self, inputs: dict[str, Any]) -> bool:
        operands = *pytree.flatten(inputs)[0], *self._lifted.variables.values()
        return RECORDING.get() and any(isinstance(x, Tensor) and x.requires_grad for x in operands)

    def _traced(self, inputs: Mapping[str, Any]) -> Any:
        trace, training = current(), self._in_training_mode()
        if not training:
            watch(self._lifted.reads_variables)
        prepared, fed = self._prepared(inputs, training=training)
        model = weakref.ref(self)  # a cached trace does not keep it alive
        watch(lambda: getattr(model(), "_contents", None) is None)
        if watch(lambda: getattr(model(), "device", None)) != "cpu":
            trace.source_devices.add(self.device)
        with at_precision(self._settings.precision), observing(False):
            results = prepared.trace(fed)
        # Inside an op a model gives values, as another op would.
        return results if trace.origin else binding.as_tensors(results, Tensor, trace.device)

    @cached_property
    def _jitted(self) -> Jit:
        """The whole graph as one call, and so as one node of the autograd tape."""
        return Jit(self._traced)

    def _plans(self, /, *args: Any, **kwargs: Any) -> Plans:
        """The plans that `run` would take for these inputs, for `explain`."""
        prepared, fed = self._prepared(binding.by_name(self.graph, args, kwargs))
        return prepared.plans(fed)

    def prepare(self, shapes: Shapes | Iterable[Shapes] | None = None) -> None:
        """Compiles ahead for inputs of `shapes`, a dict by name; or for each of a list of dicts.

        An input whose declared shape is fixed may be left out. Two dicts that differ in a dynamic
        axis prepare for all sizes. Data-dependent control flow is decided by inputs of zeros.
        """
        for inputs in binding.dummy_inputs(self.graph, shapes):
            prepared, fed = self._prepared(inputs)
            prepared.plans(fed, compiled=True)

    def prune(self, outputs: Iterable[str], inputs: Iterable[str] | None = None) -> Model:
        """Extracts the model from `inputs` to `outputs`, sharing this one's weights.

        Those of this model's inputs that are still needed are kept.
        """
        part = execution_subgraph(self.graph, inputs or (), outputs)
        smaller = subgraph.as_graph(part, self.graph)
        return Model(smaller, self._settings, self._lifted.store, pruned=True).train(self.training)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model's file with the current weights, and all else as it was loaded."""
        saving.save(path, self._lifted.store, self.graph if self._pruned else None)

    def to(self, device: str) -> Self:
        """Moves the model to `device`, and returns it."""
        backend_of(device := canonical_device(device))
        self._forget_plans()
        self._settings = replace(self._settings, device=device)
        return super().to(device)

    def _forget_plans(self) -> None:
        self._runs = LRUCache(_MOST_RUNS)
        if self._cache:
            self._cache.forget(self.device)

    def release(self) -> None:
        """Frees the weights and the plans. The model cannot be used afterwards."""
        self._forget_plans()
        self._contents = self._cache = None
        vars(self).pop("_jitted", None)
        gc.collect()  # a plan's graph of nodes has cycles
        backend_of(self.device).trim()

    def __deepcopy__(self, memo: dict[int, Any]) -> Model:
        store = copy.deepcopy(self._lifted.store, memo)
        return Model(self.graph, self._settings, store, self._pruned).train(self.training)

    def __repr__(self) -> str:
        if self._contents is None:
            return "<released jitnet model>"
        sides = (", ".join(info.name for info in side) for side in (self.inputs, self.outputs))
        return f"<jitnet model on {self.device}: {' -> '.join(sides)}>"


def build(
    source: ModelSource | ParsedModel | ModelCache,
    device: str,
    mode: str,
    precision: int | str,
    size_hint: SizeHint,
    optimize: bool = True,
    pinned: frozenset[str] = frozenset(),
    ops: Mapping[str, Callable[..., Any]] | None = None,
) -> Model:
    """Parses and checks a model, for `load`."""
    if mode not in ("inference", "train"):
        raise ArgumentError(f"mode must be 'inference' or 'train', not {mode!r}")
    low_precision, hint = as_precision(precision), as_size_hint(size_hint)
    backend_of(device)  # refuses an unknown device before a large file is read
    converters = Converters(ops or {})
    cache = None
    if isinstance(source, ModelCache):
        cache, source = source, source.parsed
    parsed = source if isinstance(source, ParsedModel) else ParsedModel(source)
    if trains := mode == "train":
        untie_named(parsed)
    graph = read_graph(parsed, converters)
    converters.check(graph)
    if untied := untie(parsed, graph) if trains else []:
        graph = read_graph(parsed, converters)
    complex_names(graph)  # refuses a node that cannot take its complex input
    if pinned and (unknown := sorted(pinned - graph.labels)):
        raise InputError(
            f"keep_on_cpu names {unknown}, which are no nodes or constants of the model"
        )
    for array in (array for inner in graph.all_graphs() for array in inner.constants.values()):
        USAGE.add(array.nbytes)
        weakref.finalize(array, USAGE.remove, array.nbytes).atexit = False
    settings = Settings(device, converters, optimize, pinned, low_precision, hint)
    store = ParameterStore(parsed, graph, device, trains, untied)
    if cache:
        cache.describe(graph)
    return Model(graph, settings, store, cache=cache)
