"""The memory planner: buffers that are alive together never share a byte."""

import itertools

import numpy as np
from devices import whole
from hypothesis import given, settings
from hypothesis import strategies as st

import jitnet as jn
from jitnet.compiler.symbolic.shape_env import ShapeEnv
from jitnet.eager.jit.explain import plans_of
from jitnet.runtime import memory_planner
from jitnet.utils.memory import ALIGNMENT

BUFFERS = st.tuples(st.integers(0, 12), st.integers(0, 6), st.integers(0, 1000))


def assert_apart(spans, sizes):
    offsets, total = memory_planner.assign_offsets(sizes, memory_planner.interference(spans))
    ends = [offset + size for offset, size in zip(offsets, sizes, strict=True)]
    assert all(offset >= 0 and offset % ALIGNMENT == 0 for offset in offsets)
    assert max(ends, default=0) <= total <= sum(sizes) + ALIGNMENT * len(sizes)
    for a, b in itertools.combinations(range(len(spans)), 2):
        if spans[a][0] <= spans[b][1] and spans[b][0] <= spans[a][1]:
            assert max(offsets[a], offsets[b]) >= min(ends[a], ends[b])


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(BUFFERS, max_size=24))
def test_live_buffers_never_overlap(buffers):
    assert_apart([(first, first + n) for first, n, _ in buffers], [size for *_, size in buffers])


def test_hundreds_of_live_buffers_never_overlap():
    first, length, sizes = np.random.default_rng(0).integers(0, 400, (3, 700)).tolist()
    assert_apart([(a, a + 2 * n) for a, n in zip(first, length, strict=True)], sizes)


def test_a_straight_line_of_kernels_needs_two_buffers():
    spans = [(step, step + 1) for step in range(50)]
    assert memory_planner.assign_offsets([1024] * 50, memory_planner.interference(spans))[1] == 2048


def test_a_deep_function_reuses_its_arena():
    def deep(x, w):
        for _ in range(12):
            x = jn.relu(x @ w)
        return x

    [plan] = plans_of(jn.jit(deep), whole(32, 32), whole(32, 32))
    assert (
        plan.assign_buffers(ShapeEnv(())).arena
        == plan.largest_live_set(ShapeEnv(()))
        == 2 * 32 * 32 * 4
    )
