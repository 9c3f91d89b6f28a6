"""Sparse tensors: coordinates and values, with trailing dense axes. Absent entries are zeros."""

from jitnet.sparse.creation import coo, tensor
from jitnet.sparse.movement import concatenate
from jitnet.sparse.products import sampled_matmul
from jitnet.sparse.reductions import softmax
from jitnet.sparse.tensors import SparseTensor

__all__ = ["SparseTensor", "concatenate", "coo", "sampled_matmul", "softmax", "tensor"]
