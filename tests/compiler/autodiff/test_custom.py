"""`@op.gradient` (custom VJPs): all its forms, and its errors."""

import numpy as np
import pytest

import jitnet as jn
import jitnet.lang as jl


def variable(data=(1.0, 2.0)):
    return jn.Variable(data, device="reference")


def with_rule(function, rule):
    op = jn.op(function)
    assert op.gradient(rule) is rule
    return op


@pytest.fixture(params=[lambda f: f, jn.jit], ids=["eager", "jit"])
def gradients(request):
    """The gradients that the sum of `f(x, y)` gives two variables."""

    def of(f):
        x, y = variable(), variable([3.0, 4.0])
        request.param(lambda: f(x, y).sum().backward())()
        return [None if v.grad is None else v.grad.tolist() for v in (x, y)]

    return of


def test_a_rule_gets_the_gradient_the_result_and_the_operands(gradients):
    op = with_rule(lambda x, y: x + y, lambda grad, out, x, y: (grad * out, grad * x * y))
    assert gradients(lambda x, y: op(x, y) * 10) == [[40, 60], [30, 80]]


def test_a_rule_passes_through_what_has_no_gradient(gradients):
    op = with_rule(lambda x, y: jl.round(x) + y, lambda grad, out, x, y: (grad, None))
    assert gradients(lambda x, y: op(x * x, y)) == [[2, 4], None]


@pytest.mark.parametrize(
    "rule",
    [
        lambda grad, out, x, scale: grad * scale * 2,
        lambda grad, out, x, factor: (grad * factor * 2, None),
        lambda grad, out, x, *, scale: grad * scale * 2,
        lambda grad, out, *inputs, **statics: [grad * statics["scale"] * 2],
        lambda grad, out, x, **statics: (grad * statics["scale"] * 2, None),
    ],
)
def test_statics_reach_the_rule(gradients, rule):
    op = with_rule(lambda x, scale=3: x * scale, rule)
    assert gradients(lambda x, y: op(x) + op(y, 5) + op(y, scale=1)) == [[6, 6], [12, 12]]


def test_a_rule_may_leave_out_defaults_that_go_unused(gradients):
    op = with_rule(lambda x, scale=3, *, shift=0: x * scale + shift, lambda grad, out, x: -grad)
    assert gradients(lambda x, y: op(x)) == [[-1, -1], None]


def test_optional_and_keyword_operands(gradients):
    def rule(grad, out, x, steps, bias):
        return grad * steps[0], None, None if bias is None else -grad

    op = with_rule(lambda x, steps, bias=None: x if bias is None else x + bias, rule)
    assert gradients(lambda x, y: op(x, (2, 3)) + op(x, (5, 1), bias=y)) == [[7, 7], [-1, -1]]
    op = with_rule(lambda x, *, bias: x + bias, lambda grad, out, x, *, bias: (None, grad * bias))
    assert gradients(lambda x, y: op(x, bias=y)) == [None, [3, 4]]


def test_containers_of_operands(gradients):
    op = with_rule(lambda xs: xs[0] + xs[1], lambda grad, out, xs: [grad, -grad])
    assert gradients(lambda x, y: op([x, y])) == [[1, 1], [-1, -1]]
    op = with_rule(lambda d: d["a"] + d["b"], lambda grad, out, d: {"b": -grad, "a": grad})
    assert gradients(lambda x, y: op({"a": x, "b": y})) == [[1, 1], [-1, -1]]


def test_several_results_of_which_one_is_unused(gradients):
    op = with_rule(lambda x: (x, x * 2, x > 1), lambda grad, out, x: grad[0] + grad[1] * out[1])
    assert gradients(lambda x, y: op(x)[1]) == [[2, 4], None]


def test_a_result_that_is_one_element(gradients):
    op = with_rule(lambda x: jl.sum(x[k] for k in jl.range(2)), lambda grad, out, x: grad * out * x)
    assert gradients(lambda x, y: op(x)) == [[3, 6], None]


def test_a_rule_holds_inside_other_ops_and_loops(gradients):
    inner = with_rule(lambda x: x + 1, lambda grad, out, x: grad * x)
    outer = jn.op(lambda x: jl.loop(3, x, lambda h: inner(h)))
    assert gradients(lambda x, y: outer(x)) == [[6, 24], None]


def test_a_rule_follows_changing_sizes():
    op = with_rule(lambda x: x, lambda grad, out, x: grad * x.shape[0])
    for length in (2, 3, 5):
        x = variable(np.ones(length))
        op(x).sum().backward()
        assert x.grad.tolist() == [length] * length


def test_a_change_to_what_the_rule_reads_is_never_ignored():
    factor, x = 2, variable()
    op = with_rule(lambda x: x, lambda grad, out, x: grad * factor)
    gradient = jn.grad(lambda x: op(x).sum())
    for f in (gradient, jn.jit(gradient)):
        for factor in (2, 5):
            assert f(x).tolist() == [factor] * 2


def test_a_rule_can_be_replaced_and_differentiated():
    op = jn.op(lambda x: x * x)
    gradient = jn.grad(lambda x: op(x).sum())
    assert gradient(variable()).tolist() == [2, 4]
    op.gradient(lambda grad, out, x: grad * x**3)
    assert jn.grad(lambda x: gradient(x).sum())(variable()).tolist() == [3, 12]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda grad, out, x, y: grad, "must return 2 values.*returned 1"),
        (lambda grad, out, x, y: (grad, grad, grad), "must return 2 values.*returned 3"),
        (lambda grad, out, x, y: (grad, grad[0]), r"operand 1 the shape \(\), not \(2,\)"),
        (lambda grad, x, y: (grad, grad), r"must take \(grad, out\)"),
        (lambda grad, out, x, y: (grad * jl.known(x)[0], None), "cannot read a size from data"),
    ],
)
def test_an_invalid_rule(gradients, rule, message):
    with pytest.raises(jn.GradientError, match=message):
        gradients(with_rule(lambda x, y: x + y, rule))


def test_a_captured_variable_is_not_silently_left_out():
    w = variable()
    op = with_rule(lambda x: x * w, lambda grad, out, x: grad)
    with pytest.raises(jn.GradientError, match="captures"):
        op(variable())


def test_a_jitted_function_takes_no_rule():
    with pytest.raises(jn.GradientError, match=r"@jn\.op"):
        jn.jit(lambda x: x).gradient(lambda grad, out, x: grad)
