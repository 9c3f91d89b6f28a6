"""Writing a module, a model, an op or any function of tensors as a standard ONNX file."""

from jitnet.graph.exporting.exporter import export

__all__ = ["export"]
