"""`jn.Decoder` on tiny models, against onnxruntime's logits for the whole text at once."""

import functools

import decoders
import numpy as np
import pytest
from devices import COMPILED, counted, needs_gpu
from onnx import TensorProto, helper
from onnx_texts import parsed_with

import jitnet as jn
from jitnet.graph.decoding.sampling import chooser

IDS = np.random.default_rng(0).integers(0, decoders.WORDS, (2, 560))


@functools.cache
def made(form, device="reference", max_length=40, **settings):
    model = decoders.decoder(form, **settings)
    return model, jn.Decoder(model, max_length, device)


def fresh(*args, **settings):
    model, decoder = made(*args, **settings)
    decoder.reset()
    return model, decoder


def check_logits(decoder, expected, counts, tolerance=2e-5):
    for count in counts:
        start = decoder.length
        logits = decoder(IDS[: len(expected), start : start + count]).numpy()
        np.testing.assert_allclose(logits, expected[:, start + count - 1], 0, tolerance)


def greedy(model, text, count):
    text = list(text)
    for _ in range(count):
        text.append(int(decoders.expected_logits(model, [text])[0, -1].argmax()))
    return text[-count:]


@pytest.mark.parametrize("form", decoders.FORMS)
def test_each_exporters_form_gives_onnxruntimes_logits_for_a_batch(form):
    model, decoder = fresh(form)
    check_logits(decoder, decoders.expected_logits(model, IDS[:, :40]), [5, 1, 1, 7, 1, 25])


def test_a_decoder_rounds_activations_where_the_file_allows_it_as_a_model_does():
    model, op = decoders.decoder("genai", layers=1), decoders.Builder("float32")
    op.constants += model.graph.initializer
    codes = op.random.integers(0, 256, (decoders.WORDS, 1, 16), np.uint8)
    sizes = {"K": decoders.WIDTH, "N": decoders.WORDS, "block_size": 32, "accuracy_level": 4}
    operands = model.graph.node[-1].input[0], codes, np.ones(decoders.WORDS)
    op("MatMulNBits", *operands, outputs=["logits"], domain="com.microsoft", **sizes)
    model.graph.node[-1].CopyFrom(op.nodes[0])
    model.graph.initializer.extend(op.constants[-2:])
    expected = decoders.expected_logits(model, IDS[:1, :4])
    check_logits(jn.Decoder(model, 16), expected, [3, 1], 1e-3)


def test_a_merged_file_takes_its_branch_with_a_past():
    """optimum puts the graphs with and without a past into one If."""
    model, merged = decoders.decoder("optimum"), decoders.decoder("optimum")
    outputs = [info.name for info in model.graph.output]
    branch = helper.make_graph(model.graph.node, "branch", [], model.graph.output)
    choice = helper.make_node("If", ["use_cache_branch"], [f"{name}_" for name in outputs])
    choice.attribute.extend(helper.make_attribute(f"{x}_branch", branch) for x in ("then", "else"))
    del merged.graph.node[:]
    merged.graph.node.append(choice)
    merged.graph.input.append(
        helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1])
    )
    for info in merged.graph.output:
        info.name += "_"
    expected = decoders.expected_logits(model, IDS[:1, :9])
    check_logits(jn.Decoder(merged, 16, "reference"), expected, [4, 1, 4])


def test_a_file_that_takes_one_token_at_a_time_is_fed_so():
    model = decoders.decoder("optimum", batch=1, layers=1)
    expected = decoders.expected_logits(model, IDS[:1, :9])
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 1
    check_logits(jn.Decoder(model, 16, "reference"), expected, [4, 1, 4])


def test_compiled_steps_cross_blocks_and_no_new_length_compiles():
    model, decoder = fresh("genai", COMPILED, 560, layers=1)
    expected = decoders.expected_logits(model, IDS[:1])
    check_logits(decoder, expected, [5, 1])
    with counted() as moved:
        check_logits(decoder, expected, [120, 1, 1, 1, 1, 380, 1, 1, 1, 1, 1])
        decoder.reset()
        check_logits(decoder, expected, [1, 2, 33])
    assert moved.compiles == moved.traces == 0


@needs_gpu
@pytest.mark.parametrize("form", ["genai", "optimum"])
def test_float16_on_a_card(form):
    settings = {"heads": 8, "shared": 2, "features": 64}
    expected = decoders.expected_logits(decoders.decoder(form, **settings), IDS[:1], 64)
    _, decoder = fresh(form, "cuda", 560, dtype="float16", **settings)
    check_logits(decoder, expected, [5, 1, 1, 1, 1, 500, *[1] * 8], tolerance=5e-2)


@pytest.mark.parametrize("form", ["genai", "optimum"])
def test_a_step_moves_the_same_bytes_at_any_max_length(form):
    def cost(max_length):
        _, decoder = fresh(form, max_length=max_length, layers=1)
        decoder([[1]])
        with jn.profile() as profile:
            decoder([[2]])
        return sum(kernel.bytes for kernel in profile.kernels)

    assert cost(256) == cost(8192)


def test_a_prompt_computes_only_the_last_tokens_logits():
    _, decoder = fresh("genai")
    writes = [x.form for kernel in jn.explain(decoder, IDS[:, :9]) for x in kernel.writes]
    assert [x for x in writes if x.endswith(f",{decoders.WORDS}]")] == ["f32[2,50]"]


@pytest.mark.parametrize("device", ["reference", pytest.param("cuda", marks=needs_gpu)])
def test_generation_is_greedy_and_goes_on_from_the_text_so_far(device):
    model, decoder = fresh("genai", device)
    first = list(decoder.generate([3, 4, 5], max_new_tokens=11))
    assert first == greedy(model, [3, 4, 5], 11) and {*map(type, first)} == {int}
    text = [3, 4, 5, *first, 7, 8]
    expected = greedy(model, text, 6)
    kept = expected[: expected.index(expected[-1])]
    assert list(decoder.generate([7, 8], stop=[expected[-1]])) == kept
    assert decoder.length == len(text + kept)
    logits = decoders.expected_logits(model, [[*text, *kept, 9]])[:, -1]
    np.testing.assert_allclose(decoder([[9]]).numpy(), logits, 0, 2e-5)


@pytest.mark.parametrize(("top_k", "top_p"), [(12, 0.6), (4, 0.999), (6, 0.7)])
def test_sampling_follows_the_truncated_softmax(top_k, top_p):
    logits = np.random.default_rng(1).standard_normal((1, 12)).astype("f4")
    odds = np.exp(logits[0].astype(float) / 0.8)
    order = np.argsort(-odds)
    odds[order[top_k or 12 :]] = 0
    before = np.cumsum(odds[order]) - odds[order]
    odds[order[before >= (top_p or 1) * odds.sum()]] = 0
    jn.seed(0)
    choose, given = chooser(0.8, top_k, top_p, COMPILED), jn.tensor(logits, device=COMPILED)
    shares = np.bincount([choose(given).item() for _ in range(2000)], minlength=12) / 2000
    np.testing.assert_array_equal(shares > 0, odds > 0)
    np.testing.assert_allclose(shares, odds / odds.sum(), 0, 0.04)


def test_a_seed_repeats_a_sample():
    def sample(seed):
        jn.seed(seed)
        return list(fresh("genai")[1].generate([1, 2], 6, temperature=2.0))

    assert sample(1) == sample(1) != sample(2)


def test_a_text_past_max_length_is_refused_and_the_text_so_far_stays():
    model, decoder = fresh("genai")
    with pytest.raises(jn.InputError, match="41 tokens, but max_length is 40"):
        decoder(IDS[:1, :41])
    tokens = decoder.generate(IDS[0, :38].tolist())
    assert [next(tokens), next(tokens)] == greedy(model, IDS[0, :38], 2)
    with pytest.raises(jn.InputError, match="max_length"):
        next(tokens)
    assert decoder.length == 40


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda d: d([1, 2]), jn.InputError, "batch, n"),
        (lambda d: d([[1.5]]), jn.InputError, "integers"),
        (lambda d: d([[1], [1, 2]]), jn.InputError, "equally long"),
        (lambda d: d([[50]]), IndexError, "50 words"),
        (lambda d: d([[-1]]), IndexError, "-1"),
        (lambda d: (d([[1]]), d([[1], [2]])), jn.InputError, "reset"),
        (lambda d: d.generate("Hello"), jn.InputError, "tokenize"),
        (lambda d: d.generate([]), jn.InputError, "neither 0"),
        (lambda d: d.generate([1], temperature=-1), jn.ArgumentError, "temperature"),
        (lambda d: d.generate([1], top_k=0), jn.ArgumentError, "top_k"),
        (lambda d: d.generate([1], top_p=1.5), jn.ArgumentError, "top_p"),
        (lambda d: next((d.generate([1]), d.reset())[0]), jn.InputError, "has ended"),
        (lambda d: jn.Decoder(b"", max_length=0), jn.ArgumentError, "max_length"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(fresh("genai")[1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g (float[N, 4] x) => (float[N, 4] y) { y = Relu(x) }", "integer token ids"),
        ("g (int64[N, L] ids) => (float[N, L] y) { y = Cast<to = 1>(ids) }", "no past"),
        (
            """g (int64[N, L] ids, float[N, P, 4] past) => (float[N, L] y, float[N, P, 4] new) {
                y = Cast<to = 1>(ids)  new = Relu(past) }""",
            "new tokens added",
        ),
    ],
)
def test_a_file_that_is_no_decoder_is_refused(text, message):
    with pytest.raises(jn.UnsupportedError, match=f"no decoder-only.*{message}"):
        jn.Decoder(jn.load(parsed_with(text), "reference"))([[1]])


def test_group_query_attention_writes_into_variables_that_are_its_shared_buffer():
    proto = decoders.decoder("genai", layers=1)
    model, expected = jn.load(proto, "reference"), decoders.expected_logits(proto, IDS[:1, :6])
    caches = [jn.Variable(np.zeros((1, 2, 4096, 16), "f4"), False, None, "reference") for _ in "kv"]

    @jn.jit
    def step(ids, mask):
        logits, values, keys = model(ids, mask, *caches)
        caches[0].assign(keys), caches[1].assign(values)
        return logits

    for start, stop in (0, 4), (4, 5), (5, 6):
        with jn.profile() as profile:
            logits = step(IDS[:1, start:stop], np.ones((1, stop), "int64"))
        np.testing.assert_allclose(logits.numpy(), expected[:, start:stop], 0, 2e-5)
        assert sum(kernel.bytes for kernel in profile.kernels) < caches[0].nbytes / 4
