"""Rounds the sizes of tiles and thread groups."""


def floor_power_of_two(count: int) -> int:
    """The greatest power of two that is at most `count`, and at least 1."""
    return 1 << max(count, 1).bit_length() - 1
