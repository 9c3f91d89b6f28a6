"""The public operations: the op library's kernels, wrapped to take and give tensors."""
