"""Index functions over the dense tensors that a sparse tensor consists of."""
