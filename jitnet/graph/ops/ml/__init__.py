"""The `ai.onnx.ml` nodes."""
