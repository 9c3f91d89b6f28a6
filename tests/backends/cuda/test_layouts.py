"""Packed operands, sub-pixel convolutions and transposes on a GPU, against the oracle or numpy."""

import re

import numpy as np
import pytest
from devices import gpu, runner, whole
from numpy.testing import assert_array_equal

import jitnet as jn
import jitnet.lang as jl
from jitnet.compiler.options import OPTIONS
from jitnet.kernels import convolution, movement, pooling, reductions


@pytest.fixture(autouse=True)
def small_thresholds():
    names = "min_phase_work", "min_shared_transpose", "min_packed_reads", "min_rounded_result"
    with OPTIONS.override(
        **dict.fromkeys(names, 0), min_streamed=0, max_merged_map=0, large_gemm_side=8
    ):
        yield


def float16(*shape):
    return whole(*shape, dtype="float16")


def checked(function, *arrays):
    """The kernels of `function` on sm_90, whose result must be the oracle's."""
    expected = runner(function, "oracle")(*arrays)
    assert_array_equal(runner(function, gpu())(*arrays), expected)
    return jn.explain(jn.op(function), *arrays, arch="sm_90")


def gemms(kernels):
    return [kernel for kernel in kernels if kernel.schedule == "contraction"]


@pytest.mark.parametrize(
    ("channels", "stride", "padding", "dilation", "groups"),
    [(1, 1, 2, 1, 1), (3, 2, 1, 1, 1), (12, 1, 0, 2, 1), (48, 1, 1, 1, 2)],
)
def test_a_channels_first_input_is_loaded_in_whole_vectors(
    channels, stride, padding, dilation, groups
):
    def layer(x, w):
        return convolution.conv(x, w, None, stride, padding, dilation, groups)

    x, w = float16(2, channels, 9, 13), float16(32, channels // groups, 3, 3)
    x[1, 0, 4, 4] = np.inf  # which the padding of the vectors must not spread
    [gemm] = gemms(kernels := checked(layer, x, w))
    assert channels != 3 or kernels[0].source.count("store_aligned(") == 2  # a pixel for a thread
    assert "cp_async(" in gemm.source and "st_shared(" not in gemm.source


@pytest.mark.parametrize(("size", "padding", "extra"), [(3, 1, 0), (4, 1, 1), (5, 2, 1)])
def test_a_transposed_convolution_is_one_gemm_for_all_phases(size, padding, extra):
    def layer(x, w, bias):
        return convolution.conv_transpose(x, w, bias, 2, padding, extra)

    kernels = checked(layer, float16(2, 8, 7, 9), float16(8, 16, size, size), float16(16))
    assert len(gemms(kernels)) == 1
    assert "unstage(" in kernels[-1].source


def test_dilated_phases_stay_apart():
    def layer(x, w):
        return convolution.conv_transpose(x, w, None, 3, 0, 0, 1, 2)

    assert len(gemms(checked(layer, float16(2, 8, 40), float16(8, 16, 3)))) == 3


def test_a_packed_copy_is_no_larger_than_a_shuffled_operand():
    def layer(x, w):
        shuffled = movement.reshape(movement.transpose(x, (0, 2, 1, 3)), (2, 48, 49))
        return convolution.conv(shuffled * 1, w, groups=3)

    arrays = float16(2, 3, 16, 49), float16(48, 16, 1)
    assert max(x.bytes for x in checked(layer, *arrays)) < 4 * sum(x.nbytes for x in arrays)


def test_rows_of_odd_length_are_padded_and_not_transposed():
    [gemm] = gemms(checked(lambda a, b: a @ b, float16(37, 75), float16(75, 45)))
    assert "st_shared(" not in gemm.source


def test_a_channels_last_pool_leaves_its_transpose_to_a_map():
    def layers(x, w):
        return pooling.max_pool(convolution.conv(x, w), 2)

    kernels = checked(layers, float16(2, 8, 80), float16(24, 8, 3))
    assert [kernel.schedule for kernel in kernels[-2:]] == ["row", "map"]


def test_a_convolution_before_a_pool_is_stored_in_16_bits():
    def layers(x, w):
        return reductions.amax(convolution.conv(x, w), 1)

    kernels = checked(layers, float16(2, 8, 40), float16(40, 8, 3))
    assert "f32[" not in kernels[-1].key


@pytest.mark.parametrize(
    ("shape", "order", "dtype"),
    [
        ((3, 70, 130), (0, 2, 1), "float16"),
        ((2, 24, 9, 31), (0, 2, 3, 1), "float32"),
        ((2, 9, 31, 24), (0, 3, 1, 2), "int8"),
        ((128, 256), (1, 0), "float16"),
    ],
)
def test_a_transpose_goes_through_shared_memory(shape, order, dtype):
    x = whole(*shape, dtype=dtype)
    [kernel] = checked(lambda x, y: movement.transpose(x, order) + y, x, x.transpose(order).copy())
    assert "unstage(" in kernel.source


def test_a_map_over_odd_rows_gives_each_thread_several_elements():
    [kernel] = checked(
        lambda x, b: movement.pad(x, [(0, 0), (2, 4)]) * b, float16(3, 1301), float16(3, 1)
    )
    assert "tail_mask(" in kernel.source


def has_only_aligned_loads(kernel):
    return not re.search(r"load_where\(|gather\(|\bload\(.*, [248][,)]", kernel.source)


def depthwise(x, w):
    return convolution.conv(x, movement.reshape(w, (2, 1, 3, 3)), None, 1, 1, 1, 2)


SHIFTED = {
    "shift": lambda x: movement.pad(x, [(0, 0), (3, 5)], "constant", 0),
    "odd elements": lambda x: jl.compute((x.shape[0], 32), lambda i, j: x[i, 2 * j + 1]),
    "reversed": lambda x: movement.flip(x, 1),
    "repeated": lambda x: jl.compute((x.shape[0], 128), lambda i, j: x[i, j // 2]),
    "concatenated": lambda x: movement.concatenate([x, x * 2], 1) + 1,
    "window": lambda x: pooling.max_pool(movement.reshape(x, (1, 2, 3, 64)), 3, 1, 1),
    "depthwise": lambda x: depthwise(movement.reshape(x, (1, 2, 6, 32)), x[:2, :9]),
    "strided window": lambda x: pooling.max_pool(movement.reshape(x, (1, 2, 3, 64)), 3, 2, 1),
}


@pytest.mark.parametrize("name", SHIFTED)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_shifted_and_masked_vectors_are_picked_from_aligned_loads(name, dtype):
    kernels = checked(SHIFTED[name], whole(6, 64, dtype=dtype))
    assert all(map(has_only_aligned_loads, kernels))


def test_a_transpose_of_several_operands_stages_their_combination():
    def joined(*parts):
        return movement.transpose(movement.concatenate(parts, 1) * 2)

    [kernel] = checked(joined, float16(40, 16), float16(40, 24), float16(40, 8))
    assert kernel.source.count("unstage(") == 1 and has_only_aligned_loads(kernel)


def test_convolutions_in_float16_write_into_their_concatenation():
    def branches(x, u, w):
        return movement.concatenate([convolution.conv(x, y, None) for y in (u, w)], 1)

    kernels = checked(branches, float16(2, 8, 16, 16), float16(16, 8, 1, 1), float16(32, 8, 1, 1))
    assert [kernel.writes[0].role for kernel in gemms(kernels)] == ["output"] * 2


def test_a_short_inner_sum_is_unrolled_around_the_work_that_it_shares():
    def pulls(p):
        def process(i):
            def term(j, c):
                distance = jl.sum(jl.abs(p[j, a] - p[i, a]) for a in jl.range(3))
                return jl.floor(jl.sqrt(distance + 0.5)) * p[j, c]

            return jl.sum(term(j, c) for j in jl.range(64) for c in jl.range(3))

        return jl.compute(64, process)

    kernels = checked(pulls, whole(64, 3))
    assert not any(re.search(r"urem32\(\w+, 3\)", kernel.source) for kernel in kernels)
