"""Libraries that were written for onnxruntime, run on it and on `jitnet.ort`."""
