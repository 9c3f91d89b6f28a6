"""ONNX models: reading them, asking about their graphs, and running them."""

from jitnet.graph import backend
from jitnet.graph.analysis import (
    Subgraph,
    execution_subgraph,
    is_control_flow,
    is_dynamic_shape,
    is_hash_table,
    live_until,
    topological_order,
)
from jitnet.graph.exporting import export
from jitnet.graph.ir.graph import OnnxNode as Node
from jitnet.graph.ir.graph import TensorInfo
from jitnet.graph.loading import load
from jitnet.graph.model import Model

__all__ = [
    "Model",
    "Node",
    "Subgraph",
    "TensorInfo",
    "backend",
    "execution_subgraph",
    "export",
    "is_control_flow",
    "is_dynamic_shape",
    "is_hash_table",
    "live_until",
    "load",
    "topological_order",
]
