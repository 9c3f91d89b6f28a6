"""GEMM schedules: the multistage `cp.async` pipeline, and sm_90's persistent kernel with TMA."""
