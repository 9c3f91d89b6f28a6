"""onnxruntime's Python interface, on jitnet's kernels: `import jitnet.ort as ort`."""

import importlib.util
from typing import TYPE_CHECKING, Any

from jitnet.graph.ir.interface import ModelMetadata
from jitnet.ort import capi as capi
from jitnet.ort import installation
from jitnet.ort import transformers as transformers
from jitnet.ort.binding import IOBinding
from jitnet.ort.environment import (
    VERSION,
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    get_version_string,
    preload_dlls,
    set_default_logger_callback,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from jitnet.ort.installation import install
from jitnet.ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from jitnet.ort.providers import OrtDevice, get_all_providers, get_available_providers, get_device
from jitnet.ort.session import InferenceSession
from jitnet.ort.signature import NodeArg
from jitnet.ort.values import OrtValue

__version__ = version = VERSION
SessionIOBinding = IOBinding

if TYPE_CHECKING:
    from jitnet.graph import backend as backend
else:

    def __getattr__(name: str) -> Any:
        """Serves `from onnxruntime import quantization`, which Python would seek in this folder."""
        if name == "backend":  # it imports onnx
            return importlib.import_module("jitnet.graph.backend")
        is_tool = name in installation.TOOLS and installation.is_installed()
        if is_tool and importlib.util.find_spec(tool := f"onnxruntime.{name}"):
            return importlib.import_module(tool)
        raise AttributeError(f"jitnet.ort does not have onnxruntime's {name!r}")


__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtDevice",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_callback",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]
