"""Gradients of folds and products over ragged rows, which are packed end to end."""

import numpy as np
import pytest
from devices import COMPILED, normal

import jitnet as jn
import jitnet.lang as jl
from jitnet.compiler.options import OPTIONS
from jitnet.testing import check_gradients


def composited(x, start, stop, c):
    def step(k, state):
        colour, through = state
        alpha = jl.sigmoid(x[start + k, 0])
        return colour + through * alpha * x[start + k, c], through * (1 - alpha)

    return jl.tanh(jl.fold(stop - start, (x[0, c], 1.0), step)[0])


def product(x, start, stop, c):
    return jl.prod(x[e, c] + n for n in jl.range(2) for e in jl.range(start, stop))


def sum_of_prefix_products(x, start, stop, c):
    def through(e):
        return jl.prod(1 - x[f, 0] for f in jl.range(start, e))

    return jl.sum(through(e) * x[e, c] for e in jl.range(start, stop))


def maximum_of_folds(x, start, stop, c):
    def horner(e):
        return jl.fold(2, 1.0, lambda n, y: y * x[e, c] + x[n, 0])

    return jl.maximum(jl.max(horner(e) for e in jl.range(start, stop)), 0.0)


def op_of(element):
    @jn.op
    def op(x, starts, stops):
        return jl.compute(
            (len(starts), x.shape[1]), lambda i, c: element(x, starts[i], stops[i], c)
        )

    return op


ELEMENTS = composited, product, sum_of_prefix_products, maximum_of_folds
RANGES = {
    "csr": ([0, 2, 2, 5], [2, 2, 5, 6]),
    "overlapping": ([0, 1, 5, 2], [7, 6, 3, 7]),
    "empty": ([1, 1, 1, 1], [1, 1, 0, 1]),
}


@pytest.mark.parametrize(
    ("element", "device"), [*((x, "reference") for x in ELEMENTS), (composited, COMPILED)]
)
def test_the_gradient_is_right_however_the_rows_lie(element, device):
    op, x = op_of(element), jn.tensor(normal(7, 2), "float64", device)
    with OPTIONS.override(max_padding=0):
        for starts, stops in RANGES.values():
            check_gradients(op, x, np.array(starts), np.array(stops))


@pytest.mark.parametrize("inner", [lambda k: k, lambda k: k % 3, lambda k: 3 - k, lambda k: k // 2])
def test_an_inner_range_stays_bounded_by_the_outer_step(inner):
    def element(x, start, stop, c):
        steps = jl.range(jl.minimum(stop - start, 3))
        return jl.prod(jl.sin(x[0, c]) for k in steps for _ in jl.range(inner(k)))

    op, x = op_of(element), jn.tensor(normal(7, 2), "float64", "reference")
    with OPTIONS.override(max_padding=0):
        check_gradients(op, x, *map(np.array, RANGES["overlapping"]))


def test_the_second_derivative_is_right():
    op, x = op_of(composited), jn.tensor(normal(7, 2), "float64", "reference")
    ranges = [*map(np.array, RANGES["overlapping"])]
    with OPTIONS.override(max_padding=0):
        check_gradients(jn.grad(lambda x: jn.sin(op(x, *ranges)).sum()), x)


@pytest.mark.parametrize("element", ELEMENTS)
def test_ten_times_the_rows_cost_ten_times_the_work(element):
    def work(rows):
        gradient = jn.grad(lambda *operands: op_of(element)(*operands).sum())
        ends = np.arange(rows + 1) * 30
        kernels = jn.explain(gradient, np.ones((30 * rows, 3), np.float32), ends[:-1], ends[1:])
        return np.sum([(kernel.operations, kernel.bytes) for kernel in kernels], 0)

    assert (work(10_000) <= 12 * work(1000)).all()
