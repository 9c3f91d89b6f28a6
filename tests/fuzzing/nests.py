"""Random ops with ragged ranges, masks and chosen operands, each in one of several spellings.

The answer is a dense numpy formula in float64, and the gradient is its central difference.
"""

import math
from typing import NamedTuple

import numpy as np

import jitnet as jn
import jitnet.lang as jl

from . import local_forms

LENGTHS = (2, 5, 16, 33, 40, 64, 70)
WIDTHS = (1, 3, 5, 8, 17)
TOLERANCES = {"float32": 1e-4, "float64": 1e-4, "float16": 1e-2}
SOFTMAXES = ("quotient", "weights", "logsumexp weights", "exp2", "online", "stages")


class Pairwise(NamedTuple):
    """`y[h, i, d]` combines `score(h, i, j)` and `v[h, j, d]` over a domain of `j`."""

    score: str
    domain: str
    as_bounds: bool
    combine: str
    window: tuple[int, int]
    value: str = "plain"

    @classmethod
    def draw(cls, random):
        domain = random.choice(["all", "causal", "window", "window", "length", "rows", "documents"])
        return cls(
            random.choice(["dot", "dot", "biased", "capped", "distance"]),
            random.choice([domain, domain, "blocks"]) if domain == "all" else domain,
            domain not in ("all", "documents") and random.random() < 0.6,
            random.choice([*SOFTMAXES, "sum", "sum", "logsumexp", "max", "composite"]),
            (random.choice([0, 2, 15, 19]), random.choice([0, 0, 1, 6])),
            random.choice(["plain", "plain", "dropout", "relative"]),
        )

    def operands(self, random, numbers):
        heads, length, width = random.choice([1, 2, 3]), *map(random.choice, (LENGTHS, WIDTHS))
        floats = [numbers.normal(size=(heads, length, width)) * 0.5 for _ in "qkv"]
        least = self.combine not in ("sum", "composite")  # the others need a key
        starts = numbers.integers(0, length, length)
        data = {
            "length": numbers.integers(least, length + 1, heads),
            "rows": np.stack([starts, np.minimum(starts + numbers.integers(least, 9), length)]),
            "documents": np.sort(numbers.integers(0, 4, length)),
            "blocks": np.eye(length // 4 + 1, dtype=bool) | (numbers.random(length // 4 + 1) < 0.2),
        }
        return [*floats, data.get(self.domain, starts)]

    def bounds(self, m, data, length, h, i):
        match self.domain:
            case "causal":
                return 0, i + 1
            case "window":
                before, after = self.window
                return m.maximum(i - before, 0), m.minimum(i + after + 1, length)
            case "length":
                return 0, data[h]
            case "rows":
                return data[0, i], data[1, i]
        return 0, length

    def sees(self, m, data, length, h, i, j):
        if self.domain == "documents":
            return data[i] == data[j]
        if self.domain == "blocks":
            return data[i // 4, j // 4]
        start, stop = self.bounds(m, data, length, h, i)
        return (j >= start) & (j < stop)

    def scored(self, m, total, i, j):
        """`total(f)` sums `f(q, k)` over the features."""
        if self.score == "distance":
            return -total(lambda a, b: (a - b) ** 2)
        dot = total(lambda a, b: a * b)
        if self.score == "biased":
            return dot * 0.5 - 0.125 * (i - j)
        return 2 * m.tanh(dot) if self.score == "capped" else dot

    def valued(self, m, v, i, j):
        """What query `i` takes from key `j`, given `v(position)`."""
        if self.value == "dropout":
            return m.where((i * 7 + j * 3) % 5 > 0, 1.25, 0.0) * v(j)
        return v(j) - v(i) if self.value == "relative" else v(j)

    def expected(self, q, k, v, data):
        h, i, j = np.ogrid[: len(q), : q.shape[1], : q.shape[1]]
        s = self.scored(np, lambda f: f(q[:, :, None], k[:, None]).sum(-1), i, j)
        sees = np.broadcast_to(self.sees(np, data, q.shape[1], h, i, j), s.shape)
        exps, at = np.exp(s) * sees, (i[..., None], j[..., None])
        values = self.valued(np, lambda n: v[:, n[0, ..., 0]], *at)

        def weighted(weights):
            return (weights[..., None] * values).sum(2)

        match self.combine:
            case "sum":
                return weighted(s * sees)
            case "logsumexp":
                return np.log(exps.sum(-1, keepdims=True)) * v
            case "max":
                return np.where(sees, s, -np.inf).max(-1, keepdims=True) * v
            case "composite":
                alpha = 0.5 / (1 + np.exp(-s)) * sees
                return weighted(alpha * np.cumprod(1 - alpha, -1) / (1 - alpha))
        return weighted(exps / exps.sum(-1, keepdims=True))

    def __call__(self, q, k, v, data):
        (heads, length, width), fill = q.shape, 0.0 if self.combine == "sum" else -jl.inf

        def bounds(h, i):
            return self.bounds(jl, data, length, h, i) if self.as_bounds else (0, length)

        def score(h, i, j):
            s = self.scored(
                jl, lambda f: jl.sum(f(q[h, i, e], k[h, j, e]) for e in jl.range(width)), i, j
            )
            is_plain = self.as_bounds or self.domain == "all"
            return s if is_plain else jl.where(self.sees(jl, data, length, h, i, j), s, fill)

        def value(h, i, j, d):
            return self.valued(jl, lambda n: v[h, n, d], i, j)

        if self.combine == "stages":
            over = lambda f, h, i: (f(j) for j in jl.range(*bounds(h, i)))  # noqa: E731
            s = jl.compute((heads, length, length), score)
            m = jl.compute(q.shape[:2], lambda h, i: jl.max(over(lambda j: s[h, i, j], h, i)))
            e = jl.compute(s.shape, lambda h, i, j: jl.exp(s[h, i, j] - m[h, i]))
            z = jl.compute(m.shape, lambda h, i: jl.sum(over(lambda j: e[h, i, j], h, i)))
            y = jl.compute(
                q.shape,
                lambda h, i, d: jl.sum(over(lambda j: e[h, i, j] * value(h, i, j, d), h, i)),
            )
            return jl.compute(q.shape, lambda h, i, d: y[h, i, d] / z[h, i])

        def process(h, i, d):
            terms = lambda j: score(h, i, j), lambda j: value(h, i, j, d)
            return self.combined(*terms, v[h, i, d], *bounds(h, i))

        return jl.compute(q.shape, process)

    def combined(self, s, v, own, start, stop):
        def total(term):
            return jl.sum(term(j) for j in jl.range(start, stop))

        def online(t, state):
            m, z, y = state
            new = jl.maximum(m, score := s(start + t))
            fade, p = jl.exp(m - new), jl.exp(score - new)
            return new, z * fade + p, y * fade + p * v(start + t)

        def composite(t, state):
            y, through = state
            alpha = 0.5 * jl.sigmoid(s(start + t))
            return y + through * alpha * v(start + t), through * (1 - alpha)

        m = jl.max(s(j) for j in jl.range(start, stop))
        z = total(lambda j: jl.exp(s(j) - m))
        match self.combine:
            case "sum":
                return total(lambda j: s(j) * v(j))
            case "logsumexp":
                return (m + jl.log(z)) * own
            case "max":
                return m * own
            case "composite":
                return jl.fold(stop - start, (0.0, 1.0), composite)[0]
            case "online":
                _, z, y = jl.fold(stop - start, (-1e30, 0.0, 0.0), online)
                return y / z
            case "weights":
                return total(lambda j: jl.exp(s(j) - m) / z * v(j))
            case "logsumexp weights":
                return total(lambda j: v(j) * jl.exp(s(j) - (m + jl.log(z))))
            case "exp2":
                weight = lambda j: jl.exp2((s(j) - m) * float(np.log2(np.e)))  # noqa: E731
                return total(lambda j: weight(j) * v(j)) * (1 / total(weight))
        return total(lambda j: jl.exp(s(j) - m) * v(j)) / z


class Chosen(NamedTuple):
    """A matrix multiplication whose weights each row chooses."""

    is_transposed: bool
    may_miss: bool
    has_epilogue: bool
    sums_choices: bool = False

    @classmethod
    def draw(cls, random):
        return cls(*(random.random() < 0.5 for _ in range(4)))

    def operands(self, random, numbers):
        batch, groups = random.choice([1, 3]), random.choice([2, 3, 5])
        rows, inner, columns = (random.choice(x) for x in (LENGTHS, WIDTHS, WIDTHS))
        w = numbers.normal(size=(groups, *[inner, columns][:: -1 if self.is_transposed else 1]))
        keys = numbers.integers(
            -self.may_miss, random.choice([1, groups + self.may_miss]), (batch, rows)
        )
        return [numbers.normal(size=(batch, rows, inner)), w, keys]

    def expected(self, x, w, keys):
        w = np.concatenate([w.swapaxes(1, 2) if self.is_transposed else w] * 2)
        w[len(w) // 2 :] = 0
        y = np.einsum("btk,btkn->btn", x, w[keys])
        y = np.broadcast_to(y.sum(0), y.shape) if self.sums_choices else y
        return np.tanh(y) + x[..., :1] if self.has_epilogue else y

    def __call__(self, x, w, keys):
        def weight(key, *at):
            at = key, *at[:: -1 if self.is_transposed else 1]
            return jl.load(w, at) if self.may_miss else w[at]

        def process(b, t, n):
            choices = jl.range(len(x)) if self.sums_choices else jl.range(b, b + 1)
            y = jl.sum(
                x[c, t, k] * weight(keys[c, t], k, n) for c in choices for k in jl.range(x.shape[2])
            )
            return jl.tanh(y) + x[b, t, 0] if self.has_epilogue else y

        return jl.compute((*keys.shape, w.shape[1 if self.is_transposed else 2]), process)


class Stencil(NamedTuple):
    """A weighted sum over neighbours, whose indices are bent at the border or come from data."""

    border: str
    radius: int
    is_unrolled: bool

    @classmethod
    def draw(cls, random):
        border = random.choice(["clamp", "wrap", "reflect", "pairs", "halves", "gather"])
        return cls(border, random.choice([1, 2, 4]), random.random() < 0.3)

    def operands(self, random, numbers):
        shape = random.choice([1, 3, 4, 9]), random.choice([6, 32, 48, 70, 128])
        x, w = numbers.normal(size=shape), numbers.normal(size=2 * self.radius + 1)
        return [x, w, numbers.integers(0, shape[1], shape[1])]

    def neighbour(self, m, i, step, length, data):
        match self.border:
            case "clamp":
                return m.clip(i + step, 0, length - 1)
            case "reflect":
                return m.where(i + step < length, abs(i + step), 2 * length - 2 - i - step)
            case "pairs":
                return i ^ 1
            case "halves":
                return i // 2
            case "gather":
                return data[(i + step) % length]
        return (i + step) % length

    def expected(self, x, w, data):
        i, steps = np.arange(x.shape[1]), range(-self.radius, self.radius + 1)
        near = np.stack([x[:, self.neighbour(np, i, step, len(i), data)] for step in steps], -1)
        return (near * w * np.exp(-((near - x[..., None]) ** 2).sum(0) / 8)).sum(-1)

    def __call__(self, x, w, data):
        def term(c, i, step):
            j = self.neighbour(jl, i, step, x.shape[1], data)
            distance = jl.sum((x[e, j] - x[e, i]) ** 2 for e in jl.range(x.shape[0]))
            return x[c, j] * w[step + self.radius] * jl.exp(-distance / 8)

        total, steps = (sum, range) if self.is_unrolled else (jl.sum, jl.range)
        return jl.compute(
            x.shape,
            lambda c, i: total(term(c, i, step) for step in steps(-self.radius, self.radius + 1)),
        )


class Einsum(NamedTuple):
    """One sum of the product of several operands, each over some of the axes `abcde`."""

    operands_axes: tuple[str, ...]
    kept: str

    @classmethod
    def draw(cls, random):
        own = tuple(
            "".join(random.sample("abcde", random.randint(1, 3)))
            for _ in range(random.randint(2, 4))
        )
        used = sorted({*"".join(own)})
        return cls(own, "".join(random.sample(used, random.randrange(min(len(used), 4)))))

    def operands(self, random, numbers):
        sizes = {axis: random.choice([1, 3, 9, 12, 17]) for axis in "abcde"}
        return [numbers.normal(size=[*map(sizes.get, own)]) * 0.5 for own in self.operands_axes]

    def expected(self, *operands):
        return np.einsum(f"{','.join(self.operands_axes)}->{self.kept}", *operands, optimize=True)

    def __call__(self, *operands):
        pairs = [*zip(operands, self.operands_axes, strict=True)]
        sizes = {axis: x.shape[n] for x, own in pairs for n, axis in enumerate(own)}

        def total(at):
            if (axis := next((axis for axis in sizes if axis not in at), None)) is None:
                return math.prod(x[tuple(map(at.get, own))] for x, own in pairs)
            return jl.sum(total(at | {axis: i}) for i in jl.range(sizes[axis]))

        shape = tuple(map(sizes.get, self.kept))
        return jl.compute(shape, lambda *i: total(dict(zip(self.kept, i, strict=True))))


class Relative(NamedTuple):
    """Dot products with keys plus the rows of a table, which positions or data choose."""

    row: str
    has_keys: bool

    @classmethod
    def draw(cls, random):
        return cls(random.choice(["clipped", "distance", "data"]), random.random() < 0.5)

    def operands(self, random, numbers):
        heads, length, width = random.choice([1, 3]), *map(random.choice, (LENGTHS, WIDTHS))
        rows = 2 * length - 1 if self.row == "distance" else 5
        q, k = numbers.normal(size=(2, heads, length, width))
        return [q, k, numbers.normal(size=(rows, width)), numbers.integers(-1, 6, (length, length))]

    def chosen(self, m, data, i, j):
        if self.row == "data":
            return data[i, j]
        return m.clip(j - i, -2, 2) + 2 if self.row == "clipped" else i - j + len(data) - 1

    def expected(self, q, k, table, data):
        rows = np.pad(table, ((0, 1), (0, 0)))[self.chosen(np, data, *np.indices(data.shape))]
        return (q[:, :, None] * (rows + self.has_keys * k[:, None])).sum(-1)

    def __call__(self, q, k, table, data):
        def key(h, i, j, e):
            row = jl.load(table, (self.chosen(jl, data, i, j), e))
            return k[h, j, e] + row if self.has_keys else row

        return jl.compute(
            (len(q), *data.shape),
            lambda h, i, j: jl.sum(q[h, i, e] * key(h, i, j, e) for e in jl.range(q.shape[2])),
        )


class Taps(NamedTuple):
    """A convolution whose taps are a Python loop, inside or outside its sum over channels."""

    taps: tuple[int, ...]
    is_inside: bool

    @classmethod
    def draw(cls, random):
        taps = random.choice([(0, 1, 2), (-1, 0, 1), (-2, 0, 2), (2, 1), (0, 1, 4, 5), (0, 1, 3)])
        return cls(taps, random.random() < 0.5)

    def operands(self, random, numbers):
        channels, filters = random.choice(WIDTHS), random.choice(WIDTHS)
        x = numbers.normal(size=(channels, random.choice(LENGTHS)))
        return [x, numbers.normal(size=(filters, channels, len(self.taps)))]

    def expected(self, x, w):
        padded, length = np.pad(x, ((0, 0), (5, 5))), x.shape[1]
        return sum(w[..., n] @ padded[:, 5 + a :][:, :length] for n, a in enumerate(self.taps))

    def __call__(self, x, w):
        def process(f, i):
            def term(c, n):
                return jl.load(x, (c, i + self.taps[n])) * w[f, c, n]

            taps, channels = range(len(self.taps)), len(x)
            if self.is_inside:
                return jl.sum(sum(term(c, n) for n in taps) for c in jl.range(channels))
            return sum(jl.sum(term(c, n) for c in jl.range(channels)) for n in taps)

        return jl.compute((len(w), x.shape[1]), process)


class Pieces(NamedTuple):
    """A Python loop over slices, which may overlap, and the concatenation of its results."""

    count: int
    width: int
    axis: int
    is_recurrent: bool

    @classmethod
    def draw(cls, random):
        return cls(
            random.randint(5, 14), random.randint(1, 3), random.randrange(2), random.random() < 0.5
        )

    def operands(self, random, numbers):
        shape = [random.choice(WIDTHS)] * 2
        shape[self.axis] = 2 * self.count + 2
        return [numbers.normal(size=shape)]

    def expected(self, x, m=np):
        state, pieces = 0.0, []
        for n in range(self.count):
            piece = x[(slice(None),) * self.axis + (slice(2 * n, 2 * n + self.width),)]
            state = m.tanh(piece * (1 + n / 8) + (state if self.is_recurrent else 0.0))
            pieces.append(state)
        return m.concatenate(pieces, self.axis)

    def __call__(self, x):
        return self.expected(x, jn)


class Recurrent(NamedTuple):
    """A scan with a matrix of states, and a reduction that reads them."""

    is_nonlinear: bool
    has_two_states: bool
    sums_over_time: bool

    @classmethod
    def draw(cls, random):
        return cls(*(random.random() < 0.4 for _ in range(3)))

    def operands(self, random, numbers):
        shape = random.choice([1, 2]), random.choice(LENGTHS), random.choice([3, 8, 17])
        return [numbers.normal(size=shape) * 0.5 for _ in range(3)]

    def step(self, m, state, gate, key, value):
        state, total = state if self.has_two_states else (state, 0.0)
        state = state / (1 + m.exp(gate)) + key * value + 0.125 * m.tanh(total)
        state = m.tanh(state) if self.is_nonlinear else state
        return (state, 0.5 * total + state) if self.has_two_states else state

    def expected(self, q, k, v):
        state, states = (0.0, 0.0) if self.has_two_states else 0.0, []
        for t in range(q.shape[1]):
            state = self.step(np, state, q[:, t, :, None], k[:, t, :, None], v[:, t, None])
            states.append(state[0] if self.has_two_states else state)
        terms = q[..., None] * np.stack(states, 1)
        return terms.sum(1 if self.sums_over_time else 2)

    def __call__(self, q, k, v):
        heads, length, width = q.shape
        states = jl.scan(
            (*q.shape, width),
            1,
            (0.0, 0.0) if self.has_two_states else 0.0,
            lambda state, h, t, a, b: self.step(jl, state, q[h, t, a], k[h, t, a], v[h, t, b]),
        )
        s = states[0] if self.has_two_states else states
        if self.sums_over_time:
            return jl.compute(
                (heads, width, width),
                lambda h, a, b: jl.sum(q[h, t, a] * s[h, t, a, b] for t in jl.range(length)),
            )
        return jl.compute(
            q.shape, lambda h, t, b: jl.sum(q[h, t, a] * s[h, t, a, b] for a in jl.range(width))
        )


FORMS = (
    *[Pairwise] * 5,
    Chosen,
    Stencil,
    Einsum,
    Relative,
    Taps,
    Pieces,
    Recurrent,
    *local_forms.FORMS,
)


def gradient_of(op, arrays):
    """The function that gives the gradients of `op` by its float operands, for a cotangent."""
    floats = tuple(n for n, x in enumerate(arrays, 1) if x.dtype.kind == "f")
    return jn.grad(lambda dy, *operands: (op(*operands) * dy).sum(), floats)


def typed(arrays, floats="float32", integers="int64"):
    return [x.astype({"f": floats, "i": integers}.get(x.dtype.kind, bool)) for x in arrays]


def check_nest(random, device, report):
    """A random op is right at exact and at symbolic sizes."""
    form = random.choice(FORMS).draw(random)
    numbers = np.random.default_rng(random.randrange(2**32))
    op, is_eager = jn.jit(lambda *operands: form(*operands)), random.random() < 0.5
    dtypes = random.choice([*["float32"] * 4, *TOLERANCES]), random.choice(["int32", "int64"])
    for _ in range(random.choice([1, 1, 2])):
        arrays = typed(form.operands(random, numbers), *dtypes)
        report(f"{form} on {[x.shape for x in arrays]} of {dtypes}, {is_eager=}")
        check_form(form, op, arrays, numbers, device, is_eager)


def check_form(form, op, arrays, numbers, device, is_eager=False):
    """`op` equals the dense formula of `form`, and so does its slope in a random direction."""
    wide = [x.astype(float) if x.dtype.kind == "f" else x for x in arrays]
    tensors, expected = [jn.tensor(x, device=device) for x in arrays], form.expected(*wide)
    scale, tolerance = np.abs(expected).max(initial=1), TOLERANCES[arrays[0].dtype.name]
    np.testing.assert_allclose(op(*tensors).numpy(), expected, 0, tolerance * scale)
    dy = jn.tensor(numbers.normal(size=expected.shape), arrays[0].dtype, device)
    if is_eager:
        variables = [jn.Variable(x) for x in tensors if x.dtype.kind == "f"]
        op(*variables, *tensors[len(variables) :]).backward(dy)
        gradients = [jn.zeros_like(x) if x.grad is None else x.grad for x in variables]
    else:
        gradients = jn.jit(gradient_of(op, arrays))(dy, *tensors)
    for n, gradient in enumerate(x.numpy().astype(float) for x in gradients):
        step = numbers.normal(size=gradient.shape)
        allowed = tolerance * (np.linalg.norm(gradient) + scale)
        for h in 1e-7, 1e-9:  # the first may step over a kink, as where two sorted elements meet
            up, down = (
                form.expected(*wide[:n], wide[n] + x * step, *wide[n + 1 :]) for x in (h, -h)
            )
            slope = ((up - down) * dy.numpy()).sum() / (2 * h)
            if abs((gradient * step).sum() - slope) <= allowed:
                break
        np.testing.assert_allclose((gradient * step).sum(), slope, 0, allowed, err_msg=f"of {n}")
