"""Kernels that would stride through memory are reordered, and give the same results."""

import itertools
import re

import numpy as np
import pytest
from devices import normal

import jitnet as jn
import jitnet.lang as jl


def centred(x):
    return x - x.mean(-1, keepdims=True)


def transposed(x):
    return x.transpose(0, 2, 1)


ROWS, COLUMNS = (3, 130, 48), (3, 48, 130)
CASES = {
    "a strided operand": (lambda x: centred(transposed(x)), [COLUMNS], 1),
    "a strided result": (lambda x: transposed(centred(x)), [ROWS], 1),
    "one of two": (lambda x, y: x * centred(x * transposed(y)), [ROWS, COLUMNS], 1),
    "both": (lambda x, y: centred(transposed(x)) + centred(transposed(y)), [COLUMNS] * 2, 2),
    "the same order on both sides": (lambda x: transposed(centred(transposed(x))), [COLUMNS], 0),
    "a single pass": (lambda x, y: centred(x) + transposed(y), [ROWS, COLUMNS], 0),
}


@pytest.mark.parametrize("name", CASES)
def test_a_norm_transposes_what_each_of_its_passes_would_gather(name):
    function, shapes, copies = CASES[name]
    operands = [normal(*shape) + n for n, shape in enumerate(shapes)]
    reasons = [kernel.reason for kernel in jn.explain(jn.jit(function), *operands)]
    assert reasons.count("it packs an operand of the next kernel") == copies
    expected = function(*map(np.float64, operands))
    np.testing.assert_allclose(jn.jit(function)(*operands), expected, atol=1e-5)


def strided_accesses(function, *operands):
    """The kernels that move a vector one lane at a time, other than by a register transpose."""
    pattern = r"\bgather\(|\b(load|store)\([^()]*, \d+, \w+, \d\d+\)"
    return [x.key for x in jn.explain(function, *operands) if re.search(pattern, x.source)]


@pytest.mark.parametrize("reverse", [False, True])
def test_a_costly_scan_along_rows_gives_each_lane_a_row(reverse):
    @jn.op
    def recurrence(x):
        def step(h, i, t):
            return jl.tanh(h + x[i, t])

        return jl.scan(x.shape, 1, 0.0, step, reverse)

    x, order = normal(70, 300), slice(None, None, -1 if reverse else 1)
    states = itertools.accumulate(x.T[order], lambda h, a: np.tanh(h + a), initial=np.zeros(70))
    assert len(jn.explain(recurrence, x)) == 3 + reverse and not strided_accesses(recurrence, x)
    np.testing.assert_allclose(recurrence(x), np.array([*states])[1:][order].T, atol=1e-5)


def test_channels_first_gathers_and_scatters_move_whole_pixels():
    x, places = normal(32, 100), np.random.default_rng(0).integers(0, 100, 400)
    take = jn.jit(lambda x, places: jn.take(x, places, 1))
    gradient = jn.jit(jn.grad(lambda x, places, weights: (take(x, places) * weights).sum()))
    weights, expected = normal(32, 400), np.zeros((32, 100))
    np.add.at(expected, (slice(None), places), weights)
    assert not strided_accesses(take, x, places) + strided_accesses(gradient, x, places, weights)
    np.testing.assert_array_equal(take(x, places), x[:, places])
    np.testing.assert_allclose(gradient(x, places, weights), expected, atol=1e-5)


def test_a_channels_last_group_norm_is_reduced_by_columns():
    def normalized(x):
        groups = x.reshape(2, 300, 6, 4)
        centred = groups - groups.mean((1, 3), keepdims=True)
        return centred / (centred * centred).mean((1, 3), keepdims=True) ** 0.5

    x = normal(2, 300, 24) + np.arange(24, dtype=np.float32)
    reasons = [kernel.reason for kernel in jn.explain(jn.jit(normalized), x)]
    assert reasons.count("its rows are interleaved in memory") == 4
    np.testing.assert_allclose(jn.jit(normalized)(x), normalized(np.float64(x)), atol=1e-5)


@pytest.mark.parametrize(("side", "kernels"), [(16, 2), (17, 1)])
def test_a_gemm_stages_its_result_if_its_columns_share_cache_sets(side, kernels):
    convolve = jn.jit(lambda x, w: jn.relu(jn.conv(x, w, stride=2)))
    x, w = normal(2, 64, 2 * side, 2 * side), normal(64, 64, 2, 2)
    assert len(jn.explain(convolve, x, w)) == kernels
    expected = np.einsum("ncirjs,fcrs->nfij", np.float64(x).reshape(2, 64, side, 2, side, 2), w)
    np.testing.assert_allclose(convolve(x, w), np.maximum(expected, 0), atol=1e-4)


def test_a_gathered_bias_is_stored_once_in_the_order_of_its_rows():
    attend = jn.jit(lambda s, table, at: jn.softmax(s + table[at].transpose(2, 0, 1)))
    scores, table = normal(128, 4, 49, 49), normal(169, 4)
    at = np.random.default_rng(0).integers(0, 169, (49, 49))
    assert len(jn.explain(attend, scores, table, at)) == 3
    exps = np.exp(np.float64(scores) + table[at].transpose(2, 0, 1))
    np.testing.assert_allclose(attend(scores, table, at), exps / exps.sum(-1, keepdims=True), 1e-5)


@pytest.mark.parametrize(("taps", "groups"), [(7, 16), (3, 1)])
def test_a_channels_first_image_is_copied_and_read_with_no_masked_vectors(taps, groups):
    convolve = jn.jit(lambda x, w: jn.conv(x, w, padding=taps // 2, groups=groups))
    x, w = normal(2, 16, 12, 32), normal(16, 16 // groups, taps, taps)
    assert "load_where(" not in jn.explain(convolve, x, w)[-1].source
    expected = convolve(*(jn.tensor(a, "float64", "oracle") for a in (x, w))).numpy()
    np.testing.assert_allclose(convolve(x, w), expected, atol=1e-4)
