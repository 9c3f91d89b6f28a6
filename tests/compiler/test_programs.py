"""Whole random programs, through every pass and backend, against numpy."""

import pytest
from devices import HAS_GPU, gpu, with_vectors_of
from hypothesis import note
from programs import Author, check, listing
from sampling import seeded


@pytest.mark.parametrize(
    ("device", "examples"),
    [("reference", 250), ("cpu", 30), ("avx512", 6), ("neon", 6), ("gpu", 60 if HAS_GPU else 6)],
)
def test_random_programs_equal_numpy_at_changing_shapes(device, examples):
    if device not in ("reference", "cpu"):
        device = gpu() if device == "gpu" else with_vectors_of(device)

    @seeded(examples)
    def agree(random):
        results = Author(random).program(random.randint(2, 8))
        note(listing(results))
        check(results, device)

    agree()
