"""`jn.vmap` equals a loop, whatever the arguments, and refuses what no batch can do."""

import gc
import weakref
from collections import namedtuple

import numpy as np
import pytest
from devices import COMPILED, counted, normal, on_each_device
from onnx_texts import parsed_with
from transform_helpers import assert_close, drawn, looped, placed

import jitnet as jn
import jitnet.lang as jl
from jitnet import nn

Pair = namedtuple("Pair", "first second")


def test_axes_nest_as_the_arguments_and_results_do(wrap):
    def f(d, pair, scale, *, shift, power):
        return {"sum": d["a"] + pair.first * scale + shift, "rest": (d["b"] ** power, 7, None)}

    a, b, first, shift = drawn(2, 3), drawn(4), drawn(3, 2), drawn(3)
    mapped = jn.vmap(f, ({"b": None, "a": -1}, 0, None), {"rest": (None, 0, 0), "sum": 1})
    found = wrap(mapped)({"a": a, "b": b}, Pair(first, None), 2.0, shift=shift, power=2)
    assert_close(found["sum"], a + first.T * 2 + shift)
    assert_close(found["rest"][:2], (b * b, np.full(3, 7)))
    assert found["rest"][2] is None


@pytest.mark.parametrize("shape", [(0, 3), (1, 3), (3, 0), (3,), (0,)], ids=str)
@pytest.mark.parametrize("dtype", ["float16", "int8", "bool"])
def test_empty_and_scalar_examples_of_any_type(shape, dtype):
    x = (normal(*shape) * 3).astype(dtype)
    same, total, ones = jn.vmap(lambda x: (x, (x != 0).sum(), jn.ones(2)))(placed(x))
    np.testing.assert_array_equal(same.numpy(), x, strict=True)
    assert_close((total, ones), ((x != 0).sum((*range(1, x.ndim),)), np.ones((len(x), 2))))


def test_nested_maps_and_an_inner_one_that_captures_the_outer_example(wrap):
    x, y = drawn(3, 4), drawn(5, 4)
    distances = wrap(jn.vmap(lambda a: jn.vmap(lambda b: ((a - b) ** 2).sum())(y)))(x)
    assert_close(distances, ((x.numpy()[:, None] - y.numpy()) ** 2).sum(-1))


def test_complex_tensors_and_library_ops():
    z = (normal(3, 4, dtype="float64") + 1j * normal(4, 3).T).astype(complex)
    assert_close(jn.vmap(jn.fft, 1, 1)(placed(z)).numpy(), np.fft.fft(z, axis=0))
    ids, x = placed([[2, 0], [1, 1], [0, 3]]), drawn(3, 4)

    def f(x, ids):
        return x[ids], jn.sort(x), jn.cumsum(x), jn.segment_sum(x[:2], ids, 4), x.argmax()

    assert_close(jn.vmap(f)(x, ids), looped(f, x, ids))


def test_it_works_on_the_values_inside_an_op():
    rows = jn.op(lambda x: jn.vmap(lambda row: jl.sort(row)[0])(x))
    assert_close(rows(drawn(3, 4)), np.sort(drawn(3, 4).numpy()))


def test_a_mapped_matmul_is_one_gemm():
    w, x = normal(48, 64), normal(32, 64)
    for f, other in (lambda x, w: w @ x, w), (lambda x, w: x @ w, w.T.copy()):
        [kernel] = jn.explain(jn.vmap(f, (0, None)), x, other, arch="avx2")
        assert (kernel.schedule, kernel.operations) == ("contraction", 2 * 32 * 48 * 64)


def test_mapped_attention_is_still_one_fused_kernel():
    q = normal(3, 2, 128, 64, dtype="float16")
    kernels = jn.explain(jn.vmap(jn.scaled_dot_product_attention), q, q, q, arch="sm_90")
    assert [kernel.schedule for kernel in kernels] == ["attention"]


def test_a_function_that_is_made_anew_is_traced_once_and_sizes_turn_symbolic():
    def call(size, scale):
        x, w = drawn(size, 3), placed(np.full(3, scale))
        f = jn.vmap(jn.grad(lambda x: (x * x * w).sum()))
        with counted() as moved:
            found = f(x)
        assert_close(found, 2 * scale * x.numpy())
        return moved.traces

    assert [call(*pair) for pair in [(2, 1.0), (2, 2.0), (3, 3.0), (4, 4.0)]] == [1, 0, 1, 0]


def test_closures_that_share_their_code_stay_apart():
    for scale, f in [(2, jn.sin), (3, jn.sin), (2, jn.cos), (2, jn.sin)]:
        x = drawn(3)
        assert_close(jn.vmap(lambda x: f(x) * scale)(x), f(x) * scale)  # noqa: B023


def dense_model():
    text = "dense (double[3] x) => (double[2] y) { z = MatMul(x, w)  y = Tanh(z) }"
    return jn.load(parsed_with(text, w=normal(3, 2, dtype="float64")), "reference", "train")


def test_the_cache_keeps_no_module_alive():
    def used(net):
        for f in net, lambda x: net(x):
            assert_close(jn.vmap(f)(drawn(4, 3)), looped(net, drawn(4, 3)))
        return weakref.ref(net.parameters()[0])

    weights = used(nn.Linear(3, 2, dtype="float64").to("reference")), used(dense_model())
    gc.collect()
    gc.collect()  # the first has dropped the traces
    assert [weight() for weight in weights] == [None, None]


def test_examples_draw_the_random_numbers_of_a_loop(wrap):
    def noisy(x):
        return nn.Dropout(0.5)(x) + jn.rand(4, device="reference")

    for x in drawn(2, 3, 4), drawn(3, 2, 4):
        jn.seed(3)
        expected = looped(lambda x: looped(noisy, x), x), jn.rand(2, device="reference")
        jn.seed(3)
        assert_close((wrap(jn.vmap(jn.vmap(noisy)))(x), jn.rand(2, device="reference")), expected)


@jn.op
def weighted_steps(x, table, count):
    """Only the steps before `count` stay inside the table."""
    return jl.loop(count, x, lambda k, s: jl.sin(s) * table[k + 4 - count[()]])


@jn.op
def halved(x, limit):
    return jl.loop(40, (x, 0), lambda s: (s[0] * 0.5, s[1] + 1), proceed=lambda s: s[0] > limit)


@jn.op
def nested_loops(x, count):
    def step(k, s):
        return jl.loop(count - jl.as_value(k), s, lambda t: t * 1.5 + 1, proceed=lambda t: t < 9)

    return jl.loop(count, x, step)


@on_each_device
def test_each_example_stops_a_loop_by_itself(device):
    x, counts, table = np.float64([9, 0.5, 100, 3]), np.array([3, 0, 4, 1]), normal(4)
    x, counts, table = (jn.tensor(a, device=device) for a in (x, counts, table))
    expected = x.numpy()
    for n, count in enumerate(counts.tolist()):
        for k in range(count):
            expected[n] = np.sin(expected[n]) * table.numpy()[k + 4 - count]
    assert_close(jn.vmap(weighted_steps, (0, None, 0))(x, table, counts), expected)
    steps = np.array([4, 1, 7, 2])
    assert_close(jn.vmap(halved, (0, None))(x, 1), (x.numpy() / 2**steps, steps))


def test_loops_inside_loops_stop_by_themselves_too():
    x, counts = placed([0.0, 1.0, -9.0, 20.0], "float64"), placed([3, 0, 2, 1])
    assert_close(jn.vmap(nested_loops)(x, counts), looped(nested_loops, x, counts))
    with pytest.raises(IndexError, match="out of range"):
        jn.vmap(weighted_steps, (0, None, 0))(x, drawn(4), counts + 2)


def test_gradients_pass_through_loops_of_varying_length(wrap):
    x, counts, table = drawn(2, 2), placed([[3, 0], [4, 1]]), drawn(4)

    def f(x, count, table):
        return weighted_steps(x, table, count) + halved(x * x * 20, 1)[0]

    each = looped(lambda *a: looped(lambda *b: jn.grad(f, (0, 2))(*b, table), *a), x, counts)
    axes = 0, 0, None
    inside = jn.vmap(jn.vmap(jn.grad(f, (0, 2)), axes), axes)
    outside = jn.grad(lambda *a: jn.vmap(jn.vmap(f, axes), axes)(*a).sum(), (0, 2))
    assert_close(wrap(inside)(x, counts, table), each)
    assert_close(wrap(outside)(x, counts, table), (each[0], each[1].sum((0, 1))))


BRANCHES = """branches (double[3] x, int64 i) => (double[3] y) {
    three = Constant<value = int64 {3}>()
    inside = Less(i, three)
    y = If(inside) <
        then_branch = first () => (double[3] a) { picked = Gather(x, i)  a = Mul(x, picked) },
        else_branch = second () => (double[3] b) { b = MatMul(x, weight) }
    >
}"""


@pytest.mark.parametrize("ids", [[0, 7, 2], [5, 6, 7], [0, 1, 2]], ids=str)
def test_each_example_takes_its_own_branch_of_a_model(ids):
    model = jn.load(parsed_with(BRANCHES, weight=normal(3, 3, dtype="float64")), "reference")
    x, ids = drawn(3, 3), placed(ids)
    slope = jn.grad(lambda x, i: jn.sin(model(x, i)).sum())
    assert_close(jn.vmap(model)(x, ids), looped(model, x, ids))
    assert_close(jn.vmap(model, (0, None))(x, ids[0]), looped(lambda x: model(x, ids[0]), x))
    assert_close(jn.vmap(slope)(x, ids), looped(slope, x, ids))
    total = jn.grad(lambda x: jn.sin(jn.vmap(model)(x, ids)).sum())
    assert_close(total(x), looped(slope, x, ids))
    ahead = jn.vmap(jn.jacfwd(lambda x, i: jn.sin(model(x, i)).sum()))
    assert_close(ahead(x, ids), looped(slope, x, ids))


def test_a_custom_gradient_is_applied_to_each_example(wrap):
    scaled = jn.op(lambda x, w: x * w)
    scaled.gradient(lambda grad, out, x, w: (jl.clip(grad, -1, 1) * w, jl.clip(grad * x, -1, 1)))
    x, w = drawn(4, 3), drawn(3)
    slopes = jn.grad(lambda x, w: 3 * jn.vmap(scaled, (0, None))(x, w).sum(), (0, 1))
    expected = np.tile(w.numpy(), (4, 1)), np.clip(3 * x.numpy(), -1, 1).sum(0)
    assert_close(wrap(slopes)(x, w), expected)


@jn.op
def folded_rows(x, starts):
    def process(i):
        return jl.fold(starts[i + 1] - starts[i], 1.0, lambda k, s: jl.sin(s * x[starts[i] + k]))

    return jl.compute((starts.shape[0] - 1,), process)


def test_each_example_has_ragged_rows_of_its_own_to_second_order():
    x, starts = drawn(2, 6), placed([[0, 1, 1, 6], [0, 2, 4, 5]])
    slope = jn.grad(lambda x, starts: folded_rows(x, starts).sum())
    second = jn.grad(lambda *args: (slope(*args) ** 2).sum())
    found = jn.grad(lambda x: (jn.vmap(slope)(x, starts) ** 2).sum())(x)
    assert_close(found, looped(second, x, starts))
    assert_close(2 * slope(x[0], starts[0]) @ jn.jacfwd(slope)(x[0], starts[0]), found[0])


def gradients_by_backward(net, loss):
    net.zero_grad()
    loss.backward()
    return {name: parameter.grad for name, parameter in net.named_parameters()}


@pytest.mark.parametrize("device", ["reference", COMPILED])
def test_per_sample_gradients_of_a_module(device):
    layers = nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 3)
    net = nn.Sequential(*layers).to(device)
    batch = (
        jn.tensor(normal(3, 1, 1, 6, 6), device=device),
        jn.tensor([[0], [2], [1]], None, device),
    )

    def loss(parameters, x, y):
        return nn.cross_entropy(jn.functional_call(net, parameters, x), y)

    found = jn.vmap(jn.grad(loss), (None, 0, 0))(dict(net.named_parameters()), *batch)
    found = {name: x.numpy() for name, x in found.items()}
    assert all(parameter.grad is None for parameter in net.parameters())
    net.to("reference")
    examples = (x.to("reference") for x in batch)
    each = looped(lambda x, y: gradients_by_backward(net, nn.cross_entropy(net(x), y)), *examples)
    assert_close(found, each, 1e-5)


def test_functional_call_runs_an_ensemble_and_leaves_the_module_alone(wrap):
    nets = [nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).to("reference") for _ in range(3)]
    states, x = looped(nn.Module.state_dict, nets), placed(normal(4, 3))
    found = wrap(jn.vmap(lambda state: jn.functional_call(nets[0], state, x)))(states)
    assert nets[0][1].num_batches_tracked.item() == 0
    assert_close(found, looped(lambda net: net(x), nets), 1e-5)
    with pytest.raises(jn.ArgumentError, match="has no 'weight'"):
        jn.functional_call(nets[0], {"weight": x}, x)
    with pytest.raises(jn.ShapeError, match=r"'0.weight' takes a tensor of shape \(2, 3\)"):
        jn.functional_call(nets[0], {"0.weight": x}, x)


def test_functional_call_replaces_the_weights_of_a_model(wrap):
    model, x, w = dense_model().freeze(), drawn(4, 3), drawn(2, 3).T
    slope = jn.grad(lambda w, x: jn.functional_call(model, {"w": w}, x).sum())
    expected = x[:, :, None] * (1 - jn.tanh(x @ w) ** 2)[:, None]
    assert_close(wrap(jn.vmap(slope, (None, 0)))(w, x), expected)
    assert_close(slope(w, x[0]), expected[0])


def test_backward_from_outside_and_no_grad(wrap):
    w, x = jn.Variable(drawn(3)), drawn(4, 3)
    slopes = wrap(jn.vmap(jn.grad(lambda x: (x * x * w).sum())))
    slopes(x).sum().backward()
    assert_close(w.grad, 2 * x.sum(0))
    with jn.no_grad():
        assert not slopes(x).requires_grad


def test_a_write_that_all_examples_share_happens_once():
    calls = jn.Variable(0, requires_grad=False, device="reference")
    jn.vmap(lambda x: x * calls.assign(calls + 1))(drawn(5))
    assert calls.item() == 1


def test_what_cannot_be_mapped_names_its_line(wrap):
    total, x, kept = jn.Variable(drawn(3), requires_grad=False), drawn(4, 2, 3), []
    norm = nn.BatchNorm1d(3, dtype="float64").to("reference")
    with pytest.raises(jn.TraceError, match=r"(?s)jn.vmap cannot map a shape.*row\[row > 0\]"):
        wrap(jn.vmap(lambda row: row[row > 0].sum()))(x)
    with pytest.raises(jn.TraceError, match=r"(?s)differs between examples.*total.assign"):
        wrap(jn.vmap(lambda row: total.assign(row[0])))(x)
    with pytest.raises(jn.TraceError, match=r"(?s)batch norm in eval.*norm\(rows\)"):
        wrap(jn.vmap(lambda rows: norm(rows)))(x)
    with pytest.raises(jn.TraceError, match=r"(?s)in place of backward.*backward\(\)"):
        wrap(jn.vmap(lambda row: (row * norm.weight).sum().backward()))(x)
    with pytest.raises(jn.TraceError, match=r"(?s)has left jn.vmap.*kept.append"):
        wrap(jn.vmap(lambda row: kept.append(row * 2)))(x)
    assert (norm.num_batches_tracked.item(), kept) == (0, [])
    assert_close(wrap(jn.vmap(norm.eval()))(x), looped(norm, x))


def test_a_shape_may_depend_on_data_that_is_shared(wrap):
    x, mask = drawn(4, 3), placed([True, False, True])
    assert_close(wrap(jn.vmap(lambda x, m: x[m], (0, None)))(x, mask), x.numpy()[:, ::2])


@pytest.mark.parametrize(
    ("settings", "args", "error", "message"),
    [
        ({}, (np.ones(2), np.ones(3)), jn.ShapeError, r"one length, but theirs are \[2, 3\]"),
        ({}, (np.ones(2), 1.5), jn.AxisError, "axis 0 of the number 1.5"),
        ({"in_axes": 1}, (np.ones(2),) * 2, jn.AxisError, r"axis 1 of an argument of shape \(2,\)"),
        ({"in_axes": None}, (np.ones(2),) * 2, jn.ArgumentError, "needs a tensor to map"),
        ({"in_axes": (0,)}, (np.ones(2),) * 2, jn.ArgumentError, "tuple of 1 is given for a tuple"),
        ({"in_axes": "0"}, (), jn.ArgumentError, "integers and None"),
        ({"out_axes": None}, (np.ones(2),) * 2, jn.ArgumentError, "differs between examples"),
        ({"out_axes": 1}, (np.ones(2),) * 2, jn.AxisError, "out_axes is 1"),
        ({"out_axes": (0, 0)}, (np.ones(2),) * 2, jn.ArgumentError, "does not fit the result"),
    ],
)
def test_mistakes(settings, args, error, message):
    with pytest.raises(error, match=message):
        jn.vmap(jn.add, **settings)(*args)


def test_a_while_loop_has_a_gradient_if_only_mapped_operands_need_one():
    @jn.op
    def halved(x):
        return jl.compute(x.shape, lambda i: jl.while_loop(lambda y: y > 1, lambda y: y / 2, x[i]))

    def mapped(row):
        assert row.requires_grad
        return halved(row)

    x = np.array([[[0.5, 3.0], [20.0, 7.0]]])
    slopes = jn.grad(lambda x: jn.vmap(jn.vmap(mapped))(x).sum())(x)
    np.testing.assert_array_equal(slopes, [[[1, 1 / 4], [1 / 32, 1 / 8]]])
