"""Helpers that know nothing of tensors: pytrees, atomic file writes, an LRU cache."""
