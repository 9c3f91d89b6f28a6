"""Indexing a tensor gives what indexing an array does."""

import numpy as np
import pytest
from hypothesis import strategies as st
from properties import assert_equal, for_all

import jitnet as jn
import jitnet.lang as jl

X = np.arange(2 * 3 * 4 * 5).reshape(2, 3, 4, 5)
BOUNDS = st.none() | st.integers(-6, 6)
SLICES = st.builds(slice, BOUNDS, BOUNDS, st.sampled_from([None, 2, -1, -3]))


def _key(case, shape):
    """Any mixture of numpy's kinds of index, in which the arrays select `count` points."""
    key, axis, count, gap = [], 0, case.pick(2, 1, 0), None
    while axis < len(shape):
        size = shape[axis]
        kind = case.pick("slice", "array", "integer", "new", "mask", "matrix", "gap")
        if kind == "new":
            key.append(None)
        elif kind == "gap" and gap is None:
            key.append(gap := ...)
            axis += case.integer(0, len(shape) - axis)
        elif kind == "mask" and size >= count:
            sizes = shape[axis : axis + case.pick(1, 2)]
            key.append((case.random.permutation(np.prod(sizes)) < count).reshape(sizes))
            axis += len(sizes)
        else:
            shapes = {"array": (count,), "matrix": (3, 1), "integer": ()}
            item = case.indices(shapes[kind], size) if kind in shapes else case.draw(SLICES)
            key.append(int(item) if kind == "integer" else item)
            axis += 1
    return tuple(key)


@for_all(cpu=20, reference=250)
def test_any_key(case):
    x = case.array(dtypes=["float32"], empty=False)
    key = _key(case, x.shape)
    given = tuple(case.tensor(i) if isinstance(i, np.ndarray) else i for i in key)
    assert_equal(case.tensor(x)[case.pick(key, given)], x[key])


KEYS = [
    -1,
    np.int32(1),
    (),
    ...,
    [],
    [1, 0, 1],
    [True, False],
    True,
    (0, False),
    (1, 2, 3, 4),
    (..., None, slice(None, None, -2)),
    (slice(None), 0, [1, 2]),
    (slice(None), 0, slice(None), [1, 2]),
    (slice(None), [0, 1], ..., [1, 2], slice(None)),
    (slice(np.int64(1), None), np.array(2)),
    X % 7 == 0,
]


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_corner_cases_eagerly_and_under_jit(key):
    x = jn.tensor(X, device="reference")
    assert_equal(x[key], X[key])
    assert_equal(jn.jit(lambda x: x[key])(x), X[key])


def test_slices_under_jit_follow_a_changing_shape():
    def parts(x):
        return x[1:, -1], x[: x.shape[0] // 2, ::-2], x[-2:, None, x.shape[1] - 1]

    jitted = jn.jit(parts)
    for rows, columns in [(4, 3), (7, 6), (1, 1), (2, 9), (0, 2), (11, 4)]:
        x = np.arange(rows * columns).reshape(rows, columns)
        for actual, expected in zip(
            jitted(jn.tensor(x, device="reference")), parts(x), strict=True
        ):
            assert_equal(actual, expected)


def test_an_op_reads_one_element_of_a_tensor_that_it_closes_over():
    table = jn.tensor([[1, 2], [3, 4]])
    diagonal = jn.op(lambda x: jl.compute(x.shape, lambda i: x[i] * table[i, i]))
    assert diagonal(np.array([10, 100])).tolist() == [10, 400]


@pytest.mark.parametrize(
    "key",
    [lambda i: slice(i, i + 32), lambda i: i, lambda i: -i, lambda i: (slice(i), i % 5)],
    ids=["window", "row", "row from the end", "growing column"],
)
def test_a_thousand_keys_share_a_few_kernels(key):
    array = np.arange(1100 * 5, dtype=np.float32).reshape(1100, 5)
    data, before = jn.tensor(array), jn.stats().compiles
    for i in range(1000):
        assert_equal(data[key(i)], array[key(i)])
    assert jn.stats().compiles - before <= 6


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (2, "index 2 is out of range for axis 0, of size 2"),
        ((..., -6), "axis 3, of size 5"),
        ((0, 0, 0, 0, 0), "too long"),
        ((..., ...), "one ellipsis"),
        (1.0, "has 1.0"),
        (slice(0.5), "has 0.5"),
        ("name", "has 'name'"),
        ([0.0], "integers or booleans"),
        ([True], r"mask of shape \(1,\)"),
        ([0, 2], "out of range"),
    ],
)
def test_a_bad_key_is_an_index_error(key, message):
    with pytest.raises(jn.BoundsError, match=message):
        jn.tensor(X)[key]
