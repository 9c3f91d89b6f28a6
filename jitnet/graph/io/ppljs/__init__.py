"""Layer lists: a JSON file of Caffe-like layers beside a file of weights, read as an ONNX model."""

from jitnet.graph.io.ppljs.translation import translate

__all__ = ["translate"]
