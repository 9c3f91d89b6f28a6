"""Tensors to and from other libraries' arrays, raw bytes and files."""
