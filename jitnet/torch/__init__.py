"""PyTorch: a backend for `torch.compile`, and jitnet's ops as torch's. Only this imports torch."""

from jitnet.torch.compiler import backend
from jitnet.torch.wrapping import wrap

__all__ = ["backend", "wrap"]
