"""`jitnet.graph.backend` as a module of `onnx.backend`."""

import unittest

import numpy as np
import onnx.backend.test
import pytest
from onnx import helper
from onnx.backend.test import runner
from onnx_models import assert_same, node_model, normal

from jitnet.errors import InputError
from jitnet.graph import backend


def test_onnx_runs_its_own_models_through_it(monkeypatch):
    load = runner.load_model_tests  # building the node cases takes seconds
    monkeypatch.setattr(
        runner, "load_model_tests", lambda kind: load(kind=kind) if kind == "simple" else []
    )
    suite = onnx.backend.test.BackendTest(backend).include("(gradient_of|single_relu).*_cpu")
    result = suite.test_suite.run(unittest.TestResult())
    assert (result.errors, result.failures) == ([], [])
    assert result.testsRun - len(result.skipped) == 3


def test_inputs_and_outputs_go_by_position_or_by_name():
    model, feeds = node_model("Neg", x := normal(3))
    prepared = backend.prepare(model, "reference")
    for inputs in (feeds, [x], x):
        assert_same(prepared.run(inputs)[0], -x)
    assert_same(backend.run_model(model, [x], "reference")["output0"], -x)
    with pytest.raises(InputError, match="but 2 came"):
        prepared.run([x, x])
    with pytest.raises(InputError, match="no input 'output0'"):
        prepared.run(feeds | {"output0": x})


def test_one_node_runs_at_the_opset_that_is_asked_for():
    x, clip = np.float32([-2, 2]), helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert_same(backend.run_node(clip, [x, np.float32(1)], "reference").y, np.float32([-2, 1]))
    old = helper.make_node("Clip", ["x"], ["y"], min=0.0)
    assert_same(backend.run_node(old, [x], "reference", opset_version=7).y, np.float32([0, 2]))
    join = helper.make_node("ConcatFromSequence", ["items"], ["y"], axis=0)
    assert_same(backend.run_node(join, [[x, x]], "reference").y, np.tile(x, 2))


def test_it_says_what_it_can_run():
    assert backend.supports_device("CPU") and not backend.supports_device("TPU")
    assert backend.is_compatible(node_model("Neg", normal(3))[0])
    assert not backend.is_compatible(node_model("Unheard", normal(3))[0])
