"""Splits an ATen graph into regions that jitnet compiles, and nodes that run in torch.

Each node gets the earliest level that its operands allow: an odd level is a region, and an even
one runs in torch. Views and arithmetic on sizes are *free*: they are repeated on whichever side
needs them. So no view is ever copied, and results alias each other and the inputs as in torch.
"""

from __future__ import annotations

import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from jitnet.errors import UnsupportedError
from jitnet.torch import dtypes, layouts
from jitnet.torch.explain import Fallback
from jitnet.torch.ops import CONVERTERS, ON_SIZES
from jitnet.torch.region import Region

aten = torch.ops.aten
_SIZE_QUERIES = (aten.sym_size.int, aten.sym_numel.default)
_BOOKKEEPING = ("aten::_assert", "aten::sym_", "aten::_local_scalar_dense", "aten::copy_")
"""Prefixes of ops that compute nothing: assertions, reads of sizes and numbers, and write-backs."""


def _tensors(nodes: Iterable[Any]) -> list[Any]:
    values = tree_leaves([node.meta.get("val") for node in nodes])
    return [x for x in values if isinstance(x, torch.Tensor)]


def _is_write_back(node: Any) -> bool:
    return node.target is aten.copy_.default and not node.users


def _as_function(target: Callable[..., Any]) -> Callable[..., Any]:
    """`target` as a plain function, which is what FX can generate a call of."""

    def step(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    return step


class Partitioner:
    """Builds the graph that calls the regions and the remaining nodes of `module`."""

    def __init__(
        self, module: Any, frozen: Collection[Any], fallback: bool, is_inference: bool
    ) -> None:
        self._module, self._frozen, self._fallback = module, frozen, fallback
        self._is_inference = is_inference
        for node in module.graph.find_nodes(
            op="call_function", target=aten._assert_tensor_metadata.default
        ):
            module.graph.erase_node(node)  # tracing has checked it
        module.graph.eliminate_dead_code()
        self._nodes = list(module.graph.nodes)
        gpus = (x.device for x in _tensors(self._nodes) if x.is_cuda)
        self._device = next(gpus, torch.device("cpu"))
        self._levels: dict[Any, int] = {}
        self._roots: dict[Any, dict[Any, None]] = {}
        """For each free node: the nodes that it is derived from, and that are not free."""
        self._outer, self._copies = torch.fx.Graph(), dict[Any, Any]()
        self._absorbed: set[Any] = set()
        """The write-backs that regions do themselves."""
        self._assign_levels()
        self._store_sole_views()

    def _roots_of(self, nodes: Iterable[Any]) -> dict[Any, None]:
        return {root: None for node in nodes for root in self._roots.get(node, (node,))}

    def _refusal(self, node: Any) -> str | None:
        """Why `node` cannot be in a region."""
        if (converter := CONVERTERS.get(node.target)) is None:
            return "jitnet has no converter for it"
        results, operands = _tensors([node]), _tensors(node.all_input_nodes)
        for x in *results, *operands:
            if x.dtype not in dtypes.SHARED or x.layout != torch.strided:
                return f"jitnet does not take {x.dtype} tensors of layout {x.layout}"
        if self._is_elsewhere(node):
            return f"it is not on {self._device}"
        if any(self._is_runtime_number(x) for x in node.all_input_nodes):
            return "it takes a float or a bool that is read from a tensor"
        return None if converter.accepts(node) else "jitnet does not support these arguments"

    def _is_elsewhere(self, node: Any) -> bool:
        """A GPU's op may read a 0-d tensor on the CPU, as a Python float becomes."""
        operands = (x for x in _tensors(node.all_input_nodes) if x.ndim or not x.is_cpu)
        return any(x.device != self._device for x in (*_tensors([node]), *operands))

    def _is_runtime_number(self, node: Any) -> bool:
        is_number = isinstance(node.meta.get("val"), torch.SymFloat | torch.SymBool)
        return is_number and node not in self._roots

    def _assign_levels(self) -> None:
        barrier = highest = 0
        for node in self._nodes:
            sources = node.all_input_nodes
            level = max((self._levels[x] for x in sources), default=0)
            if node.op != "call_function":
                level = highest + highest % 2 if node.op == "output" else 0
            elif self._is_free(node, level):
                self._roots[node] = self._roots_of(sources)
            elif node.target is operator.getitem or node.target in _SIZE_QUERIES:
                pass
            elif self._refusal(node) is None:
                level = max(level, barrier) | 1
            elif getattr(getattr(node.target, "_schema", None), "is_mutable", False):
                level = barrier = highest + highest % 2
            else:
                level = max(level + level % 2, barrier)
            self._levels[node], highest = level, max(highest, level)

    def _is_free(self, node: Any, level: int) -> bool:
        sources = node.all_input_nodes
        if node.target is operator.getitem:
            return sources[0] in self._roots
        if node.target in _SIZE_QUERIES:
            return False
        if node.target in ON_SIZES:
            return not _tensors(sources) and not any(map(self._is_runtime_number, sources))
        return layouts.is_view(node) and self._refusal(node) is None

    def _store_sole_views(self) -> None:
        """A result that is the only view of an inner tensor is stored in place of that tensor."""
        outside = [x for x in self._nodes if self._levels[x] % 2 == 0 and x not in self._roots]
        leaving = {x for node in outside for x in node.all_input_nodes}
        views = Counter(root for x in leaving for root in self._roots_of([x]))
        for node in self._nodes[-1].all_input_nodes:
            fake, roots = node.meta.get("val"), self._roots.get(node, ())
            if isinstance(fake, torch.Tensor) and roots and len(node.users) == 1:
                is_sole = all(self._levels[x] % 2 and views[x] == 1 for x in roots)
                if is_sole and layouts.exact_strides(fake) and fake.storage_offset() == 0:
                    del self._roots[node]

    def build(self) -> Any:
        """A module that computes what the given one does."""
        members, escaping = defaultdict[int, list[Any]](list), set[Any]()
        for node in self._nodes:
            if node not in self._roots:
                members[level := self._levels[node]].append(node)
                roots = self._roots_of(node.all_input_nodes)
                escaping.update(x for x in roots if self._levels[x] != level)
        for level, nodes in sorted(members.items()):
            if level % 2:
                self._add_region(nodes, [x for x in nodes if x in escaping])
            else:
                self._add_to_torch(nodes)
        return torch.fx.GraphModule(self._module, self._outer)

    def _outside(self, node: Any) -> Any:
        if node not in self._copies:
            self._copies[node] = self._outer.node_copy(node, self._outside)
        return self._copies[node]

    def _add_to_torch(self, nodes: list[Any]) -> None:
        left = (node for node in nodes if node not in self._absorbed)
        for are_writes, group in itertools.groupby(left, _is_write_back):
            if are_writes:  # one call for all
                pairs = [[*map(self._outside, node.args[:2])] for node in group]
                targets, sources = map(list, zip(*pairs, strict=True))
                self._outer.call_function(aten._foreach_copy_.default, (targets, sources))
                continue
            for node in group:
                copy = self._outside(node)
                if self._is_fallback(node):
                    reason = self._refusal(node) or ""
                    if not self._fallback:
                        raise UnsupportedError(f"{node.target} would run in torch: {reason}")
                    copy.target = _as_function(Fallback(node, reason))

    def _is_fallback(self, node: Any) -> bool:
        """Whether it computes something that a kernel of ours might have."""
        if not isinstance(node.target, torch._ops.OperatorBase) or layouts.is_view(node):
            return False
        name = node.target.name()
        is_transfer = self._device.type == "cuda" and self._is_elsewhere(node)
        return not (is_transfer or name.startswith((*_BOOKKEEPING, "_c10d_functional::")))

    def _add_region(self, nodes: list[Any], outputs: list[Any]) -> None:
        inside, inputs = dict.fromkeys(nodes), dict[Any, None]()
        pending = [x for node in nodes for x in node.all_input_nodes]
        for node in pending:
            if node in self._roots and node not in inside:
                inside[node] = None
                pending += node.all_input_nodes
            elif node not in inside:
                inputs[node] = None
        ordered = [node for node in self._nodes if node in inside]
        writes = {x: copy for x in outputs if (copy := self._sole_write_back(x, inside, inputs))}
        self._absorbed.update(writes.values())
        updates = {x: copy.args[0] for x, copy in writes.items()}
        settings = self._device, self._frozen, self._is_inference
        region = Region(list(inputs), ordered, outputs, updates, *settings)
        results = self._outer.call_function(_as_function(region), tuple(map(self._outside, inputs)))
        for position, node in enumerate(x for x in outputs if x not in updates):
            self._copies[node] = self._outer.call_function(operator.getitem, (results, position))

    def _sole_write_back(self, node: Any, inside: Collection[Any], inputs: Collection[Any]) -> Any:
        """The copy of `node` into an input of its region, if nothing outside reads either."""
        match self._readers_outside(node, inside):
            case [copy] if _is_write_back(copy) and copy.args[1] is node:
                target = copy.args[0]
                is_own = target in inputs and target.op == "placeholder"
                is_alone = is_own and self._readers_outside(target, inside) == [copy]
                return copy if is_alone and not self._is_elsewhere(copy) else None
        return None

    def _readers_outside(self, node: Any, inside: Collection[Any]) -> list[Any]:
        """The nodes that use `node` or a view of it, other than those `inside`."""
        own = (x for x in node.users if x not in inside or x in self._roots)
        groups = (self._readers_outside(x, inside) if x in self._roots else [x] for x in own)
        return [reader for group in groups for reader in group]
