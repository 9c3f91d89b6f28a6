"""ONNX models: loading, graph analysis, execution, training and export."""

import importlib
from typing import TYPE_CHECKING, Any

_HOMES = {
    "analysis": "execution_subgraph is_control_flow is_dynamic_shape is_hash_table live_until "
    "topological_order",
    "decoding.decoder": "Decoder",
    "exporting": "export",
    "ir.graph": "Node",
    "ir.interface": "TensorInfo",
    "ir.subgraph": "Subgraph",
    "loading": "load",
    "model": "Model",
}

if TYPE_CHECKING:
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
    from jitnet.graph.ir.interface import TensorInfo
    from jitnet.graph.ir.subgraph import Subgraph
    from jitnet.graph.loading import load
    from jitnet.graph.model import Model

else:

    def __getattr__(name: str) -> Any:
        """Imports on demand, since a model whose plans are saved needs little of this package."""
        if name == "backend":
            return importlib.import_module("jitnet.graph.backend")
        for home, names in _HOMES.items():
            if name in names.split():
                module = importlib.import_module(f"jitnet.graph.{home}")
                value = globals()[name] = getattr(module, "OnnxNode" if name == "Node" else name)
                return value
        raise AttributeError(f"module 'jitnet.graph' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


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
