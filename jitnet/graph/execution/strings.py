"""Dictionary encoding, so that numeric nodes such as Gather, Equal and Cast can take strings.

Each string is replaced by its index in a table. The node runs on those codes as on any integers,
and the codes among its results are decoded again.
"""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto

from jitnet.compiler.ir.dtypes import Array, DType, as_dtype, is_float, is_integer
from jitnet.errors import DTypeError
from jitnet.graph.ir.graph import OnnxGraph, OnnxNode
from jitnet.graph.ir.interface import TensorInfo
from jitnet.graph.ir.schemas import schema_of
from jitnet.graph.ir.values import STRING, has_strings, map_elements
from jitnet.graph.ops.operands import ELEMENT_TYPES
from jitnet.utils import pytree

OnNumbers: TypeAlias = Callable[[Sequence[Any]], list[Any]]

_CODE: DType = np.dtype("uint32")  # no node that takes strings gives this type for anything else
_COMPARING = ("Equal", "Unique", "NonZero")
_GRAPHS: weakref.WeakKeyDictionary[OnnxNode, OnnxGraph] = weakref.WeakKeyDictionary()


def single_node_graph(node: OnnxNode) -> OnnxGraph:
    """A graph of only `node`, with an input for each position, even an omitted or repeated one.

    It is cached, so that its plans are reused.
    """
    if node in _GRAPHS:
        return _GRAPHS[node]
    inputs = tuple(f"input {position}" for position in range(len(node.inputs)))
    outputs = tuple(f"output {position}" for position in range(len(node.outputs)))
    named = tuple(new if old else "" for old, new in zip(node.inputs, inputs, strict=True))
    only = replace(node, inputs=named, outputs=outputs, name=node.label)
    graph = OnnxGraph((only,), tuple(map(TensorInfo, inputs)), tuple(map(TensorInfo, outputs)))
    return _GRAPHS.setdefault(node, graph)


def run_encoded(node: OnnxNode, inputs: Sequence[Any], run: OnNumbers) -> list[Any]:
    """Runs `node` on `inputs` through `run`, encoding and decoding any strings."""
    if node.kind in ("Cast", "CastLike"):
        return _cast(node, inputs, run)
    leaves, structure = pytree.flatten(list(inputs))
    if not (strings := [x for x in leaves if has_strings(x)]):
        return run(inputs)
    _check(node, inputs)
    table = np.concatenate([[""], *(x.ravel() for x in strings)], dtype=STRING)  # padding is code 0
    codes = np.arange(len(table))
    if node.kind in _COMPARING:  # the codes must then be equal and ordered as the strings are
        table, codes = np.unique(table, return_inverse=True)
    parts = iter(np.split(codes[1:].astype(_CODE), np.cumsum([x.size for x in strings])))
    coded = (next(parts).reshape(x.shape) if has_strings(x) else x for x in leaves)

    def decoded(y: Array | None) -> Array | None:
        return table[y.ravel()].reshape(y.shape) if y is not None and y.dtype == _CODE else y

    return list(pytree.map_leaves(decoded, run(pytree.unflatten(structure, coded))))


def _check(node: OnnxNode, inputs: Sequence[Any]) -> None:
    """Refuses strings where the schema has numbers, and a mixture where it has one type."""
    schema = schema_of(node)
    if schema is None or node.attributes.get("reduction", "none") != "none":
        raise DTypeError(f"{node} does not take strings")
    kinds: defaultdict[str, set[bool]] = defaultdict(set)
    for position, x in enumerate(inputs):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        if has_strings(x) and not any("string" in name for name in formal.types):
            raise DTypeError(f"{node} does not take strings as its input {formal.name!r}")
        if isinstance(x, np.ndarray):
            kinds[formal.type_str].add(has_strings(x))
    if any(len(found) > 1 for found in kinds.values()):
        raise DTypeError(f"{node} cannot mix strings with numbers")


def _cast(node: OnnxNode, inputs: Sequence[Any], run: OnNumbers) -> list[Any]:
    x, *like = inputs
    if has_strings(like) or node.attributes.get("to") == TensorProto.STRING:
        x = x.astype(float) if is_float(x.dtype) else x
        return [x if has_strings(x) else map_elements(_printed, x)]
    if has_strings(x):
        dtype = like[0].dtype if like else as_dtype(ELEMENT_TYPES[node.attributes["to"]])
        try:
            x = _parsed(x, dtype)
        except (OverflowError, ValueError) as error:
            raise DTypeError(f"{node} cannot read a string as {dtype}: {error}") from None
    return run([x, *like])


def _parsed(x: Array, dtype: DType) -> Array:
    """Parses strings as numbers, in the widest type of the kind of `dtype`."""
    if not is_integer(dtype):
        return map_elements(float, x, dtype="float64")
    return map_elements(_parse_integer, x, dtype="uint64" if dtype == "uint64" else "int64")


def _printed(number: float) -> str:
    if not isinstance(number, float):
        return str(int(number))
    return "NaN" if math.isnan(number) else f"{number:.8g}".replace("inf", "INF")


def _parse_integer(text: str) -> int:
    """Integers stay exact, and a fraction is truncated."""
    try:
        return int(text)
    except ValueError:
        return int(float(text))
