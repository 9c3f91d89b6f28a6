"""How many examples a property test draws."""

from hypothesis import HealthCheck, settings


def examples(count):
    """The same `count` examples on every run, with no deadline, since each may compile."""
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
