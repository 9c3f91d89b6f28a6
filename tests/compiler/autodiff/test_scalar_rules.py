"""The derivative of every scalar primitive, against finite differences."""

import numpy as np
import pytest

import jitnet as jn
import jitnet.lang as jl
from jitnet.compiler.ir.primitives import PRIMITIVES, Accepts
from jitnet.compiler.symbolic import build
from jitnet.testing import check_gradients

BINARY = "add sub mul div floordiv mod fmod pow minimum maximum copysign nextafter hypot atan2"
ARITY = dict.fromkeys(BINARY.split(), 2) | {"fma": 3, "mul_no_nan": 2}
DOMAINS = {
    **dict.fromkeys(["sqrt", "log", "log2", "log10", "pow"], (0.2, 3)),
    **dict.fromkeys(["asin", "acos", "atanh", "log1p", "tan"], (-0.9, 0.9)),
    "acosh": (1.1, 3),
}
TESTED_APART = ("where", "stop_gradient", "straight_through", "cast", "bitcast")
ROWS = [
    name
    for name, row in PRIMITIVES.items()
    if row.accepts not in (Accepts.BITS, Accepts.INTEGER)
    and not row.predicate
    and name not in TESTED_APART
]


def applied(name, *operands):
    def formula(*xs):
        return jl.Scalar(build.apply(name, *(x._expr for x in xs)), xs[0]._type)

    return jl.elementwise(formula, *operands)


def operands_of(name, device):
    points = np.random.default_rng(2).uniform(*DOMAINS.get(name, (-3, 3)), (ARITY.get(name, 1), 8))
    return [jn.tensor(row, device=device) for row in points]


@pytest.mark.parametrize("name", ROWS)
def test_primitive(name):
    check_gradients(jn.op(applied), name, *operands_of(name, "reference"), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("name", ROWS)
def test_second_derivative(name):
    op = jn.op(applied)
    derivative = jn.grad(lambda *xs: jn.sin(op(name, *xs)).sum())
    check_gradients(derivative, *(x[:2] for x in operands_of(name, "reference")))


def test_compiled_primitives():
    names = ["div", "pow", "tanh", "erf", "lgamma", "atan2", "mod", "maximum"]
    op = jn.op(lambda x, y: sum(applied(name, *[x, y][: ARITY.get(name, 1)]) for name in names))
    check_gradients(op, *operands_of("pow", "cpu"))


def test_where_and_cast():
    op = jn.op(lambda x, y: jl.cast(jl.cast(jl.where(x > y, x * y, y), "float32"), "float64"))
    check_gradients(op, *operands_of("add", "reference"), step=1e-2, atol=1e-4)


@pytest.mark.parametrize(
    "cut",
    [
        jl.stop_gradient,
        lambda x: jl.bitcast(jl.bitcast(x, "int64"), "float64"),
        lambda x: jl.cast(jl.cast(x, "int32"), "float64"),
    ],
)
def test_what_passes_no_gradient(cut):
    op, x = jn.op(lambda x: x * cut(x)), jn.tensor([2, -3], "float64", "reference")
    assert jn.grad(lambda x: op(x).sum())(x).tolist() == [2, -3]
