"""Variables: assignment, gradients, and how a jitted function reads and writes them."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from devices import counted, on_each_device

import jitnet as jn
from jitnet.eager.jit.watching import dynamic_scalar, watch
from jitnet.eager.ops import rng


def variable(data=(1.0, 2.0), device="reference", **options):
    return jn.Variable(data, device=device, **options)


def placed(data):
    return jn.tensor(data, device="reference")


def test_assignment_is_seen_through_no_other_tensor():
    array = np.float32([1, 2])
    x = variable(array)
    others = [x.detach(), x.reshape(2, 1), x[:], jn.Variable(x), copy.deepcopy(x)]
    x.assign(array)
    array[:] = 9
    assert x.tolist() == [1, 2]
    x.assign([3, 4])
    assert (x.tolist(), x.dtype, x._version) == ([3, 4], np.float32, 2)
    assert all(other.ravel().tolist() == [1, 2] for other in others)


@on_each_device
def test_a_variable_does_not_share_foreign_memory(device):
    array = np.float32([1, 2])
    made = variable(jn.from_dlpack(array), device)
    assigned = variable(device=device).assign(jn.from_dlpack(array))
    array[:] = 9
    assert made.tolist() == assigned.tolist() == [1, 2]


def test_mistakes():
    with pytest.raises(jn.ShapeError, match=r"\(2,\) cannot take one of \(3,\)"):
        variable().assign([1, 2, 3])
    with pytest.raises(jn.ShapeError):
        variable().grad = placed(1.0)
    with pytest.raises(jn.DTypeError, match="requires_grad=False"):
        variable([1, 2])
    with pytest.raises(AttributeError, match=r"jn\.Variable"):
        placed(1.0).assign(2.0)
    with pytest.raises(jn.DTypeError, match="requires_grad=False"):
        jn.jit(lambda x: jn.Variable(x > 0))(placed(1.0))


def test_pickling_keeps_the_type_the_device_and_the_freezing():
    x = pickle.loads(pickle.dumps(variable(dtype="float64", requires_grad=False)))
    assert (x.tolist(), x.dtype, x.device) == ([1, 2], np.float64, "reference")
    assert not x.requires_grad


@pytest.fixture(params=["captured", "passed"])
def jitted(request):
    """Turns a function of one variable into a jitted one of nothing."""

    def bind(f, x):
        if request.param == "captured":
            return jn.jit(lambda: f(x))
        step = jn.jit(f)
        return lambda: step(x)

    return bind


def test_a_replay_reads_and_writes_the_variable(jitted):
    x = variable()
    step = jitted(lambda x: x.assign(x * 2) + 1, x)
    assert step().tolist() == [3, 5]
    x.assign([5, 6])
    with counted() as moved:
        assert [step().tolist(), step().tolist()] == [[11, 13], [21, 25]]
    assert (moved.traces, x.tolist()) == (0, [20, 24])


def test_gradients_accumulate_across_jitted_calls(jitted):
    x = variable()
    step = jitted(lambda x: (x * x).sum().backward(), x)
    for count in (1, 2, 3):
        step()
        assert x.grad.tolist() == [2 * count, 4 * count]
    x.sum().backward()
    step()
    assert x.grad.tolist() == [9, 17]
    x.grad = None
    step()
    assert x.grad.tolist() == [2, 4]


def test_a_jitted_step_descends(jitted):
    def descend(x):
        x.grad = None
        loss = (x * x).sum()
        loss.backward()
        x.assign(x - 0.25 * x.grad)
        return loss

    step = jitted(descend, variable())
    assert [step().item() for _ in range(3)] == [5, 1.25, 0.3125]
    assert not step().requires_grad


def test_each_passed_variable_is_the_one_written():
    step = jn.jit(lambda x: (x * x).sum().backward())
    x, y = variable(), variable([3.0, 4.0])
    for each in (x, y, x):
        step(each)
    assert (x.grad.tolist(), y.grad.tolist()) == ([4, 8], [6, 8])


def test_a_variable_that_is_both_captured_and_passed():
    x = variable()
    f = jn.jit(lambda y: (x * y).sum())
    f(x).backward()
    assert x.grad.tolist() == [2, 4]
    jn.jit(lambda y: f(y).backward())(x)
    assert x.grad.tolist() == [4, 8]


def test_freezing_is_followed():
    x, y = variable(), variable()
    step = jn.jit(lambda: (x * y).sum().backward())
    for wanted in (True, False, True):
        y.requires_grad, y.grad = wanted, None
        step()
        assert (y.grad is not None) == wanted


def test_freezing_within_a_step_does_not_retrace():
    x, y = variable(), variable()

    @jn.jit
    def step():
        x.grad, y.requires_grad = None, False
        (x * y).sum().backward()
        y.requires_grad = True

    step()
    with counted() as moved:
        step()
    assert (moved.traces, x.grad.tolist(), y.grad) == (0, [1, 2], None)


@on_each_device
def test_a_step_that_raises_commits_no_writes(device):
    x = variable(device=device)

    @jn.jit
    def step(places, fails=False):
        jn.take(x, places).sum().backward()
        x.assign(x - x.grad)
        if fails:
            raise RuntimeError

    with pytest.raises(RuntimeError):
        step(jn.tensor([0], device=device), fails=True)
    with pytest.raises(jn.BoundsError):
        step(jn.tensor([7], device=device))
    assert (x.tolist(), x.grad, x._version) == ([1, 2], None, 0)
    step(jn.tensor([0], device=device))
    assert x.tolist() == [0, 2]


def test_backward_under_jit_refuses_what_it_cannot_reach():
    x = variable()
    outside = x * x
    with pytest.raises(jn.GradientError, match="computed outside"):
        jn.jit(lambda: outside.sum().backward())()
    with pytest.raises(jn.GradientError, match="not one"):
        jn.jit(lambda y: y.sum().backward())(outside)


def test_watched_and_live_settings():
    settings = {"rate": 2.0, "negate": False}

    class Step:
        __slots__ = ()

        def __call__(self, x):
            y = x * dynamic_scalar(lambda: settings["rate"], device="reference")
            return -y if watch(lambda: settings["negate"]) else y

    step = jn.jit(Step())
    assert step(placed(1.0)).item() == 2
    settings.update(rate=3.0, negate=True)
    assert step(placed(1.0)).item() == -3


def test_random_keys_follow_the_seed_under_jit_too():
    draw = jn.jit(rng.next_key)
    jn.seed(3)
    state, eager = rng.get_state(), [rng.next_key().item() for _ in range(3)]
    rng.set_state(state)
    assert [draw().item() for _ in range(3)] == eager
    with pytest.raises(jn.ArgumentError, match="integer"):
        jn.seed(0.5)


def test_threads_never_draw_the_same_key():
    with ThreadPoolExecutor(4) as pool:
        keys = set(pool.map(lambda _: rng.next_key().item(), range(2000)))
    assert len(keys) == 2000
