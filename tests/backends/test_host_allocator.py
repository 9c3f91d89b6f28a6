"""Results share no memory while anything can still see them."""

import numpy as np
import pytest

import jitnet as jn
from jitnet.backends import host
from jitnet.backends.host_allocator import LARGEST, SMALLEST, CachingAllocator

VIEWS = {
    "slice": lambda x: x[5:].reshape(1, -1).T,
    "dtype": lambda x: x.view(np.int8),
    "subclass": lambda x: x.view(np.recarray).view(np.ndarray),
    "buffer": lambda x: np.ndarray(4, np.uint8, x),
    "memoryview": lambda x: np.frombuffer(memoryview(x[1:]), np.uint8),
    "dlpack": np.from_dlpack,
}


def allocate(allocator, size=SMALLEST):
    return allocator.empty((size,), np.dtype(np.uint8), size)


@pytest.mark.parametrize("view_of", VIEWS.values(), ids=VIEWS)
def test_a_block_is_reused_only_once_every_view_is_gone(view_of):
    first = allocate(allocator := CachingAllocator())
    address, view = first.ctypes.data, view_of(first)
    del first
    assert allocate(allocator).ctypes.data != address
    del view
    assert allocate(allocator).ctypes.data == address


def test_only_a_growing_result_is_given_spare_room():
    allocator = CachingAllocator()
    equal = [allocate(allocator) for _ in range(3)]
    assert [len(array.base) for array in equal] == [SMALLEST + 64] * 3
    address = allocate(allocator, SMALLEST + 100).ctypes.data
    assert allocate(allocator, SMALLEST + 200).ctypes.data == address


def test_a_view_of_a_cached_result_is_aliased_while_anything_else_sees_the_memory():
    result = allocate(CachingAllocator())
    view, other = result.reshape(2, -1), result[1:]
    assert not host.is_aliased(result)  # its views are counted as references to it
    del result
    assert host.is_aliased(view)
    del other
    assert not host.is_aliased(view)


def test_results_that_are_kept_never_change():
    x = jn.ones((SMALLEST,))
    keepers = (
        np.asarray,
        np.from_dlpack,
        lambda y: y.reshape(2, -1),
        lambda y: memoryview(np.asarray(y)),
    )
    kept = [keepers[n % 4](x * float(n)) for n in range(100)]
    for n, result in enumerate(kept):
        np.testing.assert_array_equal(np.asarray(result), n)


def test_large_tensors_and_results_start_on_a_cache_line():
    for size in (SMALLEST, LARGEST):
        x = jn.tensor(np.arange(size), "float32")
        assert [np.from_dlpack(y).ctypes.data % 64 for y in (x, x + 1)] == [0, 0]
        np.testing.assert_array_equal(x + 1, np.arange(size) + 1)


def test_plans_with_no_kernels_do_not_share_their_operands():
    empty = np.zeros((0, 3), np.float32)
    many, one = jn.jit(lambda *xs: [x + 1 for x in xs]), jn.jit(lambda x: x * 2)
    assert [y.shape for y in many(*[empty] * 40)] == [(0, 3)] * 40
    assert jn.ones((64, 64)).sum().item() == 4096
    assert one(empty).shape == (0, 3)
