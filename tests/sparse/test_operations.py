"""Sparse operations equal scipy's, with empty rows, duplicates and no entries at all.

scipy has no dense axes and no `stored`, so there the answer is numpy's on the dense array.
"""

import math

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from devices import CUDA
from properties import assert_close, assert_equal, for_all

import jitnet as jn

TYPES = ("float64", "int64")


def interpreted(examples):
    """`for_all` without the CPU, whose compiles would take most of the suite's time."""

    def decorate(test):
        run = for_all(reference=examples)(test)
        run.pytestmark = []
        return pytest.mark.parametrize("device", ["reference", CUDA])(run)

    return decorate


def entries(case, shape, depth, dtypes):
    """Indices and values. Some are sorted and distinct, and others are neither."""
    count = case.pick(9, 0, 1, 30) if math.prod(shape[:depth]) else 0
    indices = case.random.integers(0, np.maximum(shape[:depth], 1), (count, depth))
    if case.pick(False, True, False):
        indices = np.unique(indices, axis=0)
    return indices, case.array((len(indices), *shape[depth:]), dtypes)


def matrix(case, shape=None, dtypes=TYPES):
    """A sparse matrix, and the same one in scipy."""
    shape = shape or (case.pick(5, 7, 1, 0), case.pick(4, 6, 1))
    indices, values = entries(case, shape, 2, dtypes)
    theirs = scipy.sparse.coo_array((values, tuple(indices.T)), shape).tocsr()
    return jn.sparse.coo(indices, values, shape, case.device), theirs


def hybrid(case, shape=None, dtypes=("float64",)):
    """A sparse tensor with any number of dense axes, as a numpy array that masks absent entries."""
    shape = shape or (case.pick(3, 4), case.pick(2, 5), case.pick(4, 3))
    indices, values = entries(case, shape, case.integer(1, len(shape)), dtypes)
    dense, absent = np.zeros(shape, values.dtype), np.ones(shape, bool)
    np.add.at(dense, tuple(indices.T), values)
    absent[tuple(indices.T)] = False
    return jn.sparse.coo(indices, values, shape, case.device), np.ma.array(dense, mask=absent)


def check(actual, expected, is_sparse):
    assert isinstance(actual, jn.sparse.SparseTensor) == is_sparse
    expected = expected.toarray() if scipy.sparse.issparse(expected) else np.asarray(expected)
    assert_close(actual.numpy(), expected, expected.dtype, scale=100)


@interpreted(12)
def test_conversions(case):
    x, theirs = matrix(case, dtypes=("float64", "bool", "int8"))
    check(x.to_dense(), theirs, False)
    assert_equal(x.to_scipy().toarray(), theirs.toarray())
    assert_equal(x.coalesce().indices, np.stack(theirs.tocoo().coords, 1).astype(np.int64))
    for ours, part in zip(x.coalesce().to_csr(), ("indptr", "indices", "data"), strict=True):
        np.testing.assert_allclose(ours, getattr(theirs, part), 1e-12)
    check(x.astype("int32"), theirs.toarray().astype("int32"), True)
    again = jn.sparse.tensor(theirs.toarray(), case.device)
    check(again, theirs, True)
    assert again.nnz == theirs.count_nonzero()


@for_all(cpu=1, reference=20)
def test_products(case):
    x, theirs = matrix(case)
    (m, n), width = x.shape, case.pick((3,), (), (0,), (17,))
    right, left = case.array((n, *width), TYPES[:1]), case.array((*width, m), TYPES[:1])
    check(x @ right, theirs @ right, False)
    check(left @ x, left @ theirs, False)
    check(x.T @ left.T, theirs.T @ left.T, False)
    a, b = case.array((m, 3), TYPES[:1]), case.array((3, n), TYPES[:1])
    pattern = theirs.copy()
    pattern.data[:] = 1
    check(jn.sparse.sampled_matmul(x, a, b), pattern * (a @ b), True)


@interpreted(16)
def test_products_with_batches_and_dense_axes(case):
    shape = case.pick((2, 3, 4), (3, 4), (4,), (1, 3, 4))
    x, dense = hybrid(case, shape)
    batch = case.pick(None, (), (2,), (3, 1))
    right = case.array((4,) if batch is None else (*batch, 4, 5), TYPES[:1])
    k = shape[-2:][0]
    left = case.array((k,) if batch is None else (*batch, 5, k), TYPES[:1])
    check(x @ right, dense.data @ right, x.sparse_axes < x.ndim and right.ndim <= 2)
    check(left @ x, left @ dense.data, False)


@interpreted(15)
def test_two_sparse_operands(case):
    x, first = matrix(case)
    y, second = matrix(case, x.shape, (x.dtype,))
    if case.pick(False, False, True):
        y, second = x.with_values(x.values * 3), first * 3
    check(x - y, first - second, True)
    check(x * y, first * second, True)
    check(jn.maximum(x, y), first.maximum(second), True)
    places = [{*map(tuple, z.indices.tolist())} for z in (x, y)]
    assert (x + y).coalesce().nnz == len(places[0] | places[1])
    assert (x * y).coalesce().nnz == len(places[0] & places[1])


@interpreted(12)
def test_dense_operands_and_numbers(case):
    x, theirs = matrix(case, dtypes=TYPES[:1])
    other = case.array(case.pick(x.shape, x.shape[1:], (x.shape[0], 1), ()), TYPES[:1])
    dense = theirs.toarray()
    check(other * x, other * dense, True)
    check(x / case.tensor(other), dense / other, True)
    check(case.tensor(other) - x, other - dense, False)
    check(2 * -x / 4, 2 * -theirs / 4, True)
    check(abs(x) ** 1.5, abs(theirs).power(1.5), True)
    check(x > 0.5, theirs > 0.5, True)
    check(jn.relu(x), theirs.maximum(0), True)
    check(x + 1, dense + 1, False)
    check(jn.exp(x), np.exp(dense), False)
    theirs.data = np.exp(theirs.data)
    check(x.map(jn.exp), theirs, True)


@interpreted(8)
def test_operands_with_different_dense_axes(case):
    x, first = hybrid(case)
    y, second = hybrid(case, x.shape)
    check(x + y, first.data + second.data, True)
    check(x * y, first.data * second.data, True)
    with np.errstate(divide="ignore", invalid="ignore"):
        check(x / y, np.where(first.mask, 0, first.data / second.data), True)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
@interpreted(8)
def test_reductions_of_a_matrix(case, name):
    x, theirs = matrix(case, (case.pick(5, 2), case.pick(4, 1)), TYPES[: 1 + (name != "mean")])
    axis = case.pick(0, -1, None)
    check(getattr(x, name)(axis), getattr(theirs, name)(axis), False)


IDENTITIES = {"sum": 0, "prod": 1, "max": -np.inf, "min": np.inf, "logsumexp": -np.inf}


@pytest.mark.parametrize("name", [*IDENTITIES, "mean"])
@interpreted(8)
def test_reductions_along_any_axes(case, name):
    x, dense = hybrid(case)
    axes, stored = case.pick((1,), (0, 2), (2,), (0, 1, 2)), case.pick(False, True)
    options = {"axis": axes, "keepdims": case.pick(False, True)}
    reduce = scipy.special.logsumexp if name == "logsumexp" else getattr(np, name)
    is_sparse = min(axes) >= x.sparse_axes and (stored or name != "logsumexp")
    if not stored or is_sparse:
        expected = reduce(dense.data, **options) * ~(is_sparse & dense.mask.all(**options))
    elif name == "mean":
        expected = np.ma.filled(np.ma.array(dense.mean(**options)), np.nan)
    else:
        expected = reduce(dense.filled(IDENTITIES[name]), **options)
    check(getattr(x, name)(**options, stored=stored), expected, is_sparse)


@interpreted(6)
def test_softmax_skips_absent_entries(case):
    x, dense = hybrid(case)
    powers, axis = np.ma.exp(dense), case.axis(x)
    check(jn.sparse.softmax(x, axis), (powers / powers.sum(axis, keepdims=True)).filled(0), True)


@interpreted(10)
def test_moving_a_matrix(case):
    x, theirs = matrix(case)
    y, other = matrix(case, (3, x.shape[1]))
    check(x.T, theirs.T, True)
    check(x.reshape(x.shape[::-1]), theirs.reshape(x.shape[::-1]), True)
    if x.dtype == y.dtype:
        check(jn.sparse.concatenate([x, y]), scipy.sparse.vstack([theirs, other]), True)
    check(jn.concatenate([x, x], 1), scipy.sparse.hstack([theirs, theirs]), True)


MOVES = {
    "reshape": lambda on, x, case: on.reshape(x, case.pick((-1,), (2, -1), (3, 2, 2, 2), (6, 4))),
    "transpose": lambda on, x, case: on.transpose(x, case.permutation(3)),
    "tile": lambda on, x, case: on.tile(x, case.pick((2, 1, 3), (2,), (2, 1, 2, 1), (0, 1, 1))),
    "repeat": lambda on, x, case: on.repeat(x, 2, case.pick(0, 1, 2, None)),
    "concatenate": lambda on, x, case: on.concatenate([x, -x], case.axis(x)),
    "stack": lambda on, x, case: on.stack([x, -x], case.integer(0, 3)),
}


class Replay:
    """Makes each choice of a case once, and gives it again to the second side of a comparison."""

    def __init__(self, case):
        self.case, self.choices = case, {}

    def __getattr__(self, name):
        if name in self.choices:
            return lambda *_: self.choices[name]
        return lambda *args: self.choices.setdefault(name, getattr(self.case, name)(*args))


@pytest.mark.parametrize("name", MOVES)
@interpreted(8)
def test_moving_any_axes(case, name):
    x, dense = hybrid(case, (3, 2, 4))
    choices = Replay(case)
    check(MOVES[name](jn, x, choices), MOVES[name](np, dense.data, choices), True)


@pytest.mark.parametrize("dtype", ["bool", "int8"])
def test_duplicates_add_up_in_their_own_type_before_anything_else(dtype):
    values = np.array([100, 100, 1]).astype(dtype)
    x = jn.sparse.coo([[0, 1], [0, 1], [1, 0]], values, (2, 2), "reference")
    dense = scipy.sparse.coo_array((values, ([0, 0, 1], [1, 1, 0]))).toarray()
    check(x.sum(1), dense.sum(1), False)
    check(x.min(), dense.min(), False)
    check(x @ np.ones(2), dense @ np.ones(2), False)
    check(jn.concatenate([x, x.astype("float64")]), np.vstack([dense, dense * 1.0]), True)


def test_a_vast_matrix_takes_room_only_for_its_entries():
    indices, length = np.array([[2**31 + 5, 7], [3, 2**31], [2**31 + 5, 7]]), 2**31 + 9
    long = jn.sparse.coo([[2**31 + 5, 7], [3, 1]], [1, 2], (length, 8), "reference").reshape(-1)
    assert long.coalesce().indices.tolist() == [[25], [2**34 + 47]]
    x = jn.sparse.coo(indices, [1.0, 2.0, 4.0], (length, length), "reference")
    total = (x + x.T).coalesce()
    assert total.indices.tolist() == [[3, 2**31], [7, 2**31 + 5], [2**31, 3], [2**31 + 5, 7]]
    assert total.values.tolist() == [2, 5, 2, 5]
    assert (total.max().item(), total.min().item()) == (5, 0) and total.nbytes < 1000
