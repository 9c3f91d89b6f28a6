"""A graph prepared for one set of feeds and fetches: validates, runs, and copies results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from jitnet.backends.cuda.runtime.arrays import is_on_gpu
from jitnet.backends.protocol import Storage
from jitnet.eager.base import TensorBase
from jitnet.eager.interop.importing import from_dlpack
from jitnet.eager.jit.cache_key import fast_path_key
from jitnet.eager.jit.compiled import FastPath
from jitnet.eager.tensors import Tensor
from jitnet.errors import InputError
from jitnet.graph.analysis import execution_subgraph
from jitnet.graph.caching.runs import run_key
from jitnet.graph.execution import validation
from jitnet.graph.execution.executor import Executor, Settings
from jitnet.graph.execution.unrolling import UnrollingTracer
from jitnet.graph.ir.graph import OnnxGraph
from jitnet.graph.ir.interface import TensorInfo
from jitnet.graph.ir.values import owned, to_device
from jitnet.runtime.plan import Plans
from jitnet.utils import pytree
from jitnet.utils.lru import LRUCache

_Finish = Callable[[Storage], Any]
_MOST_FAST_PATHS = 16


class PreparedRun:
    """Runs the subgraph from `fed` to `fetched`. Its methods take the feeds in that order."""

    def __init__(
        self,
        graph: OnnxGraph,
        fed: tuple[str, ...],
        fetched: tuple[str, ...] | None,
        settings: Settings,
    ) -> None:
        self._graph, self._converters = graph, settings.converters
        self._subgraph = subgraph = execution_subgraph(graph, fed, fetched)
        if missing := [name for name in subgraph.missing_inputs if not graph.info(name).optional]:
            noun = "inputs" if len(missing) > 1 else "input"
            raise InputError(f"missing {noun} {', '.join(map(repr, missing))}")
        self._infos = [graph.info(name) for name in fed]
        absent, fetches, plans = subgraph.missing_inputs, subgraph.outputs, settings.plans
        saved = plans.executor(run_key(fed, fetches, settings.taken)) if plans else None
        self._executor = executor = Executor(graph, fed + absent, fetches, settings, saved=saved)
        if saved and executor.labels.keys() >= {*fetches}:  # else a constant is fetched
            saved.describe(self._infos, absent, [*map(executor.labels.get, fetches)], len(executor))
        self._backend, self._device = self._executor.backend, settings.device
        self._as_tensor = functools.partial(Tensor, device=settings.device)
        self._fast_paths: LRUCache[Hashable, FastPath] = LRUCache(_MOST_FAST_PATHS)

    def run(self, inputs: Mapping[str, Any], as_tensors: bool = False) -> dict[str, Any]:
        """The fetches by name, as arrays or tensors that share memory with no input."""
        values = tuple(inputs.values())
        key = fast_path_key(values)
        finish: _Finish = self._as_tensor if as_tensors else self._backend.read
        if (fast := self._fast_paths.get(key)) and (results := fast.run(values)):
            return {name: finish(results[n]) for n, name in enumerate(self._subgraph.outputs)}
        return self._run_checked(inputs, key, finish)

    def _run_checked(
        self, inputs: Mapping[str, Any], key: Hashable, finish: _Finish
    ) -> dict[str, Any]:
        arguments = self._arguments(inputs)
        with validation.reporting_axes(self._infos, arguments):
            results = self._executor.run(arguments)
        pairs = zip(inputs.values(), arguments, strict=False)
        unconverted = (
            key
            and not any(info.sequence for info in self._infos)
            and all(hasattr(x, "dtype") and x.dtype == fed.dtype for x, fed in pairs)
            and all(x.device == self._device for x in inputs.values() if type(x) is Tensor)
        )
        if unconverted and (fast := self._executor.fast_path(arguments)):
            self._fast_paths.put(key, fast)
        taken = set(map(id, pytree.flatten(arguments)[0])) | set(map(id, inputs.values()))
        results = owned(results, taken, finish, self._backend)
        return dict(zip(self._subgraph.outputs, results, strict=True))

    def plans(self, inputs: Mapping[str, Any], compiled: bool = False) -> Plans:
        """The plans that `run` would take."""
        arguments = self._arguments(inputs)
        with validation.reporting_axes(self._infos, arguments):
            return self._executor.plans(arguments, compiled)

    def trace(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The fetches as values of the trace in progress."""
        values = list(map(validation.to_value, self._infos, inputs.values()))
        validation.check_shapes(self._infos, values)
        given = dict.fromkeys(self._subgraph.missing_inputs)
        given.update(zip(inputs, values, strict=True))
        tracer = UnrollingTracer(self._converters, given, self._graph.constants)
        with validation.reporting_axes(self._infos, values):
            for node in self._subgraph.nodes:
                tracer.add(node)
        return [tracer[name] for name in self._subgraph.outputs]

    def _arguments(self, inputs: Mapping[str, Any]) -> list[Any]:
        """`inputs` checked, converted and on the device, and then the optionals left out."""
        arguments = list(map(self._argument, self._infos, inputs.values()))
        validation.check_shapes(self._infos, arguments)
        return arguments + [None] * len(self._subgraph.missing_inputs)

    def _argument(self, info: TensorInfo, value: Any) -> Any:
        as_declared = type(value) is np.ndarray and value.dtype is info.dtype
        if as_declared and not info.sequence and not value.dtype.hasobject:
            return self._backend.write(value)
        if not isinstance(value, TensorBase) and is_on_gpu(value):
            value = from_dlpack(value)
        if isinstance(value, TensorBase) and value.dtype == info.dtype and not info.sequence:
            return value._on(self._backend)
        return to_device(validation.to_array(info, value), self._backend)
