"""onnxruntime's `com.microsoft` nodes."""
