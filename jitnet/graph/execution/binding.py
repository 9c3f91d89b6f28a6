"""Input binding: a model's inputs by name, from the arguments of a call or from shapes alone."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from jitnet.backends.cuda.runtime.arrays import is_on_gpu
from jitnet.compiler.ir.dtypes import FLOAT32
from jitnet.eager.interop.importing import from_dlpack
from jitnet.eager.tensors import Tensor, tensor
from jitnet.errors import InputError
from jitnet.graph.execution import validation
from jitnet.graph.io.tensors import zeros
from jitnet.graph.ir.graph import OnnxGraph
from jitnet.graph.ir.interface import TensorInfo
from jitnet.graph.ir.values import has_strings
from jitnet.utils import pytree

Shapes: TypeAlias = Mapping[str, Sequence[int]]


def by_name(graph: OnnxGraph, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Binds a call's inputs, which come by position, by name, or as one dict."""
    names = [info.name for info in graph.inputs]
    if len(args) == 1 and isinstance(args[0], Mapping):
        return {**args[0], **kwargs}
    if len(args) > len(names):
        raise InputError(f"the model takes {len(names)} inputs, {names}, but got {len(args)}")
    if twice := [name for name in names[: len(args)] if name in kwargs]:
        raise InputError(f"the input {twice[0]!r} is given both by position and by name")
    return {**dict(zip(names, args, strict=False)), **kwargs}


def operands(graph: OnnxGraph, inputs: Mapping[str, Any], device: str) -> dict[str, Any]:
    """Converts `inputs` to tensors on `device`, keeping their autograd history."""

    def operand(name: str, value: Any) -> Any:
        graph.require(name)
        if not isinstance(value, Tensor) and is_on_gpu(value):
            value = from_dlpack(value)
        if not any(isinstance(x, Tensor) for x in pytree.flatten(value)[0]):
            value = as_tensors(validation.to_array(graph.info(name), value), tensor, device)
        return pytree.map_leaves(lambda x: x.to(device) if isinstance(x, Tensor) else x, value)

    return {name: operand(name, value) for name, value in inputs.items()}


def as_tensors(tree: Any, make: Callable[..., Tensor], device: str) -> Any:
    """Replaces each numeric array in the pytree `tree` by `make(array, device=device)`."""

    def converted(x: Any) -> Any:
        return make(x, device=device) if hasattr(x, "dtype") and not has_strings(x) else x

    return pytree.map_leaves(converted, tree)


def dummy_inputs(
    graph: OnnxGraph, shapes: Shapes | Iterable[Shapes] | None
) -> Iterator[dict[str, Any]]:
    """Yields zero inputs for each dict of shapes. Inputs with static shapes may be left out."""
    fixed = {info.name: info.shape for info in graph.inputs if _is_static(info)}
    for given in [shapes or {}] if shapes is None or isinstance(shapes, Mapping) else shapes:
        if not isinstance(given, Mapping):
            raise InputError(f"shapes are a dict by the input's name, not {given!r}")
        yield {name: _zeros(graph.info(name), shape) for name, shape in {**fixed, **given}.items()}


def _is_static(info: TensorInfo) -> bool:
    if info.shape is None or info.sequence:
        return False
    return all(isinstance(size, int) for size in info.shape)


def _zeros(info: TensorInfo, shape: Any) -> Any:
    """A dummy input. For a sequence, `shape` is a list of shapes."""
    try:
        if info.sequence:
            return [zeros(item, info.dtype or FLOAT32) for item in shape]
        return zeros(shape, info.dtype or FLOAT32)
    except (TypeError, ValueError):
        raise InputError(f"{shape!r} is no shape for the input {info.name!r}") from None
