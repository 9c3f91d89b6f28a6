"""Optimizers that users write, against the same rules in numpy, eagerly and in a jitted step."""

import collections
import copy
import math

import numpy as np
import pytest
from devices import COMPILED, counted, normal
from numpy.testing import assert_allclose

import jitnet as jn
import jitnet.lang as jl
from jitnet import nn
from jitnet.optim import SGD, AdamW, Optimizer
from jitnet.optim.lr_scheduler import ExponentialLR

START, STEPS = [normal(3, 2, dtype="float64"), np.array(0.7)], 7
eager_and_jitted = pytest.mark.parametrize("wrap", [lambda f: f, jn.jit], ids=["eager", "jit"])


# Each rule serves as its own reference: on numpy's arrays, with plain dicts, and `xp` as numpy.


def in_place_adam(xp, p, grad, state, group):
    if len(state) == 0:
        state["step"] = 0
        state["mean"], state["square"] = xp.zeros_like(p), xp.zeros_like(p)
    state["step"] += 1
    mean, (a, b) = state["mean"], group["betas"]
    mean *= a
    mean += (1 - a) * grad
    state["square"] = b * state["square"] + (1 - b) * grad**2
    size = group["lr"] * np.sqrt(1 - b ** state["step"]) / (1 - a ** state["step"])
    if group["decay"] != 0:
        p *= 1 - group["lr"] * group["decay"]
    p -= size * mean / (xp.sqrt(state["square"]) + 1e-8)


def differences(xp, p, grad, state, group):
    """What was read from the state keeps its value when the item is replaced."""
    previous = state.setdefault("grad", xp.zeros_like(p))
    state["older"] = state.get("old", 0 * grad) * 1
    state["old"] = previous
    state["grad"] = grad * 1
    p -= group["lr"] * (2 * grad - previous + state["older"] / 4)


def lookahead(xp, p, grad, state, group):
    """It branches on a count of its own, and sums the rates."""
    if "slow" not in state:
        state.update(slow=p * 1, count=0, total=0.0)
    state["count"] += 1
    state["total"] += group["lr"]
    p -= min(group["lr"], 0.09) * grad / (1 + state["total"])
    if state["count"] % 2 == 0:
        state["slow"] += (p - state["slow"]) / 2
        p[...] = state["slow"]


def trust_ratio(xp, p, grad, state, group):
    """It computes with 0-d tensors, and counts in its group."""
    group["calls"] = group.get("calls", 0) + 1
    ratio = group["lr"] * xp.sqrt((p * p).sum()) / xp.sqrt((grad * grad).sum())
    state["ratio"] = xp.minimum(ratio, 2 * group["lr"])
    p -= state["ratio"] * xp.clip(grad, -group["lr"], group["lr"]) / group["calls"]


def history(xp, p, grad, state, group):
    """It keeps a list, and removes an item."""
    state["last"] = [grad * 1, *state.get("last", [])[:1]]
    state["step"] = state.pop("step", 0) + 1
    p -= group["lr"] * sum(state["last"]) / state["step"]


def own_variable(xp, p, grad, state, group):
    """It makes a Variable for its state itself."""
    if not state:
        state["sum"] = jn.Variable(jn.zeros_like(p)) if xp is jn else np.zeros_like(p)
    total = state["sum"]
    total += grad
    p -= group["lr"] * total


RULES = [in_place_adam, differences, lookahead, trust_ratio, history, own_variable]
DEFAULTS = {"lr": 0.1, "betas": (0.8, 0.9), "decay": 0.0}


class Custom(Optimizer):
    def __init__(self, params, rule):
        super().__init__(params, DEFAULTS)
        self.rule = rule

    @jn.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    self.rule(jn, p, p.grad, self.state[p], group)


def expected(rule, steps=STEPS):
    weights, states = copy.deepcopy(START), [{}, {}]
    groups = [dict(DEFAULTS), DEFAULTS | {"lr": 0.2, "decay": 0.5}]
    for _ in range(steps):
        for w, state, group in zip(weights, states, groups, strict=True):
            rule(np, w, np.cos(w), state, group)
            group["lr"] *= 0.9
    return weights


class Run:
    def __init__(self, make, wrap=jn.jit, device="reference"):
        self.net = net = nn.Module()
        net.a, net.b = (jn.Variable(x, device=device) for x in START)
        self.optimizer = optimizer = make(net.a, net.b)
        scheduler = ExponentialLR(optimizer, 0.9)
        self.parts = net, optimizer, scheduler

        def step():
            (jn.sin(net.a).sum() + jn.sin(net.b)).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

        self.step = wrap(step)

    def train(self, steps):
        for _ in range(steps):
            self.step()
        return [x.numpy() for x in self.net.parameters()]


def with_rule(rule):
    return lambda a, b: Custom([{"params": [a]}, {"params": b, "lr": 0.2, "decay": 0.5}], rule)


def assert_same(actual, wanted):
    for x, y in zip(actual, wanted, strict=True):
        assert_allclose(x, y, rtol=1e-12)


@eager_and_jitted
@pytest.mark.parametrize("rule", RULES)
def test_a_rule_follows_numpy_under_a_schedule(rule, wrap):
    assert_same(Run(with_rule(rule), wrap).train(STEPS), expected(rule))


@pytest.mark.parametrize("rule", [in_place_adam, differences, lookahead, own_variable])
def test_changing_rates_and_counts_cost_no_trace(rule):
    run = Run(with_rule(rule))
    run.train(12)
    with counted() as moved:
        assert_same(run.train(5), expected(rule, 17))
    assert moved.traces == 0


def test_compiled():
    run = Run(with_rule(in_place_adam), device=COMPILED)
    run.train(2)
    with counted() as moved:
        assert_same(run.train(STEPS - 2), expected(in_place_adam))
    assert (moved.traces, moved.compiles) == (0, 0)
    assert run.optimizer.state[run.net.a]["step"] == STEPS


def test_a_setting_is_dynamic_once_it_has_changed():
    def train(wrap):
        run = Run(with_rule(in_place_adam), wrap)
        for n in range(6):
            run.optimizer.param_groups[0]["betas"] = (0.5 + n / 20, 0.9)
            with counted() as moved:
                weights = run.train(1)
        return weights, moved.traces

    (jitted, traces), (eager, _) = train(jn.jit), train(lambda f: f)
    assert_same(jitted, eager)
    assert traces == 0


@pytest.mark.parametrize("rule", [in_place_adam, trust_ratio, history])
def test_a_checkpoint_resumes_bit_for_bit(rule, tmp_path):
    run, fresh = Run(with_rule(rule)), Run(with_rule(rule))
    run.train(3)
    jn.save_checkpoint(tmp_path / "run", *run.parts)
    weights = run.train(2)
    for resumed in (fresh, run):
        jn.load_checkpoint(tmp_path / "run", *resumed.parts)
        np.testing.assert_equal(resumed.train(2), weights)


def test_a_state_dict_is_a_snapshot_and_loading_it_costs_no_trace():
    run = Run(with_rule(in_place_adam))
    blank = [part.state_dict() for part in run.parts]
    run.train(3)
    saved = [part.state_dict() for part in run.parts]
    run.train(2)
    for states, steps in ((saved, STEPS - 3), (blank, STEPS)):
        for part, state in zip(run.parts, states, strict=True):
            part.load_state_dict(state)
        with counted() as moved:
            assert_same(run.train(steps), expected(in_place_adam))
        assert moved.traces == 0 or states is blank


def test_a_copy_and_a_moved_optimizer_go_on_alike():
    run = Run(with_rule(history), lambda f: f, "cpu")
    run.optimizer.to("reference")
    run.train(3)
    net, optimizer = copy.deepcopy((run.net, run.optimizer))
    net.a.grad, net.b.grad = np.cos(net.a.numpy()), np.cos(net.b.numpy())
    optimizer.step()
    assert_same([x.numpy() for x in net.parameters()], expected(history, 4))


def test_a_step_that_raises_changes_no_state():
    run = Run(with_rule(in_place_adam))

    @jn.jit
    def step(index):
        jn.take(run.net.a, index).sum().backward()
        run.optimizer.step()

    for _ in range(3):
        step(jn.tensor([1], device="reference"))
    before = run.optimizer.state_dict()["state"][0]
    with pytest.raises(IndexError):
        step(jn.tensor([9], device="reference"))
    after = run.optimizer.state[run.net.a]
    assert (after["step"], after["square"].tolist()) == (3, before["square"].tolist())


def test_a_number_that_math_needs_is_right_and_warns():
    def rule(xp, p, grad, state, group):
        state["step"] = state.get("step", 0) + 1
        p -= group["lr"] / math.sqrt(state["step"]) * grad

    with pytest.warns(RuntimeWarning, match=r"x \*\* 0.5 for math.sqrt"):
        assert_same(Run(with_rule(rule)).train(11), expected(rule, 11))


@jn.op
def momentum_update(p, grad, velocity, lr):
    new = jl.compute(p.shape, lambda *i: 0.5 * velocity[i] + grad[i])
    return jl.compute(p.shape, lambda *i: p[i] - lr * new[i]), new


class Momentum(Optimizer):
    """It makes its Variables itself, counts for all parameters, and updates by an op."""

    def __init__(self, params, lr):
        self.lr = lr
        super().__init__(params, {"lr": lr})
        self.state = collections.defaultdict(dict)
        self.state["calls"] = 0

    def step(self):
        self.state["calls"] += 1
        for p in self.parameters():
            if p not in self.state:
                zeros = jn.Variable(np.zeros(p.shape), requires_grad=False, device=p.device)
                self.state[p] = {"velocity": zeros}
            velocity = self.state[p]["velocity"]
            moved, new = momentum_update(p, p.grad, velocity, self.lr)
            p.assign(moved)
            velocity.assign(new)


@eager_and_jitted
def test_own_variables_and_an_op(wrap, tmp_path):
    run, fresh = (Run(lambda *x: Momentum(x, 0.1), wrap) for _ in range(2))
    run.train(3)
    jn.save_checkpoint(tmp_path / "run", *run.parts)
    jn.load_checkpoint(tmp_path / "run", *fresh.parts)
    assert_same(fresh.train(3), Run(lambda *x: SGD(x, 0.1, 0.5)).train(6))
    assert fresh.optimizer.state["calls"] == 6


class Averaged(AdamW):
    def step(self, closure=None):
        loss = super().step(closure)
        for p in self.parameters():
            self.state[p]["total"] = self.state[p].get("total", 0) + p.detach()
        return loss


@eager_and_jitted
def test_a_subclass_of_a_builtin_adds_to_its_step(wrap):
    run, base = (Run(lambda *x, kind=kind: kind(x, 0.1), wrap) for kind in (Averaged, AdamW))
    total = sum(base.train(1)[0] for _ in range(5))
    run.train(3)
    with counted() as moved:
        assert_same(run.train(2), base.train(0))
    assert_allclose(run.optimizer.state[run.net.a]["total"], total, rtol=1e-12)
    assert moved.traces == 0


def test_code_outside_the_step_gets_plain_numbers():
    run = Run(with_rule(in_place_adam))

    @jn.jit
    def step():
        run.net.a.grad = jn.ones_like(run.net.a)
        run.optimizer.step()
        return run.optimizer.state[run.net.a]["step"], run.optimizer.param_groups[0]["lr"]

    assert [step() for _ in range(3)] == [(1, 0.1), (2, 0.1), (3, 0.1)]


def test_mistakes_are_named():
    run = Run(with_rule(lambda xp, p, grad, state, group: kept.append(group["lr"] / 2)))
    kept = []
    run.train(1)
    with pytest.raises(jn.TraceError, match="no value outside that call"):
        float(kept[0])
    with pytest.raises(jn.TraceError, match="must come after its optimizer's"):
        jn.jit(lambda: (run.parts[2].step(), run.optimizer.step()))()
    with pytest.raises(jn.ArgumentError, match="that of SGD, not Custom"):
        run.optimizer.load_state_dict(SGD(run.net.parameters()).state_dict())
