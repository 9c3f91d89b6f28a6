"""How many examples a property test draws."""

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st


def examples(count):
    """The same `count` examples on every run, with no deadline, since each may compile."""
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.too_slow],
    )


def seeded(count):
    """Runs a function of a `random.Random` on the same `count` seeds, with no shrinking."""
    fixed = settings(examples(count), phases=[Phase.generate])
    return lambda test: fixed(given(st.randoms(use_true_random=True))(test))
