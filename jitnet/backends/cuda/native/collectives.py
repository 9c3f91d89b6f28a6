"""What threads do together: barriers, and reductions over a team."""

from __future__ import annotations

import functools
from collections.abc import Callable

from jitnet.backends.cuda.native import instructions
from jitnet.backends.cuda.native.instructions import from_words, words
from jitnet.backends.cuda.targets import WARP
from jitnet.backends.native import tiles
from jitnet.backends.native.arithmetic import cast
from jitnet.backends.native.tiles import Argument, Form
from jitnet.backends.native.vectors import Vector, bits


@tiles.intrinsic(lambda: None)
def barrier(_: None, context: Argument) -> None:
    """`barrier()`: waits for all threads of the block."""
    instructions.barrier(context.builder)


def _over_team(
    combine: Callable[[Vector, Vector], Vector],
    form: Form,
    value: Argument,
    size: Argument,
    spacing: Argument,
) -> list[Vector]:
    """`team_add(value, size, spacing)` and its like: every member gets the very same bits."""
    x = value.scalar if bits(form.dtype) >= 32 else cast(value.scalar, "i32")
    distances = [spacing.literal << n for n in range(size.literal.bit_length() - 1)]
    for distance in distances:
        if distance < WARP:
            other = from_words([instructions.exchange(w, distance) for w in words(x)], x.dtype)
            x = combine(x, other)
    if far := [distance for distance in distances if distance >= WARP]:
        x = functools.reduce(combine, _of_each_warp(x, far))
    return [cast(x, form.dtype)]


def _of_each_warp(x: Vector, distances: list[int]) -> list[Vector]:
    """`x` of all threads whose numbers differ from this one's only in the bits `distances`."""
    builder, pieces = x.builder, words(x)
    thread, memory = instructions.special(builder, "tid"), instructions.shared_memory(builder)

    def place(owner: Vector, piece: int) -> Vector:
        return memory + (owner * len(pieces) + piece) * 4

    for piece, word in enumerate(pieces):
        instructions.write(place(thread, piece), word)
    instructions.barrier(builder)
    first, steps = thread & ~sum(distances), range(0, sum(distances) + 1, distances[0])
    found = [instructions.read(place(first + step, 0), x.dtype, x.lanes) for step in steps]
    instructions.barrier(builder)
    return found


for _name, _combine in tiles.COMBINERS.items():
    tiles.add(f"team_{_name}", lambda x, *_: x.form, functools.partial(_over_team, _combine))
