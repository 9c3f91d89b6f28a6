"""Parsing a layer list's JSON into `Layer`s, in SSA form and in topological order."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

from jitnet.errors import MissingModelError, ModelError, UnsupportedError
from jitnet.graph.io import file_formats
from jitnet.graph.ir.graph import OnnxNode, sort_nodes

T = TypeVar("T")
Shape: TypeAlias = tuple[int | None, ...]
"""None is a dynamic size."""

_JSON_NAMES = {dict: "an object", list: "a list", str: "a string", int: "an integer"}
_NOT_FLOAT32 = re.compile(r"8|16|64|half|double|int", re.IGNORECASE)


class Port(NamedTuple):
    """An input or output of a layer, with the shape that the file declares for it there."""

    name: str
    shape: Shape | None


@dataclass(frozen=True)
class Layer:
    type: str
    name: str
    attributes: Mapping[str, Any]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    offset: int
    blobs: Mapping[str, int]
    """The size of each blob, in storage order from `offset` on."""

    def __str__(self) -> str:
        return f"{self.type} layer {self.name!r}"


def read_layers(path: Path) -> list[Layer]:
    """Parses the file at `path`, and sorts its layers topologically."""
    try:
        content = json.loads(text := path.read_bytes(), parse_float=_number)
    except OSError as error:
        missing = MissingModelError if isinstance(error, FileNotFoundError) else ModelError
        raise missing(f"cannot read the model {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        kind = file_formats.identify(text[: file_formats.HEAD])
        reason = f"it is {kind}" if kind else error
        raise ModelError(f"{path} is not valid JSON: {reason}") from None
    entries = _field(content, "ops", list, f"the layer list {path}")
    if not entries:
        raise ModelError(f"the layer list {path} has no layers")
    return _in_order(_to_ssa([_layer(entry, n) for n, entry in enumerate(entries)]))


def _number(text: str) -> float:
    """JSON has one kind of number, so 3.0 is an integer."""
    return int(number) if (number := float(text)).is_integer() and abs(number) < 2**53 else number


def _field(owner: Any, key: str, kind: type, where: str, default: Any = None) -> Any:
    """`owner[key]`, which must be of `kind`, and must be there unless it has a `default`."""
    if not isinstance(owner, dict):
        raise ModelError(f"{where} must be a JSON object, not {owner!r:.40}")
    value = default if owner.get(key) is None else owner[key]
    if value is None:
        raise ModelError(f"{where} has no {key!r}")
    if type(value) is not kind:
        raise ModelError(f"{key!r} of {where} must be {_JSON_NAMES[kind]}, not {value!r:.40}")
    return value


def _layer(entry: Any, number: int) -> Layer:
    where = f"ops[{number}]"
    properties = _field(entry, "props", dict, where)
    kind = _field(properties, "type", str, f"{where}.props")
    name = _field(properties, "name", str, f"{where}.props", "") or where
    if not kind.isprintable():
        raise ModelError(f"{where} has {kind!r} for a type")
    where = f"the {kind} layer {name!r}"
    inputs, outputs = _ports(entry, "inputs", where), _ports(entry, "outputs", where)
    if not inputs or not outputs:
        raise ModelError(f"{where} needs at least one input and one output")
    given = _field(entry, "attrs", dict, where, {})
    attributes = {key: value for key, value in given.items() if value not in (None, [])}
    blobs = _blobs(entry, where)
    offset = _field(entry, "hostDataOffset", int, where) if blobs else 0
    if min((offset, *blobs.values())) < 0:
        raise ModelError(f"the hostDataOffset and the blob sizes of {where} cannot be negative")
    return Layer(kind, name, attributes, inputs, outputs, offset, blobs)


def _ports(entry: Any, side: str, where: str) -> tuple[Port, ...]:
    items = _field(entry, side, list, where)
    return tuple(_port(item, f"one of the {side} of {where}") for item in items)


def _port(item: Any, where: str) -> Port:
    info = _field(item, "tensorInfo", dict, where, {})
    name = _field(info, "name", str, where, "") or _field(item, "name", str, where)
    sizes = _field(info, "shape", list, where, [])
    if not name or not all(n is None or (type(n) is int and n < 2**63) for n in sizes):
        raise ModelError(f"{where} needs a name and a shape of integers, not {name!r} and {sizes}")
    return Port(name, tuple(size if size and size > 0 else None for size in sizes) or None)


def _blobs(entry: dict[str, Any], where: str) -> dict[str, int]:
    if isinstance(listed := entry.get("data"), list):
        named = {_field(blob, "name", str, f"a blob of {where}"): blob for blob in listed}
    else:
        named = in_role_order(_field(entry, "data", dict, where, {}))  # its keys have no order
    sizes = {}
    for name, blob in named.items():
        what = f"the blob {name!r} of {where}"
        if size := _field(blob, "size", int, what):
            sizes[name] = size
        if _NOT_FLOAT32.search(str(blob.get("precision"))):
            raise UnsupportedError(f"{what} must be float32, not {blob['precision']!r}")
    return sizes


def in_role_order(blobs: dict[str, T]) -> dict[str, T]:
    """Sorts `blobs` into Caffe's order, as far as their names tell: mean, variance, bias last."""

    def rank(name: str) -> tuple[bool, ...]:
        return "bias" in name or name in ("b", "beta"), "mean" not in name, "var" not in name

    return {name: blobs[name] for name in sorted(blobs, key=lambda name: rank(name.lower()))}


def _to_ssa(layers: Sequence[Layer]) -> list[Layer]:
    """Converts to SSA form, numbering the versions of each tensor that is updated in place.

    The last version keeps the name, unless the first is an input of the model.
    """
    made, changes = set[str](), Counter[str]()
    for layer in layers:
        read, written = ({port.name for port in side} for side in (layer.inputs, layer.outputs))
        made |= written - read
        changes.update(written & read)
    done = Counter[str]()

    def current(port: Port) -> Port:
        keeper = changes[port.name] if port.name in made else 0
        state = done[port.name]
        return port if state == keeper else port._replace(name=f"{port.name}#{state}")

    renamed = []
    for layer in layers:
        inputs = tuple(map(current, layer.inputs))
        done.update({port.name for port in layer.inputs} & {port.name for port in layer.outputs})
        renamed.append(replace(layer, inputs=inputs, outputs=tuple(map(current, layer.outputs))))
    return renamed


def _in_order(layers: Sequence[Layer]) -> list[Layer]:
    def outline(layer: Layer) -> OnnxNode:
        inputs, outputs = (tuple(p.name for p in side) for side in (layer.inputs, layer.outputs))
        return OnnxNode(layer.type, inputs, outputs, name=layer.name)

    nodes = {outline(layer): layer for layer in layers}
    return [nodes[node] for node in sort_nodes(list(nodes))]
