"""What sparse tensors are made from and turned into, and what their errors say."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse

import jitnet as jn
from jitnet.utils import pytree

DENSE = np.array([[0, 2, 0, -1], [0, 0, 0, 0], [3, 0, 0, 5]], np.float32)


def matrix(x=DENSE, **options):
    return jn.sparse.tensor(x, "reference", **options)


def coo(indices, values, shape):
    return jn.sparse.coo(indices, values, shape, "reference")


def equal(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
def test_every_format_of_scipys(form, kind):
    equal(matrix(getattr(scipy.sparse, f"{form}_{kind}")(DENSE)), DENSE)


def test_scipys_unsorted_rows_and_duplicates_are_copied_as_they_are():
    theirs = scipy.sparse.csr_array(([1.0, 2.0, 4.0], [2, 0, 2], [0, 3, 3]), (2, 3))
    x = matrix(theirs)
    assert not theirs.has_canonical_format and x.nnz == x.to_scipy().nnz == 3
    theirs.data[:] = 0
    equal(x.indices, np.array([[0, 2], [0, 0], [0, 2]]))
    equal(x, np.array([[2.0, 0, 5], [0, 0, 0]]))


@pytest.mark.filterwarnings("ignore:Sparse")
def test_every_layout_of_pytorchs():
    torch = pytest.importorskip("torch")
    dense, batch = torch.tensor(DENSE), torch.tensor(np.stack([DENSE, 2 * DENSE]))
    repeated = torch.sparse_coo_tensor([[2, 0, 2]], torch.ones(3, 4), (3, 4), requires_grad=True)
    forms = [dense, dense.to_sparse(), dense.to_sparse(1), dense.to_sparse_csr(), repeated]
    forms += [dense.to_sparse_csc(), dense.to_sparse_bsr((1, 2)), batch.to_sparse_csr()]
    for theirs in *forms, (0 * dense).to_sparse(), (dense > 0).to_sparse():
        equal(matrix(theirs), theirs.detach().to_dense().numpy())
    assert matrix(repeated).values.shape == (3, 4)
    assert matrix(dense.bfloat16().to_sparse()).dtype.name == "bfloat16"


@pytest.mark.parametrize("dtype", ["int32", "uint32", "uint8", "uint64"])
def test_indices_of_any_integer_type(dtype):
    equal(coo(np.argwhere(DENSE).astype(dtype), DENSE[DENSE != 0], DENSE.shape), DENSE)


def test_lists_and_no_entries():
    equal(coo([[1], [1]], [[1.0, 2.0], [3.0, 4.0]], (2, 2)), np.float32([[0, 0], [4, 6]]))
    equal(coo([], [], (2, 3)) @ np.ones(3, "float32"), np.zeros(2, "float32"))


def test_a_dense_tensor_may_keep_dense_axes():
    x = matrix(sparse_axes=1, dtype="float16")
    assert (x.shape, x.nnz, x.sparse_axes, x.ndim, x.size) == ((3, 4), 2, 1, 2, 12)
    equal(x.values, DENSE[::2].astype("float16"))
    equal(x.astype("float32").to_scipy().toarray(), DENSE)


def test_a_linear_layer_takes_a_sparse_input_or_weight():
    weight, bias = np.arange(8, dtype="float32").reshape(2, 4), np.float32([1, 2])
    equal(jn.linear(matrix(), weight, bias), DENSE @ weight.T + bias)
    equal(jn.linear(weight, matrix()), weight @ DENSE.T)


def test_pickling_keeps_values_tied_to_their_variable():
    values = jn.Variable(DENSE[DENSE != 0], device="reference")
    pair = matrix().with_values(values), values
    for x, own in pickle.loads(pickle.dumps(pair)), copy.deepcopy(pair):
        assert x.values is own is not values
        equal(x.T @ np.eye(3, dtype="float32"), DENSE.T)


def test_it_prints_a_summary():
    assert repr(matrix()) == "SparseTensor(shape=(3, 4), nnz=4, dtype=float32, device='reference')"


MISTAKES = [
    (lambda: coo([[0, 4]], [1.0], (3, 4)), jn.BoundsError, r"out of range.*\(3, 4\)"),
    (lambda: coo([[-1, 0]], [1.0], (3, 4)), jn.BoundsError, "negative"),
    (lambda: coo([[0, 2**32]], [1.0], (3, 4)), jn.BoundsError, "out of range"),
    (lambda: coo([[0, 0]], [1.0], (0, 4)), jn.BoundsError, "out of range"),
    (lambda: coo([[0, 1, 2], [0, 1, 2]], [1, 2, 3], (3, 4)), jn.ShapeError, "a row for each entry"),
    (lambda: coo([[0]], [[1.0, 2.0]], (3, 4)), jn.ShapeError, r"\(1, 1\) and \(1, 2\)"),
    (lambda: coo([[0.0, 1.0]], [1.0], (3, 4)), jn.DTypeError, "must be integers"),
    (lambda: coo([[0, 0]], [1j], (3, 4)), jn.DTypeError, "complex64"),
    (lambda: coo([[0, 0]], [1.0], (2**40, 2**40)), jn.ShapeError, r"2\*\*63"),
    (lambda: matrix(1.0), jn.ShapeError, "sparse axes"),
    (lambda: matrix().with_values([1.0]), jn.ShapeError, "4 entries"),
    (lambda: matrix().map(jn.sum), jn.ShapeError, "4 entries"),
    (lambda: pytree.map_leaves(jn.diag, matrix()), jn.ShapeError, "add or remove an axis"),
    (lambda: matrix() @ DENSE, jn.ShapeError, "4 is not 3"),
    (lambda: matrix() @ matrix().T, jn.DTypeError, "two sparse tensors"),
    (lambda: matrix() @ jn.tensor(DENSE.T), jn.DeviceError, "different devices"),
    (lambda: matrix() + matrix().T, jn.ShapeError, "do not broadcast"),
    (lambda: matrix() * np.ones((2, 3, 4)), jn.ShapeError, "does not broadcast"),
    (lambda: matrix()[0], jn.DTypeError, "indexing does not take a sparse tensor"),
    (lambda: jn.softmax(matrix()), jn.DTypeError, "softmax does not take a sparse tensor"),
    (lambda: np.dot(DENSE, matrix().T), jn.DTypeError, "numpy's dot does not"),
    (lambda: jn.Variable(matrix()), jn.DTypeError, r"\.values"),
    (lambda: jn.concatenate([matrix(), DENSE]), jn.ArgumentError, "jn.sparse.tensor"),
    (lambda: jn.sparse.sampled_matmul(matrix(), DENSE, DENSE), jn.ShapeError, r"\(M, K\)"),
    (lambda: matrix().toarray(), AttributeError, r"write \.to_dense\(\)"),
    (lambda: matrix().backward(), jn.GradientError, "dense tensor"),
    (lambda: bool(matrix()), jn.ShapeError, "one element"),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES)
def test_a_mistake_names_its_cause(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
