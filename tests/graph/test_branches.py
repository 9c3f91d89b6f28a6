"""A large If that flags decide runs inside one plan, and any other still gives the right answer."""

import numpy as np
import pytest
from devices import counted, whole
from onnx_texts import parsed_with

import jitnet as jn

X = whole(3)


def large_if(condition, source, result):
    """Adds 40 to `source` if `condition` holds, and otherwise negates it."""
    names = [source, *(f"{result}{n}" for n in range(40))]
    chain = " ".join(f"{b} = Add({a}, one)" for a, b in zip(names, names[1:]))  # noqa: B905, RUF007
    return f"""{result} = If({condition}) <
        then_branch = a () => (float[3] {names[-1]}) {{ {chain} }},
        else_branch = b () => (float[3] minus) {{ minus = Neg({source}) }}>
    """


def load(inputs, body, device="reference"):
    text = f"g (float[3] x, {inputs}) => (float[3] y) {{ {body} }}"
    return jn.load(parsed_with(text, one=np.float32(1), limit=np.int64(10)), device)


def test_each_branch_is_one_plan_for_all_values_that_choose_it():
    model = load("int64 rate", "high = Greater(rate, limit)" + large_if("high", "x", "y"), "cpu")
    for rate in 20, 5, 30, 20, 7:
        feeds = {"x": X, "rate": np.array(rate)}
        np.testing.assert_array_equal(model.run(feeds)["y"], X + 40 if rate > 10 else -X)
        with counted() as again:
            model.run(feeds)
        assert (again.launches, again.traces) == (1, 0)
    with counted() as other:
        model.run({"x": X, "rate": np.int64(99)})
    assert other.traces == 0


def test_many_flags_and_flags_of_any_form():
    body = large_if("p", "x", "s") + large_if("q", "s", "t") + large_if("r", "t", "y")
    model = load("bool[1] p, bool[1] q, bool[1] r", body)
    for form in np.array, list, jn.tensor:
        for flags in np.ndindex(2, 2, 2):
            expected = X
            for flag in flags:
                expected = expected + 40 if flag else -expected
            feeds = {name: form([bool(flag)]) for name, flag in zip("pqr", flags, strict=True)}
            np.testing.assert_array_equal(model.run({"x": X, **feeds})["y"], expected)
    with pytest.raises(jn.DTypeError, match="the input 'p' must be bool"):
        model.run({"x": X, **dict.fromkeys("pqr", np.ones(1))})


def test_a_condition_that_also_reads_data_is_decided_by_each_call():
    body = "top = ReduceMax<keepdims=0>(x) n = Cast<to=7>(top) high = Greater(n, bar)"
    model = load("int64 bar", body + large_if("high", "x", "y"))
    for x, expected in (X + 50, X + 90), (X, -X):
        np.testing.assert_array_equal(model.run({"x": x, "bar": np.array(9)})["y"], expected)


def test_prepare_compiles_the_branch_of_a_zero_flag():
    model = load("bool flag", large_if("flag", "x", "y"))
    model.prepare()
    with counted() as first:
        np.testing.assert_array_equal(model.run({"x": X, "flag": np.array(False)})["y"], -X)
    assert first.traces == 0
