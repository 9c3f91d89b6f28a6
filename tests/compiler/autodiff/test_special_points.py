"""Derivatives of orders one to three at zeros, ties, kinks and saturation, against closed forms."""

import itertools
import math

import numpy as np
import pytest

import jitnet as jn
import jitnet.lang as jl

INF = math.inf
eager_and_jitted = pytest.mark.parametrize("wrap", [lambda f: f, jn.jit], ids=["eager", "jit"])


def on_reference(x, dtype="float64"):
    return jn.tensor(np.asarray(x, dtype), device="reference")


def close(actual, expected, rtol=1e-9):
    np.testing.assert_allclose(actual.numpy(), expected, rtol, 1e-300, equal_nan=False)


def derivative(f, operand=0):
    """The partial derivative of an elementwise function."""
    return jn.grad(lambda *xs: f(*xs).sum(), operand)


def softplus(x):
    return jl.where(x < 20, jl.log1p(jl.exp(x)), x)


TAIL = math.exp(-50)
UNARY = {  # for each point, the derivatives from the first on
    "scaled square": (lambda x: (2 * x) ** 2, {0: (0, 8, 0)}),
    "sin squared": (lambda x: jl.sin(x) ** 2, {0: (0, 2, 0)}),
    "expm1 squared": (lambda x: (jl.exp(x) - 1) ** 2, {0: (0, 2, 6)}),
    "log cubed": (lambda x: jl.log(x) ** 3, {1: (0, 0, 6)}),
    "bump": (lambda x: jl.exp(-(((x - 3) / 2) ** 2)), {3: (0, -0.5, 0)}),
    "power 0": (lambda x: x**0, {0: (0, 0)}),
    "power 2.5": (lambda x: x**2.5, {0: (0, 0)}),
    "abs": (abs, {0: (0, 0), -INF: (-1, 0)}),
    "sign": (jl.sign, {0: (0, 0), -1: (0, 0)}),
    "relu squared": (lambda x: jl.maximum(x, 0) ** 2, {0: (0, 0), 1: (2, 2)}),
    "sqrt": (jl.sqrt, {0: (INF,), INF: (0,)}),
    "tanh": (jl.tanh, {0: (1, 0, -2), 1000: (0, 0, 0), -INF: (0, 0, 0)}),
    "erf": (jl.erf, {1e200: (0, 0), -INF: (0, 0)}),
    "atan": (jl.atan, {0: (1, 0), 1e200: (0, 0), INF: (0, 0)}),
    "sigmoid": (
        jl.sigmoid,
        {0: (0.25, 0, -0.125), 50: (TAIL, -TAIL, TAIL), -50: (TAIL, TAIL, TAIL)}
        | dict.fromkeys([-INF, -1000, 1000, INF], (0, 0, 0)),
    ),
    "log of sigmoid": (lambda x: jl.log(jl.sigmoid(x)), {-500: (1,)}),
    "sigmoid by hand": (lambda x: 1 / (1 + jl.exp(-x)), {-1000: (0, 0), 1000: (0, 0)}),
    "masked sqrt": (
        lambda x: jl.where(x > 0, jl.sqrt(x), 0),
        {-1: (0, 0, 0), 0: (0, 0, 0), 1: (0.5, -0.25, 0.375)},
    ),
    "masked x log x": (
        lambda x: (jl.where(x > 0, x * jl.log(x), 0) + x) ** 2,
        {-1: (-2, 2), 0: (0, 2), 1: (4, 10)},
    ),
    "masked overflow": (lambda x: softplus(x) ** 2, {709.7: (1419.4, 2), 1000: (2000, 2)}),
}


@eager_and_jitted
@pytest.mark.parametrize("name", UNARY)
def test_functions_of_one_operand(name, wrap):
    formula, table = UNARY[name]
    f, x = jn.op(lambda x: formula(x)), on_reference(list(table))
    for expected in zip(*table.values(), strict=True):
        f = derivative(f)
        close(wrap(f)(x), expected)


BINARY = {  # for each point, the derivatives by a, by b, and then by aa, ab and bb
    "pow": (
        jl.pow,
        {
            (0, 2): (0, 0, 2, 0, 0),
            (0, 3): (0, 0, 0, 0, 0),
            (2, 0): (0, math.log(2), 0, 0.5, math.log(2) ** 2),
            (1, 0): (0, 0, 0, 1, 0),
            (0, 0): (0, 0, 0, 0, 0),
        },
    ),
    "hypot": (jl.hypot, {(0, 0): (0, 0, 0, 0, 0), (0, 2): (0, 1, 0.5, 0, 0)}),
    "atan2": (jl.atan2, {(0, 0): (0, 0, 0, 0, 0), (0, 2): (0.5, 0, 0, -0.25, 0)}),
    "copysign": (jl.copysign, {(0, -1): (0, 0, 0, 0, 0), (2, -0.0): (-1, 0, 0, 0, 0)}),
    "maximum": (lambda a, b: jl.maximum(a, b) ** 2, {(1, 1): (1, 1, 0.5, 0.5, 0.5)}),
    "quotient": (lambda a, b: (a / b) ** 2, {(0, 2): (0, 0, 0.5, 0, 0)}),
    "residual": (lambda a, b: (a * b - 6) ** 2, {(3, 2): (0, 0, 8, 12, 18)}),
}


@eager_and_jitted
@pytest.mark.parametrize("name", BINARY)
def test_functions_of_two_operands(name, wrap):
    formula, table = BINARY[name]
    f, operands = jn.op(lambda a, b: formula(a, b)), map(on_reference, zip(*table, strict=True))

    def derivatives(*xs):
        first = [derivative(f, n) for n in (0, 1)]
        return [g(*xs) for g in (*first, *(derivative(g, n) for g in first for n in (0, 1)))]

    close(jn.stack(wrap(derivatives)(*operands)), np.array([*table.values()]).T[[0, 1, 2, 3, 3, 4]])


def test_angles_of_tiny_and_huge_points():
    y, x = on_reference([3e-30, 3e30], "float32"), on_reference([4e-30, 4e30], "float32")
    close(derivative(jn.arctan2)(y, x), [0.16e30, 0.16e-30], 1e-6)


def test_complex_functions_on_the_axes():
    z = np.array([4, 4j, -4j])
    a, b = on_reference(z.real), on_reference(z.imag)
    root = jn.op(lambda a, b: jl.Complex(a, b).sqrt().imag)
    close(derivative(root, 0)(a, b), (0.5 / np.sqrt(z)).imag)
    close(derivative(root, 1)(a, b), (0.5 / np.sqrt(z)).real)
    power = jn.op(lambda a, n: (jl.Complex(a, a * 0) ** n).real)
    zeros, n = on_reference([0, 0, 0]), on_reference([1, 2, 3])
    close(derivative(power)(zeros, n), [1, 0, 0])
    close(derivative(derivative(power))(zeros, n), [0, 2, 0])


# Rows with no zero, with one to three zeros, and with a tie.
FACTORS = np.array([[2, 3, 5, 7], [0, 3, 5, 7], [2, 0, 5, 0], [0, 0, 5, 0], [2, 2, 1, 0.0]])
SEGMENTS = np.array([1, 0, 1, 1])


def scattered_product(x):
    """Column 0 is the base, and the others are multiplied into two slots, but for a masked one."""
    base, segments = jl.compute((len(x), 2), lambda r, _: x[r, 0]), jl.constant(SEGMENTS)
    product = jl.scatter(base, x.shape, lambda r, k: ((r, segments[k]), x[r, k], k > 0), "mul")
    return jl.compute(len(x), lambda r: product[r, 0] + product[r, 1])


def looped_product(x):
    def multiplied(k, state):
        return jl.compute(len(x), lambda r: state[r] * x[r, k])

    return jl.loop(4, jl.compute(len(x), lambda r: 1, x.dtype), multiplied)


def by_row(element):
    return lambda x: jl.compute(len(x), lambda r: element(lambda k: x[r, k]))


PRODUCTS = {  # a sum of products, and the columns in each of them
    "prod": (
        by_row(lambda x: jl.prod(x(2 * i + j) for i in jl.range(2) for j in jl.range(2))),
        [{0, 1, 2, 3}],
    ),
    "fold": (by_row(lambda x: jl.fold(4, 1, lambda k, state: state * x(k))), [{0, 1, 2, 3}]),
    "scan": (
        lambda x: jl.scan(x.shape, 1, 1, lambda state, r, k: state * x[r, k]),
        [{0}, {0, 1}, {0, 1, 2}, {0, 1, 2, 3}],
    ),
    "scatter": (scattered_product, [{0, 1}, {0, 2, 3}]),
    "loop": (looped_product, [{0, 1, 2, 3}]),
}


def directional(f, direction):
    return lambda x: (derivative(f)(x) * direction).sum()


@eager_and_jitted
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_with_zero_factors(name, wrap):
    formula, monomials = PRODUCTS[name]
    f, directions = jn.op(formula), np.array([[1, 10, 100, 1000.0], [3, 5, 7, 11]])
    for order in (1, 2, 3):
        expected = np.zeros_like(FACTORS)
        for columns in monomials:
            for first, *others in itertools.permutations(columns, order):
                weight = math.prod(directions[n, k] for n, k in enumerate(others))
                expected[:, first] += weight * FACTORS[:, [*columns - {first, *others}]].prod(1)
        close(wrap(derivative(f))(on_reference(FACTORS)), expected)
        f = order < 3 and directional(f, on_reference(directions[order - 1]))


@pytest.mark.parametrize("name", ["prod", "scatter"])
def test_compiled_products_of_other_factors(name):
    formula, monomials = PRODUCTS[name]
    expected = np.zeros_like(FACTORS)
    for columns in monomials:
        for k in columns:
            expected[:, k] += FACTORS[:, [*columns - {k}]].prod(1)
    close(derivative(jn.op(formula))(jn.tensor(FACTORS)), expected)


SELECTIONS = {  # what selects from [1, 3, 3], and its gradient
    "max": (lambda x: x.max(), [0, 0.5, 0.5]),
    "sort": (lambda x: jn.op(jl.sort)(x)[0][2], [0, 0, 1]),
    "scatter": (
        jn.op(lambda x: jl.scatter(jl.constant([0], x.dtype), 3, lambda k: (0, x[k]), "max")),
        [0, 0.5, 0.5],
    ),
}


@eager_and_jitted
@pytest.mark.parametrize("name", SELECTIONS)
def test_a_zero_residual_after_a_tie(name, wrap):
    select, weights = SELECTIONS[name]
    direction = np.array([1, 10, 100.0])
    f = directional(lambda x: jn.sin(select(x) - 3) ** 2, on_reference(direction))
    close(wrap(derivative(f))(on_reference([1, 3, 3])), 2 * np.outer(weights, weights) @ direction)


def test_infinite_terms_share_nothing_with_the_padding_of_a_ragged_range():
    running = jn.op(lambda x: jl.compute(3, lambda i: jl.max(x[k] for k in jl.range(i + 1))))
    close(derivative(running)(on_reference([-INF, -INF, 0])), [1.5, 0.5, 1])


def test_the_hessian_at_a_minimum_on_the_cpu():
    def valley(p):
        return 100 * (p[1] - p[0] ** 2) ** 2 + (1 - p[0]) ** 2

    row = jn.jit(lambda p, direction: derivative(directional(valley, direction))(p))
    close(jn.stack([row(np.ones(2), unit) for unit in np.eye(2)]), [[802, -400], [-400, 200]])


@eager_and_jitted
def test_a_jvp_from_two_vjps_with_a_zero_cotangent(wrap):
    def jvp(x, tangent):
        def vjp(cotangent):
            return derivative(lambda x: jn.exp(jn.sin(x)) * cotangent)(x) * tangent

        return derivative(vjp)(x * 0)

    x = np.array([0, 1, 2.0])
    close(wrap(jvp)(on_reference(x), on_reference(x + 1)), np.exp(np.sin(x)) * np.cos(x) * (x + 1))
