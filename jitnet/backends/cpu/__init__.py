"""The CPU backend: kernels as numba source over vector tiles, run by a native thread pool."""
