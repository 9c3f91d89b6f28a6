"""Normalization: splits a node with nested loops into stages, before autodiff and fusion."""
