"""`ModelCache`: finds a model's entries in the plan cache, by the contents of its files.

The main file's digest names a manifest, which lists the data files and the model's interface. The
digests of all files, the options and the device's target then name the index of its plans.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from jitnet.backends.protocol import Backend
from jitnet.errors import JitnetError
from jitnet.graph.caching.runs import ModelPlans, decode_info, encode_info
from jitnet.graph.io.model_files import ModelFiles, NotCopied
from jitnet.graph.ir.interface import Declaration, Declarations, ModelMetadata, TensorInfo
from jitnet.runtime import disk_cache, kernel_cache, plan_cache
from jitnet.runtime.devices import backend_of
from jitnet.utils import locks
from jitnet.utils.lazy import LazyModule

if TYPE_CHECKING:
    from jitnet.graph.io import declarations, proto
    from jitnet.graph.io.overrides import Overrides
    from jitnet.graph.ir.graph import OnnxGraph
else:
    declarations = LazyModule("jitnet.graph.io.declarations")
    proto = LazyModule("jitnet.graph.io.proto")

_LARGE_FILE = 1 << 16  # bytes; such a model has enough kernels to compile them in parallel


class Manifest(NamedTuple):
    """What is known of a model without parsing it."""

    data: tuple[str, ...]
    """The location of each external data file."""
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    declared: Declarations


class ModelCache:
    """One model's files, and its saved plans for each device. `of` makes one."""

    def __init__(
        self,
        files: ModelFiles,
        backend: Backend,
        precision: Any,
        size_hint: Any,
        overrides: Overrides | None,
    ) -> None:
        self.precision, self.size_hint, self._overrides = precision, size_hint, overrides
        self.starts_symbolic: Callable[[TensorInfo], bool] | None = None
        """If it holds for an input, the dynamic axes are symbolic from the first call on."""
        self.ahead: Backend | None = None
        """While compiling ahead: the backend that the plans are saved for."""
        self._files: ModelFiles | None = files
        self._parsed: proto.ParsedModel | None = None
        self._plans: dict[str, ModelPlans] = {}
        sizes = (overrides.sizes, overrides.denoted_sizes) if overrides else ({}, {})
        self._name = plan_cache.key_of(files.main.digest, [sorted(x.items()) for x in sizes])
        self.manifest = _decoded(plan_cache.read(self._name, "model"))
        if self.manifest is None:
            if files.main.size >= _LARGE_FILE:
                kernel_cache.warm_up(backend)
            self._parsed = self._parse(files)  # which finds the data files
        for location in self.manifest.data if self.manifest else ():
            files.copy_data(location)
        files.check_unchanged()
        self._data = sorted((at, copy.digest) for at, copy in files.data.items())
        self._files = None if self._parsed else files

    @classmethod
    def of(
        cls,
        source: Any,
        device: str,
        precision: Any = 32,
        size_hint: Any = None,
        overrides: Overrides | None = None,
    ) -> ModelCache | None:
        """The cache for a path or for bytes; None if these arguments rule one out."""
        is_plain = type(precision) in (int, str) and type(size_hint) in (int, type(None))
        if not (is_plain and backend_of(device).plan_targets and plan_cache.is_enabled()):
            return None
        if isinstance(source, str | os.PathLike):
            source = Path(os.fsdecode(source))
            if source.suffix.lower() == ".json":  # a layer list
                return None
        elif type(source) is not bytes:
            return None
        try:
            files = ModelFiles(source, disk_cache.most_bytes() // 2)
            return cls(files, backend_of(device), precision, size_hint, overrides)
        except NotCopied:
            return None

    def _parse(self, files: ModelFiles) -> proto.ParsedModel:
        return proto.ParsedModel(files, edit=self._overrides.apply if self._overrides else None)

    @property
    def parsed(self) -> proto.ParsedModel:
        """The model, as it was when it was loaded."""
        if self._parsed is None:
            with locks.TRACE:
                if self._files is not None:
                    self._parsed, self._files = self._parse(self._files), None
        assert self._parsed is not None
        return self._parsed

    def describe(self, graph: OnnxGraph) -> None:
        """Saves the manifest, now that the model has loaded as `graph`."""
        if self.manifest is None:
            try:
                declared = declarations.declarations(self.parsed.proto)
            except (JitnetError, ValueError):  # in a declaration that the graph does not use
                return
            data = tuple(location for location, _ in self._data)
            self.manifest = Manifest(data, [*graph.inputs], [*graph.outputs], declared)
            disk_cache.write(self._name, plan_cache.encoded(_encoded(self.manifest)), "model")

    def plans(self, device: str) -> ModelPlans | None:
        """The saved plans for `device`, unless it keeps none."""
        backend = backend_of(device)
        if device not in self._plans and backend.plan_targets and self.manifest:
            options = self._name, self._data, self.precision, self.size_hint
            targets = (self.ahead or backend).plan_targets
            own, *others = (plan_cache.key_of(options, target) for target in targets)
            index = plan_cache.Index(own, others, is_fresh=self.ahead is not None)
            outputs = tuple(info.name for info in self.manifest.outputs)
            symbolic = self.starts_symbolic and any(map(self.starts_symbolic, self.manifest.inputs))
            plans = ModelPlans(index, backend, outputs, bool(symbolic), self.ahead)
            self._plans.setdefault(device, plans)
        return self._plans.get(device)

    def forget(self, device: str) -> None:
        """Lets go of the plans that are loaded on `device`."""
        self._plans.pop(device, None)

    def is_warm(self, device: str) -> bool:
        """Whether the model has run before, so that parsing it can wait."""
        plans = self.plans(device) if self._parsed is None else None
        return plans is not None and bool(plans.index.records)


def _encoded(manifest: Manifest) -> Any:
    inputs, defaults, feedable, outputs, metadata = manifest.declared
    infos = [[*map(encode_info, x)] for x in (manifest.inputs, manifest.outputs, feedable)]
    sides = [[(encode_info(x.info), *x[1:]) for x in side] for side in (inputs, defaults, outputs)]
    return manifest.data, infos, sides, metadata[:-1], [*metadata.custom_metadata_map.items()]


def _decoded(content: Any) -> Manifest | None:
    if content is None:
        return None
    data, infos, sides, fields, custom = content
    inputs, outputs, feedable = ([*map(decode_info, x)] for x in infos)
    required, defaults, results = (
        [Declaration(decode_info(info), kind, list(shape)) for info, kind, shape in side]
        for side in sides
    )
    metadata = ModelMetadata._make((*fields, dict(custom)))
    declared = Declarations(required, defaults, feedable, results, metadata)
    return Manifest(data, inputs, outputs, declared)
