"""The transforms on random programs: `vmap` equals a loop, `jvp` equals finite differences and is
the transpose of `vjp`, and a nesting of them equals the same by loops and plain gradients."""

from random import Random
from typing import Any, NamedTuple

import numpy as np
import programs
from compiler.autodiff import test_random_functions as functions

import jitnet as jn
import jitnet.lang as jl

from . import graphs, nests

STEP = 1e-7


class Program(NamedTuple):
    """A function of tensors that gives a list of them, and what draws operands for a call."""

    function: Any
    operands: Any


def index_function(random, device, report):
    report(source := functions.Writer(random).source())
    exec(source, scope := {"jl": jl})
    sizes = [[random.randint(1, 5) for _ in "nmc"] for _ in range(2)]

    def operands(numbers, call):
        n, m, c = sizes[call]
        return [numbers.normal(size=(n, m)), numbers.normal(size=c), numbers.integers(0, 4, n)]

    return Program(jn.op(scope["function"]), operands)


def index_program(random, device, report):
    results = functions.SmallAuthor(random).program(random.randint(2, 6))
    report(programs.listing(results))
    terms = programs.ancestry(results)
    leaves = [term for term in terms if term.step in ("operand", "constant")]

    def program(*given):
        values = dict(zip(leaves, given, strict=True))
        for term in terms:
            if term not in values:
                values[term] = functions.smoothly(term, [values[x] for x in term.sources])
        return [values[term] for term in results]

    def operands(numbers, call):
        return [numbers.normal(size=term.arrays[call].shape) for term in leaves]

    return Program(jn.op(program), operands)


def nest(random, device, report):
    report(str(form := random.choice(nests.FORMS).draw(random)))
    seeds = [random.random() for _ in range(2)]

    def operands(numbers, call):
        return form.operands(Random(seeds[call]), numbers)

    return Program(jn.jit(lambda *operands: form(*operands)), operands)


def onnx_graph(random, device, report):
    author = graphs.GraphAuthor(random, sizes=programs.SIZES[:8])
    report(programs.listing(results := author.graph(random.randint(2, 6))))
    proto, terms = graphs.model_of(results, np.dtype("float64"))
    floats = [name for name, term in terms.items() if term.dtype == graphs.FLOAT]
    others = {name: term.arrays[0] for name, term in terms.items() if name not in floats}
    kept = [n for n, term in enumerate(results) if term.dtype == graphs.FLOAT]
    if not (floats and kept):
        return onnx_graph(random, device, report)
    model = jn.load(proto, device)

    def function(*given):
        outputs = model(others | dict(zip(floats, given, strict=True)))
        return [outputs[n] for n in kept] if isinstance(outputs, tuple) else [outputs]

    def operands(numbers, call):
        return [abs(numbers.normal(size=terms[name].arrays[0].shape)) for name in floats]

    return Program(function, operands)


SOURCES = index_function, index_function, index_program, nest, onnx_graph


class Trial:
    """One program on one device. A second call may have other sizes, which are then symbolic."""

    def __init__(self, random, device, report, sources=SOURCES):
        self.random, self.device, self.report = random, device, report
        self.program = random.choice(sources)(random, device, report)
        self.numbers = np.random.default_rng(random.randrange(2**32))
        self.calls = range(random.choice([1, 2]))
        example = self.operands(0)
        self.floats = tuple(n for n, x in enumerate(example) if x.dtype.kind == "f")
        self.rank = [x.ndim for x in example]

    def operands(self, call):
        return [np.asarray(x) for x in self.program.operands(self.numbers, call)]

    def placed(self, arrays):
        return [jn.tensor(x, device=self.device) for x in arrays]

    def like(self, tensors):
        return self.placed([np.asarray(self.numbers.normal(size=x.shape)) for x in tensors])

    def plain(self):
        function = self.program.function

        def listed(*operands):
            results = function(*operands)
            return list(results) if isinstance(results, tuple | list) else [results]

        return listed

    def of_floats(self, f, operands):
        """`f` as a function of its float operands, and those."""

        def partial(*chosen):
            given = dict(zip(self.floats, chosen, strict=True))
            return f(*(given.get(n, x) for n, x in enumerate(operands)))

        return partial, [operands[n] for n in self.floats]

    def in_axes(self):
        axes = [self.random.choice([None, 0, self.random.randint(0, n)]) for n in self.rank]
        axes[self.random.randrange(len(axes))] = 0
        self.report(f"in_axes={axes}")
        return axes

    def batch(self, call, axes):
        """Some examples, and the operands that hold them along `axes`."""
        examples = [self.operands(call) for _ in range(self.random.choice([1, 2, 3]))]
        first = examples[0]
        examples = [
            [x if axis is not None else y for x, y, axis in zip(own, first, axes, strict=True)]
            for own in examples
        ]
        columns = zip(zip(*examples, strict=True), axes, strict=True)
        stacked = [xs[0] if axis is None else np.stack(xs, axis) for xs, axis in columns]
        self.report(f"on {[x.shape for x in stacked]}")
        return [*map(self.placed, examples)], self.placed(stacked)


def close(actual, expected, tolerance=1e-9):
    for x, y in zip(actual, map(np.asarray, expected), strict=True):
        scale = np.abs(y[np.isfinite(y)]).max(initial=1)
        np.testing.assert_allclose(np.asarray(x), y, 0, tolerance * scale, strict=True)


def dot(left, right):
    return sum((np.asarray(x) * np.asarray(y)).sum() for x, y in zip(left, right, strict=True))


def vmap_equals_a_loop(trial, f=None):
    f, axes = f or trial.plain(), trial.in_axes()
    for call in trial.calls:
        examples, stacked = trial.batch(call, axes)
        expected = [np.stack(ys) for ys in zip(*(f(*x) for x in examples), strict=True)]
        close(jn.vmap(f, axes)(*stacked), expected)


def jvp_equals_differences_and_transposes_vjp(trial, f=None):
    f = f or trial.plain()
    for call in trial.calls:
        g, primals = trial.of_floats(f, trial.placed(trial.operands(call)))
        trial.report(f"on {[x.shape for x in primals]}")
        tangents = trial.like(primals)
        outputs, slopes = jn.jvp(g, primals, tangents)
        close(outputs, g(*primals))
        pairs = [(x.numpy(), dx.numpy()) for x, dx in zip(primals, tangents, strict=True)]
        up, down = (g(*trial.placed([x + h * dx for x, dx in pairs])) for h in (STEP, -STEP))
        ends = zip(up, down, strict=True)
        close(slopes, [(y.numpy() - z.numpy()) / (2 * STEP) for y, z in ends], 1e-4)
        cotangents = trial.like(outputs)
        pulled = jn.vjp(g, *primals)[1](cotangents)
        close([dot(pulled, tangents)], [dot(cotangents, slopes)], 1e-8)


def gradient_of(trial, f):
    """The gradients of a nonlinear sum of the results of `f`."""
    slopes = jn.grad(lambda *xs: sum(jn.sin(y).sum() for y in f(*xs)), trial.floats)
    return jn.jit(lambda *xs: list(slopes(*xs)))


def vmap_of_a_gradient(trial):
    vmap_equals_a_loop(trial, gradient_of(trial, trial.plain()))


def jvp_of_a_gradient(trial):
    jvp_equals_differences_and_transposes_vjp(trial, gradient_of(trial, trial.plain()))


def derivatives_of_vmap(trial):
    f, axes = trial.plain(), trial.in_axes()
    for call in trial.calls:
        g, primals = trial.of_floats(jn.vmap(f, axes), trial.batch(call, axes)[1])
        tangents = trial.like(primals)
        outputs, slopes = jn.jvp(g, primals, tangents)
        cotangents = trial.like(outputs)
        variables = [jn.Variable(x) for x in primals]
        total = sum((y * dy).sum() for y, dy in zip(g(*variables), cotangents, strict=True))
        if total.requires_grad:
            total.backward()
        pulled = [jn.zeros_like(x) if x.grad is None else x.grad for x in variables]
        close([dot(pulled, tangents)], [dot(cotangents, slopes)], 1e-8)


def checkpoint_keeps_gradients(trial):
    plain, saving = (gradient_of(trial, f) for f in (trial.plain(), jn.checkpoint(trial.plain())))
    for call in trial.calls:
        operands = trial.placed(trial.operands(call))
        close(saving(*operands), plain(*operands))


PROPERTIES = (
    *[vmap_equals_a_loop, jvp_equals_differences_and_transposes_vjp] * 2,
    *(vmap_of_a_gradient, jvp_of_a_gradient, derivatives_of_vmap, checkpoint_keeps_gradients),
)


def check_transform(random, device, report):
    """One property of one random program holds."""
    check = random.choice(PROPERTIES)
    report(check.__name__)
    check(Trial(random, device, report))
