"""The code to compile grows only with what is distinct in a program."""

import numpy as np
import pytest
from devices import CUDA, normal

import jitnet as jn


def recurrent(m, x):
    state = m.zeros((4, 4), "float32")
    for t in range(len(x)):
        state = m.tanh(x[t] + state @ x[0] * (1 / (t + 2)))
    return state


PROGRAMS = {
    "concatenate": lambda m, x: m.concatenate([x[n] * 2 for n in range(len(x))], 1),
    "unstack": lambda m, x: m.stack([m.exp(x[n]).sum(0) for n in range(len(x))]),
    "recurrent": recurrent,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_more_pieces_need_no_more_code(name):
    def distinct(count):
        kernels = jn.explain(lambda x: PROGRAMS[name](jn, x), normal(count, 4, 4))
        return len({kernel.source for kernel in kernels})

    assert distinct(48) == distinct(16) <= 5


@pytest.mark.parametrize("device", ["reference", "cpu", CUDA])
def test_launches_that_share_a_kernel_keep_their_own_constants(device):
    x = normal(12, 4, 4)
    for program in PROGRAMS.values():
        actual = jn.jit(lambda x, program=program: program(jn, x))(jn.tensor(x, device=device))
        np.testing.assert_allclose(actual.numpy(), program(np, x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("step", "length"),
    [
        (lambda m, x: x.reshape(6, 10).T.reshape(4, 15).T.reshape(60), 60),
        (lambda m, x: m.pad(x, ((1, 1),), "reflect")[2:] * 0.9, 60),
        (lambda m, x: x.reshape(3, -1).T.reshape(-1), 3 * 224 * 224),
    ],
)
def test_a_long_chain_of_views_is_cut_into_short_formulas(step, length):
    def chain(m, x):
        for _ in range(24):
            x = step(m, x)
        return x

    x, jitted = np.arange(length, dtype=np.float32), jn.jit(lambda x: chain(jn, x))
    assert max(len(kernel.source) for kernel in jn.explain(jitted, x)) < 12_000
    np.testing.assert_allclose(jitted(x).numpy(), chain(np, x), rtol=1e-5)
