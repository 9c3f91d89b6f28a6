"""An ONNX graph as plain data, and the values that flow through it."""
