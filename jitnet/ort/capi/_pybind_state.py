"""onnxruntime's second name for its extension module."""

from jitnet.ort.capi.onnxruntime_pybind11_state import *  # noqa: F403
