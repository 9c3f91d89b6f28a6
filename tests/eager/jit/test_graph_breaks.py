"""A jitted function can call the host on its way, and computes nothing twice for that."""

import numpy as np
import pytest
from devices import counted, gpu, needs_gpu, normal

import jitnet as jn
import jitnet.lang as jl
from jitnet.eager.jit.graph_breaks import host_callback


def doubled(arrays):
    return [2 * array for array in arrays]


def step_of(net, function=doubled, rounds=1):
    """A training step whose gradients go through `function`, and that reads its forward pass on."""
    optimizer = jn.optim.SGD(net.parameters(), lr=0.01)

    def step(x):
        for _ in range(rounds):
            optimizer.zero_grad()
            y = net(x)
            (y * y).mean().backward()
            changed = host_callback(function, [p.grad for p in net.parameters()])
            for parameter, gradient in zip(net.parameters(), changed, strict=True):
                parameter.grad = gradient
            optimizer.step()
        return y * changed[0].sum()

    return step


class Recurrent(jn.nn.RNN):
    def forward(self, x):
        states, last = super().forward(x[:, None])
        return states + last


NETS = {
    "dense": lambda: jn.nn.Linear(4, 3),
    "statistics": lambda: jn.nn.Sequential(jn.nn.Linear(4, 3), jn.nn.BatchNorm1d(3), jn.nn.Tanh()),
    "loop": lambda: Recurrent(4, 3),
}


def check_training(name, device, lengths, rounds=1):
    nets = []
    for place in (device, "reference"):
        jn.seed(0)
        nets.append(NETS[name]().to(place))
    jitted, eager = jn.jit(step_of(nets[0], rounds=rounds)), step_of(nets[1], rounds=rounds)
    for length in lengths:
        x = normal(length, 4)
        expected = eager(jn.tensor(x, device="reference")).numpy()
        np.testing.assert_allclose(jitted(jn.tensor(x, device=device)), expected, 1e-4, 1e-5)
    for key, value in nets[1].state_dict().items():
        np.testing.assert_allclose(nets[0].state_dict()[key], value, 1e-4, 1e-5)


@pytest.mark.parametrize(("name", "rounds"), [("dense", 2), ("statistics", 1), ("loop", 1)])
def test_a_jitted_step_matches_an_eager_one(name, rounds):
    check_training(name, "reference", (5, 6, 7), rounds)


@needs_gpu
def test_steps_on_a_gpu_until_they_are_replayed():
    check_training("dense", "cuda", (5,) * 6)


def test_storage_on_a_gpu_goes_by_way_of_the_host():
    x = normal(8)
    function = jn.jit(lambda x: host_callback(doubled, [x + 1])[0] - x)
    result = function(jn.tensor(x, device=gpu()))
    assert result.device == gpu()
    np.testing.assert_array_equal(result.numpy(), 2 * (x + 1) - x)


def test_the_host_is_called_once_a_call_and_never_while_tracing():
    calls = []
    function = jn.jit(lambda x: host_callback(lambda a: calls.append(a[0].shape) or a, [x + 1]))
    jn.explain(function, jn.zeros(2, device="reference"))
    for length in (2, 2, 3, 4):
        function(jn.zeros(length, device="reference"))
    assert calls == [(2,), (2,), (3,), (4,)]


def test_nothing_is_computed_on_both_sides():
    @jn.jit
    def function(x, w):
        product = x @ w
        return product + host_callback(doubled, [product.sum()])[0]

    operands = [jn.tensor(normal(16, 16), device="reference") for _ in range(2)]
    kernels = jn.explain(function, *operands)
    assert sum("matmul" in kernel.key for kernel in kernels) == 1
    with counted() as moved:
        result = function(*operands)
    assert moved.launches == len(kernels)
    product = normal(16, 16) @ normal(16, 16)
    np.testing.assert_allclose(result, product + 2 * product.sum(), 1e-4, 1e-4)


def test_a_loop_before_the_call_is_differentiated_after_it():
    def function(x):
        y = jn.op(lambda x: jl.loop(3, x, lambda _, state: state * state))(x)
        return (y * host_callback(doubled, [y])[0]).sum()

    x = np.float32([0.9, 1.1])
    slope = jn.jit(jn.grad(function))(jn.tensor(x, device="reference"))
    np.testing.assert_allclose(slope, 2 * x**8 * 8 * x**7, 1e-5)


def test_a_step_whose_host_call_raises_commits_nothing():
    def broken(arrays):
        raise ConnectionError("the peer has gone")

    net = NETS["statistics"]().to("reference")
    before = net.state_dict()
    with pytest.raises(ConnectionError):
        jn.jit(step_of(net, broken))(jn.tensor(normal(5, 4), device="reference"))
    for key, value in net.state_dict().items():
        np.testing.assert_array_equal(value, before[key])
    assert all(parameter.grad is None for parameter in net.parameters())


def test_a_loop_cannot_call_the_host():
    looped = jn.op(lambda x: jl.loop(3, x, lambda _, state: host_callback(doubled, [state])[0]))
    with pytest.raises(jn.TraceError, match=r"inside jl\.loop"):
        looped(normal(2))


def gemms(function, *args):
    kernels = jn.explain(function, *args)
    return sum(kernel.schedule == "contraction" for kernel in kernels)


def test_a_shape_from_data_does_not_repeat_the_gemm_before_it():
    @jn.jit
    def positive(x, w):
        y = jn.tanh(x @ w)
        kept = y[y > 0]
        return kept, y[y < -0.5].sum() + (x * 2).sum()

    for rows in 20, 20, 24, 28:
        x, w = normal(rows, 32) + rows / 100, normal(32, 48)
        y = np.tanh(x @ w)
        kept, total = positive(x, w)
        np.testing.assert_allclose(kept, y[y > 0], atol=1e-4)
        np.testing.assert_allclose(total, y[y < -0.5].sum() + 2 * x.sum(), 1e-4)
        assert gemms(positive, x, w) == 1


def test_continuations_that_need_different_values_each_get_them():
    @jn.op
    def branch(x):
        rows = jl.compute(x.shape[:1], lambda i: jl.sum(x[i, k] for k in jl.range(3)))
        columns = jl.compute((3,), lambda k: jl.max(x[i, k] for i in jl.range(x.shape[0])))
        [is_large] = jl.known(jl.compute((), lambda: rows[0] > columns[0]))
        return rows if is_large else columns

    for sign in 1, -1, 1, -1:
        x = sign * (1 + abs(normal(1, 3)))
        expected = x.sum(1) if sign > 0 else x.max(0)
        np.testing.assert_allclose(branch(jn.tensor(x, device="reference")), expected, 1e-6)


def test_gradients_flow_through_a_value_that_was_handed_on():
    w, x = jn.Variable(normal(4, 3), device="reference"), normal(5, 4)
    positive = jn.jit(lambda x: (y := x @ w)[y > 0].sum())
    for _ in range(2):
        w.grad = None
        positive(x).backward()
        np.testing.assert_allclose(w.grad, x.T @ (x @ normal(4, 3) > 0), 1e-5)
