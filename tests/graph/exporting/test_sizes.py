"""Dynamic axes: a file is right at every size that it accepts."""

import numpy as np
import pytest

import jitnet as jn

pytestmark = pytest.mark.filterwarnings("error")


def test_axis_0_is_dynamic_even_from_a_batch_of_one(exported, normal):
    file = exported(lambda x, y: (x * y).sum(1) / x.shape[0], normal(1, 3), normal(1, 3))
    assert file.shapes == {"x": ["batch", 3], "y": ["batch", 3], "output": ["batch"]}
    file.check(normal(4, 3), normal(4, 3))
    with pytest.raises(Exception, match="needs axis 0 of 'y' == batch"):
        file.run(normal(4, 3), normal(1, 3))


def test_listed_axes_replace_the_default(exported, normal):
    file = exported(
        lambda x: jn.concatenate([x, x], 1), normal(2, 3), dynamic_axes={"x": {-1: "n"}}
    )
    assert file.shapes == {"x": [2, "n"], "output": [2, "n * 2"]}
    file.check(normal(2, 8))


def test_one_size_may_follow_from_others(exported, normal):
    file = exported(lambda a, b, c: jn.concatenate([a, b]) * c, normal(2), normal(3), normal(5))
    file.check(normal(4), normal(2), normal(6))
    with pytest.raises(Exception, match="this file needs"):
        file.run(normal(4), normal(2), normal(1))


@pytest.mark.parametrize(
    "net",
    [
        lambda x: sum(x[i] for i in range(x.shape[0])),
        lambda x: x.reshape(6),
        lambda x: x / float(len(x)),
    ],
)
def test_a_pinned_axis_is_fixed_or_refused(net, exported, normal):
    with pytest.warns(RuntimeWarning, match="axis 0 of 'x' is fixed") as caught:
        file = exported(net, normal(2, 3))
    assert caught[0].filename.endswith("conftest.py")
    assert file.shapes["x"] == [2, 3]
    file.check(normal(2, 3))
    with pytest.raises(jn.ShapeError, match="axis 0 of 'x' cannot be dynamic"):
        exported(net, normal(2, 3), dynamic_axes={"x": [0]})


def test_a_branch_on_a_size_is_reported_and_checked(exported, normal):
    with pytest.warns(RuntimeWarning, match="another branch at batch = 5"):
        file = exported(lambda x: x + 1 if x.shape[0] > 4 else x * 2, normal(2, 3))
    file.check(normal(4, 3))
    with pytest.raises(Exception, match="this file needs 4 - batch >= 0"):
        file.run(normal(5, 3))
    with pytest.raises(IndexError):
        jn.load(file.path, device="reference")(normal(5, 3))


def test_a_limit_that_the_net_has_too_is_no_cause_for_warning(exported, normal):
    table = jn.tensor(normal(8), device="reference")
    file = exported(lambda x: x + table[: x.shape[0]], normal(3))
    file.check(normal(8))


def test_an_empty_example_cannot_be_dynamic(exported, normal):
    with pytest.raises(jn.ShapeError, match="its example is empty"):
        exported(jn.exp, normal(0, 3), dynamic_axes={0: [0]})
    exported(lambda x: (x + 1, x.sum(0)), normal(0, 3), dynamic_axes={}).check(normal(0, 3))


def test_a_shape_from_data_is_refused(exported):
    with pytest.raises(jn.UnsupportedError, match=r"nonzero.*depends on the contents"):
        exported(lambda x: jn.nonzero(x), np.ones(3, "float32"))


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"z": [0]}, "names 'z', but the inputs are 'x', 'y'"),
        ({"x": [2]}, "'x' has 2 axes"),
        ({"x": 0}, "a list of axes"),
        ({"x": {0: 7}}, "named by a string"),
        ({"x": {0: "n"}, "y": {0: "n"}}, "'n' is 2 in one example, but 3"),
        ([0], "a dict by the input's name"),
    ],
)
def test_bad_dynamic_axes_are_refused(axes, message, exported, normal):
    with pytest.raises(jn.JitnetError, match=message):
        exported(lambda x, y: x + y, normal(2, 3), normal(3), dynamic_axes=axes)


@pytest.mark.parametrize(
    "net", [lambda x: x.mean(0), lambda x: x[:1] * 2, lambda x: x if x.shape[0] else x[:, :1]]
)
def test_an_empty_axis_fails_where_the_trace_assumed_an_element(exported, normal, net):
    file = exported(net, normal(2, 3))
    file.check(normal(1, 3))
    with pytest.raises(Exception, match="this file needs batch - 1 >= 0"):
        file.run(normal(0, 3))


def test_an_empty_batch_gives_an_empty_result(exported, normal):
    net = jn.nn.Sequential(jn.nn.GroupNorm(1, 3), jn.nn.Flatten(), jn.nn.Linear(6, 4))
    net.to("reference")
    file = exported(net, normal(2, 3, 2))
    assert "Gather" not in file.ops
    file.check(normal(0, 3, 2))
