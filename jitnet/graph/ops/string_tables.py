"""Dictionary encoding: move a node's string attributes into Lookup nodes, leaving it numeric."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jitnet.compiler.ir.dtypes import FLOAT32, INT64, Array
from jitnet.errors import ModelError
from jitnet.graph.ir.graph import OnnxNode
from jitnet.graph.ir.values import STRING, has_strings
from jitnet.kernels.lookups import last_positions

ML = "ai.onnx.ml"

_ENCODERS = (f"{ML}::LabelEncoder", f"{ML}::CategoryMapper")
_OF_INPUT = {
    f"{ML}::OneHotEncoder": ("cats_strings", "cats_int64s"),
    "TfIdfVectorizer": ("pool_strings", "pool_int64s"),
}
"""For nodes that match input strings: the string attribute, and its integer counterpart."""
_OF_OUTPUT = {
    f"{ML}::LinearClassifier": ("classlabels_strings", "classlabels_ints"),
    f"{ML}::TreeEnsembleClassifier": ("classlabels_strings", "classlabels_int64s"),
}
"""Likewise, for nodes that output strings."""
_TYPES = {"string": (STRING, "_Unused"), "int64": (INT64, -1), "float": (FLOAT32, -0.0)}
"""The types in the names of an encoder's attributes, each with its default value."""

_SERIALS = itertools.count()
_SPLIT: weakref.WeakKeyDictionary[OnnxNode, list[OnnxNode]] = weakref.WeakKeyDictionary()


class Table(NamedTuple):
    """A lookup table, applied on the host."""

    positions: Mapping[Any, int]
    """Each key's index in `values`. None stands for NaN."""
    values: Array
    """The last value is the default."""


def with_lookups(node: OnnxNode) -> list[OnnxNode]:
    """Rewrite `node` with Lookup nodes for its strings. The result is cached while `node` lives."""
    split = _as_lookup if node.kind in _ENCODERS else _beside_lookup
    if node not in _SPLIT and (parts := split(node)):
        _SPLIT[node] = parts
    return _SPLIT.get(node, [node])


def _as_lookup(node: OnnxNode) -> list[OnnxNode]:
    """Replace an encoder by one Lookup. One with no `keys` attribute maps in both directions."""
    keys, values = encoder_table(node.attributes)
    if not has_strings(keys) and not has_strings(values):
        return []
    tables = [(keys, values)]
    if not any(name.startswith("keys") for name in node.attributes):
        tables.append((values[:-1], _with_default(keys, node.attributes)))
    return [_lookup(node, node.inputs, node.outputs, *tables)]


def _beside_lookup(node: OnnxNode) -> list[OnnxNode]:
    """Replace the node's strings by codes, and add a Lookup that translates its input or output."""
    textual, numeric = _OF_INPUT.get(node.kind) or _OF_OUTPUT.get(node.kind) or ("", "")
    if not (strings := node.attributes.get(textual)):
        return []
    distinct, codes = np.unique(np.array(strings, STRING), return_inverse=True)
    attributes = {**node.attributes, textual: [], numeric: codes.tolist()}
    numbers, inner = np.arange(len(distinct)), (f"{node.label}#codes{next(_SERIALS)}",)
    if node.kind in _OF_INPUT:
        encode = _lookup(node, node.inputs, inner, (distinct, np.append(numbers, -1)))
        return [encode, replace(node, inputs=inner, attributes=attributes)]
    decode = _lookup(node, inner, node.outputs[:1], (numbers, np.append(distinct, "")))
    return [replace(node, outputs=inner + node.outputs[1:], attributes=attributes), decode]


def _lookup(
    origin: OnnxNode,
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
    *tables: tuple[Array, Array],
) -> OnnxNode:
    """A Lookup, with a table for strings or for numbers, or with one for each."""
    attributes = {
        "of_strings" if has_strings(keys) else "of_numbers": Table(last_positions(keys), values)
        for keys, values in tables
    }
    return OnnxNode("Lookup", inputs, outputs, attributes, origin.label, "jitnet")


def encoder_table(attributes: Mapping[str, Any]) -> tuple[Array, Array]:
    """The keys of a LabelEncoder or a CategoryMapper, and their values followed by the default."""
    if (classes := attributes.get("classes_strings", attributes.get("cats_strings"))) is not None:
        numbers = attributes.get("cats_int64s", range(len(classes)))
        keys, values = np.array(classes, STRING), np.array(numbers, INT64)
    else:
        keys, values = _listed(attributes, "keys"), _listed(attributes, "values")
    if keys.ndim != 1 or keys.shape != values.shape:
        raise ModelError(f"a table has {keys.size} keys, but {values.size} values")
    return keys, _with_default(values, attributes)


def _listed(attributes: Mapping[str, Any], side: str) -> Array:
    spellings = {f"{side}_{name}s": dtype for name, (dtype, _) in _TYPES.items()}
    given = [name for name in (*spellings, f"{side}_tensor") if name in attributes]
    if len(given) != 1:
        raise ModelError(f"a table must have one attribute for its {side}, but it has {given}")
    return np.asarray(attributes[given[0]], spellings.get(given[0]))


def _with_default(values: Array, attributes: Mapping[str, Any]) -> Array:
    name = {"O": "string", "f": "float"}.get(values.dtype.kind, "int64")
    default = attributes.get("default_tensor", attributes.get(f"default_{name}", _TYPES[name][1]))
    return np.append(values, np.asarray(default, values.dtype).flat[:1])
