"""Other libraries' arrays reach kernels with no copy, and an op needs no source file."""

import subprocess
import sys

import numpy as np
import pytest
from devices import normal
from onnx_texts import parsed_with

import jitnet as jn
from jitnet.runtime.plan import Executable

NEGATION = "negation (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }"
CALLERS = {
    "op": lambda: jn.op(lambda x: -x),
    "built-in": lambda: jn.negative,
    "jit": lambda: jn.jit(lambda x: -x),
    "forward": lambda: jn.load(parsed_with(NEGATION)),
    "run": lambda: (lambda model: lambda x: model.run({"x": x})["y"])(
        jn.load(parsed_with(NEGATION))
    ),
}


@pytest.fixture
def addresses(monkeypatch):
    """Where the memory lies that each plan has been given, and where its results do."""
    seen, call = [], Executable.__call__

    def watched(binding, inputs):
        outputs = call(binding, inputs)
        seen.append([storage.ctypes.data for storage in (*inputs, *outputs)])
        return outputs

    monkeypatch.setattr(Executable, "__call__", watched)
    return seen


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("caller", CALLERS)
def test_a_contiguous_array_is_read_where_it_lies(addresses, caller, library):
    array, call = normal(2, 3), CALLERS[caller]()
    operand = pytest.importorskip(library).from_dlpack(array)
    for _ in range(2):  # a repeated call takes a shorter way
        np.testing.assert_array_equal(call(operand), -array)
    assert [given for given, _ in addresses] == [array.ctypes.data] * 2


def test_a_wrapped_op_copies_nothing_in_either_direction(addresses):
    x = pytest.importorskip("torch").ones(2, 3, requires_grad=True)
    y = jn.torch.wrap(jn.negative)(x)
    y.backward(seed := y.detach().clone())
    forward, backward = addresses
    assert forward == [x.data_ptr(), y.data_ptr()]
    assert backward[:2] == [x.data_ptr(), seed.data_ptr()]


TYPED = """
import numpy as np, jitnet as jn, jitnet.lang as jl
x, scale = jn.tensor(np.arange(3.0), device="reference"), 2
@jn.op
def scaled(x):
    return jl.compute(x.shape, lambda i: x[i] * scale)

print(scaled(x).tolist())
scale = 3
print(scaled(x).tolist(), jn.grad(lambda x: scaled(x).sum())(x).tolist())
@jn.op
def scaled(x):
    return jl.compute(x.shape, lambda i: x[i] + scale)

print(scaled(x).tolist())
jn.op(lambda x: jl.compute(x.shape, lambda i: 1 if x[i] else 0))(x)
"""


def test_an_op_is_typed_changed_and_run_in_a_repl():
    command = [sys.executable, "-i", "-q"]
    done = subprocess.run(command, input=TYPED, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == [
        "[0.0, 2.0, 4.0]",
        "[0.0, 3.0, 6.0] [3.0, 3.0, 3.0]",
        "[3.0, 4.0, 5.0]",
    ]
    assert "TraceError" in done.stderr and "jl.where" in done.stderr
