"""Parameter inference: telling a model's weights from its other constants by how they are used.

A file does not mark its parameters. A constant counts as one if it is the weight input of a layer,
or if a gradient could reach it and it looks like neither a scalar nor a mask.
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
    """What a tensor is used as. Among several uses, the greatest wins."""

    SETTING = 0  # no gradient reaches it
    OPERAND = 1
    WEIGHT = 2
    STATISTIC = 3


def _each(kinds: str, *slots: int, domain: str = "") -> dict[str, Collection[int]]:
    """Table rows that give the same input positions to several node types."""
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
"""The differentiable inputs of the node types that also have non-differentiable ones."""
_MOVES = {
    **_each("Cast CastLike Expand Flatten Identity Reshape Slice Split Squeeze Tile", 0),
    **_each("Transpose Unsqueeze", 0),
    "Concat": range(1 << 30),
}
"""The inputs through which exporters rearrange a weight on the way to its layer."""
_MASKED = 1e4  # what is added to a score to hide it is at least this large


@dataclass
class Use:
    """The merged uses of one tensor."""

    role: Role = Role.SETTING
    readers: dict[str, None] = field(default_factory=dict)
    """The names of the nodes that read it, directly or once it has been rearranged."""

    def join(self, other: Use) -> None:
        self.role = max(self.role, other.role)
        self.readers |= other.readers


def uses_of_constants(graph: OnnxGraph) -> dict[IdentityKey, Use]:
    """How each constant array is used, in `graph` and its subgraphs."""
    found: defaultdict[IdentityKey, Use] = defaultdict(Use)
    _propagate(graph, Role.OPERAND, found)
    return found


def _propagate(graph: OnnxGraph, role: Role, found: dict[IdentityKey, Use]) -> dict[str, Use]:
    """Propagates roles backwards from the outputs' `role`. Returns the captured tensors' uses."""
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
            for name, use in _propagate(inner, min(after.role, Role.OPERAND), found).items():
                uses[name].join(use)
    for name, array in graph.constants.items():
        found[IdentityKey(array)].join(uses[name])
    return {name: uses[name] for name in graph.captured}


def _role(graph: OnnxGraph, node: OnnxNode, slot: int, result: Role) -> Role:
    """The role of the input `slot` of `node`, given the role of its result."""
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
    """Whether to train a constant with `role`. An `initializer` counts even if it is uniform."""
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
    has_mask_values = (low, high) == (0, 1) or low <= -_MASKED
    return has_mask_values and bool(np.all((array == low) | (array == high)))


def transposed_copies(arrays: Collection[Array]) -> Iterator[tuple[Array, Array]]:
    """Yields (copy, original) for each matrix that is the transpose of an earlier one.

    Exporters store tied weights so. Uniform and symmetric matrices, which could match by chance, do
    not count.
    """
    buckets: defaultdict[object, list[Array]] = defaultdict(list)
    for array in (array for array in arrays if array.ndim == 2 and min(array.shape) > 1):
        earlier = buckets[array.dtype, array.size, float(array[0, 0]), float(array[-1, -1])]
        matches = (other for other in earlier if np.array_equal(other, array.T))
        original = next(matches, None)
        if original is None or is_uniform(array) or np.array_equal(original, array):
            earlier.append(array)
        else:
            yield array, original
