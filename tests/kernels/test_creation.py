"""Tensors made from numbers agree with numpy's."""

import numpy as np
import pytest
from properties import ANY_TYPE, FLOATS, assert_close, assert_equal, for_all

import jitnet as jn


@for_all()
def test_full(case):
    shape, value, dtype = case.shape(), case.pick(0.1, 0, 7, True), case.pick(*ANY_TYPE)
    assert_equal(jn.full(shape, value, dtype, device=case.device), np.full(shape, value, dtype))


@for_all(cpu=1)
def test_a_filling_may_be_nan_or_infinite_and_may_broadcast(case):
    x, value = case.array(dtypes=FLOATS, special=True), case.pick(np.nan, np.inf, -np.inf, -0.0)
    assert_equal(jn.full_like(case.tensor(x), value), np.full_like(x, value))
    shape = (case.pick(3, 0), *x.shape)
    assert_equal(jn.full(shape, case.tensor(x)), np.full(shape, x))


def test_default_types():
    made = (
        jn.zeros(2),
        jn.full(2, 1.5),
        jn.full(2, 1),
        jn.full(2, True),
        jn.arange(2),
        jn.arange(2.0),
    )
    expected = "float32", "float32", "int64", "bool", "int64", "float32"
    assert tuple(x.dtype.name for x in made) == expected


def test_likes_keep_shape_type_and_device():
    x = jn.tensor(np.full((2, 3), 5, np.int16), device="reference")
    assert_equal(jn.ones_like(x), np.ones((2, 3), np.int16))
    assert_equal(jn.zeros_like(x, "float64"), np.zeros((2, 3)))
    assert jn.full_like(x, 2).device == "reference"


@for_all(reference=50)
def test_arange(case):
    start, stop = case.pick(-3, 0, 2.5, 30), case.pick(20, -7, 0, 0.3)
    step = case.pick(3, -2, 1, 0.1)
    expected = np.arange(start, stop, step)
    dtype = "int64" if expected.dtype.kind == "i" else "float32"
    assert_close(jn.arange(start, stop, step, device=case.device), expected, dtype)


@for_all()
def test_linspace(case):
    settings = (
        case.pick(-1, 0.1),
        case.pick(2.3, -5),
        case.pick(19, 0, 1, 2),
        case.pick(True, False),
    )
    dtype = case.pick("float32", "float64")
    assert_close(jn.linspace(*settings, dtype, device=case.device), np.linspace(*settings), dtype)


@for_all()
def test_eye(case):
    settings = case.pick(5, 1, 0), case.pick(19, None, 2), case.pick(1, 0, -3), case.pick(*ANY_TYPE)
    assert_equal(jn.eye(*settings, device=case.device), np.eye(*settings))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jn.zeros((2, -1)), jn.ShapeError, "negative"),
        (lambda: jn.zeros(2.5), jn.ArgumentError, "must be an integer"),
        (lambda: jn.ones(2, "datetime64"), jn.DTypeError, "datetime64"),
        (lambda: jn.arange(0, 5, 0), jn.ArgumentError, "must not be zero"),
        (lambda: jn.arange(np.inf), jn.ArgumentError, "no length"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@for_all(cpu=1)
def test_meshgrid(case):
    shapes = [case.pick((3,), (5,), (1,), (0,), (), (2, 2)) for _ in range(case.pick(3, 2, 1, 0))]
    arrays = [case.array(shape) for shape in shapes]
    settings = {"indexing": case.pick("xy", "ij"), "sparse": case.pick(False, True)}
    grids = jn.meshgrid(*map(case.tensor, arrays), **settings)
    for grid, expected in zip(grids, np.meshgrid(*arrays, **settings), strict=True):
        assert_equal(grid, expected)


def test_meshgrid_takes_a_list_of_tensors_and_symbolic_sizes():
    product = jn.jit(lambda x, y: jn.multiply(*jn.meshgrid([x, y], indexing="ij")))
    for rows, columns in ((2, 3), (4, 5), (3, 7)):
        found = product(*(jn.arange(n, device="reference") for n in (rows, columns)))
        assert_equal(found, np.outer(range(rows), range(columns)))
    with pytest.raises(ValueError, match="'xy' or 'ij'"):
        jn.meshgrid([1, 2], indexing="yx")
