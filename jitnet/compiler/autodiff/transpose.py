"""The transpose of a load `x[f(i)]`: a gather if the index map `f` inverts, else a scatter-add.

Inverting solves `f(i) = s` for `i`, one axis of `x` at a time. A variable that `s` determines is
*kept*, and the others are summed over. So a convolution transposes to a convolution, and a
contraction to a contraction:

    y[i] = sum(w[k] * x[i + k] for k)    gives    dx[s] = sum(w[k] * dy[s - k] for k)
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TypeAlias

from jitnet.compiler.analysis.loops import is_short, trip_count, unrolled
from jitnet.compiler.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Apply,
    Const,
    Expr,
    Load,
    Reduce,
    Var,
    variables,
    walk,
)
from jitnet.compiler.ir.graph import Compute, Node, source_of
from jitnet.compiler.normalize.builder import GraphBuilder, freshen, masked, read, widened
from jitnet.compiler.symbolic import build, index, intervals, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, product, sub
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite, substitute, substitute_where
from jitnet.compiler.symbolic.shape_env import LONG_SYMBOL, ShapeEnv, estimate

_System: TypeAlias = tuple[Sequence[Expr], Sequence[Expr], Sequence[Expr]]
"""For each equation: the index that is loaded, the index that it must equal, and its range."""


_MIN_GAIN = 2


class _NotInvertible(Exception):
    """The index map has a form that the solver does not know."""


def transpose_load(load: Load, domain: Sequence[Expr], value: Expr, graph: GraphBuilder) -> Node:
    """The source's cotangent: for each element, the sum of `value` over the loads of it."""
    source = source_of(load)
    domain, (value, mask, *position) = freshen(domain, value, load.mask, *load.index)
    loops = [var for var in domain if isinstance(var, Var)]
    varying = [var for var in loops if any(var in part.free for part in (mask, *position))]
    bounding = {x for var in loops if not var.extent.is_size for x in var.free}
    nest = sorted(loops, key=lambda var: var not in bounding)  # a ragged loop's work is hoisted
    summed = build.reduce("add", (var for var in nest if var not in varying), value)
    if not all(var.extent.is_size for var in loops):
        loops, value = varying, summed
    axes = tuple(map(index.variable, source.shape))
    implied = build.conjuncts(build.inside(position, source.shape))
    extra = build.all_of(part for part in build.conjuncts(mask) if part not in implied)
    # A mask on the source's own axes goes outside the sum, which then stays a contraction.
    pairs = zip(position, axes, source.shape, strict=True)
    [outer] = substitute(
        [extra], {i: x for i, x, n in pairs if isinstance(i, Var) and i.extent is n}
    )
    inner, outer = (TRUE, outer) if outer.free.isdisjoint(loops) else (extra, TRUE)
    systems: list[_System] = [(position, axes, source.shape)]
    if extra is mask:  # a reshape is one flat equation, provided that no axis overruns
        steps = index.strides(source.shape)
        flat = [index.offset(position, steps)]
        if _divisions(position, loops) and not _divisions(flat, loops):
            systems.insert(0, (flat, [index.offset(axes, steps)], [product(source.shape)]))
    for positions, targets, sizes in systems if all(var.extent.is_size for var in loops) else ():
        with contextlib.suppress(_NotInvertible):
            body = _Solver(loops, positions, masked(inner, value)).solve(targets, sizes, graph)
            return graph.over(axes, masked(outer, body), source.dtype)
    if all(var.extent.is_size for var in loops) and (halo := _halo(source, position, mask, graph)):
        padded = source_of(halo)
        assert isinstance(padded, Compute) and isinstance(padded.body, Load)
        cotangent = transpose_load(halo, loops, value, graph)
        return transpose_load(padded.body, padded.axes, read(cotangent, padded.axes), graph)
    zeros = graph.full(source.shape, 0, value.dtype)
    sums = graph.scatter(zeros, tuple(varying), tuple(position), summed, mask, "add")
    return graph.like(source, lambda i: build.load(sums, i))


def _halo(source: Node, position: list[Expr], mask: Expr, graph: GraphBuilder) -> Load | None:
    """The load as a plain window of a padded copy, if it clamps, wraps or reflects its indices.

    Only the transpose of the copy is then a scatter, which is smaller by the window's size.
    """
    axes, elements, windows = list[Expr](), list[Expr](), list[Expr]()
    for i, size in zip(position, source.shape, strict=True):
        sums = (x for x in walk([i]) if len(x.free) > 1 and _is_affine(x))
        if _is_affine(i) or i.reads or (window := next(sums, None)) is None:
            axes.append(axis := index.variable(size))
            elements.append(axis)
            windows.append(i)
            continue
        low, high = (intervals.symbolic_bound(window, upper=upper) for upper in (False, True))
        pivot = next((x for x in variables(window) if polynomials.stride(window, x) is ONE), None)
        if low is None or high is None or pivot is None:
            return None
        axes.append(axis := index.variable(add(sub(high, low), 1)))
        elements += substitute([i], {pivot: sub(add(axis, low), sub(window, pivot))})
        windows.append(sub(window, low))
        if not elements[-1].free <= {axis}:
            return None
    copied = (build.extent(axis) for axis, i in zip(axes, position, strict=True) if i.free)
    is_smaller = estimate(*copied) < trip_count({var for i in position for var in variables(i)})
    if (
        windows == position
        or mask is not TRUE
        or not (is_smaller and all(map(_is_affine, windows)))
    ):
        return None
    element = Load(source, tuple(elements), build.inside(elements, source.shape))
    return Load(graph.over(axes, element), tuple(windows), TRUE)


def _is_affine(position: Expr) -> bool:
    steps = (polynomials.stride(position, var) for var in variables(position))
    return not position.reads and all(step is not None and step.is_size for step in steps)


def _divisions(positions: Sequence[Expr], loops: Sequence[Var]) -> list[Apply]:
    found = (part for part in walk(positions) if isinstance(part, Apply))
    return [p for p in found if p.op in ("index_div", "index_mod") and not p.free.isdisjoint(loops)]


def _unnested(roots: Sequence[Expr], loops: Sequence[Var]) -> Sequence[Expr]:
    """Joins `i // n + (i % n + c) // n` into `(i + c) // n`, and its remainder likewise."""

    def joined(old: Expr, args: list[Expr]) -> Expr:
        match new := rebuild(old, args):
            case Apply("index_div" | "index_mod" as op, (value, length)):
                for atom in polynomials.atoms(value):
                    is_phase = isinstance(atom, Apply) and atom.op == "index_mod"
                    if is_phase and atom.args[1] is length and (shift := sub(value, atom)).is_size:
                        whole = add(atom.args[0], shift)
                        if op == "index_mod":
                            return index.mod(whole, length)
                        return sub(*(index.floordiv(x, length) for x in (whole, atom.args[0])))
        return new

    found = rewrite(roots, joined, enter=lambda x: not x.is_size and not isinstance(x, Var))
    return found if len(_divisions(found, loops)) < len(_divisions(roots, loops)) else roots


def _pivot_cost(steps: dict[Var, Expr], pivot: Var, is_product: bool) -> float:
    """The terms that are left to sum for each element. A product prefers the first variable, so a
    convolution stays one even if its image is about as small as its window. Any other sum prefers
    the last, so that neighbouring diagonals of a matrix are read side by side."""
    others = [var for var in steps if var is not pivot]
    phases = estimate(steps[pivot]) if [steps[var] for var in others] == [ONE] else 1
    terms = estimate(*(var.extent for var in others), symbol=LONG_SYMBOL) / phases
    return terms * (1 if pivot is [*steps][0 if is_product else -1] else _MIN_GAIN)


class _Solver:
    """Changes the variables of a sum until each is either summed over or kept."""

    def __init__(self, loops: Sequence[Var], positions: Sequence[Expr], value: Expr) -> None:
        value, *self._positions = _unnested([value, *positions], loops)
        self._summed = list(loops)
        self._broadcast = set(loops).difference(*(position.free for position in positions))
        self._kept: dict[Expr, Expr] = {}
        self._conditions: list[Expr] = []
        # A multiplication's operands are kept apart, so that only those that need it are masked.
        self._operands = [value]
        if isinstance(value, Apply) and value.op == "mul":
            self._operands = list(value.args)

    def solve(self, targets: Sequence[Expr], sizes: Sequence[Expr], graph: GraphBuilder) -> Expr:
        """The sum over the iterations whose indices equal `targets`, which lie within `sizes`."""
        if any(position.reads for position in self._positions):
            raise _NotInvertible
        while divisions := _divisions(self._positions, self._summed):
            if not (len(divisions) == 1 and self._rotate(divisions[0])):
                self._split(*divisions[0].args)
        for number, (target, size) in enumerate(zip(targets, sizes, strict=True)):
            self._equate(number, target, size)
        value = build.combine("mul", self._operands)
        total = build.reduce("add", self._summed, value)
        if isinstance(total, Reduce) and is_short(total) and {*total.over} <= self._broadcast:
            total = unrolled(total)  # too thin for a GEMM, and so free to fuse
        sums = graph.over(list(self._kept), total)
        position = tuple(self._kept.values())
        mask = build.all_of([*self._conditions, build.inside(position, sums.shape)])
        return widened(build.load(sums, position, mask))

    def _replace(self, var: Var, value: Expr, new: Sequence[Expr] = (), valid: Expr = TRUE) -> None:
        """Substitute `value` for `var`, masked to its range, and sum over `new` instead."""
        valid = build.all_of([valid, build.inside([value], [var.extent])])
        slot = self._summed.index(var)
        self._summed[slot : slot + 1] = [v for v in new if isinstance(v, Var)]
        self._positions = substitute(self._positions, {var: value})
        reached = [n for n, operand in enumerate(self._operands) if var in operand.free] or [0]
        for n in reached:
            self._operands[n] = substitute_where(self._operands[n], {var: value}, valid)

    def _rotate(self, division: Apply) -> bool:
        """Remove `(i + shift) % n` for `i < n`, which is a bijection, by summing over its value."""
        value, length = division.args
        var = next(var for var in variables(value) if var in self._summed)
        shift, rotated = sub(value, var), index.variable(length)
        if not (division.op == "index_mod" and var.extent is length and shift.is_size):
            return False
        positions = rewrite(self._positions, done={division: rotated})
        if any(var in position.free for position in positions):
            return False
        self._replace(var, index.mod(sub(rotated, shift), length), [rotated])
        self._positions = positions
        return True

    def _split(self, value: Expr, divisor: Expr) -> None:
        """Remove a division, by splitting its variable into an outer and an inner one."""
        varying = [var for var in variables(value) if var in self._summed]
        start = sub(value, varying[0])
        if not start.is_size:
            raise _NotInvertible
        phase = index.mod(start, divisor)
        count = index.floordiv(add(varying[0].extent, phase, divisor, -1), divisor)
        coarse, fine = index.variable(count), index.variable(divisor)
        before = len(_divisions(self._positions, self._summed))
        position = sub(add(mul(coarse, divisor), fine), phase)
        if len(self._operands) > 1 and intervals.nonnegative(sub(varying[0].extent, divisor)):
            self._take_phase(varying[0], position, coarse)
        self._replace(varying[0], position, [coarse, fine])
        if len(_divisions(self._positions, self._summed)) >= before:
            raise _NotInvertible

    def _take_phase(self, var: Var, position: Expr, coarse: Expr) -> None:
        """An operand that reads only the phase of `var`, as a weight does, needs no mask."""
        moved = substitute(self._operands, {var: position})
        if any(coarse in operand.free for operand in moved):
            pairs = zip(self._operands, moved, strict=True)
            self._operands = [old if coarse in new.free else new for old, new in pairs]

    def _steps(self, number: int) -> tuple[dict[Var, Expr], Expr]:
        """The stride of each summed variable in one index, made positive, and the remainder."""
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
        """Solve one equation. If the strides do not overlap, it is a mixed-radix number."""
        steps, rest = self._steps(number)
        order = sorted(steps, key=lambda var: -estimate(steps[var]))
        spans = [mul(steps[var], sub(var.extent, 1)) for var in order]
        gaps = (sub(steps[var], add(1, *spans[n + 1 :])) for n, var in enumerate(order))
        if not all(map(intervals.nonnegative, gaps)):
            self._window(steps, rest, target, size)
            return
        left = sub(target, *substitute([rest], self._kept))  # the map is injective
        for var in order:
            self._summed.remove(var)
            self._kept[var] = index.floordiv(left, steps[var])
            left = index.mod(left, steps[var])
        self._conditions.append(build.equal(left, ZERO))

    def _window(self, steps: dict[Var, Expr], rest: Expr, target: Expr, size: Expr) -> None:
        """Solve overlapping windows for their cheapest pivot. The others stay summed."""
        order = sorted(steps, key=lambda var: _pivot_cost(steps, var, len(self._operands) > 1))
        steps = {var: steps[var] for var in order}
        (pivot, stride), *offsets = steps.items()
        if list(steps.values())[1:] == [ONE] and rest.is_size and isinstance(stride, Const):
            # Polyphase decomposition: only every stride-th offset reaches a given element.
            first, last = (index.floordiv(sub(end, rest), stride) for end in (ZERO, sub(size, 1)))
            coarse, phase = index.variable(add(sub(last, first), 1)), index.variable(stride)
            offset = index.variable(index.floordiv(add(offsets[0][0].extent, stride, -1), stride))
            self._replace(offsets[0][0], add(mul(offset, stride), phase), [offset])
            self._replace(pivot, sub(add(coarse, first), offset))
            shifted = sub(target, rest)
            solved = {coarse: sub(index.floordiv(shifted, stride), first)}
            solved[phase] = index.mod(shifted, stride)
        else:
            here = index.variable(size)
            left = sub(here, add(rest, *(mul(var, step) for var, step in offsets)))
            hits = build.equal(index.mod(left, stride), ZERO)
            self._replace(pivot, index.floordiv(left, stride), valid=hits)
            solved = {here: target}
        self._kept.update({var: value for var, value in solved.items() if isinstance(var, Var)})
