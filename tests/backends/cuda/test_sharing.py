"""Sharing memory on a GPU with PyTorch and CuPy, where they are installed."""

import numpy as np
import pytest
from devices import needs_gpu, whole
from numpy.testing import assert_array_equal

import jitnet as jn

pytestmark = needs_gpu


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    return torch if torch.cuda.is_available() else pytest.skip("this PyTorch has no CUDA")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


class Interface:
    """Offers nothing but the CUDA array interface."""

    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool"])
def test_torch_shares_both_ways(torch, dtype):
    theirs = torch.zeros(3, 5, device="cuda", dtype=getattr(torch, dtype))
    ours = jn.from_dlpack(theirs)
    theirs[1] = 1
    assert (ours.device, ours.dtype.name, ours.astype("int32").sum().item()) == ("cuda", dtype, 5)
    back = torch.from_dlpack(ours)
    assert (back.data_ptr(), back.dtype) == (theirs.data_ptr(), theirs.dtype)


def test_shared_memory_outlives_its_first_owner(torch):
    theirs = torch.from_dlpack(jn.tensor(whole(100), device="cuda") + 1)
    ours = jn.from_dlpack(torch.ones(100, device="cuda"))
    jn.zeros(100, device="cuda") - 1, torch.zeros(100, device="cuda")
    assert_array_equal(theirs.cpu(), whole(100) + 1)
    assert_array_equal(ours.numpy(), 1)


def test_foreign_arrays_are_operands_whatever_their_layout(torch, cupy):
    x = whole(9, 12)
    theirs = torch.from_numpy(x).cuda()
    assert_array_equal(jn.relu(theirs).numpy(), np.maximum(x, 0))
    assert_array_equal(jn.jit(lambda a: a + 1)(theirs.ravel()[1:]).numpy(), x.ravel()[1:] + 1)
    assert_array_equal(jn.from_dlpack(theirs.T[::2]).numpy(), x.T[::2])
    assert_array_equal(jn.tensor(Interface(cupy.asarray(x)[::-1, 3:])).numpy(), x[::-1, 3:])


def test_the_array_interface_shares_both_ways(torch, cupy):
    theirs = cupy.zeros(7, "float32")
    ours = jn.from_dlpack(Interface(theirs))
    assert (
        cupy.asarray(Interface(ours)).data.ptr == cupy.from_dlpack(ours).data.ptr == theirs.data.ptr
    )
    assert torch.as_tensor(Interface(ours), device="cuda").data_ptr() == theirs.data.ptr
    assert not hasattr(jn.tensor([1.0]), "__cuda_array_interface__")


def test_work_on_other_streams_is_waited_for(torch, cupy):
    slow = jn.jit(lambda x: x.cumsum())  # one thread, for many milliseconds
    ones = jn.ones(1 << 20, device="cuda")
    slow(ones * 2), ones + 1
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.from_dlpack(slow(ones))[-1].item() == 1 << 20
        theirs = torch.zeros(1 << 20, device="cuda")
        torch.cuda._sleep(50_000_000)
        assert (jn.from_dlpack(theirs.add_(3)) + 1).numpy()[-1] == 4
    with cupy.cuda.Stream(non_blocking=True):
        assert cupy.asarray(Interface(slow(ones + 2)))[-1].item() == 3 << 20
        theirs = cupy.zeros(1 << 20, "float32")
        cupy.ElementwiseKernel("", "T y", "for (int n = 0; n < 999; n++) __nanosleep(9999); y = 5")(
            theirs
        )
        assert (jn.from_dlpack(Interface(theirs)) + 1).numpy()[-1] == 6


def keep_jitnet_busy():
    """Queues many milliseconds of work, on one thread of the GPU."""
    jn.ones(1 << 21, device="cuda").cumsum()


def repeated(trial):
    """The results of a few trials. The first ones compile and allocate, which waits for the GPU."""
    return [trial() for _ in range(4)]


@pytest.mark.parametrize("reuse", ["freed", "overwritten"])
@pytest.mark.parametrize("layout", ["contiguous", "strided", "unaligned"])
def test_torch_cannot_reuse_an_input_on_its_stream_before_it_is_read(torch, layout, reuse):
    key = {"contiguous": np.s_[:], "strided": np.s_[::2], "unaligned": np.s_[1:]}[layout]
    stream = torch.cuda.Stream()

    def trial():
        with torch.cuda.stream(stream):
            x = torch.full((1 << 20,), 2.0, device="cuda")
            keep_jitnet_busy()
            y = jn.negative(x[key])
            if reuse == "freed":
                del x
                x = torch.empty(1 << 20, device="cuda")
            x.fill_(7)
        torch.cuda.synchronize()
        return y.numpy().min()

    assert repeated(trial) == [-2] * 4


@pytest.mark.parametrize("offer", [lambda x: x, Interface])
def test_cupy_cannot_overwrite_an_input_on_its_stream_before_it_is_read(cupy, offer):
    def trial():
        with cupy.cuda.Stream(non_blocking=True):
            x = cupy.full(1 << 20, 2, "float32")
            shared = jn.from_dlpack(offer(x))
            keep_jitnet_busy()
            y = -shared
            x.fill(7)
        return y.numpy().min(), (-shared).numpy().max()  # the stream has been destroyed by now

    assert repeated(trial) == [(-2, -7)] * 4


@pytest.mark.parametrize("exported_on", ["its stream", "the default stream"])
def test_a_lent_result_is_not_reused_while_its_consumer_reads_it(torch, exported_on):
    x, stream = jn.ones(1 << 20, device="cuda"), torch.cuda.Stream()

    def trial():
        with torch.cuda.stream(stream if exported_on == "its stream" else None):
            theirs = torch.from_dlpack(x + 1)
        stream.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            largest = theirs.max()
        del theirs
        _ = [x + 6 for _ in range(40)]  # more than the pool holds
        torch.cuda.synchronize()
        return largest.item()

    assert repeated(trial) == [2] * 4


def test_managed_memory_is_on_the_gpu(cupy):
    theirs = cupy.ndarray(8, "float32", cupy.cuda.malloc_managed(32))
    theirs.fill(3)
    result = jn.negative(theirs)
    assert (result.device, result.tolist()) == ("cuda", [-3] * 8)


def test_empty_arrays_are_shared_both_ways(torch, cupy):
    for theirs in torch.ones(0, 3, device="cuda"), Interface(cupy.ones((0, 3), "float32")):
        ours = jn.from_dlpack(theirs) + 1
        assert torch.from_dlpack(ours).shape == cupy.asarray(ours).shape == ours.shape == (0, 3)


def test_a_torch_tensor_is_shared_from_a_gpu_that_is_not_current(torch):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    result = jn.negative(torch.ones(2, device="cuda:1"))
    assert (result.device, result.tolist(), torch.cuda.current_device()) == ("cuda:1", [-1, -1], 0)
