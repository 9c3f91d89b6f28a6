"""Results share no memory while anything can still see them."""

import numpy as np

import jitnet as jn
from jitnet.backends.host_allocator import LARGEST, SMALLEST, Recycler


def test_a_block_is_reused_only_once_every_view_is_gone():
    recycler = Recycler()
    first = np.ndarray((SMALLEST,), np.uint8, recycler.block(SMALLEST))
    address, view = first.ctypes.data, first[5:].reshape(1, -1).T
    del first
    assert recycler.block(SMALLEST).ctypes.data != address
    del view
    assert recycler.block(SMALLEST).ctypes.data == address


def test_only_a_growing_result_is_given_spare_room():
    recycler = Recycler()
    steady = [recycler.block(SMALLEST) for _ in range(3)]
    assert [len(block) for block in steady] == [SMALLEST] * 3
    address = recycler.block(SMALLEST + 100).ctypes.data
    assert recycler.block(SMALLEST + 200).ctypes.data == address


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
