"""Binary search and counting, against numpy."""

import numpy as np
import pytest
from devices import COMPILED, counted, normal
from properties import ANY_TYPE, assert_close, assert_equal, exact, for_all

import jitnet as jn


def on_reference(x, dtype=None):
    return jn.tensor(x, dtype, "reference")


@for_all(cpu=1, reference=20)
def test_searchsorted(case):
    unsorted = case.array((case.pick(19, 8, 7, 1, 2, 0),), special=True)
    v, side = case.array(special=True), case.pick("left", "right")
    order = np.argsort(unsorted, kind="stable")
    expected = np.asarray(np.searchsorted(exact(unsorted[order]), exact(v), side))
    a, sorter = case.pick((unsorted, order), (unsorted[order], None))
    assert_equal(jn.searchsorted(case.tensor(a), v, side, sorter), expected)


@for_all(cpu=1, reference=10)
def test_each_row_is_searched_in_its_own(case):
    a, right = case.array((2, 3, case.pick(9, 1)), special=True), case.pick(True, False)
    v = np.concatenate([a, case.array((2, 3, 4), [a.dtype], special=True)], -1)
    rows = zip(np.sort(a).reshape(6, -1), v.reshape(6, -1), strict=True)
    expected = [np.searchsorted(*pair, "right" if right else "left") for pair in rows]
    found = jn.searchsorted(case.tensor(a), v, sorter=np.argsort(a), right=right, out_int32=True)
    assert_equal(found, np.reshape(expected, v.shape).astype("int32"))


def test_one_plan_searches_any_length_in_logarithmic_time():
    search, v = jn.jit(lambda a, v: jn.searchsorted(a, v)), normal(33)

    def check(length):
        a = np.sort(normal(length))
        assert_equal(search(jn.tensor(a, device=COMPILED), v), np.searchsorted(a, v))

    check(3), check(5)
    with counted() as moved:
        for length in (1, 2, 4, 255, 256, 257, 100_000):
            check(length)
    assert moved.traces == 0
    short, long = (jn.explain(jn.searchsorted, normal(n), v)[0].operations for n in (255, 65535))
    assert long <= 2 * short


@pytest.mark.parametrize(
    ("a", "v", "expected"),
    [
        (np.array([0.1, 0.2]), 0.2, 1),
        (np.array([0.1, 0.2], "float32"), 0.2, 1),
        (np.array([1, 2, 3], "uint8"), 300, 3),
        (np.array([1, 2, 3], "uint8"), -1, 0),
        (np.array([2**24, 2**24 + 1, 2**24 + 2]), 2**24 + 0.5, 1),
        (np.array([2**60, 2**60 + 1]), 2**60 + 1, 1),
    ],
)
def test_a_number_is_not_rounded_past_an_edge(a, v, expected):
    assert jn.searchsorted(on_reference(a), v).item() == expected


def test_a_gradient_flows_around_a_search():
    def interpolated(x, edges):
        right = jn.searchsorted(edges, x)
        return ((x - edges[right - 1]) / (edges[right] - edges[right - 1])).sum()

    x, edges = on_reference([0.5, 2.0], "float64"), on_reference([0.0, 1.0, 5.0], "float64")
    assert jn.grad(jn.jit(interpolated))(x, edges).tolist() == [1, 0.25]


@for_all(cpu=1, reference=20)
def test_bincount(case):
    x = np.abs(case.array((case.pick(19, 1, 0),), ("int64", "uint8", "int32", "bool")))
    weights, least = case.pick(case.array(x.shape, ANY_TYPE), None), case.pick(0, 5, 20)
    expected = np.bincount(x, None if weights is None else exact(weights), least)
    dtype = weights.dtype if weights is not None and weights.dtype.kind == "f" else "int64"
    assert_close(jn.bincount(case.tensor(x), weights, least), expected, dtype, scale=10)


def test_a_jitted_bincount_follows_its_data_and_refuses_a_negative():
    count = jn.jit(lambda x: jn.bincount(x, minlength=2) * 2)
    for x in ([0, 0, 0], [4, 1, 1], [9, 0, 2], [1, 6, 6, 6]):
        assert_equal(count(on_reference(x)), np.bincount(x, minlength=2) * 2)
    with pytest.raises(ValueError, match="no negative numbers, but got -2"):
        count(on_reference([1, -2, 3]))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: jn.searchsorted(x, x, "middle"), ValueError, "'middle'"),
        (lambda x: jn.searchsorted(x, x, "left", right=True), ValueError, "right=True"),
        (lambda x: jn.searchsorted(x[0], x), jn.ShapeError, "needs an axis"),
        (lambda x: jn.searchsorted(x[None], x), jn.ShapeError, "same leading axes"),
        (lambda x: jn.searchsorted(x, x, sorter=x[1:]), jn.ShapeError, "sorter needs"),
        (lambda x: jn.searchsorted(x, x, sorter=x * 1.0), jn.DTypeError, "integers"),
        (lambda x: jn.searchsorted(x, x, sorter=x + 3).numpy(), IndexError, "out of range"),
        (lambda x: jn.bincount(x * 1.0), jn.DTypeError, "counts integers"),
        (lambda x: jn.bincount(x[None]), jn.ShapeError, "a vector"),
        (lambda x: jn.bincount(x, x[1:]), jn.ShapeError, "weights need"),
        (lambda x: jn.bincount(x, minlength=-1), ValueError, "minlength"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(on_reference([0, 1, 2]))
