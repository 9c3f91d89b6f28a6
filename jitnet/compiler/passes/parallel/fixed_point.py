"""Makes a long, narrow scatter of floats one of integers, which a GPU applies by atomics.

    y[to[e]] += x[e]    ->    top[to[e]] max= |x[e]|;  sum[to[e]] += fixed(x[e], top[to[e]])

Integers add up alike in any order, so every run gives the same bits. Each target has a scale of its
own, at which a term keeps at least 29 bits below the largest. A float has only 24.
"""

from __future__ import annotations

import math
from dataclasses import replace

from jitnet.compiler.analysis.loops import trip_count
from jitnet.compiler.analysis.scatters import WIDE, columns_of, is_long, is_scatter
from jitnet.compiler.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64
from jitnet.compiler.ir.expr import ZERO, Const, Expr, const
from jitnet.compiler.ir.graph import Node, Temporary
from jitnet.compiler.ir.kernel import Kernel, Launch, Step, Steps, Store
from jitnet.compiler.ir.primitives import identity
from jitnet.compiler.normalize.builder import masked
from jitnet.compiler.passes.launch_builder import LaunchBuilder, expand_launches, over
from jitnet.compiler.symbolic import build, index, intervals
from jitnet.compiler.symbolic.polynomials import product

_COUNT_BITS, _FRACTION, _BIAS = 32, 23, 127
_INFINITY, _MAGNITUDE = 0x7F800000, 0x7FFFFFFF


def use_fixed_point(steps: Steps) -> Steps:
    """Replaces each long and narrow scatter of float32 that adds, or keeps an extreme."""
    return expand_launches(_in_integers, steps)


def suits_fixed_point(scatter: Kernel) -> bool:
    """Whether it is narrow, and of a type and an operation that integers can stand for."""
    [store], is_narrow = scatter.stores, trip_count(columns_of(scatter).values()) < WIDE
    is_supported = store.value.dtype == FLOAT32 and store.combine in ("add", "maximum", "minimum")
    return is_narrow and is_supported


def _in_integers(launch: Launch) -> list[Step] | None:
    if not (is_scatter(kernel := launch.kernel) and is_long(kernel) and suits_fixed_point(kernel)):
        return None
    [store], scatter = kernel.stores, _Scatter(launch)
    assert store.combine
    total = scatter.sum() if store.combine == "add" else scatter.extreme(store.combine)
    result = over(scatter.axes, Store(store.target, scatter.axes, total, combine=store.combine))
    return [*scatter.launches.steps, replace(launch, kernel=result)]


def _of(op: str, x: Expr, y: Expr | int) -> Expr:
    return build.apply(op, x, y if isinstance(y, Expr) else const(y, x.dtype))


def _bits(x: Expr) -> Expr:
    return build.apply("bitcast", x, dtype=INT32)


def _power_of_two(exponent: Expr) -> Expr:
    return build.apply("bitcast", _of("shl", _of("add", exponent, 1023), 52), dtype=FLOAT64)


def _ordered(bits: Expr) -> Expr:
    """Maps a float's bits to an integer that sorts as the float does, and back."""
    return _of("xor", bits, _of("and", _of("shr", bits, 31), _MAGNITUDE))


class _Scatter:
    """Its methods give what the updates amount to, for the target's element at `axes`."""

    def __init__(self, launch: Launch) -> None:
        self._kernel, [self._store] = launch.kernel, launch.kernel.stores
        assert isinstance(self._store.target, Node)
        self._shape = self._store.target.shape
        self.axes = tuple(map(index.variable, self._shape))
        self.launches = LaunchBuilder(launch.origins, "it is a scatter, in fixed point")

    def _scattered(self, op: str, value: Expr) -> Node:
        """The integer `value`, combined by `op` into a buffer with the shape of the target."""
        node, start = Temporary(self._shape, value.dtype), identity(op, value.dtype)
        self.launches.add(over(self.axes, Store(node, self.axes, const(start, value.dtype))))
        store = Store(node, self._store.index, value, self._store.mask, op)
        self.launches.add(replace(self._kernel, stores=(store,)))
        return node

    def _added(self, value: Expr) -> Expr:
        return build.load(self._scattered("add", value), self.axes)

    def extreme(self, op: str) -> Expr:
        """The maximum or minimum. A NaN counts as beyond the infinity on that side."""
        value, is_max = self._store.value, op == "maximum"
        beyond, neutral = (_INFINITY + 1, ~_INFINITY) if is_max else (~(_INFINITY + 1), _INFINITY)
        key = build.apply(
            "where", _of("ne", value, value), const(beyond, INT32), _ordered(_bits(value))
        )
        best = _of(op, build.load(self._scattered(op, key), self.axes), neutral)
        return build.apply("bitcast", _ordered(best), dtype=FLOAT32)

    def sum(self) -> Expr:
        """The sum, which is minus zero if there is no term, so that adding it changes nothing."""
        value = self._store.value
        if isinstance(value, Const):
            count = self._added(const(1))
            total = build.cast(
                _of("mul", build.cast(count, FLOAT64), const(value.value, FLOAT64)), FLOAT32
            )
            return build.apply("where", _of("lt", ZERO, count), total, const(-0.0, FLOAT32))
        tops = self._scattered("maximum", _of("and", _bits(value), _MAGNITUDE))
        top = build.load(tops, self._store.index, self._store.mask)
        scaled = _of("mul", build.cast(value, FLOAT64), _power_of_two(self._shift(top)))
        # Where a term is infinite, the two halves of the sum count those of each sign instead.
        signs = (
            masked(_of("eq", value, const(x, FLOAT32)), const(n))
            for x, n in ((math.inf, 1), (-math.inf, 1 << _COUNT_BITS))
        )
        fixed = build.cast(build.apply("round", scaled), INT64)
        total = self._added(
            build.apply("where", _of("lt", top, _INFINITY), fixed, build.combine("or", signs))
        )
        return self._as_float(total, build.load(tops, self.axes))

    def _shift(self, top: Expr) -> Expr:
        """The power of two by which terms up to `top` are scaled, so that no sum overflows."""
        extents = (
            var.extent if var.extent.is_size else const(2**_COUNT_BITS)
            for var in self._kernel.sequential
        )
        count_bits = min(int(intervals.interval(product(extents))[1]).bit_length(), _COUNT_BITS)
        exponent = build.cast(_of("shr", _of("maximum", top, 0), _FRACTION), INT64)
        return _of("sub", const(61 - count_bits + _BIAS), exponent)

    def _as_float(self, total: Expr, top: Expr) -> Expr:
        unit = _power_of_two(build.apply("neg", self._shift(top)))
        finite = build.cast(_of("mul", build.cast(total, FLOAT64), unit), FLOAT32)
        counts = _of("and", total, 2**_COUNT_BITS - 1), _of("shr", total, _COUNT_BITS)
        up, down = (masked(_of("ne", n, 0), const(math.inf, FLOAT32)) for n in counts)
        cases = {
            _of("lt", top, 0): const(-0.0, FLOAT32),
            _of("lt", top, _INFINITY): finite,
            _of("eq", top, _INFINITY): _of("sub", up, down),
        }
        result: Expr = const(math.nan, FLOAT32)
        for condition, value in reversed(cases.items()):
            result = build.apply("where", condition, value, result)
        return result
