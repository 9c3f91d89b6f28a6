"""Helpers that the op families share: axes, shapes, compute dtypes and sliding windows."""
