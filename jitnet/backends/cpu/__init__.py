"""The CPU: kernels as numba source over vector tiles, run by a native pool of threads."""
