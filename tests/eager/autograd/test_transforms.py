"""`jn.grad` and `jn.value_and_grad`, on the tape and under jit."""

import numpy as np
import pytest

import jitnet as jn


def placed(data):
    return jn.tensor(data, device="reference")


@pytest.fixture(params=[lambda f: f, jn.jit], ids=["eager", "jit"])
def wrap(request):
    return request.param


def test_value_and_gradients_of_chosen_arguments(wrap):
    def f(x, y, unused, *, power):
        return (x * y**power).sum()

    both = wrap(jn.value_and_grad(f, (1, 2, 0)))
    value, found = both(placed([1.0, 2.0]), np.float32([3, 4]), placed(0.0), power=2)
    assert (value.item(), [g.tolist() for g in found]) == (41, [[6, 16], 0, [9, 16]])
    assert not any(x.requires_grad for x in (value, *found))


def test_containers_and_one_tensor_twice(wrap):
    x = placed(3.0)
    found = wrap(jn.grad(lambda d: d["a"] * d["b"][0] ** 2))({"a": x, "b": [x]})
    assert (found["a"].item(), found["b"][0].item()) == (9, 18)


def test_the_identity_and_a_constant(wrap):
    assert wrap(jn.grad(lambda x: x))(placed(3.0)).item() == 1
    assert wrap(jn.grad(lambda x, y: y * y))(placed(3.0), placed(2.0)).item() == 0


def test_higher_derivatives(wrap):
    third = jn.grad(jn.grad(jn.grad(lambda x: x * x * x * x)))
    assert wrap(third)(placed(2.0)).item() == 48


def test_python_may_branch_inside_a_nested_gradient():
    second = jn.grad(jn.grad(lambda x: x * x * x if x > 0 else -x * x))
    assert [second(placed(x)).item() for x in (2.0, -2.0)] == [12, -2]


def test_an_inner_function_that_captures_the_outer_argument(wrap):
    def outer(x):
        value, slope = jn.value_and_grad(lambda y: x * x * y)(placed(5.0))
        return value + slope

    assert wrap(jn.grad(outer))(placed(3.0)).item() == 36


def test_inner_and_outer_uses_of_one_tensor_stay_apart(wrap):
    assert wrap(jn.grad(lambda x: x * jn.grad(lambda y: x + y)(x)))(placed(3.0)).item() == 1


def test_a_penalty_on_a_gradient_trains_captured_variables(wrap):
    w = jn.Variable(3.0, device="reference")

    def step(x):
        slope = jn.grad(lambda x: w * w * x)(x)
        assert w.grad is None
        (slope + w).backward()

    wrap(step)(placed(2.0))
    assert w.grad.item() == 7


def test_a_gradient_of_a_jitted_function_is_differentiable():
    cube = jn.jit(lambda x: (x * x * x).sum())
    second = jn.grad(lambda x: jn.grad(cube)(x).sum())
    for data in ([1.0], [1.0, 2.0], [1.0, 2.0, 3.0]):
        assert second(placed(data)).tolist() == [6 * x for x in data]


def test_no_grad_around_it_stops_only_the_recording_of_its_results(wrap):
    with jn.no_grad():
        found = wrap(jn.grad(lambda x: x * x))(jn.Variable(3.0, device="reference"))
    assert (found.item(), found.requires_grad) == (6, False)


def test_the_history_of_a_captured_tensor_is_left_alone():
    y = jn.Variable(3.0, device="reference") * 2
    y.backward()
    assert jn.grad(lambda x: x * y)(placed(1.0)).item() == 6


def test_mistakes(wrap):
    x = placed([1.0, 2.0])
    with pytest.raises(jn.ShapeError, match=r"one number, not the shape \(2,\)"):
        wrap(jn.grad(jn.sin))(x)
    with pytest.raises(jn.DTypeError, match="int64"):
        wrap(jn.grad(jn.sum))(placed([1, 2]))
    with pytest.raises(jn.DTypeError, match="must give a float"):
        wrap(jn.grad(jn.argmax))(x)
    with pytest.raises(jn.TraceError, match="outside the op"):
        jn.op(jn.grad(jn.sum))(x)
    with pytest.raises(jn.ArgumentError, match="argnums is 1"):
        wrap(jn.grad(jn.sum, 1))(x)
    with pytest.raises(jn.ArgumentError, match="twice"):
        jn.grad(jn.sum, (0, 0))


@pytest.mark.parametrize("penalty", [0, 1])
def test_a_variable_that_is_reached_through_its_module_is_refused(wrap, penalty):
    net = jn.nn.Linear(2, 1).to("reference")

    def loss(parameters):
        return net(placed([1.0, 2.0])).sum() + (parameters[0].sum() if penalty else 0)

    with pytest.raises(jn.GradientError, match="other than through its argument"):
        wrap(jn.grad(loss))(net.parameters())
    weight, _ = wrap(jn.grad(loss))([x.detach() for x in net.parameters()])
    assert weight.tolist() == [[penalty, penalty]]
