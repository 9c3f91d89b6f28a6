"""Optimizers against their formulas in float64, eagerly and in a jitted step."""

import numpy as np
import pytest
from devices import counted, normal
from numpy.testing import assert_allclose

import jitnet as jn
from jitnet import nn
from jitnet.optim import SGD, Adam, AdamW, clip_grad_norm, clip_grad_value

START = normal(5, dtype="float64")
RATES = [0.1, 0.05, 0.0, 0.2]


def sgd(w, momentum=0, dampening=0, weight_decay=0, nesterov=False):
    velocity = None
    for lr in RATES:
        g = np.cos(w) + weight_decay * w
        velocity = g if velocity is None else momentum * velocity + (1 - dampening) * g
        w = w - lr * (g + momentum * velocity if nesterov else velocity)
    return w


def adam(w, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, shrinking=0, amsgrad=False):
    (a, b), mean, square, scale = betas, 0, 0, 0
    for t, lr in enumerate(RATES, 1):
        g = np.cos(w) + weight_decay * w
        mean, square = a * mean + (1 - a) * g, b * square + (1 - b) * g * g
        scale = np.maximum(scale, square) if amsgrad else square
        w = w - lr * (shrinking * w + mean / (1 - a**t) / (np.sqrt(scale / (1 - b**t)) + eps))
    return w


def stepper(optimizer, *variables):
    def step():
        optimizer.zero_grad()
        sum(jn.sin(x).sum() for x in variables).backward()
        optimizer.step()

    return step


def variable(data=START):
    return jn.Variable(data, device="reference")


@pytest.mark.parametrize("wrap", [lambda step: step, jn.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("kind", "settings", "formula"),
    [
        (SGD, {}, sgd),
        (SGD, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}, sgd),
        (SGD, {"momentum": 0.8, "nesterov": True}, sgd),
        (Adam, {"betas": (0.5, 0.9), "eps": 0.1, "weight_decay": 0.1}, adam),
        (Adam, {"betas": (0.5, 0.1), "amsgrad": True}, adam),
        (AdamW, {}, lambda w: adam(w, shrinking=0.01)),
    ],
)
def test_steps_follow_the_formula_as_the_rate_changes(wrap, kind, settings, formula):
    w = jn.Variable(START)
    optimizer = kind([w], lr=RATES[0], **settings)
    step = wrap(stepper(optimizer, w))
    step()
    with counted() as moved:
        optimizer.lr = RATES[1]
        step()
        for rate in RATES[2:]:
            optimizer.param_groups[0]["lr"] = rate
            step()
    assert_allclose(w, formula(START, **settings), rtol=1e-12)
    assert (moved.traces, moved.compiles) == (0, 0)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-7), ("float16", 2e-3)])
def test_low_precision_weights_keep_their_type_and_their_accuracy(dtype, tolerance):
    w = variable(START.astype(dtype))
    optimizer = Adam([w])
    for optimizer.lr in RATES:
        stepper(optimizer, w)()
    assert (w.dtype, optimizer.state[w]["exp_avg_sq"].dtype) == (dtype, "float32")
    assert_allclose(w.numpy(), adam(START), atol=tolerance)


def test_groups_have_their_own_settings_and_may_be_added_later():
    a, b, c = variable(), variable(), variable()
    optimizer = SGD([{"params": [a]}, {"params": b, "lr": 0.5}], lr=0.1)
    step = jn.jit(stepper(optimizer, a, b, c))
    step()
    assert_allclose([x.numpy() for x in (a, b, c)], START - np.outer([0.1, 0.5, 0], np.cos(START)))
    c.grad = None
    optimizer.add_param_group({"params": [c], "lr": 1})
    step()
    assert_allclose(c, START - np.cos(START))


def test_a_jitted_step_skips_what_is_frozen_or_unused():
    net, unused = nn.Linear(1, 1, device="reference", dtype="float64"), variable()
    optimizer, bias = AdamW([*net.parameters(), unused], lr=0.1), net.bias.item()
    step = jn.jit(stepper(optimizer, net.weight, net.bias))
    net.freeze("bias")
    step()
    assert (net.bias.item(), len(optimizer.state)) == (bias, 1)
    net.unfreeze()
    step()
    assert_allclose(net.bias.item(), bias * 0.999 - 0.1, rtol=1e-6)  # a first step, of full size
    weight = net.weight.item()
    net.freeze("weight")
    step()
    assert (net.weight.item(), unused.tolist()) == (weight, START.tolist())


def test_a_step_with_a_bad_label_changes_nothing():
    net = nn.Linear(2, 3)
    optimizer, before = SGD(net.parameters(), lr=1), net.weight.tolist()

    @jn.jit
    def step(x, labels):
        nn.cross_entropy(net(x), labels).backward()
        optimizer.step()

    with pytest.raises(IndexError):
        step(normal(2, 2), np.array([0, 3]))
    assert net.weight.tolist() == before


def test_a_jitted_step_follows_loaded_state():
    w = variable()
    optimizer = Adam([w], lr=0.1)
    step, blank = jn.jit(stepper(optimizer, w)), optimizer.state_dict()
    step()
    first = w.tolist()
    optimizer.lr = 5
    step()
    optimizer.load_state_dict(blank)
    w.assign(START)
    step()
    assert w.tolist() == first


def test_amsgrad_resumes_from_a_checkpoint(tmp_path):
    nets = [nn.Module(), nn.Module()]
    for net in nets:
        net.w = variable()
    optimizers = AdamW([nets[0].w], 1, (0.5, 0.1), amsgrad=True), AdamW([nets[1].w])
    first, second = (jn.jit(stepper(x, net.w)) for x, net in zip(optimizers, nets, strict=True))
    for optimizers[0].lr in RATES[:2]:
        first()
    second()
    jn.save_checkpoint(tmp_path / "run", nets[0], optimizers[0])
    jn.load_checkpoint(tmp_path / "run", nets[1], optimizers[1])
    for optimizers[1].lr in RATES[2:]:
        second()
    assert_allclose(nets[1].w, adam(START, (0.5, 0.1), shrinking=0.01, amsgrad=True), rtol=1e-12)


def test_a_state_from_before_amsgrad_turns_it_off():
    w = variable()
    old, new = (Adam([w], RATES[0], (0.5, 0.1), amsgrad=on) for on in (False, True))
    step = jn.jit(stepper(new, w))
    step()
    stepper(old, w.assign(START))()
    del (state := old.state_dict())["param_groups"][0]["amsgrad"]
    new.load_state_dict(state)
    for new.lr in RATES[1:]:
        step()
    assert_allclose(w, adam(START, (0.5, 0.1)), rtol=1e-12)
    assert "max_exp_avg_sq" not in new.state[w]


def test_a_closure_computes_the_gradients_and_the_loss():
    w = variable()

    def closure():
        (loss := jn.sin(w).sum()).backward()
        return loss

    with jn.no_grad():
        loss = SGD([w], lr=0.5).step(closure)
    assert_allclose([loss.item(), *w.tolist()], [np.sin(START).sum(), *START - np.cos(START) / 2])


def test_state_follows_its_parameter_to_another_device():
    w = jn.Variable(START)
    optimizer = Adam([w])
    for optimizer.lr, device in zip(RATES, ["cpu", "reference"] * 2, strict=True):
        stepper(optimizer, w._move(device))()
    assert_allclose(w, adam(START))


def test_zeroed_gradients_still_take_steps():
    w = variable()
    optimizer = SGD([w], lr=0.5, weight_decay=1)
    w.grad = START
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert_allclose(w, START / 2)


@pytest.mark.parametrize("order", [1, 2, np.inf])
@pytest.mark.parametrize("limit", [0.5, 100])
def test_clipping_by_norm(order, limit):
    a, b, idle = variable(START[:2]), variable(START[2:]), variable()
    a.grad, b.grad = START[:2], START[2:]
    norm = np.linalg.norm(START, order)
    assert_allclose(clip_grad_norm([a, idle, b], limit, order), norm)
    assert_allclose([*a.grad.tolist(), *b.grad.tolist()], START * min(limit / (norm + 1e-6), 1))


def test_clipping_inside_a_step():
    w = jn.Variable([3.0, -4.0, 0.0])
    optimizer = SGD([w], lr=1)

    @jn.jit
    def step():
        (w * w).sum().backward()
        norm = clip_grad_norm(w, 1)
        clip_grad_value(w, 0.7)
        optimizer.step()
        return norm

    assert_allclose([step().item(), *w.tolist()], [10, 2.4, -3.3, 0], rtol=1e-6)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda w: SGD([]), "at least one parameter"),
        (lambda w: SGD(w), r"model\.parameters\(\), not a Variable"),
        (lambda w: SGD([w.detach()]), "only Variables"),
        (lambda w: SGD([w, w]), "given twice"),
        (lambda w: SGD([w], lr=-1), "lr must be a number of at least 0"),
        (lambda w: SGD([w], nesterov=True), "needs a momentum"),
        (lambda w: SGD([{"params": [w], "rate": 1}]), "not 'rate'"),
        (lambda w: Adam([w], betas=(0.9, 1)), "betas must be"),
        (lambda w: Adam([w]).load_state_dict(Adam([w, variable()]).state_dict()), r"of \[2\]"),
        (lambda w: jn.jit(lambda: setattr(SGD([w]), "lr", 1))(), "between calls"),
        (lambda w: clip_grad_value(nn.Sequential(), 1), "not the module"),
        (lambda w: clip_grad_norm([w], -1), "at least 0"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(jn.JitnetError, match=message):
        mistake(variable())
