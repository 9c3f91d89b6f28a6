"""onnxruntime's Python API over a `Model`, so its programs run after `import jitnet as ort`."""

from __future__ import annotations

import enum
import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx

from jitnet.backends import cancellation
from jitnet.backends.cpu.runtime.threads import set_threads
from jitnet.errors import ArgumentError
from jitnet.graph.execution.validation import check_names
from jitnet.graph.io.proto import ModelSource
from jitnet.graph.io.tensors import tensor_info
from jitnet.graph.model import load
from jitnet.runtime.devices import devices, gpu_name

Provider = str | tuple[str, Mapping[str, Any]]

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


class GraphOptimizationLevel(enum.IntEnum):
    """ORT_DISABLE_ALL runs a model node by node. All other levels fuse it."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Has no effect: kernels run one after another, each on all threads."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class SessionOptions:
    """Only the first two settings have an effect. The others tune what jitnet does not have."""

    intra_op_num_threads: int = 0
    """Unless it is 0, sets the thread count of the whole process."""
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = ""
    optimized_model_filepath: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Stores an onnxruntime setting, which has no effect."""
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """Returns a stored setting."""
        if key not in self._entries:
            raise ArgumentError(f"these options have no entry {key!r}")
        return self._entries[key]


class RunOptions:
    """Setting `terminate` from another thread stops a run between two kernels."""

    def __init__(self) -> None:
        self._stop = threading.Event()

    @property
    def terminate(self) -> bool:
        """Whether the runs that were given these options must stop."""
        return self._stop.is_set()

    @terminate.setter
    def terminate(self, wanted: bool) -> None:
        (self._stop.set if wanted else self._stop.clear)()


class NodeArg(NamedTuple):
    """The declaration of an input or an output."""

    name: str
    type: str | None
    """Such as "tensor(float)"."""
    shape: list[int | str | None]


class ModelMetadata(NamedTuple):
    """The metadata fields of a model file."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """A model on the first available of `providers`; by default, on the CPU."""

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        self._options = options = sess_options or SessionOptions()
        for setting in ("enable_profiling", "optimized_model_filepath"):
            if getattr(options, setting):
                warnings.warn(f"jitnet writes no file for {setting}", stacklevel=2)
        optimize = int(options.graph_optimization_level) != GraphOptimizationLevel.ORT_DISABLE_ALL
        self.model = load(path_or_bytes, _device(providers, provider_options), optimize=optimize)
        """The underlying `Model`."""
        self._feedable = dict.fromkeys(value.name for value in self._proto.graph.input)
        if options.intra_op_num_threads:
            set_threads(options.intra_op_num_threads)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The outputs `output_names` in their order, or else all. Only inputs may be fed."""
        check_names(input_feed, self._feedable)
        names = output_names or [info.name for info in self.model.outputs]
        token = cancellation.STOP.set(run_options._stop if run_options else None)
        try:
            cancellation.check()
            results = self.model.run(input_feed, output_names or None)
        finally:
            cancellation.STOP.reset(token)
        return [results[name] for name in names]

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that must be fed."""
        constants = self.model.graph.constants
        return [_node_arg(x) for x in self._proto.graph.input if x.name not in constants]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        constants = self.model.graph.constants
        return [_node_arg(x) for x in self._proto.graph.input if x.name in constants]

    def get_outputs(self) -> list[NodeArg]:
        """The model's outputs."""
        return list(map(_node_arg, self._proto.graph.output))

    def get_modelmeta(self) -> ModelMetadata:
        """The file's metadata."""
        proto = self._proto
        return ModelMetadata(
            proto.producer_name,
            proto.graph.name,
            proto.graph.doc_string,
            proto.domain,
            proto.doc_string,
            proto.model_version if proto.HasField("model_version") else 2**63 - 1,
            {entry.key: entry.value for entry in proto.metadata_props},
        )

    def get_session_options(self) -> SessionOptions:
        """The options that it was made with."""
        return self._options

    def get_providers(self) -> list[str]:
        """The provider in use, followed by its fallbacks."""
        return [_CPU] if self.model.device == "cpu" else [_CUDA, _CPU]

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Moves the model to the first available of `providers`."""
        self.model.to(_device(providers, provider_options))

    @property
    def _proto(self) -> onnx.ModelProto:
        return self.model._lifted.store.parsed.proto


def _device(providers: Sequence[Provider] | None, options: Sequence[Any] | None) -> str:
    """The device of the first available provider. Warns of each unavailable one before it."""
    if isinstance(providers, str) or (options and len(options) != len(providers or ())):
        raise ArgumentError("providers must be a list, and provider_options as long as it is")
    for position, provider in enumerate(providers or ()):
        given = options[position] if options else {}
        name, settings = (provider, given) if isinstance(provider, str) else provider
        if name == _CPU:
            break
        if name in (available := get_available_providers()):
            return gpu_name(int(settings.get("device_id", 0)))
        warnings.warn(f"{name} is not among the available providers, {available}", stacklevel=3)
    return "cpu"


def _node_arg(value: onnx.ValueInfoProto) -> NodeArg:
    info = tensor_info(value.name, value.type)
    shape = () if info.sequence else info.shape or ()
    return NodeArg(value.name, _type_name(value.type), list(shape))


def _type_name(kind: onnx.TypeProto) -> str | None:
    """Formats a type as onnxruntime does."""

    def element(number: int) -> str:
        return onnx.TensorProto.DataType.Name(number).lower()

    match kind.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({element(kind.tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({_type_name(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({element(kind.map_type.key_type)},{_type_name(kind.map_type.value_type)})"
    return None


def get_available_providers() -> list[str]:
    """The providers that this machine has, the fastest first."""
    return [_CUDA, _CPU] if "cuda" in devices() else [_CPU]


def get_device() -> str:
    """Returns "GPU" if there is one, and otherwise "CPU"."""
    return "GPU" if _CUDA in get_available_providers() else "CPU"
