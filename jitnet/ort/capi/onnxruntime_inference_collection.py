"""The module in which onnxruntime defines its Python classes."""

from jitnet.ort.binding import IOBinding
from jitnet.ort.providers import OrtDevice
from jitnet.ort.session import InferenceSession
from jitnet.ort.values import OrtValue

Session = InferenceSession

__all__ = ["IOBinding", "InferenceSession", "OrtDevice", "OrtValue", "Session"]
