"""The ppljs importer: a layer list (JSON of Caffe-like layers, plus a weights file) to ONNX."""

from jitnet.graph.io.ppljs.translation import translate

__all__ = ["translate"]
