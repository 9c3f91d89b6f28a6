"""`jvp`, `vjp`, Jacobians, Hessians and `has_aux`, against derivatives that are worked by hand."""

import numpy as np
import pytest
from devices import COMPILED, counted, normal
from transform_helpers import assert_close, drawn, placed

import jitnet as jn
import jitnet.lang as jl
from jitnet import nn

JACOBIANS = pytest.mark.parametrize("jacobian", [jn.jacobian, jn.jacfwd], ids=["rev", "fwd"])


def test_jvp_takes_pytrees_numbers_and_missing_tangents(wrap):
    def f(d, scale):
        return ({"y": d["a"] * d["b"] * scale, "top": d["a"].argmax()}, None), "aux"

    a, b, da = drawn(3), drawn(1, 3)[0] + 1, drawn(3) ** 2
    found = wrap(
        lambda a, b, da: jn.jvp(f, ({"a": a, "b": b}, 2.0), ({"b": None, "a": da}, 1), True)
    )
    (y, _), (dy, nothing), aux = found(a, b, da)
    assert_close((y["y"], dy), (a * b * 2, {"y": da * b * 2 + a * b, "top": 0}))
    assert (nothing, aux) == (None, "aux")


@pytest.mark.parametrize(
    "derivative", [jn.grad, jn.jacobian, lambda f: lambda x: jn.vjp(f, x)[1](1.0)[0]]
)
def test_none_among_the_arguments_stays_none(wrap, derivative):
    w = drawn(3)
    found = wrap(derivative(lambda layer: (layer["w"] ** 2).sum()))({"bias": None, "w": w})
    assert found["bias"] is None
    assert_close(found["w"], 2 * w)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_derivatives_have_the_type_of_their_tensors(dtype):
    x = placed([[1, 2], [3, -1]], dtype)
    _, dy = jn.jvp(lambda x: (x @ x).max(0), (x,), (np.ones((2, 2)),))
    [dx] = jn.vjp(lambda x: x * x, x)[1](np.ones((2, 2)))
    assert (dy.dtype, dx.dtype) == (x.dtype, x.dtype)
    assert (dy.tolist(), dx.tolist()) == ([7, 3], [[2, 4], [6, -2]])


def test_forward_mode_at_kinks_zeros_and_untaken_branches():
    def f(x):
        safe = jn.where(x > 0, jn.log(x), 0)
        return jn.relu(x), x.max(), x.prod(), safe, jn.sqrt(x), x.detach() * x

    _, found = jn.jvp(f, (placed([0.0, 2.0, 2.0]),), (placed([0.0, 1.0, 3.0]),))
    roots = np.array([0, 1, 3]) / 8**0.5
    expected = np.array([0, 1, 3]), 2, 0, np.array([0, 0.5, 1.5]), roots, np.array([0, 2, 6])
    assert_close(found, expected, 1e-6)
    assert jn.jvp(jn.prod, (placed([0.0, 2.0, 3.0]),), (placed([1.0, 1.0, 1.0]),))[1].item() == 6


def test_forward_mode_stacks_no_state():
    @jn.op
    def iterated(x):
        folded = jl.compute(x.shape, lambda i: jl.fold(500, x[i], lambda k, s: jl.sin(s) + x[i]))
        return jl.loop(500, folded, lambda s: jl.sin(s) * x)

    x = normal(1000)
    kernels = jn.explain(lambda x, dx: jn.jvp(iterated, (x,), (dx,)), x, x)
    assert {buffer.form for kernel in kernels for buffer in kernel.writes} == {"f32[1000]"}


def test_the_tangent_of_a_matmul_is_two_more_gemms():
    x = normal(64, 64)
    kernels = jn.explain(lambda a, b, da, db: jn.jvp(jn.matmul, (a, b), (da, db)), x, x, x, x)
    assert [kernel.schedule for kernel in kernels] == ["contraction"] * 3


def test_forward_mode_keeps_nested_perturbations_apart(wrap):
    def slope(f, x):
        return jn.jvp(f, (x,), (1.0,))[1]

    x = placed(3.0)
    assert wrap(lambda x: slope(lambda x: x * slope(lambda y: x + y, x), x))(x).item() == 1
    assert wrap(lambda x: slope(lambda x: slope(lambda x: x**4, x), x))(x).item() == 108
    assert wrap(jn.grad(lambda x: slope(lambda x: x**4, x)))(x).item() == 108


def test_every_order_and_mode_follows_a_custom_gradient(wrap):
    exp = jn.op(lambda x: jl.stop_gradient(jl.exp(2 * x)))
    exp.gradient(lambda grad, out, x: 2 * grad * out)
    x, expected = placed(0.3, "float64"), np.exp(0.6)
    for outer in jn.grad, jn.jacfwd:
        assert_close(wrap(outer(exp))(x), 2 * expected)
        for inner in jn.grad, jn.jacfwd:
            assert_close(wrap(outer(inner(exp)))(x), 4 * expected)


@JACOBIANS
def test_a_custom_gradient_holds_in_a_mapped_loop_in_a_checkpoint(jacobian):
    rounded = jn.op(lambda x: jl.round(x))
    rounded.gradient(lambda grad, out, x: 2 * grad)
    steps = jn.checkpoint(jn.op(lambda x: jl.loop(3, x, lambda s: rounded(s))))
    assert_close(jacobian(jn.vmap(lambda x: steps(rounded(x))))(drawn(3)), 16 * np.eye(3))


def test_vjp_may_be_called_again_and_mapped(wrap):
    def run(x, w, cotangent):
        y, pull, aux = jn.vjp(
            lambda x, w: ({"y": w @ x, "n": x.argmax()}, x + 1), x, w, has_aux=True
        )
        rows = jn.vmap(pull)({"y": jn.eye(2, device="reference"), "n": None})[0]
        return y["y"], aux, pull({"n": None, "y": cotangent}), rows

    run = wrap(run)
    for size in 3, 4, 5:
        x, w, dy = drawn(size), drawn(2, size), drawn(2)
        found = run(x, w, dy)
        assert_close(found, (w @ x, x + 1, (dy @ w, dy[:, None] * x), w))
        assert not any(y.requires_grad for y in (*found[:2], *found[2]))


def test_an_eager_vjp_is_cached_for_all_sizes():
    def call(size):
        x = drawn(size)
        with counted() as moved:
            [found] = jn.vjp(lambda x: x[x > 0] * 3.0, x)[1](np.ones((x.numpy() > 0).sum()))
        assert_close(found, 3.0 * (x.numpy() > 0))
        return moved.traces

    assert [*map(call, (8, 8, 13, 21, 34, 55, 40))][-2:] == [0, 0]


def test_an_eager_vjp_keeps_the_state_and_the_random_numbers_of_its_call():
    w, drop = jn.Variable(drawn(16)), nn.Dropout(0.5)
    y, pull = jn.vjp(lambda x: drop(x * w), placed(np.ones(16)))
    w.assign(np.zeros(16))
    assert_close(pull(np.ones(16)), (y,))
    assert_close(jn.vmap(pull)(placed(np.eye(16))), (jn.diag(y),))


def test_an_eager_vjp_gives_a_custom_gradient_its_sizes():
    first = jn.op(lambda x, n: x * 1)
    first.gradient(lambda grad, out, x, n: jl.compute(x.shape, lambda i: grad[i] * n))
    for size in 2, 3, 4:
        _, pull = jn.vjp(lambda x: first(x, x.shape[0]), drawn(size))
        assert_close(jn.vmap(pull)(placed(np.ones((7, size)))), (np.full((7, size), size),))


def test_vjp_is_differentiable_by_its_primals_its_cotangents_and_variables(wrap):
    w = jn.Variable(drawn(3) + 2)

    def total(x, dy):
        y, pull = jn.vjp(lambda x: w * x**3, x)
        return (pull(dy)[0] + y).sum()

    x, dy = drawn(3), drawn(1, 3)[0]
    found = wrap(jn.grad(total, (0, 1)))(x, dy)
    assert_close(found, (6 * w * x * dy + 3 * w * x * x, 3 * w * x * x))
    wrap(total)(x, dy).backward()
    assert_close(w.grad, 3 * x * x * dy + x**3)


def test_a_function_that_ignores_its_arguments(wrap):
    def run(x):
        y, pull = jn.vjp(lambda x: 2.0, x)
        return y, pull(1.0), jn.jvp(lambda x: 2.0, (x,), (x,)), jn.hessian(lambda x: 2.0)(x)

    assert_close(wrap(run)(drawn(2)), (2, (np.zeros(2),), (2, 0), np.zeros((2, 2))))


@JACOBIANS
def test_a_jacobian_has_the_outputs_axes_and_then_the_arguments(wrap, jacobian):
    def f(power, x, d):
        return {"product": x @ d["w"], "total": (x**power).sum()}, x

    found = wrap(jacobian(f, (1, -1), has_aux=True))
    for rows in 2, 4, 1, 0:
        x, w = normal(rows, 3, dtype="float64"), normal(3, dtype="float64")
        product = np.eye(rows)[:, :, None] * w, {"w": x}
        expected = {"product": product, "total": (2 * x, {"w": np.zeros(3)})}, x
        assert_close(found(2, placed(x), {"w": placed(w)}), expected)


@JACOBIANS
def test_a_jacobian_with_one_complex_side(jacobian):
    x, z = drawn(3), placed([1 + 2j, 3 - 1j])
    assert_close(jacobian(jn.fft)(x).numpy(), np.fft.fft(np.eye(3)))
    assert_close(jacobian(lambda z: abs(z) ** 2)(z).numpy(), np.diag(2 * z.numpy()), 1e-6)
    assert_close(jn.jvp(lambda z: z * z, (z,), (np.array([1j, 2]),))[1], z * placed([2j, 4]))
    with pytest.raises(jn.DTypeError, match="real arguments or a real output"):
        jacobian(jn.fft)(z)


@JACOBIANS
def test_all_rows_of_a_jacobian_share_their_random_numbers(jacobian):
    drop = nn.Dropout(0.5)
    found, y = jacobian(lambda x: (drop(x),) * 2, has_aux=True)(placed(np.ones(16)))
    assert_close(found, jn.diag(y))


@pytest.mark.parametrize("device", ["reference", COMPILED])
def test_hessians_of_a_batch(device):
    x, a = normal(4, 3, dtype="float64"), normal(3, 3, dtype="float64")
    hessians = jn.vmap(jn.hessian(lambda x, a: x @ a @ x + jn.logsumexp(x)), (0, None))
    p = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    expected = a + a.T + p[:, None] * (np.eye(3) - p[:, :, None])
    assert_close(hessians(jn.tensor(x, device=device), a), expected)


def test_a_hessian_by_several_arguments_and_its_gradient(wrap):
    blocks = jn.hessian(lambda x, y: x**3 * y, (0, 1))
    assert_close(wrap(blocks)(placed(2.0), 5.0), ((60, 12), (12, 0)))
    assert_close(wrap(jn.grad(lambda x: blocks(x, 5.0)[0][0]))(placed(2.0)), 30)


def test_grad_passes_on_auxiliary_data(wrap):
    w, x = jn.Variable(3.0, device="reference"), placed(2.0)

    def f(x):
        return x * x, {"own": x + 1, "other": x * w, "name": "f"}

    (value, _), slope = wrap(jn.value_and_grad(f, has_aux=True))(x)
    again, aux = wrap(jn.grad(f, has_aux=True))(x)
    assert_close((value, slope, again, aux["own"], aux["other"]), (4, 4, 4, 3, 6))
    assert (aux["name"], aux["own"].requires_grad) == ("f", False)
    aux["other"].backward()
    assert w.grad.item() == 2


@pytest.mark.parametrize(
    "transform",
    [
        jn.jacobian,
        jn.hessian,
        lambda f: lambda x: jn.jvp(f, [x], [x]),
        lambda f: lambda x: jn.vjp(f, x)[0],
    ],
)
def test_mistakes_that_all_derivatives_refuse(wrap, transform):
    net = nn.Linear(2, 1).to("reference")
    with pytest.raises(jn.GradientError, match="functional_call"):
        wrap(transform(lambda w: net(placed([1.0, 2.0]))))(net.weight)
    with pytest.raises(jn.DTypeError, match="an argument holds int64"):
        wrap(transform(jn.sin))(placed([1, 2]))
    with pytest.raises(jn.DTypeError, match="must give tensors, not a str"):
        wrap(transform(lambda x: "x"))(drawn(2))


def test_other_mistakes():
    x = drawn(2)
    with pytest.raises(jn.ArgumentError, match="primals is a tuple"):
        jn.jvp(jn.sin, x, x)
    with pytest.raises(jn.ArgumentError, match="a tuple of 2 is given for a tuple of 1"):
        jn.jvp(jn.sin, (x,), (x, x))
    with pytest.raises(jn.ShapeError, match=r"tangent has the shape \(3,\), and its tensor \(2,\)"):
        jn.jvp(jn.sin, (x,), (drawn(3),))
    with pytest.raises(jn.ShapeError, match=r"cotangent has the shape \(\)"):
        jn.vjp(jn.sin, x)[1](1.0)
    with pytest.raises(jn.ArgumentError, match="is given for a tuple of 2"):
        jn.vjp(lambda x: (x, x), x)[1](x)
    with pytest.raises(jn.ArgumentError, match=r"must give \(output, aux\)"):
        jn.grad(jn.sum, has_aux=True)(x)
    with pytest.raises(jn.DTypeError, match="only floats have a Jacobian"):
        jn.jacobian(jn.argmax)(x)
    with pytest.raises(jn.ArgumentError, match="expected a function"):
        jn.hessian(x)
