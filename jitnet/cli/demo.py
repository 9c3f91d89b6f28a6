"""`jitnet demo`: a tour from an index function to a network that is trained and saved."""

from __future__ import annotations

import argparse
import inspect
import tempfile
import textwrap
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import jitnet as jn
import jitnet.lang as jl
from jitnet.compiler.ir.dtypes import Array
from jitnet.testing import compare

_ARMS = 3


def distances(a: jl.Value, b: jl.Value) -> jl.Value:
    """The distance from each row of `a` to each row of `b`."""

    def process(i: jl.Scalar, j: jl.Scalar) -> jl.Scalar:
        return jl.sqrt(jl.sum((a[i, k] - b[j, k]) ** 2 for k in jl.range(a.shape[1])))

    return jl.compute((a.shape[0], b.shape[0]), process)


class Prototypes(jn.nn.Module):
    """A classifier that goes by how far a point is from each of a few learned ones."""

    def __init__(self, centres: Array, classes: int) -> None:
        self.centres = jn.Variable(centres)
        self.head = jn.nn.Linear(len(centres), classes)
        self.distances = jn.op(distances)

    def forward(self, points: jn.Tensor) -> Any:
        """A score for each class."""
        return self.head(jn.exp(-4 * self.distances(points, self.centres)))


def execute(options: argparse.Namespace) -> None:
    """Shows an op, runs a network, and trains one through the op."""
    generator = np.random.default_rng(0)
    for show in (_show_op, _show_network, _show_training):
        show(generator, options.device)
    stats = jn.stats()
    print(f"\nKernels compiled: {stats.compiles}. They are kept on disk, so a rerun compiles none.")


def _show_op(generator: np.random.Generator, device: str) -> None:
    op = jn.op(distances)
    a, b = (generator.standard_normal((rows, 64), np.float32) for rows in (100, 200))
    source = "@jn.op\n" + inspect.getsource(distances)
    _section("An op says what one element of its result is:", source)
    operands = [jn.tensor(x, device=device) for x in (a, b)]
    *_, kernel = jn.explain(op, *operands)  # on the CPU, an earlier one transposes an operand
    _section("Its kernel is cached under this key:", kernel.key)
    _section("This is the source that numba compiles:", kernel.source)
    expected = np.linalg.norm(a[:, None].astype(np.float64) - b, axis=-1)
    print(f"Relative error against numpy: {compare(op(*operands), expected).relative:.1e}\n")


def _show_network(generator: np.random.Generator, device: str) -> None:
    network = _random_convnet(generator)
    model, feeds = jn.load(network, device), {"image": generator.random((8, 3, 32, 32), np.float32)}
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
    error = compare(scores, expected).relative
    print(f"Relative error against the reference interpreter: {error:.1e}")


def _show_training(generator: np.random.Generator, device: str) -> None:
    jn.seed(0)
    net = Prototypes(generator.uniform(-1, 1, (32, 2)).astype(np.float32), classes=_ARMS).to(device)
    optimizer = jn.optim.AdamW(net.parameters(), lr=0.05)

    @jn.jit
    def step(points: jn.Tensor, labels: jn.Tensor) -> Any:
        optimizer.zero_grad()
        loss = jn.nn.cross_entropy(net(points), labels)
        loss.backward()
        optimizer.step()
        return loss

    losses = [step(*_spirals(generator, 128)).item() for _ in range(301)]
    _section(
        "\nThe gradient of `distances` is derived, so a network can learn spirals through it:",
        "\n".join(f"step {n:>3}: loss {losses[n]:.3f}" for n in range(0, len(losses), 100)),
    )
    points, labels = _spirals(generator, 1000)
    with tempfile.TemporaryDirectory() as folder:
        jn.export(net, path := Path(folder, "spirals.onnx"), points[:8])
        saved = jn.load(path, device)
    kinds = ", ".join(dict.fromkeys(node.op_type for node in saved.nodes))
    _section("Saved as ONNX, it is made of standard nodes:", textwrap.fill(kinds, 90))
    scores = saved(points).numpy()
    print(f"The saved file gets {np.mean(scores.argmax(1) == labels):.1%} of new points right.")
    error = compare(scores, net(points)).relative
    print(f"Relative error against the trained network: {error:.1e}")


def _spirals(generator: np.random.Generator, count: int) -> tuple[Array, Array]:
    """Points on the arms of a spiral, and which arm each is on."""
    arms, radii = generator.integers(0, _ARMS, count), generator.uniform(0.1, 1, count)
    angles = 2 * np.pi * arms / _ARMS + 5 * radii + generator.normal(0, 0.2, count)
    return np.stack([radii * np.cos(angles), radii * np.sin(angles)], 1).astype(np.float32), arms


def _random_convnet(generator: np.random.Generator) -> onnx.ModelProto:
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
