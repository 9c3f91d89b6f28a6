"""Complex tensors agree with numpy's arrays, and reach a backend only as floats."""

import operator
import pickle

import numpy as np
import pytest
from devices import counted, normal, on_each_device
from properties import assert_equal, for_all

import jitnet as jn
import jitnet.lang as jl
from jitnet.testing import check_gradients, compare

Z = normal(3, 4) + 1j * normal(4, 3).T
INDICES = np.array([[2, 0, 2, 1]])


def drawn(case, shape=None, **limits):
    z = case.array(shape, ("float32", "float64"), **limits)
    z = z.astype(np.result_type(z, np.complex64))
    z.imag = case.array(z.shape, [z.real.dtype], special=limits.get("special", False))
    return z


def assert_near(actual, expected):
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert compare(actual, expected).relative <= 20 * np.finfo(expected.dtype).eps


@for_all(cpu=1, reference=10)
def test_parts_come_and_go(case):
    z = drawn(case, special=True)
    tensor = case.tensor(z)
    assert_equal(tensor, z)
    assert_equal(jn.real(tensor), z.real)
    assert_equal(jn.imag(tensor), z.imag)
    assert_equal(tensor.conj().imag, -z.imag)
    assert_equal(jn.complex(tensor.real, tensor.imag).imag, z.imag)
    for name in ("isnan", "isinf", "isfinite"):
        assert_equal(getattr(jn, name)(tensor), getattr(np, name)(z))
    assert_near(abs(tensor), abs(z))
    assert_near(jn.angle(tensor), np.angle(z))


@for_all(cpu=1, reference=50)
def test_arithmetic_takes_complex_and_real_operands_on_either_side(case):
    name, z = case.pick("divide", "power", "multiply", "subtract", "add"), drawn(case)
    w = drawn(case, z.shape[1:]).astype(z.dtype)
    other = case.pick(w, w.real, 0.3 - 2j, 2, -1.5)
    ours, numpys = getattr(jn, name), getattr(np, name)
    assert_near(ours(case.tensor(z), other), numpys(z, other))
    assert_near(ours(other, case.tensor(z)), numpys(np.asarray(other, z.dtype), z))


@for_all(cpu=1, reference=40)
def test_functions(case):
    name, z = case.pick("sqrt", "exp", "log", "reciprocal", "square", "negative"), drawn(case)
    assert_near(getattr(jn, name)(case.tensor(z)), getattr(np, name)(z))


@pytest.mark.parametrize(
    "call",
    [
        lambda xp, z: z.reshape(2, -1).T,
        lambda xp, z: z[::-1, None, 1:3],
        lambda xp, z: z[[2, 0], -1],
        lambda xp, z: z[z.real > 0],
        lambda xp, z: xp.concatenate([z, z.real, z], 1),
        lambda xp, z: xp.stack(xp.split(z, 2, 1)),
        lambda xp, z: xp.pad(z, 1, constant_values=2 - 1j),
        lambda xp, z: xp.tile(xp.roll(xp.flip(z, 0), 1, 1), 2),
        lambda xp, z: xp.take_along_axis(z, INDICES, 0),
        lambda xp, z: xp.broadcast_to(xp.compress([True, False, True], z, 0).repeat(2), (2, 16)),
        lambda xp, z: xp.triu(z).diagonal(1),
        lambda xp, z: xp.where(z.imag > 0, z, 3),
        lambda xp, z: z.sum(0) + z.mean() + z.cumsum(1),
        lambda xp, z: z @ z.T.conj() + z.real @ z.T,
        lambda xp, z: xp.einsum("ij,kj,k->i", z, z, z[:, 0]),
        lambda xp, z: z.round(1).astype("complex128"),
        lambda xp, z: z.real.astype("complex64") + xp.ones_like(z) + xp.full_like(z, 2j),
        lambda xp, z: z.real * 1j,
        lambda xp, z: xp.where((z == z[0]) | ~xp.isclose(z, z + z.real), z, -z),
    ],
)
def test_movement_and_sums_alone_and_fused(call):
    expected = call(np, Z)
    for function in (lambda z: call(jn, z), jn.jit(lambda z: call(jn, z))):
        actual = function(jn.tensor(Z, device="reference"))
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("data", "dtype", "expected"),
    [
        ([1j, 2], None, "complex64"),
        (np.array(1j), None, "complex128"),
        (np.array([1j], ">c8"), None, "complex64"),
        ([1, 2], complex, "complex64"),
        (0.1j, "complex128", "complex128"),
    ],
)
def test_types(data, dtype, expected):
    assert_equal(jn.tensor(data, dtype), np.array(data, expected))


def test_scatters_and_gathers():
    z, rows = jn.tensor(Z, device="reference"), np.array([[2], [0], [2]])
    sums = np.stack([Z[1], 0 * Z[1], Z[0] + Z[2]])
    assert_near(jn.segment_sum(z, rows[:, 0], 3), sums)
    assert_near(jn.scatter_nd(z, rows, z, "add"), Z + sums)
    assert_equal(jn.gather_nd(z, rows), Z[[2, 0, 2]])
    assert jn.gather(jn.scatter(z, 0, INDICES, 2j), 0, INDICES).tolist() == [[2j] * 4]


def test_creation():
    made = jn.eye(2, dtype=complex, device="reference") + jn.ones(2, complex, "reference")
    assert_equal(
        made + jn.arange(2, dtype=complex, device="reference"), np.complex64([[2, 2], [1, 3]])
    )
    assert_equal(jn.linspace(0, 2j, 3, device="reference"), np.complex64([0, 1j, 2j]))


def test_a_python_number_adopts_the_tensors_precision_and_may_change_at_no_cost():
    z = jn.tensor(np.array([1 + 0j]), device="reference")
    assert (z * 0.1j).item() == 0.1j
    with counted() as moved:
        assert complex(z * 0.7j) == 0.7j
    assert moved.traces == 0


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:divide by zero")
@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_division_by_zero_is_numpys(device):
    a, zeros = np.array([1 - 1j, -2, 3j, 0, np.inf], "complex64"), np.zeros(5, "complex64")
    z, divisor = (jn.tensor(x, device=device) for x in (a, zeros))
    for actual, expected in [(z / divisor, a / zeros), (z / 0j, a / 0j), (2 / divisor, 2 / zeros)]:
        assert_equal(actual.real, expected.real)
        assert_equal(actual.imag, expected.imag)


def test_edges():
    z = jn.tensor([3e30 + 4e30j, 0, -4 + 0j, complex(-4, -0.0)], device="reference")
    np.testing.assert_allclose(abs(z), [5e30, 0, 4, 4], 1e-6)
    np.testing.assert_allclose((z / z[0])[0], 1, 1e-6)
    assert jn.sqrt(z)[1:].tolist() == [0, 2j, -2j]
    assert [(z**power)[1].item() for power in (0, 2.5)] == [1, 0]


def test_it_is_a_tensor_like_any_other():
    z = jn.tensor(Z, device="reference")
    assert isinstance(z, jn.Tensor)
    assert (z.shape, z.ndim, z.size, z.nbytes, len(z)) == ((3, 4), 2, 12, 96, 3)
    assert repr(jn.tensor([1j])) == "tensor([0.+1.j], dtype=complex64)"
    assert z.to("cpu").real.device == "cpu"
    for copy in (pickle.loads(pickle.dumps(z)), np.from_dlpack(z), jn.from_dlpack(Z), np.copy(z)):
        assert_equal(copy, Z)
    assert_equal(jn.frombuffer(Z.tobytes(), "complex64", Z.shape), Z)
    z.dispose()
    assert repr(z) == "<disposed tensor>"


@on_each_device
def test_ops_and_jitted_functions_take_and_capture_them(device):
    @jn.op
    def power(z):
        return jl.compute(z.shape[:1], lambda i: jl.sum(abs(z[i, k]) ** 2 for k in jl.range(4)))

    captured = jn.tensor(Z, device=device)
    fused = jn.jit(lambda z: {"z": z * captured + Z, "power": power(z)})
    results = fused(captured)
    assert_near(results["z"], Z * Z + Z)
    assert_near(results["power"], (abs(Z) ** 2).sum(1))


def test_gradients_flow_through_both_parts():
    def formula(a, b):
        z = jn.complex(a, b)
        return jn.exp(z) / (z + 3) @ jn.sqrt(z).T, jn.log(z) * abs(z) ** z, jn.angle(z)

    check_gradients(formula, *(jn.tensor(part, device="reference") for part in (Z.real, Z.imag)))


def test_the_gradient_of_a_complex_argument_points_uphill():
    z = jn.tensor([3 + 4j, 0], device="reference")
    steepest = jn.grad(lambda z: (abs(z) + jn.angle(z) * 0).sum())
    for function in (steepest, jn.jit(steepest)):
        np.testing.assert_allclose(function(z), [0.6 + 0.8j, 0], 1e-6)
    assert_near(jn.grad(lambda z, _: (abs(z) ** 2).sum())(Z, z), 2 * Z)
    a, b = (jn.Variable([1.0], device="reference") for _ in "ab")
    (jn.complex(a, b) * 1j).backward([2 + 5j])
    assert (a.grad.item(), b.grad.item()) == (5, -2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (jn.relu, "relu does not take complex"),
        (jn.amax, "amax does not take complex"),
        (lambda z: operator.lt(z, 1), "lt does not take complex"),
        (lambda z: z.astype("float32"), "would drop imaginary parts"),
        (lambda z: jn.tensor(z, "float32"), "would lose their imaginary parts"),
        (lambda z: jn.scatter(z, 0, INDICES, 2, "mul"), "cannot be combined by 'mul'"),
        (lambda z: jn.complex(z, 1), "complex does not take complex"),
        (jn.Variable, "jn.complex"),
        (lambda z: z.sum().backward(), "real loss"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(jn.DTypeError, match=message):
        call(jn.tensor(Z, device="reference"))


def test_a_process_under_jit_reads_a_complex_tensor():
    squares = jn.jit(lambda z: jl.compute(z.shape, lambda i: z[i] * z[i]))
    assert squares(jn.tensor([1j, 1 + 2j], device="reference")).tolist() == [-1, -3 + 4j]
