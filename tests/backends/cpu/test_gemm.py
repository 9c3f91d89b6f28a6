"""GEMM variants: dot-product instructions, split accumulators, GEMV and depthwise convolution."""

import re
from pathlib import Path

import numpy as np
import pytest
import user_ops
from devices import normal, whole

import jitnet as jn
import jitnet.lang as jl
from jitnet.backends.cpu.targets import ARCHITECTURES, host


def extremes(dtype, *shape):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    return (
        np.random.default_rng(shape).choice([least, least, most, most, 0, 3], shape).astype(dtype)
    )


def int32_matmul(a, b):
    return a.astype("int32") @ b.astype("int32")


def sources(function, *operands):
    return "".join(kernel.source for kernel in jn.explain(function, *operands))


@pytest.mark.parametrize("types", [("u1", "i1"), ("i1", "u1"), ("i2", "i2")], ids=str)
@pytest.mark.parametrize("depth", [4, 38, 39])
def test_small_integers_multiply_in_pairs_and_never_saturate(types, depth):
    a, b = extremes(types[0], 7, depth), extremes(types[1], depth, 37)
    matmul = jn.jit(int32_matmul)
    assert bool(re.search("dot2_i16|vpdpbusd", sources(matmul, a, b))) == (depth % 2 == 0)
    np.testing.assert_array_equal(matmul(a, b), int32_matmul(a, b))


@pytest.mark.parametrize("types", [("u1", "i1"), ("i1", "u1"), ("u1", "u1")], ids=str)
@pytest.mark.parametrize("depth", [8, 16, 32, 64])
def test_a_short_row_of_bytes_is_summed_over_all_of_its_lanes(types, depth):
    def sums(a, b):
        a, b = a.astype("int32"), b.astype("int32")
        return (a * b).sum(1, dtype="int32"), abs(a - b).sum(1, dtype="int32")

    a, b = extremes(types[0], 5, depth), extremes(types[1], 5, depth)[::-1]
    for n in 0, 1:
        np.testing.assert_array_equal(jn.jit(lambda a, b, n=n: sums(a, b)[n])(a, b), sums(a, b)[n])


def test_pairs_that_start_at_odd_offsets_are_right_too():
    def shifted(a, b):
        return int32_matmul(a[:, 1:9], b)

    a, b = extremes("i2", 5, 11), extremes("i2", 8, 20)
    np.testing.assert_array_equal(jn.jit(shifted)(a, b), shifted(a, b))


def test_a_padded_convolution_of_bytes_runs_in_pairs():
    convolve = jn.jit(lambda x, w: jn.conv(x.astype("int32"), w.astype("int32"), padding=1))
    x, w = extremes("u1", 2, 6, 7, 5), extremes("i1", 19, 6, 3, 3)
    assert "dot2_i16" in sources(convolve, x, w)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]).astype(int)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    np.testing.assert_array_equal(convolve(x, w), np.einsum("ncijrs,fcrs->nfij", windows, w))


@pytest.mark.parametrize("arch", ["avx2", "avx512"])
def test_pairs_take_one_multiplication(arch):
    operands = extremes("i2", 12, 64), extremes("i2", 64, 64)
    [kernel] = jn.explain(jn.jit(int32_matmul), *operands, arch=arch)
    assert "vpmaddwd" in kernel.assembly


def with_weights(b):
    weights = jn.tensor(b)
    return jn.jit(lambda a: int32_matmul(a, weights))


@pytest.mark.parametrize(("least", "most"), [(-64, 64), (-65, 64), (-64, 65), (-128, 127)])
def test_bytes_go_four_at_a_time_only_where_no_pair_can_saturate(least, most):
    a, b = extremes("u1", 7, 40), extremes("i1", 40, 37).clip(least, most)
    [*_, kernel] = jn.explain(with_weights(b), a, arch="avx2")
    assert ("vpmaddubsw" in kernel.assembly) == (least == -most)
    np.testing.assert_array_equal(with_weights(b)(a), int32_matmul(a, b))


@pytest.mark.parametrize("most", [64, 127])
@pytest.mark.parametrize(
    ("channels", "taps", "stride"), [(3, 8, 8), (3, 6, 6), (3, 4, 4), (3, 8, 2), (6, 4, 1)]
)
def test_windows_over_a_few_channels_of_bytes_still_make_words(channels, taps, stride, most):
    x = extremes("u1", 1, channels, 24, 24)
    w = jn.tensor(extremes("i1", 32, channels, taps, taps).clip(-most, most))
    filtered = jn.jit(lambda x: jn.conv(x.astype("i4"), w.astype("i4"), stride=stride))
    assert re.search("dot2_i16|pmaddubsw", jn.explain(filtered, x, arch="avx2")[-1].source)
    exact = jn.conv(jn.tensor(x, "f8", "reference"), w.numpy().astype("f8"), stride=stride)
    np.testing.assert_array_equal(filtered(x), exact)


def test_equal_layers_differ_in_whether_their_weights_are_reduced_range():
    a, b = extremes("u1", 7, 40), extremes("i1", 40, 32)
    light, heavy = jn.tensor(b // 2), jn.tensor(b)
    found = jn.jit(lambda a: [int32_matmul(a, w) for w in (light, heavy)])(a)
    np.testing.assert_array_equal(found, [int32_matmul(a, w) for w in (b // 2, b)])


@pytest.mark.parametrize(("arch", "feature"), [("avx2", "+avxvnni"), ("avx512", "+avx512vnni")])
def test_vnni_takes_any_bytes(arch, feature, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, feature, ARCHITECTURES[arch]._replace(features=feature))
    a, b = extremes("u1", 12, 64), extremes("i1", 64, 64)
    [kernel] = jn.explain(jn.jit(int32_matmul), a, b, arch=feature)
    assert "vpdpbusd" in kernel.assembly
    [*_, kernel] = jn.explain(jn.jit(int32_matmul), a[:, :4], b[:4], arch=feature)
    assert "dot2_i16" in kernel.source  # a single word would leave no loop


@pytest.mark.parametrize(
    ("types", "instruction", "feature"),
    [
        (("i1", "i1"), "sdot", "dotprod"),
        (("u1", "u1"), "udot", "dotprod"),
        (("u1", "i1"), "usdot", "i8mm"),
        (("i1", "u1"), "usdot", "i8mm"),
    ],
    ids=str,
)
def test_arm_has_an_instruction_for_each_pair_of_signs(types, instruction, feature, monkeypatch):
    """Under `make aarch64` the instructions also run."""
    monkeypatch.setitem(
        ARCHITECTURES, "arm", ARCHITECTURES["neon"]._replace(features=f"+{feature}")
    )
    a, b, matmul = extremes(types[0], 7, 60), extremes(types[1], 60, 37), jn.jit(int32_matmul)
    assert f"\t{instruction}\t" in jn.explain(matmul, a, b, arch="arm")[-1].assembly
    assert "dot2_i16" in jn.explain(matmul, a, b, arch="neon")[-1].source
    assert (f" {instruction}(" in sources(matmul, a, b)) == host().has(feature)
    np.testing.assert_array_equal(matmul(a, b), int32_matmul(a, b))


@pytest.mark.parametrize(
    ("types", "instruction"),
    [(("i1", "i1"), "smmla"), (("u1", "u1"), "ummla"), (("u1", "i1"), "usmmla")],
    ids=str,
)
def test_arm_multiplies_blocks_of_two_rows_and_two_columns(types, instruction, monkeypatch):
    """Under `make aarch64` the instructions also run."""
    arm = ARCHITECTURES["neon"]._replace(features="+dotprod,+i8mm")
    monkeypatch.setitem(ARCHITECTURES, "arm", arm)
    a, b, matmul = extremes(types[0], 16, 64), extremes(types[1], 64, 37), jn.jit(int32_matmul)
    assert f"\t{instruction}\t" in jn.explain(matmul, a, b, arch="arm")[-1].assembly
    assert (f" {instruction}(" in sources(matmul, a, b)) == host().has("i8mm")
    np.testing.assert_array_equal(matmul(a, b), int32_matmul(a, b))


BFLOAT16_GEMMS = {
    "plain": (lambda a, b: a @ b, (13, 70), (70, 37)),
    "transposed a": (lambda a, b: a.T @ b, (70, 13), (70, 37)),
    "transposed b": (lambda a, b: a @ b.T, (13, 70), (37, 70)),
    "odd offsets": (lambda a, b: a[:, 1:] @ b[:, 1:].T, (13, 71), (37, 71)),
    "convolution": (lambda x, w: jn.conv(x, w, padding=1), (2, 18, 7, 5), (19, 18, 3, 3)),
    "three channels": (lambda x, w: jn.conv(x, w, stride=4), (2, 3, 8, 12), (19, 3, 4, 4)),
}


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("name", BFLOAT16_GEMMS)
def test_bfloat16_multiplies_in_pairs_on_amds_cores(name, is_constant, monkeypatch):
    zen = ARCHITECTURES["avx512"]._replace(features="+avx512bf16,+sse4a")
    monkeypatch.setitem(ARCHITECTURES, "zen", zen)
    gemm, *shapes = BFLOAT16_GEMMS[name]
    a, b = (jn.tensor(whole(*shape), "bfloat16") for shape in shapes)
    function, operands = (
        (jn.jit(lambda a: gemm(a, b)), [a]) if is_constant else (jn.jit(gemm), [a, b])
    )
    assert any("vdpbf16ps" in x.source for x in jn.explain(function, *operands, arch="zen"))
    exact = gemm(*(jn.tensor(x.numpy(), "float64", "reference") for x in (a, b))).numpy()
    np.testing.assert_array_equal(function(*operands).numpy(), exact.astype(a.dtype))


def test_arms_dot_products_are_found_where_linux_lists_them():
    info = Path("/proc/cpuinfo")
    listed = info.read_text().split() if info.exists() else []
    assert host().has("dotprod") == ("asimddp" in listed)
    assert host().has("i8mm") == ("i8mm" in listed)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(("depth", "columns"), [(576, 520), (1283, 515)])
def test_few_rows_times_a_wide_matrix(rows, depth, columns):
    a, b = whole(rows, depth), whole(depth, columns)
    np.testing.assert_array_equal(jn.op(user_ops.matmul.__wrapped__)(a, b), a @ b)


@pytest.mark.parametrize("how", ["sum", "max", "min"])
def test_the_columns_of_a_wide_matrix_of_changing_height(how):
    reduced = jn.jit(lambda x: getattr(x, how)(0))
    for height in (100, 21, 1, 64, 65):
        x = whole(height, 4100) + (-9 if how == "max" else 9)
        np.testing.assert_array_equal(reduced(x), getattr(x, how)(0))


@pytest.mark.parametrize("depth", [4, 50, 64])
def test_a_two_row_gemm_is_right_whether_or_not_its_accumulators_divide_k(depth):
    a, b = whole(2, depth), whole(depth, 48)
    np.testing.assert_array_equal(jn.op(user_ops.matmul.__wrapped__)(a, b), a @ b)


@pytest.mark.parametrize("depth", [24, 300])
def test_a_symbolic_batch_has_a_short_tile_that_rounds_as_the_tall_one(depth):
    x, w = normal(15, depth), jn.tensor(normal(depth, 70))
    layer = jn.jit(lambda x: jn.tanh(x @ w))
    layer(x[:5])
    every_row = layer(x).numpy()
    assert "tile(f32(0.0), 2," in sources(layer, x)
    np.testing.assert_allclose(every_row, np.tanh(np.float64(x) @ w.numpy()), atol=1e-4)
    for rows in 1, 2, 3, 7, 8, 9, 10, 14:
        np.testing.assert_array_equal(layer(x[:rows]), every_row[:rows])


def depthwise(x, w, *, stride, pad):
    """Channels last."""
    (height, width, channels), taps = x.shape, w.shape[0]

    def process(i, j, c):
        return jl.sum(
            jl.load(x, (i * stride + r - pad, j * stride + s - pad, c), other=0) * w[r, s, c]
            for r in jl.range(taps)
            for s in jl.range(taps)
        )

    sizes = ((n + 2 * pad - taps) // stride + 1 for n in (height, width))
    return jl.compute((*sizes, channels), process)


@pytest.mark.parametrize(("taps", "stride", "pad"), [(3, 1, 1), (3, 2, 1), (5, 1, 0), (2, 1, 6)])
def test_adjacent_outputs_share_the_weights_of_a_depthwise_window(taps, stride, pad):
    op, w = jn.op(depthwise), normal(taps, taps, 21)
    assert "first0" in jn.explain(op, normal(6, 13, 21), w, stride=stride, pad=pad)[0].source
    for x in normal(6, 13, 21), normal(7, 8, 21), normal(5, 5, 21):
        padded = np.pad(x, [(pad, pad), (pad, pad), (0, 0)]).astype(float)
        windows = np.lib.stride_tricks.sliding_window_view(padded, (taps, taps), (0, 1))
        expected = np.einsum("ijcrs,rsc->ijc", windows[::stride, ::stride], w)
        np.testing.assert_allclose(op(x, w, stride=stride, pad=pad), expected, atol=1e-5)


def test_a_vector_streams_through_a_large_matrix_by_split_k():
    matmul, a, b = jn.op(user_ops.matmul.__wrapped__), whole(1, 403), whole(403, 1030)
    assert len(jn.explain(matmul, a, b)) == 2
    np.testing.assert_array_equal(matmul(a, b), a @ b)


def test_a_reduction_is_not_split_for_an_unbounded_number_of_rows():
    @jn.op
    def distances(b, a):
        def process(i, j):
            return jl.sum(abs(b[k, j] - a[i, k]) for k in jl.range(a.shape[1]))

        return jl.compute((a.shape[0], b.shape[1]), process)

    for rows in 2, 3:
        b, a = whole(512, 1024), whole(rows, 512)
        np.testing.assert_array_equal(distances(b, a), abs(b - a[..., None]).sum(1))
    assert len(jn.explain(distances, b, whole(2000, 512))) == 1


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("special", [1, np.inf, np.nan])
def test_tiles_skip_taps_in_the_padding_unless_a_weight_is_not_finite(is_constant, special):
    x, w = normal(2, 32, 13, 12), normal(70, 32, 3, 3)
    w[66, 5, 0, 2] = special
    conv = jn.jit(lambda x, *given: jn.conv(x, *given or [jl.constant(w)], padding=7, dilation=7))
    operands = [x] if is_constant else [x, w]
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), (7, 7), (7, 7)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (15, 15), (2, 3))[..., ::7, ::7]
    expected = np.einsum("nchwij,fcij->nfhw", windows, w)
    np.testing.assert_allclose(conv(*operands), expected, 1e-5, 1e-4)
    assert "if maximum_lanes" in sources(conv, *operands)


def test_a_little_padding_is_not_tested_for():
    conv = jn.jit(lambda x, w: jn.conv(x, w, padding=2))
    assert "maximum_lanes" not in sources(conv, normal(1, 32, 40, 40), normal(32, 32, 5, 5))


def test_an_integer_convolution_skips_its_padding_too():
    x, w = extremes("u1", 1, 64, 9, 16), extremes("i1", 32, 64, 3, 3)

    @jn.jit
    def conv(channels_last, w):
        x = jn.transpose(channels_last, (0, 3, 1, 2))
        return jn.conv(x.astype("int32"), w.astype("int32"), padding=6, dilation=6)

    padded = np.pad(x.astype(int), [(0, 0), (0, 0), (6, 6), (6, 6)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (13, 13), (2, 3))[..., ::6, ::6]
    x = x.transpose(0, 2, 3, 1).copy()
    np.testing.assert_array_equal(conv(x, w), np.einsum("nchwij,fcij->nfhw", windows, w))
    assert "if maximum_lanes" in sources(conv, x, w)


@pytest.mark.parametrize(
    ("m", "k", "is_prefetched"), [(1, 1024, False), (3, 1015, False), (1, 1021, True), (2, 9, True)]
)
def test_a_single_tile_reads_large_weights_in_several_streams(m, k, is_prefetched):
    x, w = whole(m, k), whole(k, (1 << 18) // k + 5)
    layer = jn.jit(lambda x: x @ jl.constant(w))
    np.testing.assert_array_equal(layer(x), x @ w)
    assert ("prefetch" in sources(layer, x)) == is_prefetched
