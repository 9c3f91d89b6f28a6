"""Random index functions and random programs, against finite differences at changing shapes."""

import numpy as np
import program_steps as steps
import programs
import pytest
from devices import COMPILED
from hypothesis import note
from sampling import seeded

import jitnet as jn
import jitnet.lang as jl
from jitnet.testing import check_gradients

PRELUDE = """
def sample(x, row, position):
    low = jl.floor(position)
    k, part = jl.cast(low, "int64"), position - low
    return jl.load(x, (row, k)) * (1 - part) + jl.load(x, (row, k + 1)) * part

def function(x, w, p):
    (n, m), [c] = x.shape, w.shape
"""


class Writer:
    """Writes the source of an op on floats `x[n, m]` and `w[c]`, and integers `p[n]` below 4."""

    def __init__(self, random):
        self.random, self.count, self.matrices = random, 0, ["x"]

    def pick(self, *options):
        return self.random.choice(options)

    def name(self, letter):
        self.count += 1
        return f"{letter}{self.count}"

    def source(self):
        lines = []
        for _ in range(self.pick(1, 1, 2)):
            value = self.pick(*[self.compute] * 4, self.scatter, self.scan, self.loop)([])
            self.matrices.append(self.name("v"))
            lines.append(f"    {self.matrices[-1]} = {value}\n")
        return f"{PRELUDE}{''.join(lines)}    return {', '.join(self.matrices[1:])}"

    def size(self):
        return self.pick("n", "m", "c", "1", "2", "3", "5", "n + 1", "2 * m", "(m + 1) // 2")

    def index(self, names):
        a, b, k = self.pick(*names), self.pick(*names), self.pick(2, 2, 3)
        step, dilation, margin = self.pick(1, 1, 2, 3), self.pick(1, 1, 2), self.pick(0, 1, 2)
        window = f"{a} * {step} + {b} * {dilation} - {margin}"
        return self.pick(
            *[a, window] * 5,
            *(f"{a} * {step} - {margin}", f"m - 1 - {a}", f"{a} - {b} * {step}", str(margin)),
            *(f"({a} + {margin}) // {k}", f"({a} - {margin}) % {k}", f"({window}) // {k}"),
            *(f"{a} // {k} * {k} + {b}", f"({a} + {margin}) % m", f"{a} // c", f"{a} * c + {b}"),
            *(f"{a} * {b}", f"jl.minimum({a}, {b})", f"jl.abs({a} - 2)", f"(3 - {a}) // {k}"),
            *(f"p[{a} % n]", f"p[{a} % n] + {b}"),
        )

    def position(self, array, axis, names):
        size, index = f"{array}.shape[{axis}]", self.index(names)
        return self.pick(f"({index}) % {size}", f"jl.clip({index}, 0, {size} - 1)")

    def read(self, names):
        array = self.pick("w", "x", *self.matrices, self.matrices[-1])
        axes = [0] if array == "w" else [0, 1]
        free = [self.index(names) for _ in axes]
        inside = " & ".join(f"({i} >= 0) & ({i} < {array}.shape[{a}])" for a, i in enumerate(free))
        return self.pick(
            *[f"jl.load({array}, ({', '.join(free)},), {self.pick(0, 0, 0.37)})"] * 6,
            f"{array}[{', '.join(self.position(array, axis, names) for axis in axes)}]",
            f"jl.where({inside}, jl.load({array}, ({', '.join(free)},)), 0.61)",
        )

    def element(self, names, depth):
        if not depth:
            return self.read(names)
        kinds = [self.formula] * 3 + [self.reduction] * 4 + [self.fold, self.sample]
        return self.pick(*kinds, lambda names, _: self.read(names))(names, depth - 1)

    def formula(self, names, depth):
        a, b = self.element(names, depth), self.read(names)
        return self.pick(
            *(f"({a} * {b})", f"({a} * {b})", f"({a} - {b})", f"jl.sin({a})"),
            *(f"jl.maximum({a}, {b} + 0.113)", f"({a} / (2 + jl.cos({b})))"),
            f"jl.where({self.index(names)} < 2, {a}, {b})",
            f"jl.where({b} > 0.1, jl.log({b}), {a})",
        )

    def bound(self, names):
        a = self.pick(*names)
        dependent = f"{a} + 1", f"{a} - 1", f"n - {a}", f"{a} % 3", f"jl.minimum(p[{a} % n], 3)"
        return self.pick(self.size(), self.size(), "2", "3", self.pick(*dependent))

    def reduction(self, names, depth):
        loops = ""
        for _ in range(self.pick(1, 1, 2)):
            k = self.name("k")
            start = self.pick("", "", "", "1, ", f"{self.pick(*names)}, ")
            loops += f" for {k} in jl.range({start}{self.bound(names)})"
            names = [*names, k, k]
        term = self.element(names, depth)
        return self.pick(
            *[f"jl.sum({term} * {self.read(names)}{loops})", f"jl.sum({term}{loops})"] * 2,
            f"jl.maximum(jl.max({term}{loops}), -3.3)",
            f"jl.minimum(jl.min({term}{loops}), 3.3)",
            f"jl.prod(jl.sin({term}){loops})",
        )

    def fold(self, names, depth):
        k, s = self.name("k"), self.name("s")
        start, count, term = self.read(names), self.bound(names), self.element([*names, k], depth)
        pair = f"(jl.sin({s}[1]) + {term}, {s}[0] * 0.5, {s}[2] + 1)"
        return self.pick(
            f"jl.fold({count}, {start}, lambda {k}, {s}: jl.sin({s} + {term}))",
            f"jl.fold({count}, ({start}, w[0], 0), lambda {k}, {s}: {pair})[{self.pick(0, 1)}]",
        )

    def sample(self, names, depth):
        position = f"jl.sin({self.element(names, depth)}) * 2 + 1.23"
        return f"sample(x, {self.index(names)}, {position})"

    def compute(self, names, shape=None):
        i, j = self.name("i"), self.name("j")
        body = self.element([*names, i, j], self.pick(0, 1, 1, 2))
        shape = shape or f"({self.size()}, {self.size()})"
        return f"jl.compute({shape}, lambda {i}, {j}: {body}, 'float64')"

    def scatter(self, names):
        i, j, base = self.name("i"), self.name("j"), self.pick(*self.matrices)
        names = [*names, i, j]
        target = f"({self.position(base, 0, names)}, {self.position(base, 1, names)})"
        value = f"jl.sin({self.element(names, self.pick(0, 1))} + 0.2)"
        wanted = self.pick("", "", f", {self.index(names)} != 1", f", {self.read(names)} > 0.1")
        step = f"lambda {i}, {j}: ({target}, {value}{wanted})"
        combine = self.pick("add", "add", "mul", "max", "min", "set")
        return f"jl.scatter({base}, ({self.size()}, {self.size()}), {step}, {combine!r})"

    def scan(self, names, shape=None):
        i, j, s = self.name("i"), self.name("j"), self.name("s")
        term = self.element([*names, i, j], self.pick(0, 1))
        inner = f"jl.sum(jl.sin({s} * w[k]) for k in jl.range(c)) / c"
        step = self.pick(f"{s} + {term}", f"jl.sin({s}) * {term} + 0.3", f"{inner} + {term}")
        start = self.pick("w[0]", f"lambda {i}: {self.read([*names, i])} + w[0]")
        shape = shape or f"({self.size()}, {self.size()})"
        return f"jl.scan({shape}, {self.pick(0, 1)}, {start}, lambda {s}, {i}, {j}: {step})"

    def loop(self, names, shape=None):
        t, h, start = self.name("t"), self.name("h"), self.matrices[-1]
        self.matrices.append(h)
        kinds = self.compute, self.compute, self.scan, *([] if names else [self.loop])
        body = self.pick(*kinds)([*names, t], f"{h}.shape")
        self.matrices.pop()
        count = self.pick("1", "2", "3", "c", *([] if names else ["0", "p[0]"]))
        return f"jl.loop({count}, {start}, lambda {t}, {h}: jl.sin({h} * 0.5 + {body}))"


def check_function(random, device, report, calls=3):
    source, scope = Writer(random).source(), {"jl": jl}
    report(source)
    exec(source, scope)
    op, numbers = jn.op(scope["function"]), np.random.default_rng(random.randrange(1000))
    for _ in range(calls):
        n, m, c = numbers.integers(1, 7, 3)
        report(f"n, m, c = {n}, {m}, {c}")
        arrays = numbers.normal(size=(n, m)), numbers.normal(size=c), numbers.integers(0, 4, n)
        check_gradients(op, *(jn.tensor(array, device=device) for array in arrays), atol=1e-5)


class SmallAuthor(programs.Author):
    """Keeps tensors small, so that a step is unlikely to carry any element across a kink."""

    def size(self, fixed=0.5):
        return tuple(length if length < 10 else length % 5 + 2 for length in super().size(fixed))


SMOOTH = {
    "wrap": jl.sin,
    "tanh": jl.tanh,
    "exp": lambda x: jl.exp(jl.sin(x)),
    "relu": lambda x: jl.maximum(x, 0.017),
    "select": lambda x, y: jl.where(x > y + 0.017, x + 1, -y),
}


def smoothly(term, sources):
    """A step of a program, without its rounding to integers or to low-precision types."""
    if term.step is steps.elementwise and term.settings["formula"] in SMOOTH:
        return jl.elementwise(SMOOTH[term.settings["formula"]], *sources)
    if term.step in (steps.cast, steps.iterate):
        return sources[0]
    return jl.cast(term.step(*sources, **term.settings), "float64")


def check_program(random, device, report):
    results = SmallAuthor(random).program(random.randint(2, 6))
    report(programs.listing(results))
    terms = programs.ancestry(results)
    operands = [term for term in terms if term.step in ("operand", "constant")]

    @jn.op
    def program(*given):
        values = dict(zip(operands, given, strict=True))
        for term in terms:
            if term not in values:
                values[term] = smoothly(term, [values[source] for source in term.sources])
        return [values[term] for term in results]

    numbers = np.random.default_rng(0)
    for call in range(len(results[0].arrays)):
        arrays = [numbers.normal(size=term.arrays[call].shape) for term in operands]
        check_gradients(program, *(jn.tensor(a, "float64", device) for a in arrays), atol=1e-5)


@pytest.mark.parametrize(
    ("check", "device", "examples"),
    [
        (check_function, "reference", 16),
        (check_function, COMPILED, 2),
        (check_program, "reference", 10),
        (check_program, COMPILED, 1),
    ],
)
def test_random_gradients_match_finite_differences(check, device, examples):
    @seeded(examples)
    def agree(random):
        check(random, device, note)

    agree()
