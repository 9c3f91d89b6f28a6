"""Forms for `nests`: while loops, local arrays, tuple results and reversed scans."""

from typing import NamedTuple

import numpy as np

import jitnet.lang as jl

ROWS, LENGTHS = (1, 3, 17, 33, 70), (1, 2, 5, 9, 16, 40)


class March(NamedTuple):
    """Each row goes through its elements until it meets a large one, at its own stride."""

    is_nested: bool
    width: int
    is_summed: bool
    is_padded: bool

    @classmethod
    def draw(cls, random):
        is_nested, *others = (random.random() < 0.35 for _ in range(3))
        return cls(is_nested, random.choice([0, 0, 0, 3, 6, 6 if is_nested else 35]), *others)

    def operands(self, random, numbers):
        shape = random.choice(ROWS), random.choice(LENGTHS)
        return [*(numbers.normal(size=shape) * 0.5 for _ in "xw"), numbers.integers(1, 4, shape[0])]

    def step(self, m, loop, state, x, w, stride):
        def repeated(pair):
            return pair[0] + 1, m.sin(pair[1]) + w

        new = m.tanh(state * x) + w
        return loop(lambda pair: pair[0] < stride, repeated, (0, new))[1] if self.is_nested else new

    def expected(self, x, w, strides):
        def loop(proceed, step, state):
            while proceed(state):
                state = step(state)
            return state

        found = []
        for row, weights, stride in zip(x, w, strides, strict=True):
            j, state = 0, np.linspace(1, 2, self.width, endpoint=False) if self.width else 1.0
            while j < len(row) and row[j] < 0.7:
                j, state = j + stride, self.step(np, loop, state, row[j], weights[j], stride)
            found.append(np.mean(state) + j / 8)
        found = np.array([0, *found, 0] if self.is_padded else found)
        return found.mean(keepdims=True) if self.is_summed else found

    def __call__(self, x, w, strides):
        rows, length = x.shape

        def process(i):
            def step(pair):
                j, state = pair
                return j + strides[i], self.step(
                    jl, jl.while_loop, state, x[i, j], w[i, j], strides[i]
                )

            first = jl.compute(self.width, lambda k: 1 + k / self.width) if self.width else 1.0
            j, state = jl.while_loop(
                lambda s: (s[0] < length) & (x[i, s[0]] < 0.7), step, (0, first)
            )
            return (jl.sum(state) / self.width if self.width else state) + j / 8

        if self.is_summed:
            count = rows + 2 * self.is_padded
            return jl.compute(1, lambda _: jl.sum(process(i) for i in jl.range(rows)) / count)
        y = jl.compute(rows, process)
        return jl.compute(rows + 2, lambda i: jl.load(y, (i - 1,))) if self.is_padded else y


class Ranked(NamedTuple):
    """Order statistics of a window, weighted by where they came from."""

    size: int
    descending: bool
    is_sliced: bool

    @classmethod
    def draw(cls, random):
        return cls(random.choice([1, 2, 3, 5, 9, 12, 66]), *(random.random() < 0.5 for _ in "ab"))

    def operands(self, random, numbers):
        shape = random.choice(ROWS[:3]), self.size + random.choice(LENGTHS)
        return [numbers.normal(size=shape), numbers.normal(size=self.size)]

    def expected(self, x, w):
        windows = np.lib.stride_tricks.sliding_window_view(x, self.size, 1)
        windows = windows + np.arange(self.size) * 0.01371  # float16 would otherwise tie
        order = np.argsort(-windows if self.descending else windows, -1)
        ranked = np.take_along_axis(windows, order, -1)
        return ranked[..., self.size // 2] * w[order[..., 0]] + ranked @ w / self.size

    def __call__(self, x, w):
        size, wide = self.size, "float32" if jl.is_half(x.dtype) else x.dtype

        def process(r, i):
            own = x[r, i : i + size] if self.is_sliced else jl.compute(size, lambda k: x[r, i + k])
            window = jl.compute(size, lambda k: jl.cast(own[k], wide) + k * 0.01371)
            ranked, order = jl.sort(window, descending=self.descending)
            return ranked[size // 2] * w[order[0]], jl.sum(ranked * w) / size

        first, second = jl.compute((x.shape[0], x.shape[1] - size + 1), process)
        return jl.cast(first + second, x.dtype)


class Carried(NamedTuple):
    """A recurrent layer, as a fold with a vector of state, over returns from a reversed scan."""

    width: int
    is_ragged: bool

    @classmethod
    def draw(cls, random):
        return cls(random.choice([1, 2, 4, 7, 33]), random.random() < 0.5)

    def operands(self, random, numbers):
        rows, length, width = random.choice(ROWS), random.choice(LENGTHS[:4]), self.width
        x, w = numbers.normal(size=(rows, length, width)), numbers.normal(size=(width, width))
        return [x * 0.5, w / (2 * width), numbers.integers(0, length + 1, rows)]

    def expected(self, x, w, lengths):
        returns, h = np.zeros_like(x), np.zeros((len(x), self.width))
        for t in reversed(range(x.shape[1])):
            returns[:, t] = x[:, t] + 0.5 * returns[:, (t + 1) % x.shape[1]] * (t + 1 < x.shape[1])
        for t in range(x.shape[1]):
            runs = (t < lengths) | (not self.is_ragged)
            h = np.where(runs[:, None], np.tanh(h @ w.T + returns[:, t]), h)
        return h

    def __call__(self, x, w, lengths):
        returns = jl.scan(x.shape, 1, 0.0, lambda later, *i: x[i] + 0.5 * later, reverse=True)

        def process(b, j):
            def step(t, h):
                mixed = jl.compute(self.width, lambda m: jl.sum(w[m, : self.width] * h))
                return jl.tanh(mixed + returns[b, t, : self.width])

            count = lengths[b] if self.is_ragged else x.shape[1]
            return jl.fold(count, jl.zeros(self.width, x.dtype), step)[j]

        return jl.compute((x.shape[0], self.width), process)


FORMS = March, Ranked, Carried
