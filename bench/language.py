"""While loops and local arrays: the time of a Mandelbrot step, and a median filter."""

from functools import partial

import numpy as np
import scipy.ndimage

import jitnet as jn
import jitnet.lang as jl
from bench.support import harness

SIDE, WINDOW = 1024, 5
VIEWS = {
    "whole set": (-0.5, 0.0, 1.5),
    "outside": (0.8, 0.8, 0.4),
    "boundary": (-0.745, 0.11, 0.01),
}
"""The centre of each, and half its side."""
LANES = 32  # adjacent pixels that are counted as one vector


@jn.op
def mandelbrot(xs, ys, limit):
    """The steps after which each point's orbit has left the circle of radius two."""

    def process(i, j):
        def proceed(state):
            x, y, steps = state
            return (x * x + y * y <= 4) & (steps < limit[()])

        def step(state):
            x, y, steps = state
            return x * x - y * y + xs[j], 2 * x * y + ys[i], steps + 1

        return jl.while_loop(proceed, step, (0.0, 0.0, np.int32(0)))[2]

    return jl.compute((ys.shape[0], xs.shape[0]), process)


@jn.op
def median_filter(image):
    """The median of each pixel's window. Beyond the border, the nearest pixel is repeated."""
    height, width = image.shape

    def process(i, j):
        def neighbour(k):
            y, x = i + k // WINDOW - WINDOW // 2, j + k % WINDOW - WINDOW // 2
            return image[jl.clip(y, 0, height - 1), jl.clip(x, 0, width - 1)]

        return jl.sort(jl.compute((WINDOW**2,), neighbour))[0][WINDOW**2 // 2]

    return jl.compute(image.shape, process)


def orbits(xs: np.ndarray, ys: np.ndarray, limit: int) -> np.ndarray:
    """`mandelbrot` in numpy."""
    x, y = np.zeros((2, len(ys), len(xs)), np.float32)
    steps, running = np.zeros(x.shape, np.int32), np.ones(x.shape, bool)
    with np.errstate(all="ignore"):
        for _ in range(limit):
            running &= x * x + y * y <= 4
            x, y, steps = x * x - y * y + xs, 2 * x * y + ys[:, None], steps + running
    return steps


def time_mandelbrot(threads: int, rounds: int) -> None:
    columns = "view", "limit", "steps of a pixel", "of a vector", "ms", "ns for a vector's step"
    table = harness.Table(f"Mandelbrot, {harness.thread_count(threads)}", *columns)
    for name, (x, y, half) in VIEWS.items():
        xs, ys = (np.linspace(c - half, c + half, SIDE, dtype=np.float32) for c in (x, y))
        for limit in 100, 1000:
            call = partial(mandelbrot, *map(jn.tensor, (xs, ys, np.int32(limit))))
            steps = call().numpy()
            np.testing.assert_array_equal(steps[::32], orbits(xs, ys[::32], limit))
            needed = steps.reshape(-1, LANES).max(1)
            [seconds] = harness.race(call, rounds=rounds, block=0.1)
            each = 1e9 * seconds / needed.sum()
            table.row(name, limit, steps.mean(), needed.mean(), 1e3 * seconds, each)


def time_median(threads: int, rounds: int) -> None:
    title = f"A {WINDOW} x {WINDOW} median filter, {harness.thread_count(threads)}"
    table = harness.Table(title, "image", "jitnet ms", "scipy ms", "speed")
    noise = harness.normal(SIDE, SIDE)
    for image in noise, (128 + 30 * noise).clip(0, 255).astype(np.uint8):
        ours = partial(median_filter, jn.tensor(image))
        theirs = partial(scipy.ndimage.median_filter, image, WINDOW, mode="nearest")
        np.testing.assert_array_equal(ours().numpy(), theirs())
        own, peer = harness.race(ours, theirs, rounds=rounds, block=0.1)
        table.row(image.dtype.name, 1e3 * own, 1e3 * peer, peer / own)


def main() -> None:
    rounds = harness.parser(__doc__).parse_args().rounds
    for threads in harness.THREADS:
        jn.set_threads(threads)
        time_mandelbrot(threads, rounds)
        time_median(threads, rounds)
    harness.print_hardware("scipy")


if __name__ == "__main__":
    main()
