"""Splits the joint graph into its two passes, and lays out the values that pass between them."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition

from jitnet.torch import layouts
from jitnet.torch.ops import CONVERTERS

aten = torch.ops.aten


def split(joint: Any, inputs: Any, **settings: Any) -> tuple[Any, Any]:
    """The forward and the backward graph. Saved images are marked to be stored channels-last.

    That is how a convolution writes and reads them, and the program never sees them.
    """
    forward, backward = min_cut_rematerialization_partition(joint, inputs, **settings)
    results = forward.graph.find_nodes(op="output")[0].args[0]
    counts, images = Counter(results), _images(forward)
    readers = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    for node in results[settings["num_fwd_outputs"] :]:
        if node in images and counts[node] == 1 and node.name in readers:
            users = [*(x for x in node.users if x.op != "output"), *readers[node.name].users]
            if all(map(_takes_any_strides, users)):
                node.meta[layouts.ORDER] = (0, *range(2, images[node]), 1)
    return forward, backward


def _images(module: Any) -> dict[Any, int]:
    """The convolutions, and what follows from them without a view, each with its rank."""
    images: dict[Any, int] = {}
    for node in module.graph.nodes:
        fake = node.meta.get("val")
        rank = getattr(fake[0] if isinstance(fake, tuple) and fake else fake, "ndim", 0)
        follows = any(images.get(x) == rank for x in node.all_input_nodes)
        if node.target is aten.convolution.default or (follows and not layouts.is_view(node)):
            images[node] = rank
    return images


def _takes_any_strides(node: Any) -> bool:
    """A view, or a node that runs in torch, may rely on the strides that tracing saw."""
    if node.target is aten.alias.default:
        return all(map(_takes_any_strides, node.users))
    converter = CONVERTERS.get(node.target)
    return converter is not None and not layouts.is_view(node) and converter.accepts(node)
