"""A write through an exported tensor changes that tensor, and no other."""

import numpy as np
import pytest

import jitnet as jn
from jitnet.backends import dlpack
from jitnet.backends.host_allocator import LARGEST, SMALLEST

ALIASES = {
    "detach": lambda x: x.detach(),
    "reshape": lambda x: x.reshape(2, 2),
    "Variable": jn.Variable,
    "assign": lambda x: jn.Variable(np.zeros(4, "float32"), device="reference").assign(x),
    "to": lambda x: x.to("cpu"),
    "identity": jn.jit(lambda x: x),
}


def ones():
    return jn.tensor(np.ones(4, "float32"), device="reference")


@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize("exported", ["before", "after", "the alias"])
def test_other_tensors_keep_their_elements(alias, exported):
    x = ones()
    view = np.from_dlpack(x) if exported == "before" else None
    with jn.no_grad():
        other = ALIASES[alias](x)
    if exported == "the alias":
        x, other = other, x
    (np.from_dlpack(x) if view is None else view)[:] = 0
    assert (x.numpy().max(), other.numpy().min()) == (0, 1)


def test_a_state_dict_is_a_snapshot_whenever_it_is_taken():
    layer = jn.nn.Linear(2, 2)
    expected, earlier = layer.bias.numpy(), layer.state_dict()
    view = np.from_dlpack(layer.bias)
    later = layer.state_dict()
    layer.to("cpu")
    view[:] = 0
    np.testing.assert_array_equal([earlier["bias"], later["bias"]], [expected] * 2)
    assert layer.bias.tolist() == [0, 0]


def test_the_tape_keeps_what_it_saved():
    x, weight = ones(), jn.Variable(ones())
    loss = (x * weight).sum()
    np.from_dlpack(x)[:] = 0
    loss.backward()
    assert weight.grad.tolist() == [1] * 4


@pytest.mark.parametrize("size", [4, SMALLEST, 2 * LARGEST])
def test_memory_that_no_other_tensor_has_is_exported_without_a_copy(size):
    for make in (lambda: jn.tensor(np.ones(size, "uint8")), lambda: jn.ones(size, "uint8")):
        x = make()
        address = np.asarray(x).ctypes.data
        assert [np.from_dlpack(x).ctypes.data for _ in range(2)] == [address] * 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_dtypes_that_numpy_lacks_are_shared(dtype):
    x = jn.tensor([1.0, -2.5], dtype)
    back = jn.from_dlpack(x)
    dlpack.unpack(x)[0] = 3
    assert (back.dtype.name, back.tolist()) == (dtype, [3, -2.5])


@pytest.mark.parametrize(
    "dtype", ["bfloat16", *(f"float8_{x}" for x in ("e4m3fn", "e4m3fnuz", "e5m2", "e8m0fnu"))]
)
def test_torch_agrees_on_those_dtypes(dtype):
    torch = pytest.importorskip("torch")
    theirs = torch.from_dlpack(jn.tensor([1.0, 4.0], dtype))
    assert (theirs.dtype, theirs.float().tolist()) == (getattr(torch, dtype), [1, 4])
    assert jn.astype(theirs, "float32").tolist() == [1, 4]


def test_a_lazily_negated_torch_view_keeps_its_sign():
    assert jn.from_dlpack(pytest.importorskip("torch").tensor([2j]).conj().imag).tolist() == [-2]


def test_a_complex_tensor_refuses_to_promise_shared_memory():
    with pytest.raises(BufferError, match="as a copy"):
        jn.tensor([1j]).__dlpack__(copy=False)
