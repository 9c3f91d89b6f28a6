"""Tensors, and ops that run when they are called."""

from jitnet.eager import complexes  # noqa: F401 (it and `tensors` register their classes)
