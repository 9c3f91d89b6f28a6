"""Determinants and grouped matmuls against numpy."""

import numpy as np
import pytest
from properties import FLOATS, assert_close, exact, for_all

import jitnet as jn
from jitnet.errors import BoundsError, ShapeError
from jitnet.kernels.matrices import det, grouped_matmul


@for_all(cpu=1, reference=15)
def test_det(case):
    size = case.pick(5, 1, 2, 0, 3)
    x = case.array((*case.pick((3,), (), (2, 0), (2, 3)), size, size), (*FLOATS, "int32"))
    bound = np.prod(np.linalg.norm(x.astype(float), axis=-1), -1).max(initial=1)  # Hadamard's
    dtype = x.dtype if x.dtype.kind == "f" else "float32"
    assert_close(case.run(det, x), np.linalg.det(x.astype(float)), dtype, scale=bound)


def test_det_of_awkward_matrices():
    swap, singular = [[0, 2], [3, 0]], [[1, 2], [2, 4]]
    x = np.float32([swap, singular, np.zeros((2, 2)), [[1, np.nan], [0, 1]], [[np.inf, 1], [1, 2]]])
    np.testing.assert_array_equal(jn.op(det)(x), [-6, 0, 0, np.nan, np.inf])


def test_det_does_not_overflow_on_the_way():
    x = jn.tensor(np.diag(np.float32([1e20, 1e-20] * 3)), device="reference")
    assert jn.op(det)(x).item() == pytest.approx(1)


@pytest.mark.parametrize("last_row", [[1, -2, 5], [2, 4, 6]], ids=["regular", "singular"])
def test_the_gradient_of_det_is_the_matrix_of_cofactors(last_row):
    x = np.array([[1.0, 2, 3], [0, 7, -1], last_row])
    cofactors = np.cross(np.roll(x, -1, 0), np.roll(x, -2, 0))
    np.testing.assert_allclose(
        jn.grad(jn.op(det))(jn.tensor(x, device="reference")), cofactors, atol=1e-12
    )


@for_all(cpu=1, reference=15)
def test_grouped_matmul(case):
    rows, depth, width = (case.pick(9, 1, 0) for _ in range(3))
    x = case.array((rows, depth), FLOATS, special=True)
    weights, bias = (case.array(shape, [x.dtype]) for shape in [(3, depth, width), (3, width)])
    groups = case.random.integers(0, 3, (rows, case.pick(2, 0)))
    expected = np.einsum("mk,mskn->msn", exact(x), exact(weights)[groups]) + bias[groups]
    assert_close(case.run(grouped_matmul, x, weights, groups, bias), expected, x.dtype, scale=30)


def test_mistakes_are_named():
    x = jn.ones((2, 3), device="reference")
    with pytest.raises(ShapeError, match="square"):
        jn.op(det)(x)
    with pytest.raises(BoundsError):
        jn.op(grouped_matmul)(x, np.ones((2, 3, 1), "float32"), np.array([[0], [-1]])).numpy()
