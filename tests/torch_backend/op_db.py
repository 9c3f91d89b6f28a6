"""Each converter, on the samples of torch's `op_db`, against eager PyTorch.

An operator's samples are compiled with no fallback. One that needs an op without a converter is
not ours to check. `exceptions.toml` lists what is left out, and why.

With OP_DB_REFERENCE set, plans run on the numpy interpreter, which needs no compile.
"""

import itertools
import os
import tomllib
from pathlib import Path

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed, Unsupported, UserError
from torch.testing._internal import common_methods_invocations as invocations
from torch.utils._pytree import tree_map_only
from torch_programs import DEVICE, compiled, gradients, tensors_of

import jitnet as jn
from jitnet.runtime.devices import backend_of
from jitnet.torch import region
from jitnet.torch.ops import CONVERTERS
from jitnet.torch.ops.registry import Converter

EXCEPTIONS = tomllib.loads(Path(__file__).with_name("exceptions.toml").read_text())
SAMPLES = int(os.environ.get("OP_DB_SAMPLES", "8"))
"""How many samples of each operator are tried in float32, evenly spaced. Other types get fewer."""
DYNAMIC = bool(os.environ.get("OP_DB_DYNAMIC"))
"""Whether sizes and numbers are symbolic."""
TOLERANCES = {torch.float32: 2e-4, torch.float16: 1e-2, torch.int64: 0, torch.bool: 0}
REACHED = set()

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def recording_converters(monkeypatch):
    convert = Converter.__call__

    def recorded(self, node, *rest):
        REACHED.add(self)
        return convert(self, node, *rest)

    monkeypatch.setattr(Converter, "__call__", recorded)
    # Dynamo cannot trace the helper with which op_db reseeds around some operators.
    monkeypatch.setattr(invocations, "wrapper_set_seed", lambda op, *a, **k: op(*a, **k))
    if os.environ.get("OP_DB_REFERENCE"):
        monkeypatch.setattr(region, "backend_of", lambda _: backend_of("reference"))


def cases():
    for info, dtype in itertools.product(invocations.op_db, TOLERANCES):
        name = f"{info.full_name}-{str(dtype).removeprefix('torch.')}"
        is_listed = {info.name, info.full_name, name} & EXCEPTIONS["operators"].keys()
        if dtype in info.supported_dtypes(DEVICE) and not is_listed:
            yield pytest.param(info, dtype, id=name)


def samples_of(info, dtype):
    differentiable = dtype == torch.float32 and info.supports_autograd
    samples = list(info.sample_inputs(DEVICE, dtype, requires_grad=differentiable))
    count = min(len(samples), SAMPLES if dtype == torch.float32 else max(SAMPLES // 4, 1))
    return [samples[(2 * n + 1) * len(samples) // (2 * count)] for n in range(count)]


def outcome(f, arguments):
    results = f(*arguments)
    return tensors_of(results), gradients(results, arguments)


@pytest.mark.parametrize(("info", "dtype"), cases())
def test_values_and_gradients(info, dtype):
    op, tolerance, checked = info.op, TOLERANCES[dtype] or 1e-4, 0

    def f(first, args, kwargs):
        return op(first, *args, **kwargs)

    for sample in samples_of(info, dtype):
        arguments = sample.input, sample.args, sample.kwargs
        torch.compiler.reset()
        try:
            actual = outcome(compiled(f, dynamic=DYNAMIC), arguments)
        except Unsupported:  # Dynamo cannot capture it
            break
        except UserError:  # nor this sample, whose shape depends on data
            continue
        except (BackendCompilerFailed, jn.UnsupportedError) as error:
            if not isinstance(getattr(error, "inner_exception", error), jn.UnsupportedError):
                raise
            continue
        expected = outcome(f, arguments)
        if not matches(outcome(f, arguments), expected, tolerance):  # it has dropout
            continue
        if dtype == torch.float16 and not matches(actual, expected, tolerance):
            expected = in_float32(f, arguments, like=expected[0]), []
        torch.testing.assert_close(
            actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True,
            msg=lambda text, sample=sample: f"{text}\n{sample.summary()}",
        )  # fmt: skip
        checked += 1
    if not checked:
        pytest.skip("it runs in torch")


def in_float32(f, arguments, like):
    """Eager PyTorch rounds to float16 more often than a fused kernel, and may be the less exact."""
    wide = tree_map_only(
        torch.Tensor, lambda x: x.float() if x.dtype == torch.half else x, arguments
    )
    return [x.to(y.dtype) for x, y in zip(tensors_of(f(*wide)), like, strict=True)]


def matches(actual, expected, tolerance):
    try:
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    except AssertionError:
        return False
    return True


def test_every_converter_was_reached(request):
    if request.config.option.keyword or hasattr(request.config, "workerinput"):
        pytest.skip("only some operators have run in this process")
    missed = {str(op) for op, converter in CONVERTERS.items() if converter not in REACHED}
    assert missed <= EXCEPTIONS["converters"].keys()
