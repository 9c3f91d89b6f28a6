"""An exported file's inputs and outputs: their names, and which of their axes are dynamic."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jitnet.compiler.ir.dtypes import DType, as_dtype, part_type
from jitnet.eager.base import TensorBase
from jitnet.errors import ArgumentError, AxisError, ShapeError, UnsupportedError
from jitnet.graph.io.builder import unique_name
from jitnet.graph.model import Model
from jitnet.nn.module import Module
from jitnet.utils import pytree

DynamicAxes: TypeAlias = Mapping[str | int, Mapping[int, str] | Sequence[int]]


@dataclass(frozen=True)
class Example:
    name: str
    dtype: DType
    shape: tuple[int, ...]


class InputAxis(NamedTuple):
    input: str
    number: int

    def __str__(self) -> str:
        return f"axis {self.number} of {self.input!r}"


def is_tensor(leaf: Any) -> bool:
    """Whether an example becomes an input. Anything else is a static argument."""
    return isinstance(leaf, TensorBase | np.ndarray)


def inputs_of(net: Any, examples: Sequence[Any]) -> list[Example]:
    """The tensors in `examples`, named after the parameters of `net` or their keys in a dict."""
    arguments = zip(_parameters(net), examples, strict=False)
    named = [pair for name, example in arguments for pair in _leaves(name, example)]
    tensors = [(name, leaf) for name, leaf in named if is_tensor(leaf)]
    if not tensors:
        raise ArgumentError("export needs an example of each input, as a tensor or a numpy array")
    pairs = zip(distinct(name for name, _ in tensors), tensors, strict=True)
    return [Example(name, as_dtype(x.dtype), x.shape) for name, (_, x) in pairs]


def outputs_of(net: Any, result: Any) -> list[tuple[str, Any]]:
    """The leaves of what `net` returned, by name."""
    if isinstance(net, Model):
        results = result if len(net.outputs) > 1 else [result]
        result = {info.name: item for info, item in zip(net.outputs, results, strict=True)}
    return [(name, leaf) for name, leaf in _leaves("output", result) if leaf is not None]


def _parameters(net: Any) -> Iterator[str]:
    if isinstance(net, Model):
        names = [info.name for info in net.inputs]
    else:
        listed = inspect.signature(net.forward if isinstance(net, Module) else net).parameters
        names = [n for n, p in listed.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    spare = (f"input_{n}" if n else "input" for n in itertools.count(len(names)))
    return itertools.chain(names, spare)


def _leaves(name: str, tree: Any) -> Iterator[tuple[str, Any]]:
    """Yields the named leaves, in the order of `pytree.flatten`."""
    if part_type(getattr(tree, "dtype", None)):
        raise UnsupportedError(
            f"cannot export the complex {name!r}, since no ONNX node joins or separates its parts; "
            "take and return .real and .imag"
        )
    if pytree.flatten(tree)[1] is None:
        yield name, tree
    elif isinstance(tree, dict):
        for key, item in tree.items():
            yield from _leaves(str(key), item)
    else:
        keys = getattr(tree, "_fields", None) or (f"{name}_{n}" for n in range(len(tree)))
        for key, item in zip(keys, tree, strict=True):
            yield from _leaves(key, item)


def distinct(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """`names`, with a number added to each that is already in use."""
    used = {"", *taken}
    return [unique_name(name, used, "_") for name in names]


def dynamic_labels(inputs: Sequence[Example], given: DynamicAxes | None) -> dict[InputAxis, str]:
    """The name of each dynamic axis. Axes with one name have one size."""
    if given is None:
        batched = enumerate(x.name for x in inputs if x.shape)
        return {InputAxis(name, 0): f"{name}_batch" if n else "batch" for n, name in batched}
    if not isinstance(given, Mapping):
        raise ArgumentError(f"dynamic_axes is a dict by the input's name, not {given!r}")
    known: dict[str | int, Example] = {**dict(enumerate(inputs)), **{x.name: x for x in inputs}}
    labels: dict[InputAxis, str] = {}
    sizes: dict[str, int] = {}
    for key, axes in given.items():
        if key not in known:
            names = ", ".join(repr(x.name) for x in inputs)
            raise ArgumentError(f"dynamic_axes names {key!r}, but the inputs are {names}")
        for axis, label in _labelled(known[key], axes):
            size = known[key].shape[axis.number]
            if sizes.setdefault(label, size) != size:
                raise ShapeError(
                    f"{label!r} is {sizes[label]} in one example, but {size} in {axis}"
                )
            labels[axis] = label
    return labels


def _labelled(example: Example, axes: Any) -> Iterator[tuple[InputAxis, str]]:
    if not isinstance(axes, Mapping | list | tuple) or not all(type(n) is int for n in axes):
        raise ArgumentError(
            f"the dynamic axes of {example.name!r} are a list of axes or a dict from axis to name, "
            f"not {axes!r}"
        )
    rank = len(example.shape)
    for number in axes:
        if not -rank <= number < rank:
            raise AxisError(f"{example.name!r} has {rank} axes, so axis {number} cannot be dynamic")
        label = axes[number] if isinstance(axes, Mapping) else f"{example.name}_{number % rank}"
        if not (isinstance(label, str) and label):
            raise ArgumentError(f"a dynamic axis is named by a string, not by {label!r}")
        yield InputAxis(example.name, number % rank), label
