"""Which fences surround memory that another library shares, on the emulated GPU."""

import sys
from types import SimpleNamespace
from unittest import mock

import emulation
import numpy as np
import pytest

import jitnet as jn
from jitnet.backends import dlpack
from jitnet.backends.cuda.runtime import external_arrays
from jitnet.runtime import devices

SIDE_STREAM = 0x5000
FENCED = ["wait_for_others", "launch", "make_others_wait"]


@pytest.fixture
def calls(monkeypatch):
    """Makes "cuda" an emulated GPU, and lists its launches and fences."""
    backend, calls = devices.backend_of(emulation.device()), []
    monkeypatch.setitem(devices._BACKENDS, "cuda", backend)
    monkeypatch.setattr(external_arrays, "ordinal_of", lambda address: 0)
    backend.trim()
    for name in ("order", *FENCED):

        def spy(*args, name=name, method=getattr(backend.memory.driver, name)):  # noqa: B008
            calls.append(name)
            return method(*args)

        monkeypatch.setattr(backend.memory.driver, name, spy)
    return calls


class Producer:
    """Offers host memory by DLPack as if it were on a GPU. To the emulator, it is."""

    def __init__(self, device_type=dlpack.CUDA):
        self.array, self.device = jn.ones(4).numpy(), (device_type, 0)

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, stream, **options):
        assert stream == 1
        return dlpack.pack(self.array, self.device, **options)


def negative():
    """A new op. `jn.negative` may hold plans for the real card, under the same device name."""
    return jn.op(lambda x: -x)


def offered(array, **entries):
    return SimpleNamespace(__cuda_array_interface__=array.__array_interface__ | entries, x=array)


@pytest.mark.parametrize(
    ("stream", "expected"), [(1, ["launch"]), (None, FENCED), (SIDE_STREAM, ["order", *FENCED])]
)
def test_an_input_is_fenced_unless_its_library_is_on_our_stream(calls, stream, expected):
    result = negative()(offered(np.ones(4, "float32"), stream=stream))
    assert (calls, result.tolist()) == (expected, [-1] * 4)


@pytest.mark.parametrize("device_type", [dlpack.CUDA, dlpack.CUDA_MANAGED])
def test_a_dlpack_input_from_an_unknown_stream_is_fenced(calls, device_type):
    result = negative()(Producer(device_type))
    assert (calls, result.device, result.tolist()) == (FENCED, "cuda", [-1] * 4)


def test_a_torch_tensor_is_exported_under_its_own_device(calls, monkeypatch):
    class Tensor(Producer):
        def __dlpack__(self, **options):
            torch.cuda.device.assert_called_once_with(self.device)
            scope = torch.cuda.device.return_value
            assert scope.__enter__.called and not scope.__exit__.called
            return super().__dlpack__(**options)

    torch = mock.MagicMock(Tensor=Tensor)
    torch.cuda.current_stream().cuda_stream = 0
    monkeypatch.setitem(sys.modules, "torch", torch)
    assert (negative()(Tensor()).tolist(), calls) == ([-1] * 4, ["launch"])


def test_lent_memory_is_reused_only_behind_a_fence(calls):
    x, negated = jn.tensor(np.ones(4, "float32"), device="cuda"), negative()
    address = dlpack.unpack(negated(x), stream=SIDE_STREAM).ctypes.data
    assert calls == ["launch", "order"]
    assert negated(x)._data.address == address
    assert calls[2:] == ["wait_for_others", "launch"]


def test_a_variable_keeps_the_memory_that_its_array_interface_names(calls):
    variable = jn.Variable(np.ones(4, "float32"), requires_grad=False, device="cuda")
    address, _ = variable.__cuda_array_interface__["data"]
    variable.assign((negated := negative())(variable))
    assert address not in [x._data.address for x in [negated(variable) for _ in range(4)]]
    assert variable.__cuda_array_interface__["data"][0] == address
    assert variable.tolist() == [-1] * 4


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"typestr": ">f4"}, "byte-swapped"),
        ({"shape": (2,), "strides": (6,)}, "not multiples"),
        ({"mask": object()}, "mask"),
    ],
)
def test_what_kernels_would_misread_is_refused(calls, entries, cause):
    with pytest.raises(jn.DeviceError, match=cause):
        jn.from_dlpack(offered(np.ones(4, "float32"), **entries))
