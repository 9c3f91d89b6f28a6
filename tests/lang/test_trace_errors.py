"""The errors for Python code that a trace cannot record."""

import math

import numpy as np
import pytest
from devices import whole

import jitnet as jn
import jitnet.lang as jl


def refusal(process, error=jn.TraceError):
    with pytest.raises(error) as caught:
        jn.op(lambda x: jl.compute(x.shape, lambda i: process(x, i)))(whole(5))
    return str(caught.value)


@pytest.mark.parametrize(
    ("process", "advice"),
    [
        (lambda x, i: x[i] if x[i] > 0 else 0, "jl.where"),
        (lambda x, i: x[i] if i else 0, "jl.where"),
        (lambda x, i: x[i] > 0 and x[i] < 1, "&, | and ~"),
        (lambda x, i: 0 < x[i] < 1, "&, | and ~"),
        (lambda x, i: min(x[i], 0), "jl.minimum"),
        (lambda x, i: max(i, 2), "jl.maximum"),
        (lambda x, i: math.exp(x[i]), "jl.exp instead of math.exp"),
        (lambda x, i: math.floor(x[i]), "jl.floor"),
        (lambda x, i: math.sqrt(i), "jl.sqrt"),
        (lambda x, i: np.tanh(x[i]), "jl.tanh"),
        (lambda x, i: jl.log(x[i], 2), "jl.log takes 1 operand, not 2"),
        (lambda x, i: jl.clip(x[i], 0), "jl.clip takes 3 operands, not 2"),
        (lambda x, i: jl.maximum(x[i], 0, 1), "jl.maximum takes 2 operands, not 3"),
        (lambda x, i: float(x[i]), "jl.cast"),
        (lambda x, i: int(x[i]), "jl.cast"),
        (lambda x, i: round(x[i]), "jl.round"),
        (lambda x, i: sum(x[k] for k in range(i)), "jl.range"),
        (lambda x, i: [1, 2, 3, 4, 5][i], "jl.constant"),
        (lambda x, i: np.arange(5)[i], "jl.constant"),
        (lambda x, i: sum(x[k] for k in jl.range(5)), "jl.sum"),
        (lambda x, i: max(x[k] for k in jl.range(5)), "jl.max"),
        (lambda x, i: jl.sum([x[k] for k in jl.range(5)]), "generator"),
        (lambda x, i: jl.sum(sum(x[k] for k in jl.range(5)) for _ in jl.range(2)), "builtin sum"),
        (lambda x, i: jl.sum(x[k] for k in jl.range(5) if k != i), "jl.where"),
        (lambda x, i: jl.sum(x[i]), "generator"),
        (lambda x, i: sum(x), "jl.range"),
        (lambda x, i: x[i:], "jl.range(start, stop)"),
        (lambda x, i: jl.load(x, slice(2)), "no slices"),
        (lambda x, i: jl.compute(i, lambda j: x[j])[0], "depends on data or on an index"),
        (lambda x, i: jl.scan(5, 0, 0.0, lambda s, j: s + x[i])[0], "cannot depend on an index"),
        (lambda x, i: jl.fold(3, (0, 0), lambda k, s: s[0]), "must return 2 values"),
        (lambda x, i: jl.fold(3, {"a": 0}, lambda k, s: {"b": 1}), "from ['a'] to ['b']"),
        (lambda x, i: jl.fold(3, 0, lambda k, s: s * 1j), "start from 0j"),
        (lambda x, i: jl.fold(3, lambda k, s: s, 0.0), "jl.fold(n, init, step)"),
        (lambda x, i: jl.fold(3, "a", lambda k, s: s), "got a str"),
        (lambda x, i: jl.while_loop(0, abs, abs), "jl.while_loop(proceed, step, init)"),
        (lambda x, i: jl.scan(5, 0, jl.zeros(2), lambda s, j: s), "jl.unfold"),
        (lambda x, i: jl.sort([x[i], x[0]]), "jl.vector"),
        (lambda x, i: jl.sort(x[k] for k in jl.range(5)), "jl.compute"),
        (lambda x, i: jl.exp(x[i] * 1j), ".real or .imag"),
        (lambda x, i: jl.zeros(2).__setitem__(0, 1), "jl.where(k == index"),
    ],
)
def test_a_trace_error_names_its_line_and_its_remedy(process, advice):
    message, line = refusal(process).split("\n  File ")
    assert advice in message
    assert line.startswith(
        f'"{__file__}", line {process.__code__.co_firstlineno}\n    (lambda x, i'
    )


def test_a_for_statement_over_a_symbolic_range_is_refused():
    def process(x, i):
        total = 0
        for k in jl.range(5):
            total += x[k]
        return total

    message = refusal(process)
    assert "jl.fold" in message and "for k in jl.range(5):" in message


def test_writing_to_a_value_is_refused():
    def process(x, i):
        x[i] = 0

    message = refusal(process)
    assert "jl.scatter" in message and "x[i] = 0" in message


def test_a_forgotten_return_is_pointed_out():
    assert "`return` missing" in refusal(lambda x, i: None)


def test_indices_must_be_integers_and_as_many_as_the_axes():
    assert "must be an integer" in refusal(lambda x, i: x[i / 2], jn.DTypeError)
    assert "needs 1 indices, not 2" in refusal(lambda x, i: x[i, i], jn.ShapeError)
    assert "has 2 axes" in refusal(lambda x, i: jl.compute((2, 2), lambda j: 0))
    assert "the size -1" in refusal(lambda x, i: jl.compute(-1, lambda j: 0), jn.ShapeError)


def test_numpys_habits_with_local_arrays_get_advice():
    assert "jn.mean(x" in refusal(lambda x, i: x[:].mean(), AttributeError)
    assert "does not count from the end" in refusal(lambda x, i: (x * x[i])[-1], IndexError)
    assert "gather with" in refusal(lambda x, i: x[jl.sort(x)[1]], jn.ShapeError)
    assert "more axes" in refusal(lambda x, i: x * x[i], jn.ShapeError)
    assert "jl.full takes one element" in refusal(lambda x, i: jl.full(5, x), jn.ShapeError)
    assert "shapes (5,) and (2,)" in refusal(lambda x, i: x @ x[:2], jn.ShapeError)


def test_a_users_own_error_passes_through():
    assert "has no len()" in refusal(lambda x, i: len(3), TypeError)


def test_the_language_works_only_inside_an_op():
    with pytest.raises(jn.TraceError, match="only inside"):
        jl.compute(3, lambda i: i)


def test_a_value_cannot_outlive_its_trace_or_its_loop():
    kept = []

    def keep(x):
        kept.append(x + 1)
        return kept[-1]

    jn.op(keep)(jn.tensor(whole(5), device="reference"))
    for op in (lambda x: x + kept[0], lambda x: jl.loop(2, x, keep) + kept[-1]):
        with pytest.raises(jn.TraceError, match="outside the op or loop"):
            jn.op(op)(whole(5))


def test_an_index_cannot_outlive_its_reduction():
    def process(x, i):
        return jl.sum(x[(last := k)] for k in jl.range(5)) + x[last]

    assert "index" in refusal(process)


def test_a_while_statement_points_to_while_loop():
    def process(x, i):
        while x[i] > 0:
            i += 1

    assert "jl.while_loop" in refusal(process)
