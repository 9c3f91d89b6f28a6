"""Loads compiled kernels and runs them on a thread pool."""
