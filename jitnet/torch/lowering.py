"""Traces ATen nodes into jitnet's graph IR, by their converters."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable
from typing import Any

import torch

import jitnet.lang as jl
from jitnet.compiler.ir.graph import Origin
from jitnet.errors import CompileError
from jitnet.lang import Value
from jitnet.lang.tracing import name_scope
from jitnet.torch.dtypes import from_torch
from jitnet.torch.ops import ARITHMETIC, CONVERTERS, ON_SIZES

_KEY_STEP = 0x2545F4914F6C  # separates the keys of a region's random ops


def draws_numbers(node: Any) -> bool:
    """Whether the converter of `node` needs a random key."""
    return node.target in CONVERTERS and "key" in CONVERTERS[node.target].keywords


def lower(nodes: Iterable[Any], values: dict[Any, Any], seed: Value | None) -> None:
    """Adds the value of each of `nodes` to `values`, which holds their operands."""
    for number, node in enumerate(nodes):
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.target is operator.getitem:
            values[node] = args[0][args[1]]
        elif node.target in ON_SIZES:
            values[node] = ON_SIZES[node.target](*args)
        else:
            key = seed + number * _KEY_STEP if seed is not None and draws_numbers(node) else None
            values[node] = _converted(node, args, kwargs, key)


def _converted(node: Any, args: Any, kwargs: Any, key: Value | None) -> Any:
    fake, name = node.meta["val"], node.target.overloadpacket.__name__.strip("_")
    if (
        isinstance(fake, torch.Tensor)
        and all(type(n) is int for n in fake.shape)
        and not fake.numel()
    ):
        return jl.zeros(tuple(fake.shape), from_torch(fake.dtype))
    # A wrapped op names its own kernels, and a jitted function in it must see tensors.
    is_own = node.target.namespace == "jitnet"
    scope = name_scope(Origin(name, node.name))
    with contextlib.nullcontext() if is_own else scope:
        result = CONVERTERS[node.target](node, args, kwargs, key)
        if isinstance(fake, torch.Tensor):
            return _conformed(result, fake, node, _stays_wide(node))
        return [_conformed(*pair, node) for pair in zip(result, fake, strict=True)]


def _stays_wide(node: Any) -> bool:
    """Whether `node` only hands its 16-bit result on to more arithmetic, and so need not round it.

    A value with several users is rounded, so that they all see the same number.
    """
    if node.target not in ARITHMETIC or len(node.users) != 1:
        return False
    [user], fake = node.users, node.meta["val"]
    return user.target in ARITHMETIC and jl.is_half(from_torch(fake.dtype))


def _conformed(result: Value | None, fake: Any, node: Any, is_wide: bool = False) -> Value | None:
    """`result` in the type that torch expects. A wrong shape would corrupt memory."""
    if result is None or fake is None:
        return None
    dtype, sizes = from_torch(fake.dtype), zip(result.shape, fake.shape, strict=False)
    if all(type(n) is int for n in fake.shape) and not fake.numel():
        return jl.zeros(tuple(fake.shape), dtype)
    if result.ndim != fake.ndim or any(type(size) is int and own != size for own, size in sizes):
        raise CompileError(f"{node.target} gave the shape {result.shape}, not {tuple(fake.shape)}")
    return result if is_wide or result.dtype == dtype else jl.cast(result, dtype)
