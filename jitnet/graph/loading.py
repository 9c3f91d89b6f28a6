"""`load`, which makes a `Model`. One whose plans are saved is parsed only once that is needed."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, cast

from jitnet.graph.caching.models import ModelCache
from jitnet.graph.ir.interface import TensorInfo
from jitnet.runtime import profiling
from jitnet.runtime.devices import canonical_device
from jitnet.utils import locks
from jitnet.utils.lazy import LazyModule

if TYPE_CHECKING:
    from jitnet.eager.guards import observer
    from jitnet.eager.jit.specialization import SizeHint
    from jitnet.graph import model
    from jitnet.graph.io.proto import ModelSource, ParsedModel
else:
    observer = LazyModule("jitnet.eager.guards.observer")
    model = LazyModule("jitnet.graph.model")


def load(
    source: ModelSource | ParsedModel | ModelCache,
    device: str = "cpu",
    mode: str = "inference",
    precision: int | str = 32,
    *,
    size_hint: SizeHint = None,
    optimize: bool = True,
    keep_on_cpu: Iterable[str] = (),
    ops: Mapping[str, Callable[..., Any]] | None = None,
) -> model.Model:
    """Loads an ONNX model from a path, from bytes or from a ModelProto.

    `mode="train"` makes its weights Variables. `precision` and `size_hint` are as in `jit`.
    `optimize=False` runs it node by node, unfused.
    `keep_on_cpu` names nodes or constants that stay on the host. `ops` maps "domain::Name" to the
    op for a custom node.
    """
    device = canonical_device(device)
    pinned = frozenset([keep_on_cpu] if isinstance(keep_on_cpu, str) else keep_on_cpu)
    # No key could cover all that the Python function of a custom node depends on.
    if mode == "inference" and optimize and not (pinned or ops):
        source = ModelCache.of(source, device, precision, size_hint) or source
    if isinstance(source, ModelCache) and source.is_warm(device):
        return cast("model.Model", DeferredModel(source, device))
    return model.build(source, device, mode, precision, size_hint, optimize, pinned, ops)


class DeferredModel:
    """A `Model` that has not been parsed. It runs saved plans, and becomes a `Model` for all else.

    So a process that only runs it imports neither onnx nor the compiler.
    """

    def __init__(self, cache: ModelCache, device: str) -> None:
        self._cache, self._device, self._saved = cache, device, cache.plans(device)

    @property
    def device(self) -> str:
        """The device that it runs on."""
        return self._device

    @property
    def inputs(self) -> list[TensorInfo]:
        """The tensors that must be fed."""
        assert self._cache.manifest is not None
        return list(self._cache.manifest.inputs)

    @property
    def outputs(self) -> list[TensorInfo]:
        """The tensors that a run returns by default."""
        assert self._cache.manifest is not None
        return list(self._cache.manifest.outputs)

    def run(
        self, inputs: Mapping[str, Any], outputs: Iterable[str] | None = None
    ) -> dict[str, Any]:
        """As `Model.run`."""
        return self._run(inputs, outputs)

    def _run(
        self, inputs: Mapping[str, Any], outputs: Iterable[str] | None, as_tensors: bool = False
    ) -> dict[str, Any]:
        if outputs is not None:
            outputs = (outputs,) if isinstance(outputs, str) else tuple(outputs)
        plans = vars(self).get("_saved")  # another thread may have completed it
        is_plain = plans and isinstance(inputs, Mapping) and not (as_tensors or profiling.OPEN)
        if plans and is_plain and (results := plans.run(inputs, outputs)) is not None:
            return cast("dict[str, Any]", results)
        return _completed(self)._run(inputs, outputs, as_tensors)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return _completed(self)(*args, **keywords)

    def __getattr__(self, name: str) -> Any:
        if not hasattr(model.Model, name) and not name.startswith("_"):
            raise AttributeError(f"'Model' object has no attribute {name!r}")
        return getattr(_completed(self), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        """For `isinstance`."""
        return model.Model

    def __dir__(self) -> Iterable[str]:
        return dir(_completed(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> model.Model:
        return _completed(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _completed(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        sides = (", ".join(info.name for info in side) for side in (self.inputs, self.outputs))
        return f"<jitnet model on {self.device}: {' -> '.join(sides)}>"


def _completed(deferred: Any) -> model.Model:
    """Parses the model, and turns `deferred` into it."""
    with locks.TRACE, observer.observing(False):
        if type(deferred) is DeferredModel:
            cache, device = deferred._cache, deferred._device
            arguments = cache, device, "inference", cache.precision, cache.size_hint
            whole = contextvars.Context().run(model.build, *arguments)  # outside any trace
            vars(deferred).update(vars(whole))
            vars(object)["__class__"].__set__(deferred, model.Model)
            del deferred._saved
    return cast("model.Model", deferred)
