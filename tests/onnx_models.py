"""Small ONNX models for tests, and onnxruntime's answers to them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from devices import COMPILED
from onnx import helper, numpy_helper

import jitnet as jn

NEWEST_OPSET = 23
"""The newest opset at which onnxruntime serves as an oracle here."""

needs_opset_29 = pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="onnx is older")


def declared(name, array, dynamic=False):
    """The declaration of an input like `array`, with named sizes if `dynamic`."""
    shape = [f"{name}_{axis}" for axis in range(array.ndim)] if dynamic else array.shape
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def graph_model(nodes, feeds, outputs, constants=None, opset=NEWEST_OPSET, dynamic=False):
    """A model of `nodes`, whose inputs are like the arrays in `feeds`."""
    graph = helper.make_graph(
        nodes,
        "test",
        [declared(name, np.asarray(array), dynamic) for name, array in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(a), name) for name, a in (constants or {}).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def node_model(op_type, *inputs, opset=NEWEST_OPSET, outputs=1, dynamic=False, **attributes):
    """A model of one node, and its feeds.

    An array among `inputs` is fed, None is omitted, and a number or list is an initializer
    (int64 or float32). An attribute that is None is omitted.
    """
    named = {f"input{k}": x for k, x in enumerate(inputs) if x is not None}
    feeds = {name: np.asarray(x) for name, x in named.items() if hasattr(x, "dtype")}
    constants = {name: _initializer(x) for name, x in named.items() if name not in feeds}
    names = ["" if x is None else f"input{k}" for k, x in enumerate(inputs)]
    results = [f"output{k}" for k in range(outputs)]
    node = helper.make_node(op_type, names, results, **attributes)
    return graph_model([node], feeds, results, constants, opset, dynamic), feeds


def foreign_model(domain, version, op_type, *inputs, **settings):
    """`node_model`, for a node of another domain."""
    model, feeds = node_model(op_type, *inputs, domain=domain, **settings)
    model.opset_import.append(helper.make_opsetid(domain, version))
    return model, feeds


def _initializer(data):
    array = np.asarray(data, None if np.size(data) else np.int64)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def run_node(op_type, *inputs, device=COMPILED, **settings):
    """What jitnet gives for one node: an array, or a list if it has several outputs."""
    model, feeds = node_model(op_type, *inputs, **settings)
    results = list(jn.load(model, device=device).run(feeds).values())
    return results[0] if len(results) == 1 else results


def oracle(model, feeds):
    """What onnxruntime gives, with no optimisation, as a list."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_same(actual, expected, rtol=1e-5, atol=1e-6):
    """Shapes, types and integers must be equal, and floats close."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
    else:
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol, atol)


def check_model(model, *feeds, device=COMPILED, rtol=1e-5, atol=1e-6):
    """Loads `model` once, and compares it with onnxruntime on each of `feeds`."""
    loaded = jn.load(model, device=device)
    for feed in feeds:
        for actual, expected in zip(loaded.run(feed).values(), oracle(model, feed), strict=True):
            assert_same(actual, expected, rtol, atol)


def check_node(op_type, *inputs, device=COMPILED, rtol=1e-5, atol=1e-6, **settings):
    """Compares one node, given as for `node_model`, with onnxruntime."""
    check_model(*node_model(op_type, *inputs, **settings), device=device, rtol=rtol, atol=atol)


def normal(*shape, dtype=np.float32, seed=0):
    """Seeded draws from the standard normal distribution."""
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def microsoft_model(op_type, *inputs, **settings):
    """`node_model`, for a node of onnxruntime's own domain."""
    return foreign_model("com.microsoft", 1, op_type, *inputs, **settings)
