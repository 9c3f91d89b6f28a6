"""ONNX export: tracing a module, an op or any function of tensors, and writing standard nodes."""

from jitnet.graph.exporting.exporter import export

__all__ = ["export"]
