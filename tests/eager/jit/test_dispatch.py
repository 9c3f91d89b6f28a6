"""Calling an op: operands, statics, what it reads from outside, and what it reports."""

import dataclasses
import functools
import re
import types
import warnings

import numpy as np
import pytest
import user_ops
from devices import counted, normal, on_each_device, runner, whole
from properties import assert_equal

import jitnet as jn
import jitnet.lang as jl

FACTOR = 2
X = whole(5)


def times_factor(x):
    return x * FACTOR


@on_each_device
def test_operands_and_results_may_be_nested(device):
    def nested(pair, *, named):
        total = pair[0] + pair[1][0] * named["scale"] + named["w"]
        return {"total": total, "parts": [total, (pair[0], None)], "label": named["label"]}

    run = runner(nested, device)
    with counted() as cost:
        for shift in 0, 1:
            named = {"w": jn.tensor(X + shift, device=device), "scale": 3, "label": "fine"}
            total = X + (X - shift) * 3 + X + shift
            expected = {"total": total, "parts": [total, (X, None)], "label": "fine"}
            np.testing.assert_equal(run((X, [X - shift]), named=named), expected)
    assert cost.traces == 1


def test_an_op_may_call_others_and_they_fuse():
    @jn.op
    def outer(x):
        return user_ops.axpy(user_ops.axpy(x, x), jl.compute(x.shape, lambda i: i))

    with counted() as cost:
        assert_equal(outer(X), 12 * X + np.arange(5, dtype="float32"))
    assert cost.launches == 1


@pytest.mark.parametrize(
    "arrange",
    [np.transpose, np.flip, lambda x: x[:1].repeat(8, 1)[:, ::2], lambda x: x.astype(">f4")],
)
def test_an_array_operand_may_have_any_layout(arrange):
    x = arrange(whole(4, 4))
    assert_equal(user_ops.axpy(x, x), 4 * x)


@on_each_device
def test_a_result_shares_no_memory_with_an_operand_or_a_later_result(device):
    op, x = jn.op(lambda x: (x, x + 1)), whole(5)
    same, more = op(x if device == "cpu" else jn.tensor(x, device=device))
    x[:] = 99
    op(jn.tensor(x, device=device))
    assert_equal(same, X)
    assert_equal(more, X + 1)


def test_operands_must_be_on_one_device():
    here = jn.tensor(X, device="reference")
    assert user_ops.axpy(X, here).device == "reference"
    with pytest.raises(jn.DeviceError, match="cpu and reference"):
        user_ops.axpy(jn.tensor(X), here)


def test_statics_that_python_calls_equal_are_told_apart():
    run = runner(lambda x, static: (x, repr(static)), "reference")
    statics = [1, 1.0, True, 0.0, -0.0, (1,), [1], np.float32(1), "1", None, slice(1), {"a": 1}]
    with warnings.catch_warnings(action="ignore"), counted() as cost:
        for static in [*statics, float("nan"), *statics, float("nan")]:
            assert run(X, static)[1] == repr(static)
    assert cost.traces == len(statics) + 1


def test_a_function_or_an_object_may_be_a_static():
    @dataclasses.dataclass
    class Settings:
        shift: int

    run, settings = runner(lambda x, f, settings: f(x) + settings.shift, "reference"), Settings(0)
    for settings.shift, factor in (0, 2), (0, 3), (1, 3):
        assert_equal(run(X, lambda x, k=factor: x * k, settings), X * factor + settings.shift)


@pytest.mark.parametrize("by_keyword", [False, True])
def test_the_eighth_retrace_warns_once_and_names_the_argument(by_keyword):
    @jn.op
    def scale(x, mode, factor):
        return x * factor

    def call(x, factor):
        return scale(x, "same", factor=factor) if by_keyword else scale(x, "same", factor)

    x = jn.tensor(X, device="reference")
    with warnings.catch_warnings(record=True, action="always") as caught:
        for factor in range(20):
            assert_equal(call(x, factor), X * factor)
            assert len(caught) == (factor >= 8)
    assert re.search("scale .* `factor` .* 0-d tensor", str(caught[0].message))
    assert caught[0].filename == __file__


@on_each_device
def test_a_number_passed_as_a_tensor_never_retraces(device):
    run = runner(lambda x, k: jl.compute(x.shape, lambda i: x[i] * k), device)
    with counted() as cost:
        for factor in range(20):
            assert_equal(run(X, np.array(factor, "float32")), X * factor)
    assert cost.traces == 1


@pytest.mark.parametrize(
    "function",
    [
        times_factor,
        lambda x: times_factor(x),
        lambda x: jl.compute(x.shape, lambda i: jl.sum(x[i] for _ in jl.range(FACTOR))),
        lambda x, inner=jn.op(times_factor): inner(x),  # noqa: B008
        functools.wraps(jn.relu)(lambda x: x * FACTOR),
    ],
    ids=["directly", "through a function", "in nested code", "through a default", "in a wrapper"],
)
def test_a_changed_global_is_never_ignored(function, monkeypatch):
    run = runner(function, "reference")
    with counted() as cost:
        for factor in 2, 3, 2, 3:
            monkeypatch.setitem(globals(), "FACTOR", factor)
            assert_equal(run(X), X * factor)
    assert cost.traces == 2


def test_a_changed_closure_is_never_ignored():
    factor, how, table, settings = 2, "maximum", {"shift": [0]}, types.SimpleNamespace(floor=0)
    inner = jn.op(lambda x: x * factor)
    run = runner(
        lambda x: getattr(jl, how)(inner(x) + table["shift"][0], settings.floor), "reference"
    )
    assert_equal(run(X), np.maximum(X * 2, 0))
    factor = 3
    assert_equal(run(X), np.maximum(X * 3, 0))
    how = "minimum"
    assert_equal(run(X), np.minimum(X * 3, 0))
    table["shift"][0] = 1
    assert_equal(run(X), np.minimum(X * 3 + 1, 0))
    settings.floor = -2
    assert_equal(run(X), np.minimum(X * 3 + 1, -2))


@on_each_device
def test_a_captured_array_is_read_at_each_call(device):
    weights = whole(5)
    run = runner(lambda x: x * weights, device)
    assert_equal(run(X), X * X)
    weights += 1
    assert_equal(run(X), X * (X + 1))
    weights = weights * 2
    assert_equal(run(X), X * weights)


def test_a_number_taken_from_a_captured_array_is_never_stale():
    settings = np.float32([2, 3])
    run = runner(lambda x: x * settings[0], "reference")
    assert_equal(run(X), X * 2)
    settings[0] = 5
    assert_equal(run(X), X * 5)


def test_an_op_may_be_a_method():
    class Scaler:
        factor = 2

        @jn.op
        def apply(self, x):
            return x * self.factor

    first, second, x = Scaler(), Scaler(), jn.tensor(X, device="reference")
    second.factor = 3
    assert_equal(first.apply(x), X * 2)
    assert_equal(second.apply(x), X * 3)
    second.factor = 4
    assert_equal(second.apply(x), X * 4)
    Scaler.factor = 5
    assert_equal(first.apply(x), X * 5)


def test_explain_shows_a_kernel_without_running_or_compiling_it():
    with counted() as cost:
        [kernel] = jn.explain(jn.op(user_ops.matmul.__wrapped__), normal(5, 7), normal(7, 9))
    assert cost.compiles == cost.launches == 0
    assert re.fullmatch(r"matmul\|f32\[5,7\],f32\[7,9\]\|cpu:[\w-]+\|[0-9a-f]{32}", kernel.key)
    assert kernel.source.startswith("def kernel(") and "fma(" in kernel.source
    assert "kernel" in kernel.assembly


def test_keys_differ_in_the_last_bit_of_a_constant_and_not_in_names():
    def digest(function, **statics):
        return jn.explain(jn.op(function), X, **statics)[0].key.split("|")[-1]

    def scale(x, factor):
        return x * factor

    assert digest(scale, factor=2) == digest(times_factor)
    assert digest(scale, factor=2) != digest(scale, factor=2 + 2**-22)


def test_stats_count_compiles_hits_and_launches():
    op = jn.op(lambda x: x * 424_242 + normal(1).item())
    op(X)
    with counted() as cost:
        op(X)
        op(X)
    assert (cost.compiles, cost.cache_hits, cost.launches) == (0, 2, 2)
