"""Exporting a net, and comparing onnxruntime's results for the file with jitnet's."""

import numpy as np
import onnx
import onnxruntime
import pytest

import jitnet as jn
from jitnet.utils import pytree


class File:
    """An exported file that has passed the checker."""

    def __init__(self, net, path, *examples, **options):
        jn.export(net, path, *examples, **options)
        onnx.checker.check_model(path, full_check=True)
        self.net, self.path, self.graph = net, path, onnx.load(path).graph
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = 1, 4
        self.session = onnxruntime.InferenceSession(path, settings)

    @property
    def ops(self):
        return [node.op_type for node in self.graph.node]

    @property
    def weights(self):
        return {
            tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in self.graph.initializer
        }

    @property
    def shapes(self):
        """The declared shape of each input and output."""
        return {
            info.name: [d.dim_param or d.dim_value for d in info.type.tensor_type.shape.dim]
            for info in (*self.graph.input, *self.graph.output)
        }

    def feeds(self, inputs):
        return {info.name: x for info, x in zip(self.graph.input, inputs, strict=True)}

    def run(self, *inputs):
        return self.session.run(None, self.feeds(inputs))

    def check(self, *inputs, device="reference", tolerance=1e-5):
        """The file gives what the net does, in onnxruntime and loaded back."""
        results = self.net(*(jn.tensor(x, device=device) for x in inputs))
        expected = [leaf.numpy() for leaf in pytree.flatten(results)[0]]
        reloaded = jn.load(self.path, device=device).run(self.feeds(inputs)).values()
        for outputs in (self.run(*inputs), reloaded):
            for actual, wanted in zip(outputs, expected, strict=True):
                if wanted.dtype.kind == "f":
                    np.testing.assert_allclose(actual, wanted, tolerance, tolerance, strict=True)
                else:
                    np.testing.assert_array_equal(actual, wanted, strict=True)


@pytest.fixture
def exported(tmp_path):
    """Exports a net to a temporary `File`."""
    return lambda net, *examples, **options: File(net, tmp_path / "net.onnx", *examples, **options)


@pytest.fixture
def normal():
    """Makes float32 arrays of a given shape."""
    numbers = np.random.default_rng(0)
    return lambda *shape: numbers.standard_normal(shape).astype("float32")
