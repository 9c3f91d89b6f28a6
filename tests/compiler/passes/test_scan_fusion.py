"""A scan that only reductions read keeps its states in registers."""

import numpy as np
import pytest
from devices import gpu, normal, runner

import jitnet as jn
import jitnet.lang as jl
from jitnet.compiler.options import OPTIONS
from jitnet.utils import pytree


def states(gate, k, v):
    shape = (*k.shape, v.shape[1])
    return jl.scan(shape, 0, 1.0, lambda s, t, a, b: gate[t, a] * s + k[t, a] * v[t, b])


def exact_states(gate, k, v):
    state, found = np.ones((k.shape[1], v.shape[1])), []
    for t in range(len(k)):
        found.append(state := gate[t, :, None] * state + np.outer(k[t], v[t]))
    return np.stack(found)


def over_keys(gate, k, v):
    s = states(gate, k, v)
    return jl.compute(
        v.shape, lambda t, b: jl.sum(k[t, a] * s[t, a, b] for a in jl.range(k.shape[1]))
    )


def over_steps_and_values(gate, k, v):
    s, (length, width) = states(gate, k, v), v.shape
    return (
        jl.compute(k.shape, lambda t, a: jl.sum(s[length - 1 - t, a, b] for b in jl.range(width))),
        jl.compute(s.shape[1:], lambda a, b: jl.sum(s[t, a, b] ** 2 for t in jl.range(length))),
    )


def peaks(gate, k, v):
    s = states(gate, k, v)
    return jl.compute(v.shape, lambda t, b: jl.max(s[t, a, b] for a in jl.range(k.shape[1])))


EXPECTED = {
    over_keys: lambda s, k: np.einsum("ta,tab->tb", k, s),
    over_steps_and_values: lambda s, k: (s[::-1].sum(2), (s**2).sum(0)),
    peaks: lambda s, k: s.max(1),
}


def operands(length, keys, values):
    return np.tanh(normal(length, keys)), normal(length, keys), normal(length, values)


@pytest.mark.parametrize(
    ("function", "device"),
    [*((x, "reference") for x in EXPECTED), (over_keys, "cpu"), (over_keys, "gpu")],
)
def test_a_fused_scan_gives_the_same_sums(function, device):
    gate, k, v = operands(67, 17, 19)  # no axis is a multiple of what is unrolled
    with OPTIONS.override(llc_bytes=1 << 10, min_chunked_scan=16):
        run = runner(function, gpu() if device == "gpu" else device)
        actual, kernels = run(gate, k, v), jn.explain(jn.op(function), gate, k, v)
    assert any("fused with the reductions" in kernel.reason for kernel in kernels)
    expected = EXPECTED[function](exact_states(gate, k, v), k)
    for ours, exact in zip(*(pytree.flatten(x)[0] for x in (actual, expected)), strict=True):
        np.testing.assert_allclose(ours, exact, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("arch", ["avx2", "sm_90"])
def test_the_states_are_never_stored(arch):
    given = operands(4096, 64, 64)
    moved = sum(kernel.bytes for kernel in jn.explain(jn.op(over_keys), *given, arch=arch))
    assert moved < 4096 * 64 * 64 * 4 / 2  # storing and loading them takes four times this


def series(x, c):
    def process(i, j):
        def step(k, state):
            return c[k, j] + x[i, j] * state[0] - state[1], state[0]

        return jl.fold(c.shape[0], (0.0, 0.0), step)[0]

    return jl.compute(x.shape, process)


def test_the_gradient_of_a_short_fold_recomputes_its_states_on_a_gpu():
    gradient = jn.jit(jn.grad(lambda x, c: (jn.op(series)(x, c) ** 2).sum(), (0, 1)))
    x, c = np.tanh(normal(24, 32)), normal(8, 32)
    with OPTIONS.override(llc_bytes=1 << 10):
        found = gradient(*(jn.tensor(a, device=gpu()) for a in (x, c)))
        reasons = [kernel.reason for kernel in jn.explain(gradient, x, c, arch="sm_90")]
    assert "it is a scan" not in reasons
    expected = gradient(*(jn.tensor(a, "float64", "reference") for a in (x, c)))
    for ours, exact in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours.numpy(), exact.numpy(), rtol=1e-4, atol=1e-3)
