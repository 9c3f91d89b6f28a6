"""Tensors, and ops that run when they are called."""
