"""Automatic mixed precision: chooses the buffers that are stored in 16 bits.

    t[i] = relu(x[i]); y = t @ w    ->    t[i] = f16(relu(x[i])); y = f32(t) @ f32(f16(w))

A GEMM's operands are demoted. So is its result, unless float32 data or a number beyond the 16-bit
range is added to it, as a residual stream or a mask is. Statistics, other intermediates, inputs and
outputs stay float32, and so does all arithmetic. It applies only to ops traced with a `precision`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from jitnet.compiler.analysis.attention import has_free_layout, match_back_to_back
from jitnet.compiler.analysis.contraction import Contraction, match_contraction, match_depthwise
from jitnet.compiler.ir.dtypes import FLOAT32, DType, as_dtype, finfo
from jitnet.compiler.ir.expr import Apply, Const, Expr, Load, Reduce, Source, const, loads, walk
from jitnet.compiler.ir.graph import Constant, Node, Precision, source_of
from jitnet.compiler.ir.kernel import (
    HostLoop,
    Kernel,
    Shrunk,
    Steps,
    Store,
    launches,
    map_kernels,
)
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite
from jitnet.compiler.target import CostModel
from jitnet.errors import ArgumentError

_SPELLINGS: dict[object, Precision] = {32: None, 16: "float16", "bf16": "bfloat16", "tf32": "tf32"}


def as_precision(spelling: int | str) -> Precision:
    """What a `precision=` argument means."""
    if type(spelling) not in (int, str) or spelling not in _SPELLINGS:
        raise ArgumentError(f"precision must be 32, 16, 'bf16' or 'tf32', not {spelling!r}")
    return _SPELLINGS[spelling]


def storage_type(precision: Precision) -> DType | None:
    """The type in which `precision` stores floats, unless that is float32."""
    return None if precision in (None, "tf32") else as_dtype(precision)


def apply_mixed_precision(steps: Steps, outputs: Collection[Node], cost_model: CostModel) -> Steps:
    """Demotes buffers and rounds constant operands. Only GEMM kernels keep their `precision`."""
    marked = (x.kernel for x in launches(steps) if x.kernel.precision)
    gemms = {kernel: _gemms_of(kernel, cost_model) for kernel in marked}
    if not gemms:
        return steps
    demoted = _demoted_nodes(gemms, kept={*outputs, *_carried(steps)})

    def changed(kernel: Kernel) -> Kernel:
        if not (found := gemms.get(kernel)):
            return _with_demoted_buffers(replace(kernel, precision=None), demoted)
        kernel, rule = (
            _with_rounded_weights(kernel, found[-1]),
            partial(by_reciprocal, rounded=demoted),
        )
        roots = rewrite(kernel.roots, rule, enter=lambda x: x.reads)
        return _with_demoted_buffers(kernel.with_roots(roots), demoted)

    return map_kernels(changed, steps)


def _gemms_of(kernel: Kernel, cost_model: CostModel) -> list[Contraction]:
    """The kernel's float32 GEMMs or its depthwise convolution. The epilogue follows the last."""
    if match := match_back_to_back(kernel):
        return [*match.inner, match.pv]
    if (gemm := match_contraction(kernel)) and cost_model.as_integer_gemm(kernel, gemm):
        return []
    gemm = gemm or match_depthwise(kernel)
    return [gemm] if gemm and gemm.reduction.dtype == FLOAT32 else []


def _carried(steps: Steps) -> Iterator[Node]:
    for step in steps:
        if isinstance(step, HostLoop):
            yield from step.loop.yields
            yield from _carried(step.steps)


def _demoted_nodes(
    gemms: dict[Kernel, list[Contraction]], kept: Collection[Node]
) -> dict[Source, Node]:
    """Maps each node that is to be stored in 16 bits to its replacement."""
    demoted: dict[Source, Node] = {}

    def demote(node: Source, low: DType) -> None:
        assert isinstance(node, Node)
        if has_free_layout(node) and node.dtype == FLOAT32 and node not in kept:
            demoted.setdefault(node, Shrunk(node.shape, low, origin=node.origin, scope=node.scope))

    types = {x: low for x in gemms if gemms[x] and (low := storage_type(x.precision))}
    for kernel, low in types.items():
        for operand in (x for gemm in gemms[kernel] for x in (gemm.a, gemm.b)):
            if isinstance(operand, Load):
                demote(operand.source, low)
    for kernel, low in types.items():
        reduction = gemms[kernel][-1].reduction
        for store in (x for x in kernel.stores if not _is_statistic(x, kernel)):
            parts = walk([store.value], lambda part: () if part is reduction else part.args)  # noqa: B023
            if not any(_needs_float32(part, low, demoted) for part in parts):
                demote(store.target, low)
    return demoted


def _is_statistic(store: Store, kernel: Kernel) -> bool:
    return kernel.is_flash and not all(any(x in i.free for i in store.index) for x in kernel.axes)


def _needs_float32(part: Expr, low: DType, demoted: Collection[Source]) -> bool:
    """Whether an epilogue input needs more than `low` holds. A bias or a scale does not."""
    if part.dtype != FLOAT32 or not isinstance(part, Const | Load):
        return False
    if isinstance(part, Const):
        return bool(abs(part.value) > finfo(low).max)
    source = source_of(part)
    if isinstance(source, Constant):
        return bool(np.abs(source.array).max() > finfo(low).max)
    return source not in demoted and len(part.free) > 1


def _with_rounded_weights(kernel: Kernel, gemm: Contraction) -> Kernel:
    """Rounds a constant B operand, so that it is prepacked in 16 bits."""
    low = storage_type(kernel.precision)
    if low is None or not (gemm.n and gemm.is_prepacked):
        return kernel
    weight = build.cast(build.cast(gemm.b, low), FLOAT32)
    reduction = build.reduce("add", gemm.k, build.apply("mul", gemm.a, weight))
    return kernel.with_roots(rewrite(kernel.roots, done={gemm.reduction: reduction}))


def by_reciprocal(old: Expr, args: list[Expr], rounded: Collection[Source] = ()) -> Expr:
    """Replaces `x / c` by `x * (1 / c)`, where x is inexact anyway: reduced or `rounded`."""
    match new := rebuild(old, args):
        case Apply("div", (value, Const(value=divisor)), dtype) if 2**-20 < abs(divisor) < 2**20:
            is_sum = any(isinstance(part, Reduce) for part in walk([value]))
            if is_sum or any(load.source in rounded for load in loads(value)):
                return build.apply("mul", value, build.apply("div", const(1, dtype), new.args[1]))
    return new


def _with_demoted_buffers(kernel: Kernel, demoted: dict[Source, Node]) -> Kernel:
    """`kernel`, loading and storing the `demoted` nodes."""

    def widened(old: Expr, args: list[Expr]) -> Expr:
        if isinstance(old, Load) and old.source in demoted:
            return build.cast(Load(demoted[old.source], tuple(args[:-1]), args[-1]), FLOAT32)
        return rebuild(old, args)

    if any(load.source in demoted for load in loads(*kernel.roots)):
        kernel = kernel.with_roots(rewrite(kernel.roots, widened, enter=lambda expr: expr.reads))
    stores = (
        replace(store, target=low, value=build.cast(store.value, low.dtype))
        if (low := demoted.get(store.target))
        else store
        for store in kernel.stores
    )
    return replace(kernel, stores=tuple(stores))
