"""The options of a session and of a run."""

from __future__ import annotations

import enum
import operator
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jitnet.graph.io.overrides import Overrides
from jitnet.ort.errors import misuse, refusal
from jitnet.ort.providers import Provider
from jitnet.ort.values import OrtValue

_ONLY_VALUES = {
    "session.enable_quant_qdq_cleanup": "0",
    "session.qdq_matmulnbits_accuracy_level": "1",
    "session.gqa_value_layout": "BNSH",
    "session.moe.offload.tail_substitution_threshold": "0",
    "session.load_model_format": "ONNX",
    "session.save_model_format": "ONNX",
    "optimization.enable_gelu_approximation": "0",
    "optimization.enable_cast_chain_elimination": "0",
    "mlas.enable_gemm_fastmath_arm64_bfloat16": "0",
    "mlas.qnbit.force_fp32": "0",
    "ep.context_enable": "0",
}
"""The config entries that change results or files, each with the value that jitnet follows."""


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


class ExecutionOrder(enum.IntEnum):
    """Has no effect: the compiler orders the kernels."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False)
class SessionOptions:
    """A session reads these when it is made. Settings that only tune onnxruntime have no effect."""

    intra_op_num_threads: int = 0
    """If positive, the session has that many threads of its own, and not the process's."""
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
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    """Where to save the model, with its overrides. Its nodes are unchanged."""
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _overrides: Overrides = field(default_factory=Overrides, init=False, repr=False)
    _providers: list[Provider] = field(default_factory=list, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Stores a setting. One that would change the results is refused."""
        if _ONLY_VALUES.get(key, value) != value:
            raise refusal(f"the setting {key}={value!r}; it follows {_ONLY_VALUES[key]!r}")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """Returns a stored setting."""
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fixes the size of the inputs' axes that are called `name`."""
        self._overrides.sizes.setdefault(name, _size(name, size))

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Fixes the size of the inputs' axes that have a denotation, such as "DATA_BATCH"."""
        self._overrides.denoted_sizes.setdefault(denotation.lower(), _size(denotation, size))

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Replaces an initializer. Each session copies `value` when it is made."""
        _add(self._overrides.initializers, name, value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Gives initializers that the model keeps in external data, which is then not read."""
        if len(names) != len(values):
            raise misuse(f"there are {len(names)} names for {len(values)} initializers")
        for name, value in zip(names, values, strict=True):
            _add(self._overrides.external_initializers, name, value)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Gives the contents of the model's external data files."""
        if not len(names) == len(buffers) == len(lengths):
            raise misuse("there must be one buffer and one length for each file's name")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            content = np.frombuffer(buffer, np.uint8)[:length]
            self._overrides.files[name.removeprefix("./")] = content

    def add_provider(self, name: str, options: Mapping[str, Any]) -> None:
        """Adds a provider, for the sessions that are given none."""
        self._providers.append((name, dict(options)))

    def has_providers(self) -> bool:
        """Whether `add_provider` has been called."""
        return bool(self._providers)

    def register_custom_ops_library(self, path: str) -> None:
        """Refused, since such a library is built against onnxruntime."""
        raise refusal(f"custom op libraries, such as {path!r}; write the op for jn.load(ops=...)")


class RunOptions:
    """Setting `terminate` from another thread stops a run between two kernels."""

    def __init__(self) -> None:
        self.log_severity_level, self.log_verbosity_level, self.logid = -1, 0, ""
        self.only_execute_path_to_fetches = False  # no other node ever runs
        self._stop = threading.Event()
        self._entries: dict[str, str] = {}

    @property
    def terminate(self) -> bool:
        """Whether the runs that were given these options must stop."""
        return self._stop.is_set()

    @terminate.setter
    def terminate(self, wanted: bool) -> None:
        (self._stop.set if wanted else self._stop.clear)()

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Stores a setting."""
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        """Returns a stored setting."""
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: object) -> None:
        """Refused."""
        raise refusal("LoRA adapter files; feed the adapter's weights as inputs")


def _entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise misuse(f"these options have no entry {key!r}")
    return entries[key]


def _size(axis: str, size: int) -> int:
    if operator.index(size) < 0:
        raise misuse(f"the axis {axis!r} cannot have the size {size}")
    return operator.index(size)


def _add(arrays: dict[str, Any], name: str, value: OrtValue) -> None:
    if name in arrays:
        raise misuse(f"the initializer {name!r} has been given already")
    if not isinstance(value, OrtValue):
        raise misuse(f"the initializer {name!r} must be an OrtValue, not {type(value).__name__}")
    arrays[name] = value.numpy()
