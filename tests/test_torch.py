"""A wrapped op is a PyTorch function: torch's own formula and `gradcheck` are the answers."""

import pickle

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
    weight = jn.Variable(np.ones(4, np.float32))
    stateful = jn.torch.wrap(lambda x: x * weight)
    with pytest.raises(jn.GradientError, match="first derivatives"):
        torch.autograd.grad(stateful(x).sum(), x, create_graph=True)
    for refused, cause in (stateful, "Variables"), (jn.torch.wrap(lambda x: x[x > 0]), "on data"):
        with pytest.raises(jn.TraceError, match=cause):
            refused(x.to("meta"))
    result = gate(x, inner := x + 1)
    inner += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
    with pytest.raises(jn.DTypeError, match="real tensors"):
        gate(x * 1j, x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_tracer_that_would_keep_the_result_as_a_constant_is_refused():
    with pytest.raises(jn.TraceError, match="constant"):
        torch.jit.trace(lambda x: gate(x, x), torch.ones(3, 4))


def plain_gate(x, y, *, power=2):
    return x**power * y


@jn.torch.wrap
@jn.op
def differences(x):
    return jl.compute((x.shape[0] - 1, x.shape[1]), lambda i, j: x[i + 1, j] - x[i, j])


@on_either_device
def test_second_derivatives(device):
    operands = [leaf(2, 2, device=device, dtype=torch.float64) for _ in range(2)]
    assert torch.autograd.gradgradcheck(gate, operands)


@on_either_device
def test_opcheck(device):
    x = leaf(3, 4, device=device)
    torch.library.opcheck(*gate.custom_op(x, y=leaf(4, 3, device=device).detach().T, power=3))
    torch.library.opcheck(*differences.custom_op(x))


def test_meta_tensors():
    result = differences(torch.empty(5, 3, device="meta", dtype=torch.float16))
    assert result.is_meta and result.shape == (4, 3) and result.dtype == torch.float16


@on_either_device
def test_transforms_nest(device):
    x, y = leaf(3, 5, device=device), leaf(3, device=device)

    def transformed(f):
        per_sample = torch.func.vmap(torch.func.grad(lambda x, y: f(x, y).sum()), (1, None))
        mapped = torch.func.vmap(f, (1, None))(x, y)
        slopes = torch.autograd.grad(mapped.sum(), (x, y))
        return mapped, slopes, per_sample(x, y), torch.func.jacrev(f)(y, y)

    torch.testing.assert_close(transformed(gate), transformed(plain_gate))


@pytest.mark.parametrize("backend", ["aot_eager", "jitnet"])
def test_a_full_graph_at_any_size(backend):
    nested = jn.torch.wrap(lambda pair, scale: {"sum": (pair[0] + pair[1]) * scale, "count": 2})

    def f(x):
        found = nested([x, gate(x, y=x.cos(), power=3)], 0.5)
        return differences(found["sum"]).tanh() * found["count"]

    torch.compiler.reset()
    ours = torch.compile(
        f, backend=jn.torch.backend if backend == "jitnet" else backend, fullgraph=True
    )
    for rows in 3, 5, 8:
        x = leaf(rows, 4)
        results = ours(x), ((x + x**3 * x.cos()) / 2).diff(dim=0).tanh() * 2
        torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), x)) for y in results])


def test_the_backend_fuses_an_op_with_its_neighbours():
    ours = torch.compile(lambda x, w: gate(x @ w, x).relu(), backend=jn.torch.backend)
    x = leaf(32, 32).detach()
    torch.testing.assert_close(ours(x, x.T), plain_gate(x @ x.T, x).relu(), rtol=1e-4, atol=1e-3)
    assert [kernel.schedule for kernel in jn.explain(ours, x, x.T)].count("contraction") == 1
    assert "gate" in jn.explain(ours, x, x.T)[-1].key and "mm" in jn.explain(ours, x, x.T)[-1].key


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_and_runs_at_any_size(strict, tmp_path):
    class Net(torch.nn.Module):
        def forward(self, x):
            return differences(gate(x, x, power=3))

    sizes = [{0: torch.export.Dim("rows", min=4)}]
    program = torch.export.export(Net(), (torch.ones(5, 4),), dynamic_shapes=sizes, strict=strict)
    torch.export.save(program, tmp_path / "net.pt2")
    x = leaf(7, 4)
    torch.testing.assert_close(
        torch.export.load(tmp_path / "net.pt2").module()(x), (x**4).diff(dim=0)
    )


def test_pickling():
    assert pickle.loads(pickle.dumps(gate)) is gate
    x = leaf(3)
    torch.testing.assert_close(pickle.loads(pickle.dumps(jn.torch.wrap(jn.tanh)))(x), x.tanh())
