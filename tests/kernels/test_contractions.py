"""matmul, linear and einsum against numpy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from onnx_models import assert_same, normal
from properties import assert_close, exact, for_all
from sampling import examples

import jitnet as jn
from jitnet import einsum, linear, matmul
from jitnet.errors import ArgumentError, ShapeError

TOLERANCES = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-12, "int8": 0, "int64": 0, "bool": 0}


@examples(14)
@given(
    mutually_broadcastable_shapes(
        signature=np.matmul.signature, min_side=0, max_side=19, max_dims=2
    ),
    st.sampled_from(list(TOLERANCES)),
)
def test_matmul_follows_numpy(shapes, dtype):
    a, b = (
        (normal(*s, seed=k) * 9).round().astype(dtype) for k, s in enumerate(shapes.input_shapes)
    )
    expected = np.asarray(a.astype(float) @ b.astype(float)).astype(int).astype(dtype)
    assert_same(matmul(a, b), expected, TOLERANCES[dtype])


@for_all(cpu=3)
def test_nan_and_infinity_reach_only_their_own_rows_and_columns(case):
    x = case.array(dtypes=("float32", "float64"), least_rank=1, special=True)
    weight = case.array((case.pick(17, 1, 0), x.shape[-1]), [x.dtype], special=True)
    bias = case.array(weight.shape[:1], [x.dtype], special=True)
    with np.errstate(invalid="ignore"):
        expected = (exact(x)[..., None, :] * weight).sum(-1)
        assert_close(linear(case.tensor(x), weight, bias), expected + bias, x.dtype, 30)
    assert_close(matmul(case.tensor(x), weight.T), expected, x.dtype, 30)


@for_all(cpu=2, reference=40)
def test_einsum_takes_any_labels(case):
    sizes = {label: case.pick(3, 1, 5, 0) for label in "ijk"}
    words = case.draw(st.lists(st.text("ijk", max_size=3), min_size=1, max_size=3))
    kept = "".join(label for label in "kij" if label in "".join(words) and case.pick(True, False))
    operands = [case.array([sizes[label] for label in word], ["float64"]) for word in words]
    subscripts = f"{','.join(words)}->{kept}"
    actual = einsum(subscripts, *map(case.tensor, operands))
    assert_close(actual, np.einsum(subscripts, *operands), "float64", 100)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ii", [(4, 4)]),
        ("bA", [(2, 3)]),
        ("i,j", [(3,), (4,)]),
        (",i->i", [(), (3,)]),
        ("iij,jk->ik", [(3, 3, 2), (2, 4)]),
        ("ij,jk", [(3, 0), (0, 2)]),
        ("ij,jk->i", [(3, 1), (5, 2)]),
        ("...ij, ...jk -> k...i", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ab,cd,bc,d->a", [(2, 3), (4, 5), (3, 4), (5,)]),
    ],
)
def test_einsum_follows_numpy(subscripts, shapes):
    operands = [normal(*shape, seed=k) for k, shape in enumerate(shapes)]
    expected = np.einsum(subscripts, *(x.astype(float) for x in operands))
    assert_same(einsum(subscripts, *operands), np.float32(expected), atol=1e-5)


def test_einsum_contracts_many_operands_in_pairs():
    """Summed all at once, this would have 40 ** 8 terms."""
    m = normal(40, 40, dtype=float) / 6
    assert_same(einsum("ab,cd,ef,gh,bc,de,fg->ah", *[m] * 7), np.linalg.matrix_power(m, 7))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: matmul(normal(2, 3), normal(4, 2)), ShapeError, "3 is not 4"),
        (lambda: matmul(normal(), normal(4)), ShapeError, "no scalars"),
        (lambda: linear(normal(2, 3), normal(4, 3), normal(3)), ShapeError, "bias"),
        (lambda: einsum("ij,jk", normal(2, 3)), ArgumentError, "2 operands"),
        (lambda: einsum(normal(2), normal(2)), ArgumentError, "subscripts first"),
        (lambda: einsum("ij->ik", normal(2, 3)), ArgumentError, "output"),
        (lambda: einsum("i,i", normal(2), normal(3)), ShapeError, "'i' has the sizes 2 and 3"),
        (lambda: einsum("ijk", normal(2, 3)), ShapeError, "do not fit"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@for_all(cpu=1, reference=20)
def test_tensordot(case):
    a = case.array()
    count = case.integer(0, a.ndim)
    shape = (*a.shape[a.ndim - count :], *case.pick((3,), (), (2, 1)))
    b = case.array(shape, [a.dtype])
    expected = np.tensordot(exact(a), exact(b), count)
    mine, theirs = case.permutation(a.ndim), case.permutation(b.ndim)
    pairs = [mine.index(k) - a.ndim for k in range(a.ndim - count, a.ndim)]
    axes = pairs, [theirs.index(k) for k in range(count)]
    shuffled = a.transpose(mine), b.transpose(theirs)
    assert_close(jn.tensordot(case.tensor(a), b, count), expected, a.dtype, scale=50)
    found = jn.tensordot(*map(case.tensor, shuffled), axes=axes)
    assert_close(found, np.tensordot(*map(exact, shuffled), axes), a.dtype, scale=50)


def test_tensordot_is_one_gemm_and_checks_its_axes():
    a, b = np.ones((32, 4, 16), "float32"), np.ones((4, 16, 48), "float32")
    assert [k.schedule for k in jn.explain(jn.tensordot, a, b)].count("contraction") == 1
    z = jn.tensor([1 + 2j, 3j], device="reference")
    assert jn.tensordot(z, z, axes=(0, 0)).item() == (1 + 2j) ** 2 - 9
    with pytest.raises(jn.ShapeError, match=r"axes \(2,\) of \(32, 4, 16\) do not match"):
        jn.tensordot(a, b, 1)
    with pytest.raises(ValueError, match="a count from 0 to 3"):
        jn.tensordot(a, b, 4)
