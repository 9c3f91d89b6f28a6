"""Classes are drawn as often as their weights say."""

import numpy as np
import pytest
from devices import on_each_device

import jitnet as jn

WEIGHTS, DRAWS = np.array([1, 0, 6, 3]), 20_000


def assert_frequencies(drawn, expected):
    """Within five standard deviations."""
    frequencies = np.bincount(drawn, minlength=len(expected)) / len(drawn)
    assert np.all(
        abs(frequencies - expected) <= 5 * np.sqrt(expected * (1 - expected) / len(drawn))
    )


@on_each_device
def test_with_replacement(device):
    jn.seed(0)
    drawn = jn.multinomial(jn.tensor(WEIGHTS, device=device), DRAWS, replacement=True)
    assert (drawn.shape, drawn.dtype) == ((DRAWS,), "int64")
    assert_frequencies(drawn, WEIGHTS / 10)


def test_without_replacement_each_draw_is_from_what_is_left():
    jn.seed(0)
    drawn = jn.multinomial(jn.tensor([WEIGHTS] * DRAWS, device="reference"), 3).numpy()
    assert np.all(np.sort(drawn) == [0, 2, 3])
    assert_frequencies(drawn[:, 0], WEIGHTS / 10)
    assert_frequencies(drawn[drawn[:, 0] == 2, 1], np.array([1, 0, 0, 3]) / 4)


def test_draws_follow_the_seed_and_differ_at_each_jitted_call():
    draw, runs = jn.jit(lambda weights: jn.multinomial(weights, 8)), []
    for _ in range(2):
        jn.seed(3)
        runs.append([draw(jn.ones(50, device="reference")).tolist() for _ in range(2)])
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]


@pytest.mark.parametrize("weights", [[1, -1, 2], [1, 1, np.nan], [np.inf, 1, 1], [0, 0, 5], []])
def test_weights_that_allow_no_draw_are_refused(weights):
    with pytest.raises(jn.ArgumentError, match="2 or more above zero"):
        jn.multinomial(jn.tensor(weights, device="reference"), 2)
