"""Trials of GEMMs whose schedules random programs seldom reach."""

import numpy as np
import program_steps as steps
import programs

import jitnet as jn

SIZES = (1, 2, 3, 4, 8, 12, 16, 17, 24, 36, 40, 64, 72)


def check_integers(random, device, report):
    """A product of narrow integers, which reach the ends of their types, is exact."""
    author = programs.Author(random, sizes=SIZES, dtypes=["int32"], largest=2**30)
    sizes = [author.size() for _ in range(author.pick(1, 2, 3))]
    x = author.fresh([*sizes, author.size(0.9)], 0)
    step, factors, settings = author.pick(*[author.product] * 2, author.window)(x, x.ndim - 1)
    others = ("int8", "uint8"), ("int16", "int8"), ("int8", "int8"), ("uint8", "uint8")
    types = author.pick(*[("uint8", "int8")] * 3, *others)
    steepness = 128, author.pick(32, 32, 64)  # weights of seven bits, or of eight
    for factor, dtype, slope in zip(factors, types, steepness, strict=False):
        author.add(steps.narrow, [factor], {"dtype": dtype, "step": slope})
    author.add(step, author.terms[-len(factors) :], settings)
    report(programs.listing(author.terms[-1:]))
    programs.check(author.terms[-1:], device)


def check_recurrence(random, device, report):
    """A loop whose counter picks its weights equals numpy."""
    author = programs.Author(random, sizes=SIZES, dtypes=["float32", "float64", "int32"])
    results = author.program(random.randint(1, 3), favoured=[author.recurrence] * 10)
    report(programs.listing(results))
    programs.check(results, device)


def check_filter(random, device, report):
    """A 3 x 3 filter of whole numbers, and both of its gradients, equal the oracle's."""
    pick, numbers = random.choice, np.random.default_rng(random.randrange(1000))
    groups, channels, filters = pick([1, 1, 2]), pick(SIZES[:9]), pick(SIZES[:9])
    settings = {"padding": (pick([0, 1, 1, 2]), pick([0, 1])), "groups": groups}
    convolve, is_fixed, crop = (
        pick([jn.conv, jn.conv, jn.conv_transpose]),
        pick([0, 1]),
        pick([0, 1]),
    )
    pair = (groups * filters, channels) if convolve is jn.conv else (groups * channels, filters)
    w = numbers.integers(-2, 3, (*pair, 3, 3)).astype("float32")
    w[w == 0] = 3  # among a few channels, a zero would turn Winograd off
    shapes = [
        (pick([1, 2, 3]), groups * channels, *random.choices(range(5, 13), k=2)) for _ in "ab"
    ]
    report(f"{convolve.__name__} of {shapes} by {w.shape}, {settings}, {is_fixed=}, {crop=}")

    def on(device):
        fixed = jn.tensor(w, device=device)

        def filtered(x, w):
            return convolve(x[:, :, crop:], fixed if is_fixed else w, **settings)

        def loss(operands):
            y = filtered(*operands)
            return (y * (y.detach() % 3)).sum()

        both = jn.jit(lambda x, w: [filtered(x, w), *jn.grad(loss)([x, w])])
        return lambda x: both(jn.tensor(x, device=device), jn.tensor(w, device=device))

    actual, expected = on(device), on("oracle")
    for x in (numbers.integers(-2, 3, shape).astype("float32") for shape in shapes):
        for found, wanted in zip(actual(x), expected(x), strict=True):
            np.testing.assert_array_equal(found.numpy(), wanted.numpy(), strict=True)
