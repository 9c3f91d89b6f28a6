"""Symbolic bounds on indices."""

from jitnet.compiler.ir.dtypes import INT64
from jitnet.compiler.ir.expr import Apply, Symbol, const
from jitnet.compiler.symbolic import index, intervals
from jitnet.compiler.symbolic.polynomials import add
from jitnet.compiler.symbolic.shape_env import ShapeEnv


def test_a_quotient_by_a_divisor_that_varies_has_a_bound():
    quotient = Apply("index_div", (Symbol(0, 1), add(index.variable(const(2)), 3)), INT64)
    low, high = (intervals.symbolic_bound(quotient, upper=upper) for upper in (False, True))
    assert ShapeEnv((100,))[low] <= 25 and ShapeEnv((100,))[high] >= 33
