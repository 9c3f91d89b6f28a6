"""Converters for onnxruntime's contrib ops, of the domain `com.microsoft`."""
