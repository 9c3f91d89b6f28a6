"""If, Loop, Scan, SequenceMap and functions, against onnxruntime."""

import numpy as np
import onnx
import pytest
from devices import counted as counting
from devices import on_each_device
from onnx_models import assert_same, normal, oracle

import jitnet as jn
from jitnet.eager.jit.explain import plans_of


def parsed(text, opset=21):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(header + text)


def assert_all_same(actual, expected):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_all_same(*pair)
    else:
        assert_same(actual, expected, 1e-4, 1e-5)


def check(proto, feeds, **settings):
    model = jn.load(proto, **settings)
    for feed in feeds:
        assert_all_same(model.run(feed).values(), oracle(proto, feed))
    return model


def counted(*pairs):
    return [{"x": normal(length), "n": np.array(n)} for length, n in pairs]


NESTED_IF = """g (float[N] x, int64 n) => (float[?] y) <int64 one = {1}, float two = {2}> {
    doubled = Mul(x, two)  some = Greater(n, one)
    y = If(some) <then_branch = a () => (float[?] r) {
        four = Constant <value_int = 4> ()  many = Greater(n, four)
        r = If(many) <then_branch = c () => (float[?] s) { s = Concat <axis = 0> (x, doubled) },
                      else_branch = d () => (float[?] s) { s = Mul(doubled, two) }>
    }, else_branch = b () => (float[?] r) { r = Identity(x) }> }"""
CARRYING = """g (float[N] x, int64 n) => (float[N] y) {
    y = Loop(n, "", x) <body = b (int64 i, bool c, float[N] s) => (bool d, float[N] t) {
        d = Identity(c)  f = Cast <to = 1> (i)  u = Mul(x, f)  t = Add(s, u) }> }"""
VECTOR_HEADER = """g (float[N] x, int64 n) => (float[N] y, int64[?, 1] z) <bool[1] yes = {1}> {
    y, z = Loop(n, yes, x) <body = b (int64[1] i, bool[1] c, float[N] s)
        => (bool[1] d, float[N] t, int64[1] o) { d = Identity(c) t = Add(s, x) o = Neg(i) }> }"""
STACKING = """g (float[N] x, int64 n) => (float[N] y, float[?] z) <bool yes = {1}> {
    y, z = Loop(n, yes, x) <body = b (int64 i, bool c, float[N] s)
        => (bool d, float[N] t, float o) {
        d = Identity(c)  t = Add(s, x)  o = ReduceSum <keepdims = 0> (t) }> }"""
WHILE = """g (float[N] x, int64 n) => (float[N] y, int64 k) <int64 zero = {0}, int64 one = {1}> {
    go = Less(zero, n)
    y, k = Loop("", go, x, zero) <body = b (int64 i, bool c, float[N] s, int64 j)
        => (bool d, float[N] t, int64 l) { t = Add(s, x)  l = Add(j, one)  d = Less(l, n) }> }"""
WHILE_STACKING = """g (float[N] x, int64 n) => (float[N] y, int64[?] z) <int64 zero = {0}> {
    go = Less(zero, n)
    y, z = Loop("", go, x) <body = b (int64 i, bool c, float[N] s)
        => (bool d, float[N] t, int64 o) { t = Add(s, x)  o = Mul(i, i)  d = Less(i, n) }> }"""
GROWING = """g (float[N] x, int64 n) => (float[?] y) {
    y = Loop(n, "", x) <body = b (int64 i, bool c, float[?] s) => (bool d, float[?] t) {
        d = Identity(c)  u = Neg(s)  t = Concat <axis = 0> (u, x) }> }"""
TRIANGLE = """g (float[N] x, int64 n) => (float[N] y) {
    y = Loop(n, "", x) <body = b (int64 i, bool c, float[N] s) => (bool d, float[N] t) {
        d = Identity(c)
        t = Loop(i, "", s) <body = e (int64 j, bool f, float[N] u) => (bool h, float[N] v) {
            h = Identity(f)  k = Sub(i, j)  w = Cast <to = 1> (k)  v = Add(u, w) }> }> }"""
BRANCHING = """g (float[N] x, int64 n) => (float[N] y) <int64 two = {2}> {
    y = Loop(n, "", x) <body = b (int64 i, bool c, float[N] s) => (bool d, float[N] t) {
        d = Identity(c)  r = Mod(i, two)  odd = Cast <to = 9> (r)
        t = If(odd) <then_branch = p () => (float[N] u) { u = Neg(s) },
                     else_branch = q () => (float[N] u) { u = Add(s, x) }> }> }"""
SWAPPING = """g (float[N] x, int64 n) => (float[N] y, float[N] z) { w = Neg(x)
    y, z = Loop(n, "", x, w) <body = b (int64 i, bool c, float[N] p, float[N] q)
        => (bool d, float[N] r, float[N] s) { d = Identity(c) r = Identity(q) s = Identity(p)
        }> }"""
COLLECTING = """g (float[N] x, int64 n) => (seq(float[N]) y, float[N] z, int64 k)
    <int64 first = {0}> { start = SequenceConstruct(x, x)
    all = Loop(n, "", start) <body = b (int64 i, bool c, seq(float[N]) s)
        => (bool d, seq(float[N]) t) {
        d = Identity(c)  old = SequenceAt(s, i)  new = Add(old, x)  t = SequenceInsert(s, new) }>
    y = SequenceErase(all, first)  z = SequenceAt(y, n)  k = SequenceLength(y) }"""
SLICING = """g (float[N] x, int64 n) => (float y) <int64[1] zero = {0}, float none = {0}> {
    y = Loop(n, "", none) <body = b (int64 i, bool c, float s) => (bool d, float t) {
        d = Identity(c)  end = Unsqueeze(i, zero)  head = Slice(x, zero, end)
        sum = ReduceSum <keepdims = 0> (head)  t = Add(s, sum) }> }"""
MODELS = {
    name: parsed(globals()[name])
    for name in (
        *("NESTED_IF", "CARRYING", "VECTOR_HEADER", "STACKING", "WHILE", "WHILE_STACKING"),
        *("GROWING", "TRIANGLE", "BRANCHING", "SWAPPING", "COLLECTING", "SLICING"),
    )
}


@pytest.mark.parametrize("name", MODELS)
def test_control_flow_follows_counts_and_lengths_and_then_stops_compiling(name):
    model = check(MODELS[name], counted((3, 2), (4, 0), (5, 7), (6, 1), (2, 9), (9, 3), (30, 12)))
    before = jn.stats()
    for feed in counted((7, 5), (11, 8), (20, 4)):
        assert_all_same(model.run(feed).values(), oracle(MODELS[name], feed))
    assert jn.stats().compiles == before.compiles


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_control_flow_on_the_reference_device(name, optimize):
    check(MODELS[name], counted((3, 5), (4, 0), (2, 2)), device="reference", optimize=optimize)


@pytest.mark.parametrize("name", ["CARRYING", "STACKING", "GROWING"])
def test_a_negative_count_makes_no_iterations(name):
    check(MODELS[name], counted((3, 2), (3, -2)), device="reference")


@pytest.mark.parametrize("name", ["CARRYING", "STACKING", "WHILE", "TRIANGLE", "BRANCHING"])
def test_a_regular_loop_stays_out_of_python(name):
    model = check(MODELS[name], counted((3, 50)), device="reference")
    before = jn.stats().cache_hits
    model.run(*counted((3, 50)))
    assert jn.stats().cache_hits - before <= 4


def test_a_growing_sequence_is_not_traced_for_each_length():
    before = jn.stats().traces
    check(MODELS["COLLECTING"], counted((3, 400)), device="reference")
    assert jn.stats().traces - before < 30


def test_a_position_outside_a_fed_sequence_is_refused():
    proto = parsed("g (seq(float[N]) s, int64 n) => (float[N] y) { y = SequenceAt(s, n) }")
    model = check(proto, [{"s": [normal(2), normal(3)], "n": np.array(-1)}])
    with pytest.raises(IndexError, match=r"position 2 .* sequence of 2"):
        model.run({"s": [normal(2), normal(3)], "n": 2})


def test_a_condition_is_one_element():
    proto = parsed("""g (bool[N] c) => (bool[N] y) { y = If(c) <
        then_branch = a () => (bool[N] r) { r = Not(c) },
        else_branch = b () => (bool[N] r) { r = Identity(c) }> }""")
    with pytest.raises(jn.ShapeError, match=r"condition.* one element"):
        jn.load(proto, device="reference").run({"c": [True, False]})


def branching(then, otherwise, outputs="float[?] y"):
    """An If on `c`, whose branches make `r` of the vector `x` and the index `k`."""
    return parsed(f"""g (float[N] x, int64 k, bool c) => ({outputs}) {{ y = If(c) <
        then_branch = a () => ({outputs[:-1]} r) {{ {then} }},
        else_branch = b () => ({outputs[:-1]} r) {{ {otherwise} }}> }}""")


def choice(c, length=4, k=1):
    return {"x": normal(length), "k": np.array(k), "c": np.array(c)}


def jitted(model):
    return jn.jit(lambda *inputs: model(*inputs))


GATHERING = branching("item = Gather(x, k)  r = Mul(x, item)", "r = Identity(x)")
LAYERED = parsed("""g (float[N] x, int64 n) => (float[N] y) <int64 two = {2}, float zero = {0}> {
    sum = ReduceSum <keepdims = 0> (x)  up = Greater(sum, zero)  sine = Sin(x)
    y = Loop(n, "", x) <body = b (int64 i, bool c, float[N] s) => (bool d, float[N] t) {
        d = Identity(c)  r = Mod(i, two)  odd = Cast <to = 9> (r)
        t = If(odd) <then_branch = p () => (float[N] u) { u = Mul(s, sine) },
            else_branch = q () => (float[N] u) { u = If(up) <
                then_branch = e () => (float[N] v) { root = Sqrt(sum)  v = Mul(s, root) },
                else_branch = f () => (float[N] v) { v = Identity(sine) }> }> }> }""")
LOOP_IN_IF = """g (float[N] x, int64 n) => (float[N] y) <int64 one = {1}> { many = Greater(n, one)
    y = If(many) <else_branch = q () => (float[N] u) { u = Sin(x) },
        then_branch = p () => (float[N] u) {
        u = Loop(n, "", x) <body = b (int64 i, bool c, float[N] s) => (bool d, float[N] t) {
            d = Identity(c)  t = Mul(s, x) }> }> }"""
SIGNED = [{"x": np.float32([1, 2, -1]) * s, "n": np.array(n)} for s in (1, -1) for n in (1, 4)]


@on_each_device
def test_an_if_on_data_is_one_plan_that_runs_only_the_branch_taken(device):
    model = jn.load(GATHERING, device)
    with counting() as moved:
        for feed in (choice(True), choice(False), choice(False, k=99)):
            assert_all_same(model.run(feed).values(), oracle(GATHERING, feed))
    assert moved.traces == 1
    assert moved.launches == 3 * 2  # one chooses, and the branch writes the output itself
    with pytest.raises(jn.BoundsError, match="gather"):
        model.run(choice(True, k=99))


@on_each_device
@pytest.mark.parametrize("proto", [LAYERED, parsed(LOOP_IN_IF)], ids=["layered", "loop in if"])
def test_nested_ifs_and_loops_are_one_plan(proto, device):
    with counting() as moved:
        model = check(proto, SIGNED, device=device)
    assert moved.traces == 1
    for feed in SIGNED:
        assert len(plans_of(jitted(model), *feed.values())) == 1
        assert_all_same([jitted(model)(*feed.values()).numpy()], oracle(proto, feed))


def test_an_if_with_unused_empty_and_repeated_results():
    proto = parsed("""g (float[N] x, int64 k, bool c) => (float[N] y, float[N] z) {
        y, unused, z = If(c) <then_branch = a () => (float[N] p, float q, float[N] r) {
            p = Exp(x)  q = ReduceSum <keepdims = 0> (x)  r = Identity(p) },
        else_branch = b () => (float[N] p, float q, float[N] r) <float[1] one = {1}> {
            shape = Shape(x)  p = Expand(one, shape)  q = Cast <to = 1> (k)  r = Neg(x) }> }""")
    check(proto, [choice(c, length) for length in (3, 0, 5) for c in (True, False)])


def test_a_condition_that_follows_from_shapes_leaves_no_branch():
    proto = parsed("""g (float[N] x) => (float[N] y) <int64 two = {2}> {
        n = Size(x)  c = Greater(n, two)
        y = If(c) <then_branch = a () => (float[N] r) { r = Neg(x) },
                   else_branch = b () => (float[N] r) { r = Exp(x) }> }""")
    with counting() as moved:
        check(proto, [{"x": normal(3)}, {"x": normal(1)}], device="reference")
    assert moved.launches == 2


CHAIN = " ".join(f"v{n + 1} = Sin(v{n})" for n in range(40))
NOT_FOR_COND = {
    "another shape": "r = Concat <axis = 0> (x, x)",
    "a graph break": "w = NonZero(x)  v = Cast <to = 1> (w)  s = ReduceSum <keepdims = 0> (v)"
    "  r = Mul(x, s)",
    "strings": "w = Cast <to = 8> (k)  v = Cast <to = 1> (w)  r = Mul(x, v)",
    "many nodes": f"v0 = Neg(x)  {CHAIN}  r = Neg(v40)",
}


@pytest.mark.parametrize("name", NOT_FOR_COND)
def test_other_branches_are_prepared_only_when_taken(name):
    proto = branching(NOT_FOR_COND[name], "r = Exp(x)")
    model = check(proto, [choice(False)], device="reference")
    assert len(jn.explain(model, *choice(False).values())) == 1
    assert_all_same(model.run(choice(True)).values(), oracle(proto, choice(True)))


def test_a_branch_with_large_weights_is_prepared_only_when_taken():
    proto = branching("r = MatMul(x, w)", "r = Exp(x)")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((1025, 1025), "f"), "w"))
    model = jn.load(proto, "reference")
    assert len(jn.explain(model, *choice(False, 1025).values())) == 1


def test_an_if_may_guard_a_branch_that_is_invalid_for_these_shapes():
    proto = branching("s = Constant <value_ints = [4]> ()  r = Reshape(x, s)", "r = Exp(x)")
    model = check(proto, [choice(True), choice(False, 5), choice(True)], device="reference")
    assert_same(jitted(model)(*choice(False, 5).values()).numpy(), np.exp(normal(5)))
    with pytest.raises(jn.ShapeError, match="Reshape"):
        model.run(choice(True, 5))


@pytest.mark.parametrize("transform", [jn.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("proto", [LAYERED, parsed(LOOP_IN_IF)], ids=["layered", "loop in if"])
def test_branches_have_gradients_to_second_order(proto, transform):
    model, step = jn.load(proto, "reference"), np.float32([1e-2, 0, 0])
    first = jn.grad(lambda x, n: model(x, n).sum())
    both = transform(lambda x, n: (first(x, n), jn.grad(lambda x: first(x, n)[0])(x)))
    for feed in SIGNED:  # the square root in an untaken branch is NaN for half of them
        x, n = feed.values()
        low, here, high = (oracle(proto, {"x": x + k * step, "n": n})[0].sum() for k in (-1, 0, 1))
        slope, curvature = (g.numpy() for g in both(jn.tensor(x, device="reference"), n))
        assert np.isfinite(slope + curvature).all()
        assert slope[0] == pytest.approx((high - low) / 2e-2, rel=1e-2, abs=1e-2)
        assert curvature[0] == pytest.approx((high - 2 * here + low) / 1e-4, rel=2e-2, abs=5e-2)


@on_each_device
def test_the_gradient_of_an_if_is_in_the_same_plan(device):
    model = jn.load(GATHERING, device)
    gradient = jn.jit(jn.grad(lambda x, k, c: model(x, k, c).sum()))
    x = normal(4)
    assert_same(gradient(*choice(False, k=99).values()).numpy(), np.ones_like(x))
    expected = x[1] + x.sum() * np.float32([0, 1, 0, 0])
    assert_same(gradient(*choice(True).values()).numpy(), expected)
    assert len(plans_of(gradient, *choice(True).values())) == 1


@pytest.mark.parametrize("proto", [LAYERED, parsed(LOOP_IN_IF)], ids=["layered", "loop in if"])
def test_an_if_on_data_is_exported_as_an_if(proto, tmp_path):
    jn.export(jn.load(proto, "reference"), path := tmp_path / "if.onnx", *SIGNED[0].values())
    onnx.checker.check_model(exported := onnx.load(path))
    assert 'op_type: "If"' in str(exported)
    names = [info.name for info in exported.graph.input]
    for feed in SIGNED:
        renamed = dict(zip(names, feed.values(), strict=True))
        assert_all_same(oracle(exported, renamed), oracle(proto, feed))


def test_an_interpreted_loop_stacks_any_number_of_outputs_with_few_traces():
    text = WHILE_STACKING.replace("int64[?] z", "float[?, N] z").replace("int64 o", "float[N] o")
    proto = parsed(text.replace("o = Mul(i, i)", "o = Neg(t)"))
    with counting() as moved:
        check(proto, counted(*((3, n) for n in range(0, 70, 3))), device="reference")
    assert moved.traces < 15


def test_a_body_that_does_not_fit_its_loop_is_refused_at_load():
    with pytest.raises(jn.ModelError, match="do not agree in number"):
        jn.load(parsed(CARRYING.replace('n, "", x', 'n, "", x, x')))


SCAN_BODY = """body = b (float[3] s, float[3] p, float[3] q) => (float[3] t, float[3] o) {
    t = Add(s, p)  o = Mul(t, q) }"""


@on_each_device
def test_scan_takes_axes_and_directions(device):
    proto = parsed(f"""g (float[3] h, float[N, 3] x, float[3, N] w)
        => (float[3] y, float[3, N] z) {{
        y, z = Scan(h, x, w) <num_scan_inputs = 2, scan_input_axes = [0, -1],
            scan_input_directions = [1, 0], scan_output_axes = [1], scan_output_directions = [1],
            {SCAN_BODY}> }}""")
    feeds = [{"h": normal(3), "x": normal(n, 3), "w": normal(3, n)} for n in (4, 1, 7)]
    model = check(proto, feeds, device=device)
    assert [node.op_type for node in model.nodes] == ["Scan"]
    y, z = model.run({"h": normal(3), "x": normal(0, 3), "w": normal(3, 0)}).values()
    assert_same(y, normal(3))
    assert z.shape == (3, 0)


@pytest.mark.parametrize("lengths", ['""', "n"])
def test_scan_at_opset_8_has_a_batch_axis_and_lengths(lengths):
    text = f"""g (int64[B] n, float[B, 3] h, float[B, N, 3] x)
        => (float[B, 3] y, float[B, N, 3] z) {{
        y, z = Scan({lengths}, h, x, x)
            <num_scan_inputs = 2, directions = [1, 0], {SCAN_BODY}> }}"""
    feed = {"n": np.array([4, 2, 3]), "h": normal(3, 3), "x": normal(3, 4, 3)}
    check(parsed(text, opset=8), [feed])


def test_nested_scans_may_share_a_name():
    proto = parsed("""g (float h, float[M, N] x) => (float y) {
        [same] y = Scan(h, x) <num_scan_inputs = 1, body = a (float s, float[N] row) => (float t) {
            [same] t = Scan(s, row) <num_scan_inputs = 1,
                body = b (float u, float item) => (float v) { v = Sub(item, u) }> }> }""")
    check(proto, [{"h": normal(), "x": normal(3, 5)}])


def test_sequence_map_takes_sequences_and_tensors():
    proto = parsed("""g (seq(float[?]) s, float w) => (seq(float[?]) y, seq(int64[1]) z) {
        y, z = SequenceMap(s, w) <body = b (float[?] a, float v) => (float[?] p, int64[1] q) {
            p = Mul(a, v)  q = Shape(a) }> }""")
    feeds = [{"s": [normal(k + 1) for k in range(n)], "w": normal()} for n in (3, 1, 40)]
    assert check(proto, feeds).run({"s": [], "w": 1.0}) == {"y": [], "z": []}


def test_an_optional_may_be_none_or_left_out():
    model = jn.load(
        parsed("""g (optional(float[2]) o, float[2] x) => (float[2] y) { has = OptionalHasElement(o)
        y = If(has) <then_branch = a () => (float[2] r) { r = OptionalGetElement(o) },
                     else_branch = b () => (float[2] r) { r = Neg(x) }> }""")
    )
    x = normal(2)
    assert_same(model.run({"o": 2 * x, "x": x})["y"], 2 * x)
    assert_same(model.run({"o": None, "x": x})["y"], -x)
    assert_same(model.run({"x": x})["y"], -x)


FUNCTION = '<domain: "local", opset_import: ["": 21, "local": 1]>'


def test_local_functions_nest_and_pass_attributes():
    proto = parsed(f"""g (float[N] x) => (float[N] y) {{
            t = local.Twice <slope = 0.5> (x)  u = local.Leak(t)  y = Add(t, u) }}
        {FUNCTION} Leak <a: float = 0.25> (x) => (y) {{ y = LeakyRelu <alpha: float = @a> (x) }}
        {FUNCTION} Twice <slope> (x) => (y) {{
            t = local.Leak <a: float = @slope> (x)  y = local.Leak <a: float = @slope> (t) }}""")
    x = normal(6)
    assert_same(jn.load(proto).run({"x": x})["y"], np.where(x < 0, x * 0.3125, x * 2))
    replaced = jn.load(proto, ops={"local::Twice": lambda x, slope: x * slope})
    assert_same(replaced.run({"x": x})["y"], np.where(x < 0, x * 0.625, x))


def test_a_function_that_calls_itself_is_refused():
    text = f"""g (float x) => (float y) {{ y = local.F(x) }}
        {FUNCTION} F (x) => (y) {{ y = local.F(x) }}"""
    with pytest.raises(jn.ModelError, match="call themselves"):
        jn.load(parsed(text))


def test_a_node_with_no_converter_runs_by_its_definition_in_the_standard():
    text = """g (float[N, 4] x, int64[N] k) => (float y) {
        t = Neg(x)  y = SoftmaxCrossEntropyLoss <reduction = "sum"> (t, k) }"""
    check(parsed(text), [{"x": normal(3, 4), "k": np.array([0, 3, 1])}], device="reference")
    with pytest.raises(jn.UnsupportedError, match="SoftmaxCrossEntropyLoss"):
        jn.load(parsed(text.replace("reduction", "reduced")))
