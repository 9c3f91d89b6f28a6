"""Tracing, caching and calling compiled functions: `jn.op`, `jn.jit` and `jn.explain`."""
