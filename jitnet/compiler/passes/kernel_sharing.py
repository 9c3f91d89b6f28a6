"""Makes kernels that differ only in constants one kernel, by passing those as parameters.

    for i: x1[i] = x0[i];  for i: x1[i + 64] = x0[i];  ...    ->    for i: x1[i + p * 64] = x0[i]

So a concatenation or an unrolled loop compiles once, however many pieces it has. To the kernel, a
parameter is the counter of a host loop. It is always safe.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from jitnet.compiler.ir.dtypes import FLOAT32, INT32
from jitnet.compiler.ir.expr import Apply, Carry, Const, Expr, Load, Var, const, loads, serials
from jitnet.compiler.ir.kernel import HostLoop, Kernel, Step, Steps, launches
from jitnet.compiler.symbolic import build, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite, substitute

_MIN_KERNELS = 8

_Family: TypeAlias = dict[Kernel, dict[Expr, Const]]
"""Kernels with one skeleton, each with its constant for every placeholder."""

_Shared: TypeAlias = tuple[Kernel, tuple[int, ...]]


def share_kernels(steps: Steps) -> Steps:
    """Parameterizes each family of flat kernels that is large enough to repay it."""
    by_loops: defaultdict[object, list[Kernel]] = defaultdict(list)
    for kernel in dict.fromkeys(x.kernel for x in launches(steps) if not x.kernel.is_flash):
        by_loops[kernel.axes, len(kernel.stores)].append(kernel)
    families: defaultdict[Kernel, _Family] = defaultdict(dict)
    for kernel in (x for group in by_loops.values() if len(group) >= _MIN_KERNELS for x in group):
        skeleton, constants = _skeleton(kernel)
        families[skeleton][kernel] = constants
    shared: dict[Kernel, _Shared] = {}
    for skeleton, family in families.items():
        if len(family) >= _MIN_KERNELS:
            shared |= zip(family, _parameterized(skeleton, family), strict=True)
    return list(_with_shared(steps, shared)) if shared else steps


def _with_shared(steps: Steps, shared: Mapping[Kernel, _Shared]) -> Iterator[Step]:
    for step in steps:
        if isinstance(step, HostLoop):
            yield replace(step, steps=tuple(_with_shared(step.steps, shared)))
        elif found := shared.get(step.kernel):
            yield replace(step, kernel=found[0], parameters=found[1])
        else:
            yield step


def _skeleton(kernel: Kernel) -> tuple[Kernel, dict[Expr, Const]]:
    """Puts a placeholder for each float32 literal, and for the constant term of each offset and
    index comparison. Whatever reads only weights may be packed, and so stays as it is."""
    constants: dict[Expr, Const] = {}
    has_weights = any(load.source.constant for load in loads(*kernel.roots))

    def placeholder(number: Const) -> Expr:
        constants[new := Carry(-len(constants), number.dtype)] = number
        return new

    def shifted(position: Expr) -> Expr:
        term = const(polynomials.terms(position).get((), 0))
        return add(sub(position, term), placeholder(term))

    def change(old: Expr, args: list[Expr]) -> Expr:
        match old:
            case Load(source) if not source.constant:
                return Load(source, (shifted(args[0]),), args[1])
            case Apply("nonnegative") if not old.reads:
                return Apply(old.op, (shifted(args[0]),), old.dtype)
            case Apply(op, _, dtype):
                new = (placeholder(x) if _is_float32(x) else x for x in args)  # type: ignore[arg-type]
                return Apply(op, tuple(new), dtype)
        return rebuild(old, args)

    def enter(expr: Expr) -> bool:
        read = loads(expr) if has_weights and expr.reads else ()
        is_weight = bool(read) and all(load.source.constant for load in read)
        return not (expr.is_size or isinstance(expr, Var) or is_weight)

    kernel = kernel.with_roots(rewrite(kernel.roots, change, enter=enter))
    stores = tuple(replace(store, index=(shifted(*store.index),)) for store in kernel.stores)
    return replace(kernel, stores=stores), constants


def _is_float32(expr: Expr) -> bool:
    return isinstance(expr, Const) and expr.dtype == FLOAT32


def _parameterized(skeleton: Kernel, family: _Family) -> Iterator[_Shared]:
    """The family's kernel, with each member's parameters."""
    parameters: dict[tuple[int, ...], Var] = {}
    values = {
        placeholder: _formula([own[placeholder] for own in family.values()], parameters)
        for placeholder in next(iter(family.values()))
    }
    kernel = skeleton.with_roots(substitute(skeleton.roots, values))
    kernel = replace(kernel, counters=(*kernel.counters, *parameters.values()))
    return ((kernel, tuple(x[n] for x in parameters)) for n in range(len(family)))


def _formula(column: Sequence[Const], parameters: dict[tuple[int, ...], Var]) -> Expr:
    """One constant of every member, in terms of a parameter. It shows their common alignment."""

    def parameter(values: tuple[int, ...]) -> Var:
        return parameters.setdefault(values, Var(next(serials), const(max(values) + 1)))

    numbers = [x.value for x in column]
    if len({*column}) == 1:
        return column[0]
    if column[0].dtype == FLOAT32:
        bits = parameter(tuple(np.array(numbers, FLOAT32).view(np.uint32).tolist()))
        return build.apply("bitcast", build.cast(bits, INT32), dtype=FLOAT32)
    least = min(numbers)
    step = math.gcd(*(number - least for number in numbers))
    return add(mul(parameter(tuple((number - least) // step for number in numbers)), step), least)
