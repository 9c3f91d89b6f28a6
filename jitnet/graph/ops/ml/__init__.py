"""Converters for the `ai.onnx.ml` domain."""
