"""Bounds on the arithmetic, the memory and the code of users' ops, counted without running them."""

import math
import random

import numpy as np
import pytest
from fuzzing import local_forms, nests

import jitnet as jn
from bench.user_ops import first, held_out
from jitnet.eager.jit.explain import plans_of

CASES = first.CASES | held_out.CASES
PER_ELEMENT = 8  # operations that a gradient may spend on each element of its operands


def operations(f, *arrays):
    return sum(kernel.operations for kernel in jn.explain(lambda *x: f(*x), *arrays))


def with_cotangent(op, arrays):
    """The gradient of `op`, and its operands."""
    shapes = []
    jn.explain(lambda *x: shapes.append((y := op(*x)).shape) or y, *arrays)
    return nests.gradient_of(op, arrays), np.zeros([*map(int, shapes[0])], np.float32), *arrays


def assert_gradient_is_cheap(op, arrays):
    gradient, *operands = with_cotangent(op, arrays)
    allowed = 6 * operations(op, *arrays) + PER_ELEMENT * sum(x.size for x in operands)
    assert operations(gradient, *operands) <= allowed


def largest_buffer(f, *arrays):
    """The bytes of the largest value that a plan stores, apart from its operands and results."""
    [(plan, sizes)] = plans_of(f, *arrays).items()
    visible = {*plan.graph.inputs, *dict(plan.graph.outputs)}
    inner = {node for launch in plan.launches for node in launch.operands} - visible
    return max((math.prod(sizes.shape(x.shape)) * x.dtype.itemsize for x in inner), default=0)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.differentiable])
def test_a_gradient_costs_a_constant_times_its_op(name):
    assert_gradient_is_cheap(CASES[name].op, CASES[name].inputs())


@pytest.mark.parametrize("seed", range(30))
def test_so_does_that_of_a_random_op(seed):
    pick = random.Random(seed)
    form = pick.choice(nests.FORMS).draw(pick)
    if isinstance(form, nests.Pairwise) and form.domain in ("length", "rows"):
        form = form._replace(as_bounds=False)  # `explain` cannot count a range from data
    if isinstance(form, local_forms.Carried):
        form = form._replace(is_ragged=False)  # likewise
    arrays = nests.typed(form.operands(pick, np.random.default_rng(seed)))
    assert_gradient_is_cheap(jn.jit(lambda *x: form(*x)), arrays)


@pytest.mark.parametrize(
    ("name", "size"), [("spmm", "rows"), ("graph_attention", "nodes"), ("swa_alibi", "length")]
)
def test_ten_times_the_rows_of_a_ragged_op_cost_ten_times_the_work(name, size):
    def work(rows):
        op, arrays = CASES[name].op, CASES[name].inputs(**{size: rows})
        kernels = [*jn.explain(op, *arrays), *jn.explain(*with_cotangent(op, arrays))]
        return np.sum([(kernel.operations, kernel.bytes) for kernel in kernels], 0)

    assert (work(10_240) <= 12 * work(1024)).all()


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("linear_ce", {"rows": 2048, "width": 64, "classes": 32768}),
        ("gated_linear_attention", {"length": 2048}),
        ("attention", {"length": 4096}),
        ("nbody", {"bodies": 8192}),
    ],
)
def test_training_never_stores_the_expanded_value(name, sizes):
    op, arrays = CASES[name].op, CASES[name].inputs(**sizes)  # which would take 256 MiB
    assert largest_buffer(lambda *x: op(*x), *arrays) <= 32 << 20
    assert largest_buffer(*with_cotangent(op, arrays)) <= 32 << 20


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (lambda x: jn.adaptive_avg_pool(x, 50), [(2, 4, 128, 128)]),
        (
            lambda x, w: jn.conv_transpose(x, w, stride=2, padding=1),
            [(2, 32, 16, 16), (32, 32, 4, 4)],
        ),
        (
            lambda x, w: jn.conv_transpose(x, w, stride=3, padding=2),
            [(2, 32, 9, 9), (32, 32, 6, 6)],
        ),
    ],
    ids=["uneven cells", "stride 2", "stride 3"],
)
def test_the_gradient_of_a_window_with_a_divided_start_costs_what_it_read(op, shapes):
    arrays = [np.ones(shape, np.float32) for shape in shapes]
    allowed = 4 * operations(op, *arrays) + PER_ELEMENT * arrays[0].size
    assert operations(*with_cotangent(op, arrays)) <= allowed


def test_nor_does_a_plan_for_symbolic_sizes():
    case = CASES["linear_ce"]
    op = jn.jit(lambda *x: case.op(*x))
    for rows, classes in (20, 30), (40, 50), (2048, 32768):
        assert largest_buffer(op, *case.inputs(rows, 64, classes)) <= 32 << 20


def test_the_gradient_of_many_slices_costs_only_their_elements():
    gradient = jn.grad(lambda x: sum((row * row).sum() for row in jn.unstack(x)))
    kernels = jn.explain(gradient, x := np.ones((60, 100), np.float32))
    assert sum(kernel.operations for kernel in kernels) <= 8 * x.size
    assert sum(kernel.bytes for kernel in kernels) <= 8 * x.nbytes
