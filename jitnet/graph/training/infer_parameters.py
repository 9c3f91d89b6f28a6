"""Telling a model's weights from its other constants, by how the graph uses them.

A file does not mark its parameters. A constant is taken for one if it fills a layer's slot for a
weight, or if a gradient could reach it and it looks like neither a scalar nor a mask.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from jitnet.compiler.ir.dtypes import Array, is_float
from jitnet.graph.ir.graph import OnnxGraph, OnnxNode
from jitnet.graph.ops.contrib.fused import MICROSOFT
from jitnet.graph.ops.operands import FLOAT_TYPES
from jitnet.utils.identity import IdentityKey


class Role(IntEnum):
    """What a tensor is used as. Of several uses, the greatest counts."""

    SETTING = 0
    OPERAND = 1
    WEIGHT = 2
    STATISTIC = 3


def _each(kinds: str, *slots: int, domain: str = "") -> dict[str, Collection[int]]:
    """Rows of a table, which give the same inputs for each of some node types."""
    return {f"{domain}::{kind}" if domain else kind: slots for kind in kinds.split()}


_WEIGHT_SLOTS = {
    **_each("Conv ConvTranspose PRelu RMSNormalization SimplifiedLayerNormalization", 1, 2),
    **_each("BatchNormalization GroupNormalization InstanceNormalization LayerNormalization", 1, 2),
    **_each("Gemm MatMul", 0, 1, 2),
    **_each("GRU LSTM RNN", 1, 2, 3, 7),
    **_each("Attention FusedConv", 1, 2, domain=MICROSOFT),
    **_each("BiasAdd BiasGelu BiasSplitGelu FastGelu", 1, domain=MICROSOFT),
    **_each("EmbedLayerNormalization", 2, 3, 4, 5, 6, domain=MICROSOFT),
    **_each("FusedGemm FusedMatMul", 0, 1, 2, domain=MICROSOFT),
    **_each("MultiHeadAttention", 3, domain=MICROSOFT),
    **_each("SkipLayerNormalization SkipSimplifiedLayerNormalization", 2, 3, 4, domain=MICROSOFT),
}
"""The inputs of each layer that hold its weights."""
_GRADIENT_SLOTS = {
    **_each("And Or Xor Not Equal Greater GreaterOrEqual Less LessOrEqual IsInf IsNaN Shape Size"),
    **_each("ArgMax ArgMin Ceil Floor Round Sign NonZero NonMaxSuppression OneHot Range EyeLike"),
    **_each("If QuantizeLinear DequantizeLinear DynamicQuantizeLinear QLinearConv QLinearMatMul"),
    **_each("CastLike Clip Dropout Pad Pow Resize Upsample RoiAlign RotaryEmbedding STFT", 0),
    **_each("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", 0),
    **_each("Attention", 0, 1, 2, 4, 5),
    **_each("Attention", 0, 1, 2, 4, domain=MICROSOFT),
    **_each("GroupQueryAttention", 0, 1, 2, 3, 4, 11, 14, 15, domain=MICROSOFT),
    **_each("MultiHeadAttention", 0, 1, 2, 3, 6, 7, domain=MICROSOFT),
    **_each("RotaryEmbedding", 0, domain=MICROSOFT),
}
"""The only inputs that can be learned, for the node types whose others are settings."""
_MOVES = {
    **_each("Cast CastLike Expand Flatten Identity Reshape Slice Split Squeeze Tile", 0),
    **_each("Transpose Unsqueeze", 0),
    "Concat": range(1 << 30),
}
"""The inputs that exporters rearrange a weight through, on the way to its layer."""
_MASKED = 1e4  # what is added to a score to hide it is at least this large


@dataclass
class Use:
    """All that a graph does with one tensor."""

    role: Role = Role.SETTING
    readers: dict[str, None] = field(default_factory=dict)
    """The names of the nodes that read it, directly or once it has been rearranged."""

    def join(self, other: Use) -> None:
        """Adds the uses `other`."""
        self.role = max(self.role, other.role)
        self.readers |= other.readers


def uses_of_constants(graph: OnnxGraph) -> dict[IdentityKey, Use]:
    """How each constant array is used, in `graph` and the graphs in it."""
    found: defaultdict[IdentityKey, Use] = defaultdict(Use)
    _follow(graph, Role.OPERAND, found)
    return found


def _follow(graph: OnnxGraph, role: Role, found: defaultdict[IdentityKey, Use]) -> dict[str, Use]:
    """Goes back from the outputs, which have `role`. Returns the uses of what is captured."""
    uses = defaultdict(Use, {info.name: Use(role) for info in graph.outputs})
    for node in reversed(graph.nodes):
        after = Use()
        for name in filter(None, node.outputs):
            after.join(uses[name])
        for slot, name in enumerate(node.inputs):
            if slot in _MOVES.get(node.kind, ()) and not _drops_gradient(node):
                uses[name].join(after)
            uses[name].join(Use(_role(graph, node, slot, after.role), {node.name: None}))
        for inner in node.subgraphs:
            for name, use in _follow(inner, min(after.role, Role.OPERAND), found).items():
                uses[name].join(use)
    for name, array in graph.constants.items():
        found[IdentityKey(array)].join(uses[name])
    return {name: uses[name] for name in graph.captured}


def _role(graph: OnnxGraph, node: OnnxNode, slot: int, result: Role) -> Role:
    """What `node` uses its input `slot` as, given the role of its result."""
    if node.kind == "BatchNormalization" and slot >= 3:
        return Role.STATISTIC
    if result is Role.SETTING or slot not in _GRADIENT_SLOTS.get(node.kind, (slot,)):
        return Role.SETTING
    if _drops_gradient(node):
        return Role.SETTING
    before = {graph.producers[name].kind for name in node.inputs if name in graph.producers}
    if node.kind == "InstanceNormalization" and "Reshape" in before:
        # An exported GroupNorm has ones and zeros here, and its weights in the nodes that follow.
        constant = graph.constants.get(node.inputs[slot])
        return Role.SETTING if constant is not None and is_uniform(constant) else Role.WEIGHT
    is_bias = node.kind == "Add" and not before.isdisjoint(("MatMul", "Conv"))
    if is_bias and getattr(graph.constants.get(node.inputs[slot]), "shape", None) == (1,):
        return Role.WEIGHT
    return Role.WEIGHT if slot in _WEIGHT_SLOTS.get(node.kind, ()) else Role.OPERAND


def _drops_gradient(node: OnnxNode) -> bool:
    return node.kind == "Cast" and node.attributes.get("to") not in FLOAT_TYPES


def is_uniform(array: Array) -> bool:
    """Whether all elements are the same."""
    return array.size > 0 and bool(array.min() == array.max())


def is_parameter(array: Array, role: Role, initializer: bool) -> bool:
    """Whether a constant with `role` is to be trained. An `initializer` is likelier to be."""
    is_quantized = not is_float(array.dtype) or array.dtype.itemsize == 1
    if is_quantized or array.ndim == 0 or array.size == 0:
        return False
    if role is not Role.OPERAND:
        return role is Role.WEIGHT
    return array.size > 1 and not _is_mask(array) and (initializer or not is_uniform(array))


def _is_mask(array: Array) -> bool:
    low, high = float(array.min()), float(array.max())
    if not (np.isfinite(low) and np.isfinite(high)):
        return True
    telling = (low, high) == (0, 1) or low <= -_MASKED
    return telling and bool(np.all((array == low) | (array == high)))


def transposed_copies(arrays: Collection[Array]) -> Iterator[tuple[Array, Array]]:
    """Each matrix that is the transpose of an earlier one, with that one.

    Exporters store a tied weight so. One that could be equal by chance does not count.
    """
    alike: defaultdict[object, list[Array]] = defaultdict(list)
    for array in (array for array in arrays if array.ndim == 2 and min(array.shape) > 1):
        earlier = alike[array.dtype, array.size, float(array[0, 0]), float(array[-1, -1])]
        twins = (other for other in earlier if np.array_equal(other, array.T))
        original = next(twins, None)
        if original is None or is_uniform(array) or np.array_equal(original, array):
            earlier.append(array)
        else:
            yield array, original
