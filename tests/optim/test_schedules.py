"""The rates that schedules set."""

import pytest
from devices import counted

import jitnet as jn
from jitnet.optim import SGD
from jitnet.optim import lr_scheduler as schedules


class Halving(schedules.LRScheduler):
    def rate(self, initial, epoch):
        return initial / 2**epoch


def warm_then_decay(optimizer):
    stages = [schedules.LinearLR(optimizer, 0, 1, 2), schedules.ExponentialLR(optimizer, 0.5)]
    return schedules.SequentialLR(optimizer, stages, [2])


@pytest.mark.parametrize(
    ("make", "factors"),
    [
        (lambda o: schedules.StepLR(o, 2), [1, 1, 0.1, 0.1, 0.01]),
        (lambda o: schedules.ExponentialLR(o, 0.5), [1, 0.5, 0.25]),
        (lambda o: schedules.CosineAnnealingLR(o, 3), [1, 0.75, 0.25, 0]),
        (lambda o: schedules.LinearLR(o, total_iters=2), [1 / 3, 2 / 3, 1, 1]),
        (lambda o: schedules.LambdaLR(o, lambda k: 1 / (k + 2)), [1 / 2, 1 / 3, 1 / 4]),
        (warm_then_decay, [0, 0.5, 1, 0.5, 0.25]),
    ],
)
def test_each_group_follows_the_schedule_from_its_own_rate(make, factors):
    groups = [{"params": jn.Variable(0.0), "lr": rate} for rate in (1, 4)]
    scheduler = make(SGD(groups))
    for factor in factors:
        assert scheduler.get_last_lr() == pytest.approx([factor, 4 * factor])
        scheduler.step()


def test_a_schedule_advances_with_each_jitted_call():
    w = jn.Variable(0.0)
    optimizer = SGD([w], lr=1)
    scheduler = Halving(optimizer)
    w.grad = -1

    step = jn.jit(lambda: (optimizer.step(), scheduler.step()))
    with counted() as moved:
        for _ in range(3):
            step()
    assert moved.traces == 1
    assert (w.item(), optimizer.lr, scheduler.last_epoch) == (1.75, 0.125, 3)

    with pytest.raises(jn.TraceError, match="must come after"):
        jn.jit(lambda: (scheduler.step(), optimizer.step()))()
    assert scheduler.last_epoch == 3


def test_mistakes_are_named():
    optimizer = SGD([jn.Variable(0.0)])
    with pytest.raises(ValueError, match="step_size must be positive"):
        schedules.StepLR(optimizer, 0)
    with pytest.raises(ValueError, match="a rising milestone"):
        schedules.SequentialLR(optimizer, [schedules.StepLR(optimizer, 1)], [3])


@pytest.mark.parametrize(
    ("make", "rates"),
    [
        (lambda o: schedules.StepLR(o, 2), [8, 0.8, 0.8, 0.08]),
        (lambda o: schedules.ExponentialLR(o, 0.5), [4, 2, 1]),
        (lambda o: schedules.CosineAnnealingLR(o, 2, 0.5), [4.25, 0.5, 0.75, 1]),
        (lambda o: schedules.LinearLR(o, total_iters=2), [16, 24, 24]),
        (lambda o: schedules.SequentialLR(o, [schedules.StepLR(o, 1)] * 2, [2]), [0.8, 1, 0.1]),
        (Halving, [0.5, 0.25]),
    ],
)
def test_a_chainable_schedule_goes_on_from_a_rate_set_by_hand(make, rates):
    optimizer = SGD([jn.Variable(0.0)], lr=1)
    scheduler = make(optimizer)
    optimizer.lr = 8
    for rate in rates:
        scheduler.step()
        assert optimizer.lr == pytest.approx(rate)


def test_two_schedules_multiply_in_one_trace():
    optimizer = SGD([jn.Variable(0.0)], lr=1)
    warm, decay = schedules.LinearLR(optimizer, 0.25, 1, 3), schedules.ExponentialLR(optimizer, 0.5)
    step = jn.jit(lambda: (optimizer.step(), warm.step(), decay.step()))
    with counted() as moved:
        for epoch in range(6):
            assert optimizer.lr == pytest.approx(min((epoch + 1) / 4, 1) / 2**epoch)
            step()
    assert moved.traces == 1


def test_a_lone_schedule_accumulates_no_rounding_error():
    optimizer = SGD([jn.Variable(0.0)], lr=0.3)
    scheduler = schedules.ExponentialLR(optimizer, 0.9)
    for epoch in range(50):
        assert optimizer.lr == 0.3 * 0.9**epoch
        scheduler.step()


@pytest.mark.parametrize("by_hand", [None, 0.3, 0.7])
def test_a_resumed_schedule_goes_on_bit_for_bit(by_hand):
    first, second = (schedules.ExponentialLR(SGD([jn.Variable(0.0)], lr=0.3), 0.9) for _ in "ab")
    for _ in range(3):
        first.step()
    if by_hand:  # otherwise the schedule's state is enough
        first.optimizer.lr = by_hand
        second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.load_state_dict(first.state_dict())
    for _ in range(3):
        first.step()
        second.step()
        assert first.get_last_lr() == second.get_last_lr()
