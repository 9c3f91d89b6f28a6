"""Operands in different memory orders move in blocks that are transposed in registers."""

import numpy as np
import pytest
from devices import whole, with_vectors_of
from fuzzing.guards import guarded

import jitnet as jn
import jitnet.lang as jl

each_width = pytest.mark.parametrize("arch", ["avx2", "avx512", "neon"])


def check(function, arch, *arrays):
    """It transposes, gives numpy's result, and reads nothing past the end of an operand."""
    jitted = jn.jit(function)
    assert any("_transposed(" in kernel.source for kernel in jn.explain(jitted, *arrays, arch=arch))
    with guarded(with_vectors_of(arch)) as device:
        result = jitted(*(jn.tensor(x, device=device) for x in arrays)).numpy()
    np.testing.assert_array_equal(result, function(*arrays))


@each_width
@pytest.mark.parametrize("shape", [(37, 51), (5, 301), (301, 5), (512, 20)], ids=str)
def test_a_transpose_with_ragged_edges(arch, shape):
    check(lambda x: x.T * 2, arch, np.arange(np.prod(shape), dtype="float32").reshape(shape))


@pytest.mark.parametrize("dtype", ["uint8", "float16", "int64"])
def test_elements_of_every_size(dtype):
    check(lambda x, y: x.T + y, "avx2", whole(45, 34, dtype=dtype), whole(34, 45, dtype=dtype))


def test_other_axes_around_the_two():
    check(lambda x: x.transpose(0, 3, 1, 2)[:, :, ::-1] + 1, "avx2", whole(3, 5, 19, 21))


@each_width
def test_a_transposed_operand_is_packed_in_blocks(arch):
    check(lambda x, w: x @ w.T, arch, whole(70, 39), whole(75, 39))


def test_sizes_that_have_become_symbolic():
    doubled = jn.jit(lambda x: x.T * 2)
    for rows in (40, 41, 3, 1, 77):
        np.testing.assert_array_equal(doubled(x := whole(rows, 64)), x.T * 2)


def test_lanes_never_store_into_one_set_of_the_cache():
    def source(length):
        op = jn.op(lambda x: jl.scan(x.shape, 1, 0.0, lambda state, *i: jl.tanh(state + x[i])))
        return jn.explain(op, whole(32, length))[0].source

    near, crowded = source(500), source(512)
    assert "lane_iota(" in near
    assert "lane_iota(" not in crowded
