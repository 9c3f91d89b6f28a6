"""A model's declared inputs, outputs and metadata, as plain data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from jitnet.compiler.ir.dtypes import DType

Shape: TypeAlias = list[int | str | None]


@dataclass(frozen=True)
class TensorInfo:
    """A tensor's declared type and shape. Whatever the model leaves open is None."""

    name: str
    dtype: DType | None = None
    shape: tuple[int | str | None, ...] | None = None
    """A string names a dynamic axis."""
    sequence: bool = False
    """If set, the value is a list of such tensors."""
    optional: bool = False


class Declaration(NamedTuple):
    """An input or an output."""

    info: TensorInfo
    type: str | None
    """In the notation of ONNX's schemas, such as "seq(tensor(float))"."""
    shape: Shape
    """With each axis's name as the file spells it."""


class ModelMetadata(NamedTuple):
    """The metadata fields of a model file."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class Declarations(NamedTuple):
    """A model's interface."""

    inputs: list[Declaration]
    defaults: list[Declaration]
    """The inputs that have an initializer."""
    feedable: list[TensorInfo]
    """Both kinds of input, in the file's order."""
    outputs: list[Declaration]
    metadata: ModelMetadata
