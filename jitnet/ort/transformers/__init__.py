"""The part of `onnxruntime.transformers` that libraries need in order to run a model."""

from jitnet.ort.transformers import io_binding_helper

__all__ = ["io_binding_helper"]
