"""An index is computed in 64 bits, whatever the types of the integers in it."""

import numpy as np
import pytest
from devices import on_each_device, runner
from properties import assert_equal

import jitnet as jn
import jitnet.lang as jl

TABLE = np.arange(1 << 16)
A, B = np.array([100, 127, 0, 90]), np.array([120, 127, 1, 7])

INDICES = {  # each in the language and, where that differs, in numpy
    "channel": (lambda i, n, a, b: i * 256 + a,),
    "unrolled channel": (lambda i, n, a, b: 2 * 256 + a,),
    "two bytes": (lambda i, n, a, b: a * 256 + b,),
    "small factor": (lambda i, n, a, b: a * 16 + b,),
    "size": (lambda i, n, a, b: a * (100 * n) + b,),
    "middle": (lambda i, n, a, b: (a + a + b) // 3,),
    "difference": (lambda i, n, a, b: abs(b - a),),
    "shift": (lambda i, n, a, b: (a << 8) | b,),
    "remainder": (lambda i, n, a, b: (a * b * a * b * a) % 1001,),
    "clamp": (lambda i, n, a, b: jl.minimum(a * b, 999), lambda i, n, a, b: (a * b).clip(0, 999)),
    "choice": (
        lambda i, n, a, b: jl.where((a * 3 > 100) & (b > 0), a, 300),
        lambda i, n, a, b: np.where(a * 3 > 100, a, 300),
    ),
    "sum": (lambda i, n, a, b: jl.sum(a * b for _ in jl.range(2)), lambda i, n, a, b: 2 * a * b),
    "max": (
        lambda i, n, a, b: jl.max(a * 3 + k for k in jl.range(2)),
        lambda i, n, a, b: a * 3 + 1,
    ),
    "fold": (lambda i, n, a, b: jl.fold(3, i, lambda k, p: p + a), lambda i, n, a, b: i + 3 * a),
}


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16", "int32", "uint32"])
@pytest.mark.parametrize("name", INDICES)
def test_reads(name, dtype):
    formula, expected = INDICES[name][0], INDICES[name][-1]

    def look_up(a, b, table):
        return jl.compute(a.shape, lambda i: table[formula(i, a.shape[0], a[i], b[i])])

    run = runner(look_up, "reference")
    for n in 4, 3, 1:
        a, b = A[:n], B[:n]
        assert_equal(run(a.astype(dtype), b.astype(dtype), TABLE), expected(np.arange(n), n, a, b))


@on_each_device
def test_scatters_masks_and_ranges(device):
    def uses(image, table):
        def position(c):
            return c * 256 + image[c]

        def element(c):
            guarded = jl.where(position(c) < 600, table[position(c)], -1)
            return (
                guarded + jl.load(table, position(c)) + jl.sum(1 for _ in jl.range(image[c] + 100))
            )

        counts = jl.scatter(jl.compute(1024, lambda _: 0), 4, lambda c: (position(c), 1))
        return counts, jl.compute(4, element)

    counts, values = runner(uses, device)(np.full(4, 200, "uint8"), TABLE[:600])
    assert np.flatnonzero(counts).tolist() == [200, 456, 712, 968]
    assert values.tolist() == [700, 1212, 299, 299]


def test_an_int32_index_that_would_wrap_into_range_is_refused():
    run = runner(lambda x, table: jl.compute(1, lambda i: table[x[i] * x[i]]), "reference")
    with pytest.raises(jn.BoundsError):
        run(np.array([1 << 16], "int32"), TABLE)


def test_values_and_casts_still_wrap():
    def wrapped(a, table):
        return (
            jl.compute(4, lambda i: (a[i] * 3) // 2),
            jl.compute(4, lambda i: a[i] + i * 100),
            jl.compute(4, lambda i: table[jl.cast(a[i] * 3, "uint8")]),
        )

    halved, moved, found = runner(wrapped, "reference")(a := A.astype("uint8"), TABLE)
    assert_equal(halved, (a * 3) // 2)
    assert_equal(moved, (A + np.arange(4) * 100).astype("uint8"))
    assert_equal(found, A * 3 % 256)


def test_a_symbolic_size_that_does_not_fit_is_refused_as_an_integer_is():
    run = runner(lambda x: x + x.shape[0], "reference")
    for n in 2, 3, 255:
        assert_equal(run(np.zeros(n, "uint8")), np.full(n, n, "uint8"))
    with pytest.raises(jn.DTypeError, match="256 does not fit in uint8"):
        run(np.zeros(256, "uint8"))
