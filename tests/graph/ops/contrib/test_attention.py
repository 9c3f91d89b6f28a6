"""The attention nodes of onnxruntime's own domain, against onnxruntime."""

import numpy as np
import pytest
from devices import counted
from onnx import TensorProto
from onnx_models import assert_same, check_model, microsoft_model, normal, oracle, run_node

import jitnet as jn

BATCH, LENGTH, HEADS, SHARED, SIZE = 2, 3, 4, 2, 16
WIDTH = HEADS * SIZE
ANGLES = normal(12, SIZE // 2)
COS, SIN = np.cos(ANGLES), np.sin(ANGLES)
MASKS = {
    "none": None,
    "ends": np.int32([2, 3]),
    "ends and starts": np.int32([3, 2, 1, 0]),
    "keys": np.int32([[1, 1, 0], [0, 0, 0]]),
    "queries and keys": np.int32(normal(BATCH, LENGTH, LENGTH) > -0.5),
}


def check(op_type, *inputs, device="reference", **settings):
    check_model(*microsoft_model(op_type, *inputs, **settings), device=device, atol=2e-5)


def run(op_type, *inputs, **settings):
    model, feeds = microsoft_model(op_type, *inputs, **settings)
    return list(jn.load(model, "reference").run(feeds).values())


def projection(width=3 * WIDTH):
    return normal(BATCH, LENGTH, 5), normal(5, width) / 3, normal(width)


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_attention_masks(mask):
    check("Attention", *projection(), mask, num_heads=HEADS, mask_filter_value=-5.0)


def test_attention_with_narrower_values_and_a_bias():
    bias, sizes = normal(1, HEADS, LENGTH, LENGTH), [WIDTH, WIDTH, 8]
    inputs = *projection(sum(sizes)), None, None, bias
    check("Attention", *inputs, num_heads=HEADS, qkv_hidden_sizes=sizes, scale=0.3)


def test_attention_with_a_cache():
    past, mask = normal(2, BATCH, HEADS, 2, SIZE), np.int32([[0, 1, 1, 1, 1], [1, 1, 1, 1, 1]])
    settings = {"num_heads": HEADS, "unidirectional": 1, "outputs": 2}
    check("Attention", *projection(), mask, past, **settings)


@pytest.mark.parametrize("mask", ["none", "ends", "keys", "queries and keys"])
def test_multi_head_attention_masks(mask):
    inputs = *normal(3, BATCH, LENGTH, WIDTH), normal(3 * WIDTH), MASKS[mask]
    check("MultiHeadAttention", *inputs, num_heads=HEADS, mask_filter_value=-5.0)


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_multi_head_attention_with_a_cache(unidirectional):
    new, past = normal(3, BATCH, LENGTH, WIDTH), normal(2, BATCH, HEADS, 2, SIZE)
    inputs = *new, normal(3 * WIDTH), None, normal(BATCH, 1, LENGTH, 5), *past
    check("MultiHeadAttention", *inputs, num_heads=HEADS, unidirectional=unidirectional, outputs=3)


@pytest.mark.parametrize("shape", [(BATCH, 5, WIDTH), (BATCH, HEADS, 5, SIZE)])
def test_cross_attention(shape):
    inputs = normal(BATCH, LENGTH, WIDTH), *normal(2, *shape), normal(3 * WIDTH)
    check("MultiHeadAttention", *inputs, num_heads=HEADS, scale=0.1)


@pytest.mark.parametrize("past", [None, 2])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 5), (3, 2), (3, 5)])
def test_causal_alignment(queries, keys, past):
    cache = [None, None] if past is None else normal(2, BATCH, HEADS, past, SIZE)
    inputs = normal(BATCH, queries, WIDTH), *normal(2, BATCH, keys, WIDTH), *[None] * 3, *cache
    settings = {"num_heads": HEADS, "unidirectional": 1, "outputs": 3 if past else 1}
    check("MultiHeadAttention", *inputs, **settings)


@pytest.mark.parametrize("by_bias", [False, True])
def test_left_padding_by_the_lowest_float(by_bias):
    kept, lowest = np.int32([[0, 0, 1], [0, 1, 1]]), np.finfo(np.float32).min
    bias = np.repeat(np.float32(1 - kept)[:, None, None] * lowest, LENGTH, 2)
    inputs = *normal(3, BATCH, LENGTH, WIDTH), None, *([None, bias] if by_bias else [kept])
    settings = {"num_heads": HEADS, "unidirectional": 1, "mask_filter_value": float(lowest)}
    check("MultiHeadAttention", *inputs, **settings)


@pytest.mark.parametrize("op_type", ["Attention", "MultiHeadAttention", "GroupQueryAttention"])
def test_a_past_counts_without_a_present(op_type):
    new, past = normal(3, 1, LENGTH, WIDTH), normal(2, 1, HEADS, 2, SIZE)
    inputs, settings = {
        "Attention": ([new[0], normal(WIDTH, 3 * WIDTH) / 9, normal(3 * WIDTH), None, past], {}),
        "MultiHeadAttention": ([*new, None, None, None, *past], {}),
        "GroupQueryAttention": ([*new, *past, np.int32([4]), np.int32(5)], {"kv_num_heads": HEADS}),
    }[op_type]
    outputs = 2 if op_type == "Attention" else 3
    whole = microsoft_model(op_type, *inputs, num_heads=HEADS, outputs=outputs, **settings)
    assert_same(*run(op_type, *inputs, num_heads=HEADS, **settings), oracle(*whole)[0], atol=2e-5)


@pytest.mark.parametrize("unidirectional", [0, 1, 2])
def test_multi_head_attention_shows_its_scores(unidirectional):
    new, past = normal(3, BATCH, LENGTH, WIDTH), normal(2, BATCH, HEADS, 2, SIZE)
    mask, bias = np.int32([[0, 1, 1, 1, 1], [1, 1, 1, 1, 1]]), normal(BATCH, 1, LENGTH, 5)
    inputs = *new, None, mask, bias, *past
    settings = {"num_heads": HEADS, "unidirectional": unidirectional, "outputs": 4}
    model, feeds = microsoft_model("MultiHeadAttention", *inputs, **settings)
    model.graph.output[3].type.tensor_type.elem_type = TensorProto.FLOAT  # which nothing infers
    check_model(model, feeds, device="reference", atol=2e-5)


def test_packed_inputs_are_the_separate_ones():
    packed = normal(BATCH, LENGTH, HEADS, 3, SIZE)
    q, k, v = np.moveaxis(packed, 3, 0).reshape(3, BATCH, LENGTH, WIDTH)
    [expected] = run("MultiHeadAttention", q, k, v, num_heads=HEADS)
    assert_same(*run("MultiHeadAttention", packed, num_heads=HEADS), expected)
    assert_same(*run("MultiHeadAttention", q, packed[..., 1:, :], num_heads=HEADS), expected)


def grouped(length, ends, room, *more, **settings):
    """A GroupQueryAttention after which the rows hold `ends` tokens. Its past has `room`."""
    batch = len(ends)
    q, (k, v) = normal(batch, length, WIDTH), normal(2, batch, length, SHARED * SIZE)
    past = [None, None] if room is None else normal(2, batch, SHARED, room, SIZE)
    inputs = q, k, v, *past, np.int32(ends) - 1, np.int32(max(ends)), *more
    settings = {"num_heads": HEADS, "kv_num_heads": SHARED, "outputs": 3} | settings
    return microsoft_model("GroupQueryAttention", *inputs, **settings)


STEPS = {
    "prompt": (3, [3, 3], None),
    "prompt with an empty cache": (3, [3, 3], 0),
    "next token": (1, [6, 6], 5),
    "ragged rows": (1, [6, 3], 5),
    "later chunk": (3, [7], 4),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize(
    "settings",
    [
        {"do_rotary": 1, "scale": 0.1},
        {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 2, "softcap": 0.5},
        {"causal": 0, "smooth_softmax": 1},
        {"do_rotary": 1, "rotary_interleaved": -1, "smooth_softmax": -1},
    ],
    ids=str,
)
def test_group_query_attention(step, settings):
    angles = [COS, SIN] if "do_rotary" in settings else []
    check_model(*grouped(*step, *angles, **settings), device="reference", atol=2e-5)


@pytest.mark.parametrize("shown", [1, 2])
@pytest.mark.parametrize("step", ["prompt", "later chunk"])
def test_group_query_attention_with_positions_a_bias_and_sinks(step, shown):
    length, ends, _ = STEPS[step]
    positions = np.array([[9, 2, 4], [1, 0, 7]])[: len(ends)]
    more = COS, SIN, positions, normal(1, HEADS, length, max(ends)), normal(HEADS)
    settings = {"do_rotary": 1, "local_window_size": 2, "softcap": 2.0}
    settings |= {"qk_output": shown, "outputs": 4}
    check_model(*grouped(*STEPS[step], *more, **settings), device="reference", atol=2e-5)


@pytest.mark.parametrize("length", [1, 3])
def test_group_query_attention_reads_a_shared_cache(length):
    empty, past = normal(2, 1, 0, SHARED * SIZE), normal(2, 1, SHARED, 5, SIZE)
    inputs = normal(1, length, WIDTH), *empty, *past, np.int32([4]), np.int32(5), COS, SIN
    settings = {"num_heads": HEADS, "kv_num_heads": SHARED, "do_rotary": 1, "outputs": 3}
    check("GroupQueryAttention", *inputs, **settings)


def test_group_query_attention_with_spare_positions():
    positions = np.array([[9, 2, 4], [1, 0, 7]])
    model = grouped(*STEPS["next token"], COS, SIN, positions, do_rotary=1)
    check_model(*model, device="reference", atol=2e-5)


def test_a_row_longer_than_the_total_is_refused():
    model, feeds = grouped(1, [6, 3], 9)
    with pytest.raises(jn.BoundsError, match="groupqueryattention"):
        jn.load(model, "reference").run(feeds | {"input6": np.int32(5)})


def test_group_query_attention_takes_packed_heads():
    packed = normal(BATCH, LENGTH, WIDTH + 2 * SHARED * SIZE)
    inputs = packed, None, None, None, None, np.int32([2, 2]), np.int32(3)
    check("GroupQueryAttention", *inputs, num_heads=HEADS, kv_num_heads=SHARED, outputs=3)


@pytest.mark.parametrize(
    ("step", "fresh"), [((3, [3, 2], None), None), ((1, [6, 3], 9), None), ((3, [6, 3], 9), [3, 1])]
)
def test_padding_and_spare_room_change_nothing(step, fresh):
    length, ends, _ = step
    more = [] if fresh is None else [*[None] * 7, np.int32(fresh)]
    model, feeds = grouped(*step, COS, SIN, *more, do_rotary=1)
    y, *caches = jn.load(model, "reference").run(feeds).values()
    expected_y, *expected_caches = oracle(model, feeds)
    for row, count in enumerate(fresh or np.minimum(ends, length)):
        assert_same(y[row, :count], expected_y[row, :count], atol=2e-5)
        for cache, expected in zip(caches, expected_caches, strict=True):
            assert cache.shape == expected.shape
            assert_same(cache[row, :, : ends[row]], expected[row, :, : ends[row]], atol=2e-5)


def test_heads_are_normalised_before_they_are_rotated():
    weights = normal(2, SIZE)
    settings = {"do_rotary": 1, "qk_norm_epsilon": 0.1, "k_norm_epsilon": 0.5}
    model, feeds = grouped(*STEPS["prompt"], COS, SIN, *[None] * 5, *weights, **settings)
    plain, normed = grouped(*STEPS["prompt"], COS, SIN, do_rotary=1)
    for name, weight, epsilon in zip(["input0", "input1"], weights, [0.1, 0.5], strict=True):
        heads = normed[name].reshape(-1, SIZE)
        heads = run_node("RMSNormalization", heads, weight, epsilon=epsilon, device="reference")
        normed[name] = heads.reshape(BATCH, LENGTH, -1)
    y, *_ = jn.load(model, "reference").run(feeds).values()
    assert_same(y, oracle(plain, normed)[0], atol=2e-5)


def test_decoding_stops_compiling():
    def step(room):
        settings = {"do_rotary": 1, "local_window_size": 4, "dynamic": True}
        return grouped(1, [room + 1, room], room, COS, SIN, **settings)

    proto, _ = step(2)
    model = jn.load(proto)
    for room in range(2, 10):
        _, feeds = step(room)
        with counted() as moved:
            results = model.run(feeds).values()
        assert room < 5 or moved.compiles == moved.cache_hits == 0
        for actual, expected in zip(results, oracle(proto, feeds), strict=True):
            assert_same(actual, expected, atol=2e-5)


def test_what_is_not_implemented_is_refused():
    with pytest.raises(jn.UnsupportedError, match="sliding_window_cache=1"):
        jn.load(grouped(*STEPS["prompt"], sliding_window_cache=1)[0])
    with pytest.raises(jn.ShapeError, match=r"a mask of shape \(3,\)"):
        run("Attention", *projection(), np.int32([1, 2, 3]), num_heads=HEADS)


@pytest.mark.parametrize("positions", [np.array([4]), np.array([[0, 1, 2], [8, 4, 4]])])
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((BATCH, LENGTH, WIDTH), {}),
        ((BATCH, HEADS, LENGTH, SIZE), {"interleaved": 1}),
        ((BATCH, HEADS, LENGTH, SIZE), {"interleaved": 2, "num_heads": 1}),
        ((BATCH, LENGTH, WIDTH), {"num_heads": HEADS, "rotary_embedding_dim": SIZE // 2}),
        ((BATCH, LENGTH, WIDTH), {"num_heads": 2, "rotary_embedding_dim": SIZE}),
    ],
)
def test_rotary_embedding(shape, settings, positions):
    check("RotaryEmbedding", normal(*shape), positions, COS, SIN, **settings)
