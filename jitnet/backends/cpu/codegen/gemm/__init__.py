"""GEMM schedules: register tiles over packed panels, and dot products for a few rows."""
