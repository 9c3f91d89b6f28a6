"""Translating a layer list to ONNX, validating each layer's attributes and shapes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx

from jitnet.errors import ModelError, UnsupportedError
from jitnet.graph.io.ppljs.blobs import read_blobs, weights_beside
from jitnet.graph.io.ppljs.builder import Net, Shaped
from jitnet.graph.io.ppljs.layers import LAYERS
from jitnet.graph.io.ppljs.parsing import Layer, Port, Shape, read_layers

_FUNCTIONS = {name.lower(): function for name, function in LAYERS.items()}


def _is_number(x: Any) -> bool:
    return isinstance(x, float) or _is_integer(x, bits=64)


def _is_integer(x: Any, bits: int = 31) -> bool:
    return isinstance(x, int) and x.bit_length() <= bits


_KINDS: dict[str, tuple[str, Callable[[Any], bool], Callable[[Any], Any]]] = {
    "float": ("a number", _is_number, float),
    "int": ("an integer", _is_integer, int),
    "Count": ("a positive integer", lambda x: _is_integer(x) and x > 0, int),
    "bool": ("true or false", lambda x: x in (0, 1), bool),
    "Choice": ("a name or a number", lambda x: isinstance(x, int | str), lambda x: x),
}
"""For each annotation of an attribute: its description, its check, and its conversion."""


def translate(path: Path) -> tuple[onnx.ModelProto, Path | None]:
    """Returns the ONNX model for the layer list at `path`, and the path of its weights."""
    layers = read_layers(path)
    if unknown := sorted({layer.type for layer in layers if layer.type.lower() not in _FUNCTIONS}):
        raise UnsupportedError(f"the layer types {unknown} are none of {', '.join(LAYERS)}")
    read = [port for layer in layers for port in layer.inputs]
    made = [port.name for layer in layers for port in layer.outputs]
    net = Net([*made, *(port.name for port in read)])
    values = {name: net.input(name, shape) for name, shape in _inputs(read, set(made)).items()}
    source = weights_beside(path) if any(layer.blobs for layer in layers) else None
    for layer, blobs in zip(layers, read_blobs(source, path, layers), strict=True):
        net.begin(layer.name, blobs, len(layer.outputs))
        try:
            results = _results(net, layer, [_checked(values[p.name], p) for p in layer.inputs])
        except ModelError as error:
            raise type(error)(f"in the {layer}: {error}") from None
        values.update((value.name, value) for value in results)
    consumed = {port.name for port in read}
    return net.finish([values[name] for name in made if name not in consumed]), source


def _inputs(read: Sequence[Port], made: set[str]) -> dict[str, Shape]:
    shapes = {name: shape for name, shape in read if name not in made and shape}
    if dangling := sorted({name for name, _ in read} - made - shapes.keys()):
        raise ModelError(f"no layer makes {dangling}, and without a shape they cannot be inputs")
    return shapes


def _results(net: Net, layer: Layer, inputs: list[Shaped]) -> list[Shaped]:
    function = _FUNCTIONS[layer.type.lower()]
    signature = inspect.signature(function)
    kinds = {n: p.annotation for n, p in signature.parameters.items() if p.kind == p.KEYWORD_ONLY}
    if unknown := sorted(layer.attributes.keys() - kinds.keys()):
        raise UnsupportedError(f"the attributes {unknown} are none of {', '.join(kinds)}")
    attributes = {name: _converted(name, x, kinds[name]) for name, x in layer.attributes.items()}
    try:
        signature.bind(net, *inputs, **attributes)
    except TypeError as error:
        raise ModelError(
            f"its {len(inputs)} inputs and its attributes do not fit: {error}"
        ) from None
    result = function(net, *inputs, **attributes)
    results = result if isinstance(result, list) else [result]
    if net.blobs:
        raise ModelError(f"it has no use for the blobs {[name for name, _ in net.blobs]}")
    if len(results) != len(layer.outputs):
        raise ModelError(f"it makes {len(results)} outputs, but names {len(layer.outputs)}")
    pairs = zip(results, layer.outputs, strict=True)
    return [_checked(net.named(_widened(net, x, port), port.name), port) for x, port in pairs]


def _converted(name: str, value: Any, annotation: str) -> Any:
    """Converts an attribute by its parameter's annotation. One number passes for a list."""
    if annotation.startswith("Sequence["):
        items = value if isinstance(value, list) else [value]
        return [_converted(name, item, annotation.removeprefix("Sequence[")[:-1]) for item in items]
    wanted, fits, convert = _KINDS[annotation.removesuffix(" | None")]
    if not fits(value):
        raise ModelError(f"{name} takes {wanted}, not {value!r:.40}")
    return convert(value)


def _widened(net: Net, value: Shaped, port: Port) -> Shaped:
    """Appends axes of size 1 to `value`, since a file may declare every tensor with four axes."""
    declared, rank = port.shape or (), len(value.shape)
    if set(declared[rank:]) != {1} or net.outputs > 1:
        return value
    return net.node("Unsqueeze", value, list(range(rank, len(declared))))


def _checked(value: Shaped, port: Port) -> Shaped:
    declared = port.shape or value.shape
    pairs = zip(value.shape, declared, strict=False)
    if len(declared) != len(value.shape) or any(a and b and a != b for a, b in pairs):
        raise ModelError(
            f"{value.name!r} has the shape {value.shape}, but is declared as {declared}"
        )
    return value
