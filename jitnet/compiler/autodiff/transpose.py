"""The gradient of a read `x[f(i)]`: a gather where `f` can be inverted, and else a scatter.

Inverting solves `f(i) = s` for `i`, one axis of `x` at a time. A variable that `s` determines is
*kept*, and the others are summed over. So a window's gradient is a window again, and a
contraction's a contraction.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TypeAlias

from jitnet.compiler.autodiff.builder import GraphBuilder, freshen, masked, widened
from jitnet.compiler.ir.expr import ONE, TRUE, ZERO, Apply, Const, Expr, Load, Var, variables, walk
from jitnet.compiler.ir.graph import Node, source_of
from jitnet.compiler.symbolic import build, index, intervals, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, product, sub
from jitnet.compiler.symbolic.rewriting import substitute, substitute_where
from jitnet.compiler.symbolic.shape_env import ShapeEnv, estimate

_System: TypeAlias = tuple[Sequence[Expr], Sequence[Expr], Sequence[Expr]]
"""For each equation: the position that is read, the index that it must equal, and its range."""


class _NotInvertible(Exception):
    """The index map has a form that the solver does not know."""


def transposed(load: Load, domain: Sequence[Expr], value: Expr, make: GraphBuilder) -> Node:
    """For each element of the load's source, the sum of `value` over the points that read it."""
    source = source_of(load)
    domain, (value, mask, *position) = freshen(domain, value, load.mask, *load.index)
    loops = [var for var in domain if isinstance(var, Var)]
    axes = tuple(map(index.variable, source.shape))
    implied = build.conjuncts(build.inside(position, source.shape))
    extra = build.all_of(part for part in build.conjuncts(mask) if part not in implied)
    systems: list[_System] = [(position, axes, source.shape)]
    if extra is mask:  # a reshape is one flat equation, provided that no axis overruns
        steps = index.strides(source.shape)
        flat = [index.offset(position, steps)]
        if _divisions(position, loops) and not _divisions(flat, loops):
            systems.insert(0, (flat, [index.offset(axes, steps)], [product(source.shape)]))
    for positions, targets, sizes in systems:
        with contextlib.suppress(_NotInvertible):
            body = _Solver(loops, positions, masked(extra, value)).solve(targets, sizes, make)
            return make.over(axes, body, source.dtype)
    moving = tuple(var for var in loops if any(var in part.free for part in (mask, *position)))
    value = build.reduce("add", (var for var in loops if var not in moving), value)
    zeros = make.full(source.shape, 0, value.dtype)
    sums = make.scatter(zeros, moving, tuple(position), value, mask, "add")
    return make.like(source, lambda i: build.load(sums, i))


def _divisions(positions: Sequence[Expr], loops: Sequence[Var]) -> list[Apply]:
    found = (part for part in walk(positions) if isinstance(part, Apply))
    return [p for p in found if p.op in ("index_div", "index_mod") and not p.free.isdisjoint(loops)]


class _Solver:
    """Changes the variables of a sum until each is either summed or given by the element."""

    def __init__(self, loops: Sequence[Var], positions: Sequence[Expr], value: Expr) -> None:
        self._summed, self._positions = list(loops), list(positions)
        self._kept: dict[Expr, Expr] = {}
        self._conditions: list[Expr] = []
        # Factors stay apart, so that a mask goes only on those that need it.
        self._factors = [value]
        if isinstance(value, Apply) and value.op == "mul":
            self._factors = list(value.args)

    def solve(self, targets: Sequence[Expr], sizes: Sequence[Expr], make: GraphBuilder) -> Expr:
        """The sum over the points whose positions equal `targets`, which lie within `sizes`."""
        if any(position.reads for position in self._positions):
            raise _NotInvertible
        while divisions := _divisions(self._positions, self._summed):
            self._split(*divisions[0].args)
        for number, (target, size) in enumerate(zip(targets, sizes, strict=True)):
            self._equate(number, target, size)
        value = self._factors[0] if len(self._factors) == 1 else build.apply("mul", *self._factors)
        table = make.over(list(self._kept), build.reduce("add", self._summed, value))
        position = tuple(self._kept.values())
        mask = build.all_of([*self._conditions, build.inside(position, table.shape)])
        return widened(build.load(table, position, mask))

    def _replace(self, var: Var, value: Expr, new: Sequence[Expr] = (), valid: Expr = TRUE) -> None:
        """Puts `value` for `var`, and sums over `new` instead. Out of its range, nothing counts."""
        valid = build.all_of([valid, build.inside([value], [var.extent])])
        place = self._summed.index(var)
        self._summed[place : place + 1] = [v for v in new if isinstance(v, Var)]
        self._positions = substitute(self._positions, {var: value})
        reached = [n for n, factor in enumerate(self._factors) if var in factor.free] or [0]
        for n in reached:
            self._factors[n] = substitute_where(self._factors[n], {var: value}, valid)

    def _split(self, value: Expr, divisor: Expr) -> None:
        """Takes a variable that is divided as its quotient and its remainder."""
        moving = [var for var in variables(value) if var in self._summed]
        start = sub(value, moving[0])
        if not start.is_size:
            raise _NotInvertible
        phase = index.mod(start, divisor)
        count = index.floordiv(add(moving[0].extent, phase, divisor, -1), divisor)
        coarse, fine = index.variable(count), index.variable(divisor)
        before = len(_divisions(self._positions, self._summed))
        self._replace(moving[0], sub(add(mul(coarse, divisor), fine), phase), [coarse, fine])
        if len(_divisions(self._positions, self._summed)) >= before:
            raise _NotInvertible

    def _steps(self, number: int) -> tuple[dict[Var, Expr], Expr]:
        """The positive stride of each summed variable in one position, and the rest of it."""
        steps: dict[Var, Expr] = {}
        for var in [var for var in self._summed if var in self._positions[number].free]:
            step = polynomials.stride(self._positions[number], var)
            if step is None or not step.is_size:
                raise _NotInvertible
            if ShapeEnv(None)[step] < 0:
                flipped = index.variable(var.extent)
                self._replace(var, sub(var.extent, add(flipped, 1)), [flipped])
                return self._steps(number)
            if not intervals.nonnegative(sub(step, 1)):
                raise _NotInvertible
            steps[var] = step
        return steps, sub(self._positions[number], add(*map(mul, steps, steps.values())))

    def _equate(self, number: int, target: Expr, size: Expr) -> None:
        """Solves one equation. Strides that leave no overlap are the digits of a number."""
        steps, rest = self._steps(number)
        order = sorted(steps, key=lambda var: -estimate(steps[var]))
        spans = [mul(steps[var], sub(var.extent, 1)) for var in order]
        gaps = (sub(steps[var], add(1, *spans[n + 1 :])) for n, var in enumerate(order))
        if not all(map(intervals.nonnegative, gaps)):
            self._window(steps, rest, target, size)
            return
        left = sub(target, *substitute([rest], self._kept))  # no two points read one element
        for var in order:
            self._summed.remove(var)
            self._kept[var] = index.floordiv(left, steps[var])
            left = index.mod(left, steps[var])
        self._conditions.append(build.equal(left, ZERO))

    def _window(self, steps: dict[Var, Expr], rest: Expr, target: Expr, size: Expr) -> None:
        """Windows overlap: the first variable is solved for, and the taps stay summed."""
        (pivot, stride), *taps = steps.items()
        if len(taps) == 1 and taps[0][1] is ONE and rest.is_size and isinstance(stride, Const):
            # Only every stride-th tap reaches an element, so count those by the element's phase.
            first, last = (index.floordiv(sub(end, rest), stride) for end in (ZERO, sub(size, 1)))
            coarse, phase = index.variable(add(sub(last, first), 1)), index.variable(stride)
            tap = index.variable(index.floordiv(add(taps[0][0].extent, stride, -1), stride))
            self._replace(taps[0][0], add(mul(tap, stride), phase), [tap])
            self._replace(pivot, sub(add(coarse, first), tap))
            shifted = sub(target, rest)
            solved = {coarse: sub(index.floordiv(shifted, stride), first)}
            solved[phase] = index.mod(shifted, stride)
        else:
            here = index.variable(size)
            left = sub(here, add(rest, *(mul(var, step) for var, step in taps)))
            hits = build.equal(index.mod(left, stride), ZERO)
            self._replace(pivot, index.floordiv(left, stride), valid=hits)
            solved = {here: target}
        self._kept.update({var: value for var, value in solved.items() if isinstance(var, Var)})
