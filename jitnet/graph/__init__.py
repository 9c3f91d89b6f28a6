"""ONNX models: loading, graph analysis, execution, training and export."""

from jitnet.graph import backend
from jitnet.graph.analysis import (
    execution_subgraph,
    is_control_flow,
    is_dynamic_shape,
    is_hash_table,
    live_until,
    topological_order,
)
from jitnet.graph.decoding.decoder import Decoder
from jitnet.graph.exporting import export
from jitnet.graph.ir.graph import OnnxNode as Node
from jitnet.graph.ir.graph import TensorInfo
from jitnet.graph.ir.subgraph import Subgraph
from jitnet.graph.model import Model, load

__all__ = [
    "Decoder",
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
