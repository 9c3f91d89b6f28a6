"""`jitnet demo`: a tour from an index function to a running network."""

from __future__ import annotations

import argparse
import inspect
import textwrap
import time

import numpy as np
import onnx
from onnx import helper, numpy_helper

import jitnet as jn
import jitnet.lang as jl
from jitnet.compiler.dtypes import Array


def distances(a: jl.Value, b: jl.Value) -> jl.Value:
    """The distance from each row of `a` to each row of `b`."""

    def process(i: jl.Scalar, j: jl.Scalar) -> jl.Scalar:
        return jl.sqrt(jl.sum((a[i, k] - b[j, k]) ** 2 for k in jl.range(a.shape[1])))

    return jl.compute((a.shape[0], b.shape[0]), process)


def execute(options: argparse.Namespace) -> None:
    """Shows an op, and then a network."""
    generator = np.random.default_rng(0)
    _show_op(generator)
    _show_network(generator)
    stats = jn.stats()
    print(f"\nKernels compiled: {stats.compiles}. They are kept on disk, so a rerun compiles none.")


def _show_op(generator: np.random.Generator) -> None:
    op = jn.op(distances)
    a, b = (generator.standard_normal((rows, 64), np.float32) for rows in (100, 200))
    _section(
        "An op says what one element of its result is:", "@jn.op\n" + inspect.getsource(distances)
    )
    [kernel] = jn.explain(op, a, b)
    _section("It becomes one kernel, which is cached under this key:", kernel.key)
    _section("This is the source that numba compiles:", kernel.source)
    expected = np.linalg.norm(a[:, None].astype(np.float64) - b, axis=-1)
    print(f"Relative error against numpy: {_error(op(a, b).numpy(), expected):.1e}\n")


def _show_network(generator: np.random.Generator) -> None:
    network = _classifier(generator)
    model, feeds = jn.load(network), {"image": generator.random((8, 3, 32, 32), np.float32)}
    _section("A small ONNX network:", ", ".join(node.op_type for node in model.nodes))
    kernels = jn.explain(model, feeds)
    _section(
        f"Its {len(model.nodes)} nodes become {len(kernels)} kernels:",
        "\n".join(f"{kernel.schedule:<12} {kernel.key}" for kernel in kernels),
    )
    for which in ("first", "second"):
        start = time.perf_counter()
        scores = model.run(feeds)["scores"]
        print(f"The {which} run took {1e3 * (time.perf_counter() - start):.2f} ms.")
    expected = jn.load(network, device="reference").run(feeds)["scores"]
    print(f"Relative error against the reference interpreter: {_error(scores, expected):.1e}")


def _classifier(generator: np.random.Generator) -> onnx.ModelProto:
    """A convolutional classifier with random weights."""
    shapes = {"filters": (16, 3, 3, 3), "dense": (16 * 16 * 16, 10), "bias": (10,)}
    weights = {name: generator.normal(0, 0.05, shape) for name, shape in shapes.items()}
    statistics = {name: generator.uniform(0.5, 1, 16) for name in ("scale", "shift", "mean", "var")}
    nodes = [
        helper.make_node("Conv", ["image", "filters"], ["edges"], pads=[1, 1, 1, 1]),
        helper.make_node("BatchNormalization", ["edges", *statistics], ["normal"]),
        helper.make_node("Relu", ["normal"], ["active"]),
        helper.make_node("MaxPool", ["active"], ["pooled"], kernel_shape=[2, 2], strides=[2, 2]),
        helper.make_node("Flatten", ["pooled"], ["features"]),
        helper.make_node("Gemm", ["features", "dense", "bias"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["scores"]),
    ]
    graph = helper.make_graph(
        nodes,
        "classifier",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 3, 32, 32])],
        [helper.make_tensor_value_info("scores", onnx.TensorProto.FLOAT, ["batch", 10])],
        [numpy_helper.from_array(x.astype("f4"), n) for n, x in (weights | statistics).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def _section(heading: str, body: str) -> None:
    print(f"{heading}\n\n{textwrap.indent(body.rstrip(), '    ')}\n")


def _error(actual: Array, expected: Array) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
