"""Tensors, operations and models, run by kernels that are generated just in time."""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":
    raise ImportError("jitnet supports Linux, not Windows; on Windows, run it under WSL 2")

_HOMES = {
    "graph": "Decoder Model export load",
    "ort": "ExecutionMode GraphOptimizationLevel InferenceSession RunOptions SessionOptions "
    "get_available_providers get_device",
    "backends.cpu.runtime.threads": "get_threads set_threads",
    "runtime.devices": "devices synchronize",
    "runtime.stats": "stats",
}
"""The names that running a saved model needs. All others are imported together, from `_api`."""

if TYPE_CHECKING:
    from jitnet._api import *  # noqa: F403
else:
    from jitnet.utils.lazy import imported as _imported

    def __getattr__(name: str) -> Any:
        """Imports on demand, since the compiler, onnx and torch each take long to import."""
        if name == "__version__":
            return _installed_version()
        if home := next((home for home, names in _HOMES.items() if name in names.split()), None):
            value = globals()[name] = getattr(_imported(f"jitnet.{home}"), name)
            return value
        if name.endswith("Error") and hasattr(errors := __getattr__("errors"), name):
            return getattr(errors, name)
        if name == "__all__" or (name.isidentifier() and not name.startswith("_")):
            if importlib.util.find_spec(f"jitnet.{name}"):
                return importlib.import_module(f"jitnet.{name}")
            api = vars(_imported("jitnet._api"))
            globals().update({x: api[x] for x in ("__all__", *api["__all__"]) if x in api})
            if name in globals():
                return globals()[name]
        raise AttributeError(f"module 'jitnet' has no attribute {name!r}")

    def _installed_version() -> str:
        metadata = importlib.import_module("importlib.metadata")
        try:
            return metadata.version("jitnet")
        except metadata.PackageNotFoundError:  # a source tree that is not installed
            return "0+unknown"

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
