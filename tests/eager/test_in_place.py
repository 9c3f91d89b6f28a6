"""Augmented operators and subscript assignment on Variables, against numpy's."""

import operator

import numpy as np
import pytest
from devices import counted

import jitnet as jn

plain_and_jitted = pytest.mark.parametrize("wrap", [lambda f: f, jn.jit], ids=["plain", "jit"])


def variable(data, requires_grad=False):
    return jn.Variable(data, requires_grad, device="reference")


def placed(data):
    return jn.tensor(data, device="reference")


@plain_and_jitted
def test_a_hand_written_update_trains(wrap):
    net = jn.nn.Linear(2, 1, device="reference")
    before, earlier = net.weight.numpy(), net.weight.detach()

    @wrap
    def step(x):
        net.zero_grad()
        net(x).sum().backward()
        with jn.no_grad():
            for p in net.parameters():
                p.grad *= 2
                p -= 0.1 * p.grad

    for _ in range(3):
        step(placed([[1.0, 2.0]]))
    np.testing.assert_allclose(net.weight.numpy(), before - [0.6, 1.2], atol=1e-6)
    np.testing.assert_array_equal(earlier.numpy(), before)


@plain_and_jitted
@pytest.mark.parametrize(
    ("names", "dtype"),
    [("add sub mul truediv floordiv mod pow matmul", "f4"), ("and or xor lshift rshift", "i4")],
)
def test_every_augmented_operator_writes(names, dtype, wrap):
    start, other = np.array([[5, 6], [7, 9]], dtype), np.array([[2, 3], [1, 2]], dtype)
    for name in names.split():
        augment, x = getattr(operator, f"i{name}"), variable(start)
        result = wrap(augment)(x, placed(other))
        expected = augment(start.copy(), other)
        np.testing.assert_allclose(x.numpy(), expected, rtol=1e-6, err_msg=name)
        np.testing.assert_array_equal(result.numpy(), x.numpy())


def test_one_jitted_function_writes_a_variable_and_rebinds_a_tensor():
    traces = []

    @jn.jit
    def bump(x):
        traces.append(None)
        x += 1
        return x * 2

    constant, first, second = placed([1.0]), variable([1.0]), variable([5.0])
    assert bump(constant).tolist() == [4] and len(traces) == 1
    assert [bump(x).item() for x in (first, constant, first, second)] == [4, 4, 6, 12]
    assert [x.item() for x in (constant, first, second)] == [1, 3, 6]


def test_a_complex_tensor_is_rebound():
    z = start = placed([1j])
    z *= 2j
    assert (z.item(), start.item()) == (-2, 1j)


MASK = np.arange(12).reshape(3, 4) % 5 == 0
WRITES = [
    (1, 7),
    ((-1, 2), 0.5),
    (..., [1, 2, 3, 4]),
    ((slice(None, None, -2), slice(1, 3)), [[8], [9]]),
    ((None, 0), np.ones((1, 1, 1, 4))),
    (([0, 2, 0], [1, 1, 1]), [4, 5, 6]),
    (MASK, [-1, -2, -3]),
    (slice(2, 2), 1),
]


@plain_and_jitted
@pytest.mark.parametrize(("key", "value"), WRITES)
def test_a_subscript_write_is_numpys(key, value, wrap):
    expected = np.arange(12, dtype="f4").reshape(3, 4)
    x = variable(expected)

    def write(x):
        x[key] = value
        x[key] *= 3

    wrap(write)(x)
    write(expected)
    np.testing.assert_array_equal(x.numpy(), expected)


@plain_and_jitted
@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "float64"])
@pytest.mark.parametrize(("shape", "key"), [((), ...), ((), ()), ((0, 2), (..., 1)), ((3,), True)])
def test_a_write_takes_any_type_and_shape(shape, key, dtype, wrap):
    expected = np.zeros(shape, dtype)
    x = variable(expected)
    wrap(lambda x: x.__setitem__(key, 1))(x)
    expected[key] = 1
    np.testing.assert_array_equal(x.numpy(), expected, strict=True)


def test_a_slice_of_a_changing_length_is_written_by_one_plan():
    x, write = (
        variable(np.zeros((9, 2), "f4")),
        jn.jit(lambda y: x.__setitem__(slice(y.shape[0]), y)),
    )
    with counted() as moved:
        for length in range(8, 1, -1):
            write(placed(np.full((length, 2), length, "f4")))
    assert x[:, 1].tolist() == [2, 2, 3, 4, 5, 6, 7, 8, 0] and moved.traces == 2


def test_an_argument_is_augmented_and_then_written_to():
    @jn.jit
    def step(x):
        x += 1
        x[0] = 7

    step(x := variable([1, 2]))
    assert x.tolist() == [7, 3]


def test_a_jitted_write_takes_its_position_and_values_at_each_call():
    cache = variable(np.zeros((3, 2), "f4"))

    @jn.jit
    def store(position, row):
        cache[position] = row

    store(placed(2), placed([1.0, 2.0]))
    store(placed(0), placed([3.0, 4.0]))
    with pytest.raises(IndexError):
        store(placed(3), placed([5.0, 6.0]))
    assert cache.tolist() == [[3, 4], [0, 0], [1, 2]]


@plain_and_jitted
@pytest.mark.parametrize("write", [lambda x: operator.isub(x, 1), lambda x: x.__setitem__(0, 1)])
def test_a_write_that_would_need_a_gradient_is_refused(write, wrap):
    x = variable([2.0, 3.0], requires_grad=True)
    with pytest.raises(jn.GradientError, match="no_grad"):
        wrap(write)(x)
    assert x.tolist() == [2, 3]


def test_backward_notices_a_write_since_the_forward_pass():
    x = variable([2.0], requires_grad=True)
    loss = (x * x).sum()
    with jn.no_grad():
        x *= 2
    with pytest.raises(jn.GradientError, match="overwritten"):
        loss.backward()


def test_a_write_keeps_the_shape_and_the_type():
    counts, x = variable([1, 2]), variable(np.float16([1, 2]))
    with pytest.raises(jn.DTypeError, match="int64 cannot hold a result of float"):
        counts /= 2
    with pytest.raises(jn.DTypeError, match="cannot hold a result of complex"):
        x += 1j
    with pytest.raises(jn.ShapeError):
        x += np.ones((2, 2))
    with pytest.raises(jn.ShapeError):
        x[:1] = [1, 2]
    x += np.ones(2)
    assert (counts.tolist(), x.tolist(), x.dtype) == ([1, 2], [2, 3], np.float16)
