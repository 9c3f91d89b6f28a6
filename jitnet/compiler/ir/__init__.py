"""The three IRs: scalar expressions, the tensor graph, and kernels."""
