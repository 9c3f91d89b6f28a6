"""Random programs of index functions, with numpy's answer for each of several calls."""

from dataclasses import dataclass, field

import numpy as np
import program_steps as steps

import jitnet as jn
import jitnet.lang as jl

SIZES = (1, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 24, 33, 64, 70, 130)
DTYPES = ("float32", "float32", "float32", "float64", "int32", "int64", "float16")
LARGEST = 2048  # float16 holds every whole number up to here
MOST_ELEMENTS = 60_000


@dataclass(eq=False)
class Term:
    """One value of a program: an operand, a constant, or a step applied to earlier terms."""

    arrays: list
    """Its elements in each call."""
    step: object = "operand"
    sources: tuple = ()
    settings: dict = field(default_factory=dict)

    @property
    def sizes(self):
        """For each axis, its length in each call."""
        return list(zip(*(array.shape for array in self.arrays), strict=True))

    @property
    def ndim(self):
        return self.arrays[0].ndim


def ancestry(results):
    """The terms that `results` need, each after its sources."""
    found = {}
    for term in results:
        found |= dict.fromkeys([*ancestry(term.sources), term])
    return list(found)


def listing(results):
    """The program as text."""
    names = {term: f"v{number}" for number, term in enumerate(ancestry(results))}
    lines = []
    for term, name in names.items():
        arguments = [
            *map(names.get, term.sources),
            *(f"{k}={v!r}" for k, v in term.settings.items()),
        ]
        step, shapes = getattr(term.step, "__name__", term.step), [a.shape for a in term.arrays]
        lines.append(f"{name} = {step}({', '.join(arguments)})  # {shapes}")
    return "\n".join([*lines, f"return {', '.join(map(names.get, results))}"])


def check(results, device, precision=32):
    """Makes one op of the program, and compares each call of it with numpy."""
    terms = ancestry(results)
    operands = [term for term in terms if term.step == "operand"]

    def program(*given):
        values = dict(zip(operands, given, strict=True))
        for term in terms:
            if term.step == "constant":
                values[term] = jl.constant(term.arrays[0], **term.settings)
            elif term.step != "operand":
                values[term] = term.step(*map(values.get, term.sources), **term.settings)
        return [values[term] for term in results]

    op = jn.op(program) if precision == 32 else jn.jit(jn.op(program), precision)
    for call in range(len(results[0].arrays)):
        given = [jn.tensor(term.arrays[call], **term.settings, device=device) for term in operands]
        for actual, term in zip(op(*given), results, strict=True):
            np.testing.assert_array_equal(
                actual.numpy().astype(float), term.arrays[call], f"in call {call}", strict=True
            )


class Author:
    """Writes a program with the choices of `random`, a `random.Random`."""

    def __init__(self, random, calls=3, sizes=SIZES, dtypes=DTYPES, largest=LARGEST):
        self.random, self.calls, self.terms = random, calls, []
        self.sizes, self.dtypes, self.largest = sizes, dtypes, largest
        self.numbers = np.random.default_rng(random.randrange(1000))
        self.dtype = self.pick(*self.dtypes)

    def program(self, length, favoured=()):
        """The results of a program of `length` steps, more often of the `favoured` kinds."""
        self.terms.append(self.fresh([self.size() for _ in range(self.pick(1, 2, 2, 3, 3, 4))], 0))
        kinds = [self.view] * 4 + [self.pointwise] * 3 + [self.reduction, self.product] * 2
        kinds += favoured
        while len(self.terms) <= length:
            x = self.pick(*self.terms, *[self.terms[-1]] * 2 * len(self.terms))
            if x.ndim:
                kind = self.pick(*kinds, self.join, self.window, self.window, self.ordered)
                self.add(*kind(x, self.random.randrange(x.ndim)))
            else:
                self.add(steps.broadcast, [x], {"axis": 0, "size": self.pick(*self.sizes)})
        return [self.terms[-1], *self.random.choices(self.terms, k=self.pick(0, 0, 1, 2))]

    def add(self, step, sources, settings):
        """Adds a step, unless numpy refuses it or its elements would be too many or too large."""
        try:
            calls = zip(*(term.arrays for term in sources), strict=True)
            arrays = [np.array(steps.IN_NUMPY[step](*xs, **settings), float) for xs in calls]
        except (ValueError, IndexError):
            return
        if all(
            a.ndim <= 5 and a.size <= MOST_ELEMENTS and np.all(abs(a) <= self.largest)
            for a in arrays
        ):
            self.terms.append(Term(arrays, step, tuple(sources), settings))

    def pick(self, *options):
        return self.random.choice(options)

    def size(self, fixed=0.5):
        """A length for each call."""
        if self.terms and self.terms[0].ndim and self.random.random() < 0.2:
            return self.pick(*self.terms[0].sizes)
        if self.random.random() < fixed:
            return (self.pick(*self.sizes),) * self.calls
        return tuple(self.pick(*self.sizes, *self.sizes, 0) for _ in range(self.calls))

    def fresh(self, sizes, constant=0.5):
        """A new operand or constant. Its longest axis is shortened until it is small enough."""
        shapes = [tuple(size[call] for size in sizes) for call in range(self.calls)]
        if max(map(np.prod, shapes)) > MOST_ELEMENTS:
            longest = max(map(max, sizes))
            return self.fresh([[min(n, longest // 2) for n in size] for size in sizes], constant)
        arrays = [np.array(self.numbers.integers(-2, 3, shape), float) for shape in shapes]
        if len(set(shapes)) == 1 and self.random.random() < constant:
            return Term(arrays[:1] * self.calls, "constant", settings={"dtype": self.dtype})
        return Term(arrays, settings={"dtype": self.dtype})

    def earlier(self, suits, sizes):
        """Most often an earlier term that `suits`, and otherwise a new one of `sizes`."""
        found = [term for term in self.terms if suits(term)]
        return self.pick(*found) if found and self.random.random() < 0.7 else self.fresh(sizes)

    def view(self, x, axis):
        pick, count = self.pick, [array.size for array in x.arrays]
        like = pick(*(term for term in self.terms if [a.size for a in term.arrays] == count))
        margins = {"before": pick(0, 1, 3), "after": pick(0, 1, 2), "other": pick(0, 0, -1)}
        return pick(
            *[(steps.transpose, [x], {"axes": self.random.sample(range(x.ndim), x.ndim)})] * 2,
            (steps.merge, [x], {"axis": max(axis - 1, 0)}),
            (steps.reshape_like, [x, like], {}),
            (steps.split, [x], {"axis": axis, "size": pick(2, 3, 4), "inner": pick(True, False)}),
            (steps.stride, [x], {"axis": axis, "start": pick(0, 1, 2), "step": pick(1, 2, 3)}),
            (steps.diagonal, [x], {"axis": axis}),
            (steps.flip, [x], {"axis": axis}),
            (steps.roll, [x], {"shift": pick(1, -2), "axis": axis}),
            (steps.repeat, [x], {"repeats": pick(2, 3), "axis": axis}),
            (steps.broadcast, [x], {"axis": pick(axis, x.ndim), "size": pick(1, 2, 9)}),
            (steps.pad, [x], dict(axis=axis, **margins)),
            (steps.take, [x, self.fresh([self.size()])], {"axis": axis}),
        )

    def pointwise(self, x, axis):
        def broadcasts(term):
            pairs = zip(term.sizes[::-1], x.sizes[::-1], strict=False)
            return all(a == b or {*a} == {1} or {*b} == {1} for a, b in pairs)

        sizes = [self.pick(size, (1,) * self.calls) for size in x.sizes[self.pick(0, axis) :]]
        unary, binary = list(steps.FORMULAS)[:5], list(steps.FORMULAS)[5:]
        other = self.earlier(broadcasts, sizes)
        return self.pick(
            *[(steps.elementwise, [x], {"formula": self.pick(*unary)})] * 3,
            *[(steps.elementwise, [x, other], {"formula": self.pick(*binary)})] * 5,
            (steps.cast, [x], {"dtype": self.pick(*self.dtypes)}),
            (steps.triangle, [x], {"axis": axis}),
        )

    def join(self, x, axis):
        def fits(term):
            return term.ndim == x.ndim and steps.put(term.sizes, axis) == steps.put(x.sizes, axis)

        sizes = [steps.put(x.sizes, axis, self.size()) for _ in range(self.pick(1, 1, 2, 4))]
        parts = [x, *(self.earlier(fits, own) for own in sizes)]
        return steps.concat, self.random.sample(parts, len(parts)), {"axis": axis}

    def reduction(self, x, axis):
        how = self.pick("sum", "sum", "max", "min", "argmax", "centre", "weigh")
        if how == "centre":
            return steps.centre, [x], {"axis": axis}
        axes = self.random.sample(range(x.ndim), self.random.randint(1, x.ndim))
        axes = (axis,) if how == "argmax" else self.pick((axis,), (x.ndim - 1,), tuple(axes))
        if how == "weigh":
            return steps.weigh, [x], {"axes": axes}
        return steps.reduce, [x], {"how": how, "axes": axes, "keep": self.pick(True, False)}

    def product(self, x, axis):
        names = dict(zip("abcde", x.sizes, strict=False))
        left, summed = "".join(names), {"abcde"[axis], self.pick(*"abcde") if x.ndim > 2 else ""}
        right = [name for name in left if name in summed or self.random.random() < 0.2]
        names |= {name: self.size(0.7) for name in "xy"[: self.pick(0, 1, 1, 1, 2)]}
        right += [name for name in names if name not in left]
        self.random.shuffle(right)
        result = [name for name in names if name not in summed]
        result = self.pick(result, self.random.sample(result, len(result)))
        sizes = [names[name] for name in right]
        other = self.earlier(lambda term: term.sizes == sizes, sizes)
        return steps.contract, [x, other], {"spec": f"{left},{''.join(right)}->{''.join(result)}"}

    def window(self, x, axis):
        moves = {"step": self.pick(1, 1, 2), "margin": self.pick(0, 1, 1, 2)}
        taps = [(self.pick(1, 2, 3, 3),) * self.calls for _ in range(2)]
        if x.ndim > 1 and self.random.random() < 0.2:
            w = self.fresh([x.sizes[-2], self.size(0.9), taps[0]], 0.7)
            return steps.convolve_transposed, [x, w], {"step": self.pick(1, 2)}
        if x.ndim < 3 or self.random.random() < 0.2:
            how = self.pick("sum", "max")
            return steps.pool, [x], dict(how=how, axis=axis, taps=self.pick(2, 3), **moves)
        filters, channels = self.size(0.9), x.sizes[-3]
        groups = self.pick(1, 1, 2, channels[0] or 1)
        if all(count % groups == 0 for count in channels):
            filters = [groups * (count % 5 + 1) if groups > 1 else count for count in filters]
            channels = [count // groups for count in channels]
        return steps.convolve, [x, self.fresh([filters, channels, *taps], 0.7)], moves

    def recurrence(self, x, axis):
        return steps.recur, [x, self.fresh([(3,) * self.calls, x.sizes[-1], x.sizes[-1]], 0.8)], {}

    def ordered(self, x, axis):
        combine = self.pick("add", "max", "set")
        return self.pick(
            (steps.running_sum, [x], {"axis": axis, "how": self.pick("scan", "fold", "sum")}),
            (steps.sort, [x], {"axis": axis, "part": self.pick(0, 1)}),
            (steps.scatter, [x, self.fresh([x.sizes[axis]])], {"axis": axis, "combine": combine}),
            (steps.iterate, [x], {"axis": axis, "rounds": self.pick(0, 1)}),
        )
