"""Lowered precision: which stored values become halves, and what a contraction may round.

What a contraction reads is stored in half. So is what one makes, unless float32 data or a number
beyond the range of a half is added to it, as a mask or a residual stream is. Statistics, other
inner values, inputs and results stay float32, and so does all arithmetic.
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
    launches,
    map_kernels,
)
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite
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


def apply_mixed_precision(steps: Steps, outputs: Collection[Node]) -> Steps:
    """Demotes buffers and rounds constant operands. Only GEMM kernels keep their `precision`."""
    gemms = {x.kernel: _products(x.kernel) for x in launches(steps) if x.kernel.precision}
    if not gemms:
        return steps
    halves = _halves(gemms, kept={*outputs, *_carried(steps)})

    def changed(kernel: Kernel) -> Kernel:
        if not (found := gemms.get(kernel)):
            return _over(replace(kernel, precision=None), halves)
        kernel, rule = _rounding(kernel, found[-1]), partial(by_reciprocal, rounded=halves)
        roots = rewrite(kernel.roots, rule, enter=lambda x: x.reads)
        return _over(kernel.with_roots(roots), halves)

    return map_kernels(changed, steps)


def _products(kernel: Kernel) -> list[Contraction]:
    """The kernel's float32 contractions, or its weighted window. All else follows the last."""
    if whole := match_back_to_back(kernel):
        return [*whole.inner, whole.pv]
    product = match_contraction(kernel) or match_depthwise(kernel)
    return [product] if product and product.reduction.dtype == FLOAT32 else []


def _carried(steps: Steps) -> Iterator[Node]:
    for step in steps:
        if isinstance(step, HostLoop):
            yield from step.loop.yields
            yield from _carried(step.steps)


def _halves(
    products: dict[Kernel, list[Contraction]], kept: Collection[Node]
) -> dict[Source, Node]:
    """A node of halves for each value that is to be stored so."""
    halves: dict[Source, Node] = {}

    def halve(node: Source, half: DType) -> None:
        assert isinstance(node, Node)
        if has_free_layout(node) and node.dtype == FLOAT32 and node not in kept:
            halves.setdefault(node, Shrunk(node.shape, half, origin=node.origin, scope=node.scope))

    types = {x: half for x in products if products[x] and (half := storage_type(x.precision))}
    for kernel, half in types.items():
        for factor in (x for product in products[kernel] for x in (product.a, product.b)):
            if isinstance(factor, Load):
                halve(factor.source, half)
    for kernel, half in types.items():
        for store in kernel.stores:
            total = products[kernel][-1].reduction
            parts = walk([store.value], lambda part: () if part is total else part.args)  # noqa: B023
            if not any(_is_wide(part, half, halves) for part in parts):
                halve(store.target, half)
    return halves


def _is_wide(part: Expr, half: DType, halves: Collection[Source]) -> bool:
    """Whether `part` brings more into a sum than a half can hold. A bias or a scale does not."""
    if part.dtype != FLOAT32 or not isinstance(part, Const | Load):
        return False
    if isinstance(part, Const):
        return bool(abs(part.value) > finfo(half).max)
    source = source_of(part)
    if isinstance(source, Constant):
        return bool(np.abs(source.array).max() > finfo(half).max)
    return source not in halves and len(part.free) > 1


def _rounding(kernel: Kernel, product: Contraction) -> Kernel:
    """`kernel` with its constant factor rounded, so that it is packed in half."""
    half = storage_type(kernel.precision)
    if half is None or not (product.n and product.is_prepacked):
        return kernel
    weight = build.cast(build.cast(product.b, half), FLOAT32)
    total = build.reduce("add", product.k, build.apply("mul", product.a, weight))
    return kernel.with_roots(rewrite(kernel.roots, done={product.reduction: total}))


def by_reciprocal(old: Expr, args: list[Expr], rounded: Collection[Source] = ()) -> Expr:
    """Divides what a sum or a `rounded` value gives by multiplying, which is far quicker."""
    match new := rebuild(old, args):
        case Apply("div", (value, Const(value=divisor)), dtype) if 2**-20 < abs(divisor) < 2**20:
            is_sum = any(isinstance(part, Reduce) for part in walk([value]))
            if is_sum or any(load.source in rounded for load in loads(value)):
                return build.apply("mul", value, build.apply("div", const(1, dtype), new.args[1]))
    return new


def _over(kernel: Kernel, halves: dict[Source, Node]) -> Kernel:
    """`kernel`, reading and writing `halves`."""

    def widened(old: Expr, args: list[Expr]) -> Expr:
        if isinstance(old, Load) and old.source in halves:
            return build.cast(Load(halves[old.source], tuple(args[:-1]), args[-1]), FLOAT32)
        return rebuild(old, args)

    if any(load.source in halves for load in loads(*kernel.roots)):
        kernel = kernel.with_roots(rewrite(kernel.roots, widened, enter=lambda expr: expr.reads))
    stores = (
        replace(store, target=half, value=build.cast(store.value, half.dtype))
        if (half := halves.get(store.target))
        else store
        for store in kernel.stores
    )
    return replace(kernel, stores=tuple(stores))
