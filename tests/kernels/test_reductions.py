"""Reductions agree with numpy in float64, over any axes."""

import numpy as np
import pytest
from properties import FLOATS, NUMBERS, assert_close, assert_equal, exact, float_type, for_all

import jitnet as jn
from jitnet.kernels import reductions

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on NaN and on nothing


def _setting(case, **options):
    x = case.array(**options)
    return x, {"axis": case.axes(x), "keepdims": case.pick(False, True)}


@for_all(cpu=10, reference=50)
def test_sum(case):
    x, where = _setting(case, special=True)
    expected = exact(x).sum(**where)
    scale = np.sqrt(x.size / max(expected.size, 1))
    assert_close(case.run(reductions.sum, x, **where), expected, x.sum().dtype, scale)


@pytest.mark.parametrize("name", ["sum", "prod"])
def test_a_total_takes_its_type_third_as_in_numpy(name):
    x = np.arange(6, dtype="float32").reshape(2, 3)
    actual = getattr(jn.tensor(x, device="reference"), name)(0, "float64")
    assert_equal(actual.numpy(), getattr(x, name)(0, "float64"))


@for_all()
def test_prod(case):
    x, where = _setting(case, shape=[case.pick(3, 1, 0, 2) for _ in range(case.pick(2, 0, 1))])
    assert_close(case.run(reductions.prod, x, **where), exact(x).prod(**where), x.prod().dtype)


@for_all()
def test_mean(case):
    x, where = _setting(case, special=True)
    assert_close(case.run(reductions.mean, x, **where), exact(x).mean(**where), float_type(x))


@pytest.mark.parametrize("name", ["var", "std"])
@for_all(cpu=3)
def test_spread(case, name):
    (x, where), ddof = _setting(case), case.pick(1, 0)
    actual = case.run(getattr(reductions, name), x, **where, ddof=ddof)
    assert_close(actual, getattr(np, name)(exact(x), **where, ddof=ddof), float_type(x))


@pytest.mark.parametrize("name", ["amax", "amin", "any", "all", "count_nonzero"])
@for_all()
def test_exact_reductions(case, name):
    x, where = _setting(case, special=True, empty=name not in ("amax", "amin"))
    assert_equal(case.run(getattr(reductions, name), x, **where), getattr(np, name)(x, **where))


@pytest.mark.parametrize("name", ["argmax", "argmin"])
@for_all()
def test_positions_are_the_first_of_equals(case, name):
    x = case.array(special=True, empty=False)
    where = {"axis": case.pick(*range(x.ndim), None), "keepdims": case.pick(False, True)}
    assert_equal(case.run(getattr(reductions, name), x, **where), getattr(np, name)(x, **where))


def test_a_position_over_several_axes_is_flat():
    x = np.random.default_rng(0).standard_normal((3, 4, 5))
    assert_equal(jn.argmax(x, (2, 0)), x.transpose(1, 0, 2).reshape(4, -1).argmax(1))


@for_all()
def test_logsumexp(case):
    x, where = _setting(case, dtypes=FLOATS, special=True)
    expected = np.log(np.exp(exact(x)).sum(**where))
    assert_close(case.run(reductions.logsumexp, x, **where), expected, x.dtype)


def test_large_numbers_stay_accurate():
    x = np.array([1000, 1001, 1002], np.float32)
    assert_close(jn.logsumexp(x), 1002 + np.log(np.exp([-2, -1, 0]).sum()), "float32")
    assert_close(jn.var(x), 2 / 3, "float32")
    assert_close(jn.mean(np.full(5000, 60000, np.float16)), 60000, "float16")


def test_extremes_of_nothing():
    assert jn.max(np.zeros(0, np.float32)).item() == -np.inf
    assert jn.min(np.zeros(0, np.int8)).item() == 127
    with pytest.raises(jn.ShapeError, match="empty"):
        jn.argmax(np.zeros(0))


@pytest.mark.parametrize(("name", "identity"), [("cumsum", 0), ("cumprod", 1)])
@for_all()
def test_running_totals(case, name, identity):
    x = case.array(dtypes=NUMBERS, least_rank=1)
    axis, exclusive, reverse = case.axis(x), case.pick(False, True), case.pick(False, True)
    lines = np.moveaxis(exact(x), axis, -1)[..., :: -1 if reverse else 1]
    led = np.concatenate([np.full((*lines.shape[:-1], 1), identity, lines.dtype), lines], -1)
    totals = getattr(np, name)(led[..., :-1] if exclusive else lines, -1)
    expected = np.moveaxis(totals[..., :: -1 if reverse else 1], -1, axis)
    actual = case.run(getattr(reductions, name), x, axis, exclusive=exclusive, reverse=reverse)
    assert_close(actual, expected, x.sum().dtype)


@for_all(cpu=3)
def test_logcumsumexp(case):
    x = case.array(dtypes=FLOATS, least_rank=1, special=True)
    axis = case.axis(x)
    expected = np.logaddexp.accumulate(exact(x), axis)
    assert_close(case.run(reductions.logcumsumexp, x, axis), expected, x.dtype)


@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_a_long_axis_gives_the_first_extreme_or_nan_in_one_pass(name):
    x = np.random.default_rng(0).integers(-4, 5, (5, 40, 50)).astype(np.float32)
    x[1, 3, 7] = x[1, 20, 0] = np.nan
    x[2], x[3], x[4, 9, 9] = 0, -np.inf, np.inf
    x[2, 0, 0] = -0.0
    op = jn.op(lambda x: getattr(reductions, name)(x, (1, 2)))
    assert_equal(op(x).numpy(), getattr(x.reshape(5, -1), name)(1))
    [kernel] = jn.explain(op, x)
    assert kernel.formula.count(" for ") == 2
