"""`Region`: ATen nodes that run as one plan, on the memory of torch's tensors.

Types and static sizes are fixed by torch's guards. What may vary between calls is the symbolic
sizes, the strides, and which tensors are frozen. A call looks its executable up by those, and on a
miss takes the first plan whose layouts and shape guards fit.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from jitnet.backends.cuda.targets import VECTOR
from jitnet.compiler.ir.dtypes import INT64
from jitnet.compiler.ir.expr import Expr
from jitnet.compiler.ir.graph import Node
from jitnet.compiler.symbolic.shape_env import ShapeEnv
from jitnet.eager.autograd.tape import recording
from jitnet.eager.autograd.vjp import storage_of
from jitnet.kernels.movement import transpose
from jitnet.lang import Value, constant
from jitnet.lang.scalars import as_index
from jitnet.lang.tracing import tracing
from jitnet.lang.values import node_of
from jitnet.runtime.devices import backend_of
from jitnet.runtime.plan import Executable, Plan
from jitnet.runtime.planning import plan_for
from jitnet.runtime.stats import COUNTERS
from jitnet.torch import explain, layouts, lowering, sizes
from jitnet.torch.dtypes import from_torch
from jitnet.torch.memory import Launcher, device_name, empty, random_seed
from jitnet.utils.lru import LRUCache

_MOST_PLANS = 16
_MOST_BINDINGS = 256
_stride = torch.Tensor.stride


class _Strided(NamedTuple):
    """The layout of a tensor that is not dense. A stride of None is a symbol."""

    strides: tuple[int | None, ...]


_Layout = tuple[int, ...] | _Strided
"""For a dense tensor, the order of its axes."""


@dataclass(frozen=True)
class _Traced:
    """One trace of a region."""

    signature: Hashable
    conditions: list[Expr]
    plan: Plan
    captured: list[Any]
    """The arrays and tensors that wrapped ops read from outside."""
    results: list[tuple[Expr, ...] | Expr]
    """The shape of each result that is a tensor, and the value of each that is a size."""
    frozen: list[tuple[Any, Hashable]]
    """The tensors that are compiled in, with their versions. No other may take their identity."""

    def is_current(self) -> bool:
        return all(_version(x) == version for x, version in self.frozen)


class _Binding(NamedTuple):
    """A trace at concrete sizes."""

    traced: _Traced
    launch: Launcher
    outputs: list[tuple[tuple[int, ...], tuple[int, ...], Any] | int]
    """For each tensor of the plan: its shape, strides and type, or the operand that holds it."""
    in_place: list[int]
    """Those operands."""
    copies: list[tuple[int, int]]
    """Each operand that could not be updated in place, and the tensor with its new value."""
    returned: list[int]
    """The tensors that are results."""
    numbers: list[tuple[int, int]]
    """The position and the value of each other result."""


class Region:
    """A function from the values of `inputs` to those of `outputs`, which are among `nodes`.

    An output that `updates` maps to an input is written to that, and not returned.
    """

    def __init__(
        self,
        inputs: list[Any],
        nodes: list[Any],
        outputs: list[Any],
        updates: Mapping[Any, Any],
        device: Any,
        frozen: Collection[Any],
        is_inference: bool,
    ) -> None:
        self._is_inference = is_inference
        self._inputs, self._nodes, self._outputs, self._device = inputs, nodes, outputs, device
        self._fakes = fakes = [_fake_of(node) for node in inputs]
        tensors = [n for n, x in enumerate(fakes) if isinstance(x, torch.Tensor)]
        self._frozen = [n for n in tensors if inputs[n] in frozen]
        self._operands = [n for n in tensors if inputs[n] not in frozen]
        slots = {inputs[n]: k for k, n in enumerate(self._operands)}
        self._updates = {node: slots[target] for node, target in updates.items()}
        self._moved = [k for k, n in enumerate(self._operands) if fakes[n].device != device]
        self._sources = _size_sources(fakes)
        self._is_random = any(map(lowering.draws_numbers, nodes))
        self._traces: list[_Traced] = []
        self._bindings: LRUCache[Hashable, _Binding] = LRUCache(_MOST_BINDINGS)

    def __call__(self, *args: Any) -> list[Any]:
        device, operands = self._device, [args[n] for n in self._operands]
        for k in self._moved:
            operands[k] = operands[k].to(device, non_blocking=True)
        numbers = [args[n] if k is None else args[n].size(k) for n, k in self._sources.values()]
        versions = tuple([_version(args[n]) for n in self._frozen])
        key = (versions, *numbers, *map(_stride, operands))
        if (binding := self._bindings.lookup(key)) is None:
            binding = self._bindings.put(key, self._bind(args, operands, numbers, versions))
        traced, launch, outputs, in_place, copies, returned, others = binding
        if self._is_random:
            operands.append(random_seed(device))
        # A GPU's plan reads an unaligned operand from a copy, and so could not write to it.
        unaligned = {k: operands[k] for k in in_place if operands[k].data_ptr() % VECTOR}
        for k, operand in unaligned.items():
            operands[k] = operand.clone()
        tensors = [operands[x] if isinstance(x, int) else empty(*x, device) for x in outputs]
        launch([storage_of(x, traced.plan.backend) for x in traced.captured], operands + tensors)
        if copies or unaligned:
            targets = [*unaligned.values(), *(operands[k] for k, _ in copies)]
            sources = [*(operands[k] for k in unaligned), *(tensors[n] for _, n in copies)]
            torch.ops.aten._foreach_copy_.default(targets, sources)
        results = [tensors[n] for n in returned]
        for position, number in others:
            results.insert(position, number)
        for steps in explain.OPEN:
            steps.append((traced.plan, launch.executable.sizes))
        return results

    def _bind(
        self, args: Sequence[Any], operands: list[Any], numbers: list[int], versions: Hashable
    ) -> _Binding:
        numbers = [*numbers]
        forms = tuple(self._layout(x, numbers) for x in operands)
        signature, env = (forms, sizes.specialized(numbers), versions), ShapeEnv(numbers)
        for traced in self._traces:
            if traced.signature == signature and all(env.shape(traced.conditions)):
                break
        else:
            traced = self._trace(args, forms, numbers, signature)
            if self._frozen:  # a plan for earlier values of the weights holds copies of them
                self._traces = [x for x in self._traces if x.is_current()]
                self._bindings.clear()
            self._traces = [*self._traces[1 - _MOST_PLANS :], traced]
        return self._bound(traced, env)

    def _bound(self, traced: _Traced, env: ShapeEnv) -> _Binding:
        outputs: list[Any] = []
        copies, returned, numbers = list[tuple[int, int]](), list[int](), list[tuple[int, int]]()
        for node, result in zip(self._outputs, traced.results, strict=True):
            if isinstance(result, Expr):
                numbers.append((len(returned) + len(numbers), int(env[result])))
            elif len(outputs) in traced.plan.in_place:
                outputs.append(self._updates[node])
            else:
                if node in self._updates:
                    copies.append((self._updates[node], len(outputs)))
                else:
                    returned.append(len(outputs))
                shape = env.shape(result)
                outputs.append((shape, layouts.stored_strides(node, shape), node.meta["val"].dtype))
        launch = Launcher(Executable(traced.plan, env), self._device)
        in_place = [x for x in outputs if isinstance(x, int)]
        return _Binding(traced, launch, outputs, in_place, copies, returned, numbers)

    def _layout(self, x: Any, numbers: list[int]) -> _Layout:
        """The layout of `x`. Where sizes are symbolic, its strides are added to `numbers`."""
        if (order := layouts.dense_order(x.shape, x.stride())) is not None:
            return order
        strides = tuple(None if self._sources and step > 1 else step for step in x.stride())
        numbers += [step for step, own in zip(x.stride(), strides, strict=True) if own is None]
        return _Strided(strides)

    def _trace(
        self, args: Sequence[Any], forms: Sequence[_Layout], numbers: list[int], signature: Hashable
    ) -> _Traced:
        COUNTERS.traces += 1
        with tracing(numbers) as trace, recording(False):
            trace.device = device_name(self._device)
            values, buffers = self._arguments(args, forms, numbers)
            seed = layouts.dense_operand((), (), INT64)
            lowering.lower(self._nodes, values, seed.value)
            stored, donors = self._stored(values, forms)
            results = [
                node_of(value).shape if isinstance(value, Value) else as_index(value)
                for value in map(values.__getitem__, self._outputs)
            ]
            captured = trace.captured_inputs()
            inputs = [*captured, *buffers, *[seed.buffer] * self._is_random]
            backend = backend_of(trace.device)
            # As in eager PyTorch, a call that fails may have made some of its updates.
            fields = {"is_inference": self._is_inference, "is_atomic": False}
            donations = {n: len(captured) + k for n, k in donors.items()}
            plan = plan_for(inputs, stored, trace.guards, backend, donations=donations, **fields)
        conditions = list(trace.guards.conditions)
        frozen: Any = [(args[n], _version(args[n])) for n in self._frozen]
        return _Traced(signature, conditions, plan, list(captured.values()), results, frozen)

    def _stored(
        self, values: Mapping[Any, Any], forms: Sequence[_Layout]
    ) -> tuple[list[Node], dict[int, int]]:
        """The plan's outputs, and for each that may overwrite an operand, that operand."""
        stored, donors = list[Node](), dict[int, int]()
        for node in (x for x in self._outputs if isinstance(values[x], Value)):
            value, order = values[node], layouts.stored_order(node)
            k = self._updates.get(node)
            if k is not None and not isinstance(forms[k], _Strided) and forms[k] == order:
                old = node_of(values[self._inputs[self._operands[k]]])
                if (old.shape, old.dtype) == (node_of(value).shape, value.dtype):
                    donors[len(stored)] = k
            stored.append(node_of(transpose(value, order)))
        return stored, donors

    def _arguments(
        self, args: Sequence[Any], forms: Sequence[_Layout], numbers: list[int]
    ) -> tuple[dict[Any, Any], list[Node]]:
        """The traced value of each input, and the buffers that the plan takes."""
        pending = iter(sizes.symbols(numbers))
        known = {expr: next(pending) for expr in self._sources}

        def size_of(size: Any) -> Any:
            return sizes.evaluate(size.node.expr, known) if isinstance(size, torch.SymInt) else size

        pairs = zip(self._inputs, self._fakes, strict=True)
        values = {node: size_of(x) for node, x in pairs if not isinstance(x, torch.Tensor)}
        values |= {self._inputs[n]: constant(_array_of(args[n])) for n in self._frozen}
        buffers = []
        for n, form in zip(self._operands, forms, strict=True):
            shape, dtype = [*map(size_of, self._fakes[n].shape)], from_torch(self._fakes[n].dtype)
            if isinstance(form, _Strided):
                strides = [next(pending) if step is None else step for step in form.strides]
                operand = layouts.strided_operand(shape, strides, dtype)
            else:
                operand = layouts.dense_operand(shape, form, dtype)
            buffers.append(operand.buffer)
            values[self._inputs[n]] = operand.value
        return values, buffers


def _fake_of(node: Any) -> Any:
    """What is known of a node's value before it runs."""
    return (
        getattr(node.graph.owning_module, node.target)
        if node.op == "get_attr"
        else node.meta["val"]
    )


def _size_sources(fakes: Sequence[Any]) -> dict[Any, tuple[int, int | None]]:
    """The sizes that become symbols, each with the argument and the axis that it is read from."""
    found: dict[Any, tuple[int, int | None]] = {}
    for n, x in enumerate(fakes):
        for axis, size in enumerate(x.shape) if isinstance(x, torch.Tensor) else [(None, x)]:
            if (expr := sizes.symbolic(size)) is not None:
                found.setdefault(expr, (n, axis))
    plain = {expr: 1 for expr in found if expr.is_Symbol}
    return {e: at for e, at in found.items() if e in plain or sizes.evaluate(e, plain) is None}


def _version(x: Any) -> tuple[int, int, int]:
    """Changes when `x` is another tensor, or has been written to."""
    return id(x), x.data_ptr(), 0 if x.is_inference() else x._version


def _array_of(x: Any) -> Any:
    flat = x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format).view(-1)
    return np.asarray(flat.view(torch.uint8)).view(from_torch(x.dtype)).reshape(tuple(x.shape))
