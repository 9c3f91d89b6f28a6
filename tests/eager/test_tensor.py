"""A tensor behaves as a numpy array does, but never changes."""

import math
import operator
import pickle

import numpy as np
import pytest
from properties import FLOATS, assert_close, assert_equal, exact, for_all

import jitnet as jn

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on NaN and on zero

INTEGERS = ("int32", "int64", "uint8", "int8")
ARITHMETIC = ["add", "sub", "mul", "floordiv", "mod", "lt", "le", "gt", "ge", "eq", "ne"]
BITWISE = ["and_", "or_", "xor", "lshift", "rshift"]
UNARY = """negative abs sign ceil floor round trunc reciprocal square sqrt cbrt exp exp2 expm1 log
    log2 log10 log1p sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh isnan
    isinf isfinite logical_not"""
BINARY = """divide power minimum maximum fmod arctan2 hypot copysign logaddexp heaviside isclose
    logical_and logical_or logical_xor"""


def _broadcasting_pair(case, dtypes, special=False):
    a = case.array(dtypes=dtypes, special=special)
    shape = [case.pick(size, 1) for size in a.shape[case.integer(0, a.ndim) :]]
    return case.pick(tuple, reversed)([a, case.array(shape, [a.dtype], special)])


@pytest.mark.parametrize("name", ARITHMETIC + BITWISE)
@for_all(cpu=2, reference=12)
def test_operators(case, name):
    apply = getattr(operator, name)
    a, b = _broadcasting_pair(case, INTEGERS if name in BITWISE else ("float32", *INTEGERS))
    b = np.asarray(abs(b) % 7) if "shift" in name else b
    left, right = case.pick(
        (case.tensor(a), case.tensor(b)), (a, case.tensor(b)), (case.tensor(a), b)
    )
    result = apply(left, right)
    assert (type(result), result.device) == (jn.Tensor, case.device)
    assert_close(result, apply(a, b), apply(a, b).dtype)


@pytest.mark.parametrize("name", UNARY.split() + BINARY.split())
@for_all(cpu=1, reference=4)
def test_functions(case, name):
    operands = list(_broadcasting_pair(case, FLOATS, special=True))[: 1 + (name in BINARY.split())]
    expected = getattr(np, name)(*map(exact, operands))
    dtype = bool if expected.dtype == bool else operands[0].dtype
    assert_close(getattr(jn, name)(*map(case.tensor, operands)), expected, dtype)


def test_functions_that_numpy_lacks():
    x = np.linspace(0.1, 3, 19, dtype=np.float32)
    assert_close(jn.erf(x), list(map(math.erf, x)), x.dtype)
    assert_close(jn.erfc(x), list(map(math.erfc, x)), x.dtype)
    assert_close(jn.rsqrt(x), exact(x) ** -0.5, x.dtype)


@pytest.mark.parametrize(
    ("dtype", "formula", "result"),
    [
        ("float16", lambda x: x * 2.5, "float16"),
        ("float32", lambda x: np.float64(2.5) - x, "float32"),
        ("float16", lambda x: x + np.float32(2), "float32"),
        ("float64", lambda x: x * 0.1, "float64"),
        ("uint8", lambda x: 255 - x, "uint8"),
        ("int32", lambda x: x / 2, "float32"),
        ("int64", lambda x: x * 0.5, "float32"),
        ("int8", lambda x: x < 1000, "bool"),
        ("int32", lambda x: 2**x + x**2 - x**5, "int32"),
        ("float32", lambda x: x**0.5 + x**-1 + x**1.7, "float32"),
        ("int16", lambda x: ~-abs(x) * [1, 2, 3], "int64"),
    ],
)
def test_numbers_adopt_the_type_of_the_tensor(dtype, formula, result):
    x = np.array([1, 2, 3], dtype)
    assert_close(formula(jn.tensor(x, device="reference")), formula(exact(x)), result)


def test_functions_take_numbers_and_lists():
    assert_close(jn.exp(1), math.e, "float32")
    assert_equal(jn.where([True, False], 1, [5, 6]), np.array([1, 6]))
    assert jn.sum([[1, 2], [3, 4]], axis=0).tolist() == [4, 6]
    assert jn.stack([1, 2]).tolist() == [1, 2]


@pytest.mark.parametrize(
    "method",
    [
        lambda x: x.T,
        lambda x: x.mT,
        lambda x: x.reshape(4, -1),
        lambda x: x.reshape((24,)),
        lambda x: x.transpose(1, 0, 2),
        lambda x: x.transpose((0, 2, 1)),
        lambda x: x[:1].squeeze(),
        lambda x: x.flatten(),
        lambda x: x.astype("int8"),
        lambda x: x.clip(3, 9),
        lambda x: x.clip(max=9),
        lambda x: (x / 7).round(2),
        lambda x: x.astype("int32").round(-1),
        lambda x: x.sum(1),
        lambda x: x.mean(axis=(0, 2), keepdims=True),
        lambda x: x.std(-1, ddof=1),
        lambda x: x.max(),
        lambda x: x.argmin(0),
        lambda x: x.all(-1),
        lambda x: x.cumsum(),
        lambda x: x.repeat(2, 1),
        lambda x: x.take([3, 0], axis=2),
        lambda x: x.nonzero()[1],
        lambda x: x @ x.mT,
        lambda x: np.ones((5, 3)) @ x,
    ],
)
def test_methods(method):
    x = np.arange(24.0).reshape(2, 3, 4)
    expected, tensor = method(x), jn.tensor(x, device="reference")
    for result in (method(tensor), jn.jit(method)(tensor)):
        assert isinstance(result, jn.Tensor)
        assert_close(result, expected, expected.dtype)


def test_arrays_serve_as_settings():
    x = np.arange(6).reshape(2, 3)
    assert_equal(jn.zeros(np.array([3, 2])), np.zeros((3, 2), np.float32))
    assert_equal(jn.pad(x, x[:, :2]), np.pad(x, x[:, :2]))
    assert_equal(jn.sum(x, jn.tensor(1)), x.sum(1))
    assert_equal(jn.concatenate([x, x[0]], None), np.concatenate([x, x[0]], None))


@pytest.mark.parametrize("module", [jn, jn.nn])
def test_every_operation_can_be_pickled(module):
    functions = [x for name in module.__all__ if callable(x := getattr(module, name))]
    assert pickle.loads(pickle.dumps(functions)) == functions


def test_one_element_formats_as_a_number():
    assert f"{jn.tensor(0.256):.2f}" == "0.26"


def test_a_tensor_is_a_sequence():
    x = jn.tensor([[1, 2], [3, 4], [5, 6]])
    assert (len(x), x.nbytes, 4 in x, 7 in x) == (3, 48, True, False)
    assert [row.tolist() for row in x] == [[1, 2], [3, 4], [5, 6]]
    with pytest.raises(TypeError, match="no length"):
        iter(x[0, 0])


def test_numpy_functions_give_arrays():
    x = jn.tensor([1.0, 4.0])
    results = np.sqrt(x), np.concatenate([x, x]), np.mean(x, keepdims=True)
    assert all(type(result) is np.ndarray for result in results)
    assert [result.tolist() for result in results] == [[1, 2], [1, 4, 1, 4], [2.5]]


def test_no_write_reaches_a_tensor():
    source = np.ones(2, np.float32)
    x = alias = jn.tensor(source)
    source[0] = 5
    x.numpy()[0] = 6
    alias += 1
    with pytest.raises(jn.ArgumentError, match="cannot be written"):
        x[0] = 7
    with pytest.raises(jn.ArgumentError, match="cannot be written"):
        np.add(source, 1, out=x)
    assert x.tolist() == [1, 1]


def test_from_dlpack_shares():
    source = np.zeros((2, 3), np.float32)
    shared = jn.from_dlpack(source)
    flat = shared.reshape(6)
    source += 1
    assert (shared.sum().item(), flat.sum().item()) == (6, 0)
    assert_equal(jn.from_dlpack(source.T), source.T)


def test_a_reshape_launches_nothing():
    x, before = jn.tensor(np.zeros((6, 4))), jn.stats().launches
    assert jn.expand_dims(x.reshape(2, -1, 1).squeeze().flatten(), 0).shape == (1, 24)
    assert jn.stats().launches == before


@pytest.mark.parametrize(
    "formula",
    [
        lambda module, x, i: x * (i / 8),
        lambda module, x, i: i - x,
        lambda module, x, i: module.clip(x, -i, i / 100),
        lambda module, x, i: module.full((i + 1, 2), i / 8, "float32"),
        lambda module, x, i: module.arange(-i, i),
        lambda module, x, i: module.roll(x, i - 500),
    ],
)
def test_a_thousand_numbers_share_a_few_kernels(formula):
    array = np.arange(7, dtype=np.float32)
    x, before = jn.tensor(array), jn.stats().compiles
    for i in range(1000):
        assert_equal(formula(jn, x, i), formula(np, array, i))
    assert jn.stats().compiles - before <= 6


def test_mistakes_are_named():
    x = jn.tensor([1, 2, 3], "uint8")
    with pytest.raises(jn.ShapeError, match=r"\(3,\) and \(2,\) do not broadcast"):
        x + x[:2]
    with pytest.raises(jn.DTypeError, match="300 does not fit in uint8"):
        x + 300
    with pytest.raises(jn.DeviceError, match="cpu and reference"):
        x + x.to("reference")
    with pytest.raises(jn.DTypeError, match="got None"):
        jn.sum(None)
    with pytest.raises(jn.DTypeError, match="does not offer DLPack"):
        jn.from_dlpack([1])
    with pytest.raises(TypeError, match="unsupported operand"):
        x + None
    assert (x == "text") is False
