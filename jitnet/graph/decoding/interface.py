"""Finds the role of each input and output of a decoder-only model, as exporters name them."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

from jitnet.compiler.ir.dtypes import is_float, is_integer
from jitnet.errors import UnsupportedError
from jitnet.graph.analysis import execution_subgraph
from jitnet.graph.ir.graph import OnnxGraph, OnnxNode
from jitnet.graph.ir.interface import TensorInfo

LAST_POSITIONS, TOTAL_LENGTH = "jitnet::last_positions", "jitnet::total_length"
"""What each GroupQueryAttention node reads in place of the lengths that its graph computes."""

_ROLES = {
    "branch": r"use_cache",
    "last": r"seqlens_k",
    "total": r"total_seq",
    "start": r"past_seq",
    "one": r"logits_to_keep",
    "mask": r"mask",
    "positions": r"position|^pos(_ids)?$",
    "zeros": r"token_type",
    "ids": r"",
}
"""For each role of an input that is no cache, a pattern of its name. The first match counts."""


class Cache(NamedTuple):
    """One tensor of keys or values, which the model takes as `past` and returns as `present`."""

    past: TensorInfo
    present: str
    batch_axis: int | None
    axis: int
    """The axis of the tokens."""
    is_shared: bool
    """Whether GroupQueryAttention alone reads it, which takes a buffer of any capacity."""


@dataclass(frozen=True)
class Interface:
    """A decoder's nodes, and what to feed them."""

    nodes: tuple[OnnxNode, ...]
    ids: TensorInfo
    others: dict[str, list[TensorInfo]]
    """The other inputs that the nodes read, by their role."""
    caches: tuple[Cache, ...]
    logits: str

    @property
    def may_pad(self) -> bool:
        """Whether the nodes give the same logits if they also see empty places of the cache."""
        return all(cache.is_shared for cache in self.caches) and "mask" not in self.others

    def declared(self, axis: int) -> int | None:
        """The batch (0) or the number of new tokens (1), if the file fixes it."""
        size = self.ids.shape[axis] if self.ids.shape else None
        return size if isinstance(size, int) else None


def refuse(reason: str) -> NoReturn:
    """Raises the error for a file that cannot be decoded from."""
    raise UnsupportedError(f"this model is no decoder-only language model with a cache: {reason}")


def interface_of(graph: OnnxGraph) -> Interface:
    """Raises `UnsupportedError` unless `graph` maps ids and a cache to logits and a new cache."""
    inputs = [x for x in graph.inputs if x.name not in graph.constants]
    pasts = [x for x in inputs if x.dtype and is_float(x.dtype) and len(x.shape or ()) > 2]
    roles: dict[str, list[TensorInfo]] = {}
    for info in (x for x in inputs if x not in pasts):
        role = next(role for role, name in _ROLES.items() if re.search(name, info.name.lower()))
        roles.setdefault(role, []).append(info)
    pasts = [x for x in pasts if "mask" not in x.name.lower() or refuse(f"{x.name!r} is no matrix")]
    ids = _ids(roles.pop("ids", []))
    if not pasts:
        refuse("it takes no past keys and values. Export it with its cache")
    logits, presents = _outputs(graph, pasts)
    graph = replace(graph, nodes=execution_subgraph(graph, None, [logits, *presents]).nodes)
    pairs = zip(pasts, presents, strict=True)
    caches = tuple(_cache(graph, past, present, ids) for past, present in pairs)
    shared = {cache.past.name for cache in caches if cache.is_shared}
    nodes = tuple(_with_lengths(x) if shared.intersection(x.inputs) else x for x in graph.nodes)
    added = TensorInfo(LAST_POSITIONS), TensorInfo(TOTAL_LENGTH)
    graph = replace(graph, nodes=nodes, inputs=(*graph.inputs, *added))
    nodes = execution_subgraph(graph, None, [logits, *presents]).nodes
    read = {name for node in nodes for name in node.reads}
    used = {role: [x for x in infos if x.name in read] for role, infos in roles.items()}
    return Interface(nodes, ids, {role: x for role, x in used.items() if x}, caches, logits)


def _ids(candidates: list[TensorInfo]) -> TensorInfo:
    if len(candidates) > 1:
        refuse(f"only one of its inputs {[x.name for x in candidates]} can be the token ids")
    for info in candidates:
        if info.dtype and is_integer(info.dtype) and (info.shape is None or len(info.shape) == 2):
            return info
    refuse("it takes no matrix of integer token ids")


def _slot(name: str) -> tuple[str, ...]:
    """The layer and the kind in a name such as "past_key_values.3.key" or "present_key_3"."""
    name = re.sub(r"key_?values?", "", name.lower())
    return *re.findall(r"\d+", name), *re.findall(r"key|value", name)


def _outputs(graph: OnnxGraph, pasts: list[TensorInfo]) -> tuple[str, list[str]]:
    """The logits, and the output for each of `pasts`: by name if possible, and else by order."""
    names = [info.name for info in graph.outputs]
    logits = next((name for name in names if "logits" in name.lower()), names[0])
    others = [name for name in names if name != logits]
    by_slot, slots = {_slot(name): name for name in others}, [_slot(x.name) for x in pasts]
    if len({*slots}) == len(slots) and len(by_slot) == len(others) and by_slot.keys() >= {*slots}:
        return logits, [by_slot[slot] for slot in slots]
    if len(others) != len(pasts):
        refuse(f"it takes {len(pasts)} past tensors, but returns {len(others)} beside {logits!r}")
    return logits, others


def _cache(graph: OnnxGraph, past: TensorInfo, present: str, ids: TensorInfo) -> Cache:
    match graph.consumers.get(past.name, []):
        case [node] if node.kind == "com.microsoft::GroupQueryAttention":
            if (past.name, present) in zip(node.inputs[3:5], node.outputs[1:3], strict=False):
                return Cache(past, present, 0, 2, is_shared=True)
    dynamic = [axis for axis, size in enumerate(past.shape or ()) if not isinstance(size, int)]
    batch_name = ids.shape[0] if ids.shape else None
    if len(dynamic) == 1 and (batch_name is None or past.shape[dynamic[0]] != batch_name):  # type: ignore[index]
        return Cache(past, present, None, dynamic[0], is_shared=False)
    if len(dynamic) != 2:
        refuse(f"{past.name!r} must be dynamic in its length, and at most its batch: {past.shape}")
    return Cache(past, present, dynamic[0], dynamic[1], is_shared=False)


def _with_lengths(node: OnnxNode) -> OnnxNode:
    return replace(node, inputs=(*node.inputs[:5], LAST_POSITIONS, TOTAL_LENGTH, *node.inputs[7:]))
