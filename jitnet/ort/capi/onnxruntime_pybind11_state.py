"""The names that programs import from onnxruntime's extension module."""

# ruff: noqa: F401

from jitnet.graph.ir.interface import ModelMetadata
from jitnet.ort.environment import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    get_version_string,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from jitnet.ort.errors import (
    DeviceReset,
    EngineError,
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    ModelLoadCanceled,
    ModelLoaded,
    ModelRequiresCompilation,
    NoModel,
    NoSuchFile,
    NotFound,
    NotImplemented,
    RuntimeException,
)
from jitnet.ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from jitnet.ort.providers import OrtDevice, get_all_providers, get_available_providers, get_device
from jitnet.ort.signature import NodeArg
from jitnet.ort.values import OrtValue
