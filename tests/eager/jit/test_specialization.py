"""Sizes, slices and factors that change turn symbolic, and then cost no trace and no compile."""

import numpy as np
import pytest
import user_ops
from devices import counted, normal, on_each_device, runner, whole
from properties import assert_close, assert_equal

import jitnet as jn
import jitnet.lang as jl

SHAPES = np.random.default_rng(0).integers(1, 70, (50, 3)).tolist()
ONE_AXIS_AT_A_TIME = [(8, 8, 8), (1, 8, 8), (8, 9, 8), (8, 8, 1), *SHAPES[4:]]


def kernels_over(op, calls, truth):
    """How many kernels `calls` needed in all, whether or not a cache held them already."""
    keys = set()
    for operands in calls:
        assert_close(op(*operands), truth(*(x.astype(float) for x in operands)), "float32", 4)
        keys |= {kernel.key.split("|")[-1] for kernel in jn.explain(op, *operands)}
    return len(keys)


@pytest.mark.parametrize("shapes", [SHAPES, ONE_AXIS_AT_A_TIME], ids=["at once", "in turn"])
class TestFiftyShapes:
    def test_a_users_matmul(self, shapes):
        calls = [(normal(m, k), normal(k, n)) for m, k, n in shapes]
        assert kernels_over(jn.op(user_ops.matmul.__wrapped__), calls, np.matmul) <= 6

    def test_a_softmax(self, shapes):
        calls, op = [(normal(m, n),) for m, n, _ in shapes], jn.op(user_ops.softmax.__wrapped__)
        assert kernels_over(op, calls, user_ops.numpy_softmax) <= 6

    def test_a_chain_of_reshapes(self, shapes):
        def chain(x):
            batch, length, width = x.shape
            heads = x.reshape(batch, length, 4, width // 4).transpose(0, 2, 1, 3)
            return heads.reshape(batch * 4, -1).reshape(-1, length) + 1

        calls = [(normal(b % 5 + 1, n, 4 * w),) for b, n, w in shapes]
        assert kernels_over(jn.jit(chain), calls, chain) <= 6


def test_a_thousand_slices_take_a_few_compiles():
    data = normal(1100, 3)
    tensor = jn.tensor(data)
    with counted() as cost:
        for i in range(1000):
            part = slice(i, i + 32 + i % 7)
            assert_equal(tensor[part], data[part])
    assert cost.compiles <= 6 and cost.traces <= 6


def test_a_thousand_integer_indices_take_a_few_compiles():
    data = normal(1000, 5)
    tensor = jn.tensor(data)
    with counted() as cost:
        for i in range(-500, 500):
            assert_equal(tensor[i], data[i])
    assert cost.compiles <= 6 and cost.traces <= 6


def test_a_thousand_factors_take_a_few_compiles():
    data = normal(19)
    tensor = jn.tensor(data)
    with counted() as cost:
        for i in range(1000):
            assert_equal(tensor * (i / 7), data * (i / 7))
            assert_equal(i * tensor, i * data)
    assert cost.compiles <= 6 and cost.traces <= 6


def test_the_first_call_is_exact_and_only_what_changed_turns_symbolic():
    seen = []

    @jn.op
    def note(x):
        seen.append([type(size) is int for size in x.shape])
        return x + 1

    for shape in (2, 3), (2, 3), (5, 3), (9, 3), (1, 3), (9, 4), (7, 7), (2, 3):
        jn.explain(note, whole(*shape))
    assert seen == [[True, True], [False, True], [False, False]]


@on_each_device
def test_a_branch_on_a_size_gets_a_plan_for_each_side(device):
    run = runner(lambda x: x + 1 if x.shape[0] > 5 else x * 2, device)
    with counted() as cost:
        for n in 2, 3, 9, 5, 6, 4, 30, 1:
            assert_equal(run(whole(n)), whole(n) + 1 if n > 5 else whole(n) * 2)
    assert cost.traces == 3


@on_each_device
def test_sizes_that_were_equal_may_later_broadcast_or_be_refused(device):
    run = runner(lambda x, y: x - y, device)
    for n, m in (2, 2), (3, 3), (1, 1), (4, 1), (1, 4), (0, 1), (0, 0), (5, 5):
        assert_equal(run(whole(n), whole(m) + 1), whole(n) - (whole(m) + 1))
    with pytest.raises(jn.ShapeError, match=r"\(4,\) and \(5,\)"):
        run(whole(4), whole(5))


def test_a_returned_size_is_that_of_each_call():
    op = jn.op(lambda x: (x.shape, x.size * 2))
    for n in 2, 3, 0, 8:
        assert op(whole(n, 3)) == ((n, 3), 6 * n)


@on_each_device
def test_a_shape_read_from_data_turns_symbolic_too(device):
    def head(x, count):
        return jl.compute(jl.known(count + 1), lambda i: x[i] * 2)

    run, x = runner(head, device), whole(40)
    with counted() as cost:
        for count in range(1, 30):
            assert_equal(run(x, np.array(count)), x[: count + 1] * 2)
    assert cost.traces == 3
    assert run(x, np.array(-1)).shape == (0,)
    with pytest.raises(IndexError):
        run(x, np.array(40))


@pytest.mark.parametrize(("hint", "is_split"), [(None, False), (1 << 16, True), ("traced", True)])
def test_a_size_hint_chooses_the_kernels_and_any_size_still_runs(hint, is_split):
    total = jn.jit(lambda x: x.sum(1), size_hint=hint)
    for length in 5, 1 << 16, 7:
        assert_equal(total(x := whole(8, length)), x.sum(1))
    assert (len(jn.explain(total, x, arch="sm_90")) > 1) == is_split


@pytest.mark.parametrize("hint", [0, True, 2.5, "first"])
def test_a_bad_size_hint_is_refused(hint):
    with pytest.raises(jn.ArgumentError, match="size_hint"):
        jn.jit(abs, size_hint=hint)
