"""The transforms on the fuzzer's random programs."""

import pytest
from devices import COMPILED
from fuzzing import transforms
from hypothesis import note
from sampling import seeded

SMALL = [source for source in transforms.SOURCES if source is not transforms.nest]
"""The nests take seconds each, so they are left to the fuzzer."""


@pytest.mark.parametrize(
    ("check", "device", "examples"),
    [
        (transforms.vmap_equals_a_loop, "reference", 16),
        (transforms.vmap_equals_a_loop, COMPILED, 1),
        (transforms.jvp_equals_differences_and_transposes_vjp, "reference", 12),
        (transforms.jvp_equals_differences_and_transposes_vjp, COMPILED, 1),
        (transforms.vmap_of_a_gradient, "reference", 3),
        (transforms.jvp_of_a_gradient, "reference", 2),
        (transforms.derivatives_of_vmap, "reference", 3),
        (transforms.checkpoint_keeps_gradients, "reference", 3),
    ],
)
def test_on_random_programs(check, device, examples):
    @seeded(examples)
    def holds(random):
        check(transforms.Trial(random, device, note, SMALL))

    holds()
