"""The index algebra against Python's integers, at every index and at several sizes."""

import itertools
import math
import operator

import pytest
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st

from jitnet.compiler.ir.expr import FALSE, TRUE, ZERO, Apply, Const, Poly, Symbol, const
from jitnet.compiler.ir.printer import show
from jitnet.compiler.symbolic import bounds_checks, build, index, intervals, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.shape_env import ShapeGuards

N, M, SHIFT = Symbol(0, 1), Symbol(1, 1), Symbol(2, 0)
SYMBOL_VALUES = [(1, 1, 0), (2, 3, 5), (3, 2, 1), (4, 1, 2), (1, 4, 0), (5, 3, 7)]
POSITIVE = [
    *map(const, (2, 3, 4, 6, 12)),
    N,
    M,
    mul(N, M),
    mul(N, 2),
    add(N, 1),
    add(mul(M, 2), -1),
]

IN_PYTHON = {
    "index_div": operator.floordiv,
    "index_mod": operator.mod,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "minimum": min,
    "maximum": max,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
    "and": operator.and_,
    "not": operator.not_,
    "nonnegative": lambda x: x >= 0,
    "where": lambda test, left, right: left if test else right,
}


def value(expr, point):
    """The value of an expression, or of a formula: a tuple of an operation and its operands."""
    match expr:
        case (op, *operands) | Apply(op, operands):
            return IN_PYTHON[op](*(value(operand, point) for operand in operands))
        case Const():
            return expr.value
        case Poly(terms):
            return sum(k * math.prod(value(atom, point) for atom in m) for m, k in terms)
    return point[expr]


def built(formula):
    if not isinstance(formula, tuple):
        return formula
    return build.apply(formula[0], *map(built, formula[1:]))


class Space:
    """A few loops, of which the last may depend on the first, and formulas over them."""

    def __init__(self, random):
        self.pick = lambda *options: random.choice(options)
        first, second = (index.variable(self.pick(*POSITIVE)) for _ in range(2))
        third = index.variable(self.pick(const(2), const(3), M, add(first, 1)))
        self.loops = [first, second, third][: self.pick(1, 2, 2, 3)]

    def formula(self, depth=3):
        pick = self.pick
        if not depth:
            return pick(*self.loops * 4, N, M, SHIFT, const(pick(-7, -2, -1, 1, 2, 3, 8)))
        left, right = self.formula(depth - 1), self.formula(pick(0, depth - 1))
        size = pick(*POSITIVE, *(loop.extent for loop in self.loops if loop.extent.is_size))
        return pick(
            *[(pick("add", "add", "sub"), left, right)] * 3,
            *[("add", ("mul", left, size), right)] * 2,
            *[(pick("floordiv", "mod"), left, size)] * 5,
            ("add", ("mul", ("floordiv", left, size), pick(size, N)), ("mod", left, size)),
            ("mul", left, self.formula(0)),
            (pick("minimum", "maximum"), left, right),
            ("where", self.condition(0), left, right),
        )

    def condition(self, depth=2):
        return (
            self.pick("lt", "le", "le", "eq", "ne"),
            self.formula(depth),
            self.formula(depth // 2),
        )

    def points(self, symbols=SYMBOL_VALUES):
        found = [dict(zip((N, M, SHIFT), numbers, strict=True)) for numbers in symbols]
        for loop in self.loops:
            found = [p | {loop: i} for p in found for i in range(value(loop.extent, p))]
        return found


def for_all_spaces(test):
    @settings(
        max_examples=200,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(use_true_random=True))
    def examples(random):
        test(Space(random))

    examples.property = test
    return examples


def assert_equivalent(expr, formula, space):
    note(show(expr))
    assert all(value(expr, point) == value(formula, point) for point in space.points())


@for_all_spaces
def test_simplifying_keeps_every_value(space):
    formula = space.formula()
    assert_equivalent(built(formula), formula, space)
    assert_equivalent(index.recombine(built(formula)), formula, space)


@for_all_spaces
def test_comparisons_and_their_conjunctions_keep_their_truth(space):
    shared = space.formula(2)
    first, second = (("le", *space.pick((shared, x), (x, shared))) for x in (N, space.formula(0)))
    formula = "and", ("and", first, ("not", space.condition())), second
    assert_equivalent(built(formula), formula, space)


@for_all_spaces
def test_equal_polynomials_are_one_object(space):
    a, b, c = (built(space.formula(1)) for _ in range(3))
    assert mul(a, add(b, c)) is add(mul(c, a), mul(a, b))
    assert sub(add(a, b), b) is a


@for_all_spaces
def test_long_division_leaves_the_rest(space):
    dividend, divisor = built(space.formula(2)), space.pick(*POSITIVE)
    quotient, rest = polynomials.divide(dividend, divisor)
    assert_equivalent(dividend, ("add", ("mul", quotient, divisor), rest), space)
    assert polynomials.divide(mul(dividend, divisor), divisor) == (dividend, ZERO)


@for_all_spaces
def test_a_stride_is_the_step_between_neighbours(space):
    formula, loop = space.formula(2), space.loops[-1]
    step = polynomials.stride(built(formula), loop)
    for point in space.points() if step is not None else ():
        if point[loop]:
            before = value(formula, point | {loop: point[loop] - 1})
            assert value(formula, point) - before == value(step, point)


@for_all_spaces
def test_ranges_hold_every_value(space):
    formula = space.formula()
    expr = built(formula)
    note(show(expr))
    (low, high), proved = intervals.interval(expr), intervals.nonnegative(expr)
    least, most = (
        intervals.symbolic_bound(expr, upper=False),
        intervals.symbolic_bound(expr, upper=True),
    )
    for point in space.points():
        number = value(formula, point)
        assert low <= number <= high
        assert number >= 0 or not proved
        assert least is None or value(least, point) <= number
        assert most is None or value(most, point) >= number


@for_all_spaces
def test_a_read_is_in_range_wherever_its_guards_and_its_check_hold(space):
    formula, size, present = space.formula(2), space.pick(*POSITIVE), space.pick(*SYMBOL_VALUES)
    guards = ShapeGuards(list(present))
    check = bounds_checks.unproven([built(formula)], [size], guards)
    for point in space.points():
        if all(value(condition, point) for condition in guards.conditions):
            assert value(check, point) == (0 <= value(formula, point) < value(size, point))
    if bounds_checks.must_fail(check, guards):
        assert not all(value(check, point) for point in space.points([present]))


SHAPES = [(const(4), const(6)), (N, M), (N, const(3), M), (const(2), N, const(4)), (add(N, 1), M)]


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: " by ".join(map(show, shape)))
def test_flattening_and_unravelling_cancel_both_ways(shape):
    axes, steps = tuple(map(index.variable, shape)), index.strides(shape)
    flat = index.variable(polynomials.product(shape))
    assert index.unravel(index.offset(axes, steps), shape) == axes
    assert index.offset(index.unravel(flat, shape), steps) is flat


def test_consecutive_reshapes_leave_no_division():
    position = flat = index.variable(mul(N, M, 12))
    for shape in itertools.permutations([N, mul(M, 3), const(4)]):
        position = index.offset(index.unravel(position, shape), index.strides(shape))
    assert position is flat


def test_windows_and_flips_are_proved_in_range():
    i, tap = index.variable(N), index.variable(const(3))
    assert build.inside([add(i, tap), sub(sub(N, 1), i)], [add(N, 2), N]) is TRUE
    assert build.inside([add(i, N)], [N]) is FALSE
    assert build.inside([add(i, 1)], [N]) not in (TRUE, FALSE)
