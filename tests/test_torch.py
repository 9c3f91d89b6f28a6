"""A wrapped op is a PyTorch function: torch's own formula and `gradcheck` are the answers."""

import numpy as np
import pytest
from devices import needs_gpu, normal

import jitnet as jn
import jitnet.lang as jl

torch = pytest.importorskip("torch")

has_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no GPU")
on_either_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[needs_gpu, has_cuda])]
)


@jn.torch.wrap
@jn.op
def gate(x, y, *, power=2):
    return jl.compute(x.shape, lambda *i: x[i] ** power * y[i])


def leaf(*shape, device="cpu", dtype=torch.float32):
    return torch.tensor(normal(*shape), device=device, dtype=dtype, requires_grad=True)


@on_either_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_results_and_gradients_are_torchs_own(device, dtype):
    x, y = (leaf(*shape, device=device, dtype=dtype) for shape in [(3, 4), (4, 3)])
    actual = gate(x, y=y.T)
    expected = (x.float() ** 2 * y.T.float()).to(dtype)
    torch.testing.assert_close(actual, expected)
    found = [torch.autograd.grad(result.sum(), (x, y)) for result in (actual, expected)]
    torch.testing.assert_close(*found)


@on_either_device
def test_a_function_of_several_results_passes_gradcheck(device):
    wrapped = jn.torch.wrap(lambda pair: {"sum": pair[0] + pair[1], "rest": [jn.sin(pair[0])]})

    def flat(*pair):
        result = wrapped(pair)
        return result["sum"], *result["rest"]

    operands = [leaf(3, device=device, dtype=torch.float64) for _ in range(2)]
    assert torch.autograd.gradcheck(flat, operands)


def test_integers_and_unrecorded_calls_have_no_history():
    values, places = jn.torch.wrap(lambda x: (x + 1, x.argmax()))(leaf(3))
    assert values.requires_grad and not places.requires_grad and places == normal(3).argmax()
    with torch.no_grad():
        assert not gate(leaf(3, 4), leaf(3, 4)).requires_grad


def test_a_variable_that_the_function_reads_gets_its_gradient():
    weight = jn.Variable(np.ones(3, np.float32))
    jn.torch.wrap(lambda x: x * weight)(leaf(3)).sum().backward()
    np.testing.assert_array_equal(weight.grad, normal(3))


def test_mistakes():
    x = leaf(3, 4)
    with pytest.raises(jn.GradientError, match="first derivatives"):
        torch.autograd.grad(gate(x, x).sum(), x, create_graph=True)
    result = gate(x, inner := x + 1)
    inner += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
    with pytest.raises(jn.DTypeError, match="real tensors"):
        gate(x * 1j, x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_tracer_that_would_keep_the_result_as_a_constant_is_refused():
    from torch.fx.experimental.proxy_tensor import make_fx

    x = torch.ones(3, 4)
    with pytest.raises(jn.TraceError, match="constant"):
        torch.jit.trace(lambda x: gate(x, x), x)
    with pytest.raises(jn.TraceError, match="constant"):
        make_fx(lambda x: gate(x, x))(x)
