"""Loading a session's model as its options say, with onnxruntime's class for each failure."""

from __future__ import annotations

import functools
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from jitnet.errors import ArgumentError, JitnetError, ModelError, UnsupportedError
from jitnet.graph.caching.models import ModelCache
from jitnet.graph.ir.interface import TensorInfo
from jitnet.graph.loading import load
from jitnet.ort.errors import Fail, InvalidGraph, refusal, translated
from jitnet.ort.options import GraphOptimizationLevel, SessionOptions
from jitnet.ort.signature import Signature
from jitnet.utils.lazy import LazyModule

if TYPE_CHECKING:
    from jitnet.graph.io import declarations, proto
    from jitnet.graph.model import Model
else:
    declarations = LazyModule("jitnet.graph.io.declarations")
    proto = LazyModule("jitnet.graph.io.proto")

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def parse(
    source: proto.ModelSource, options: SessionOptions, device: str
) -> proto.ParsedModel | ModelCache:
    """Reads the model's file, with the overrides of `options`."""
    is_path = isinstance(source, str | os.PathLike)
    if not is_path and type(source) is not bytes and not proto.is_in_memory(source):
        message = f"a model is a path, bytes or a ModelProto, not {type(source).__name__}"
        raise translated(ArgumentError(message), TypeError)
    folder = "" if is_path else options._entries.get(_DATA_FOLDER, "")
    overrides = replace(options._overrides, folder=folder)
    try:
        sizes = overrides.only_sizes() if _optimizes(options) else None
        if sizes and (cache := ModelCache.of(source, device, overrides=sizes)):
            cache.starts_symbolic = _starts_symbolic if device == "cpu" else None
            if not cache.is_warm(device):
                cache.parsed  # noqa: B018 (so that its errors are those of reading)
            return cache
        return proto.ParsedModel(source, edit=overrides.apply)
    except JitnetError as error:
        raise translated(error) from None


def _optimizes(options: SessionOptions) -> bool:
    return int(options.graph_optimization_level) != GraphOptimizationLevel.ORT_DISABLE_ALL


def _starts_symbolic(info: TensorInfo) -> bool:
    """Texts, sounds, images of any size and key-value caches seldom have the same shape twice."""
    return not all(isinstance(size, int) for size in (info.shape or ())[1:])


def _proto(parsed: proto.ParsedModel | ModelCache) -> Any:
    return (parsed.parsed if isinstance(parsed, ModelCache) else parsed).proto


def signature(parsed: proto.ParsedModel | ModelCache) -> Signature:
    """The model's inputs and outputs."""
    if isinstance(parsed, ModelCache) and parsed.manifest:
        return Signature(parsed.manifest.declared, functools.partial(_proto, parsed))
    model = _proto(parsed)
    return Signature(declarations.declarations(model), lambda: model)


def build(parsed: proto.ParsedModel | ModelCache, options: SessionOptions, device: str) -> Model:
    """The model on `device`. It is also saved, if `options` ask for that."""
    if (target := os.fspath(options.optimized_model_filepath or "")).endswith(".ort"):
        raise refusal(f"the .ort format, which optimized_model_filepath={target!r} asks for")
    if device == "cpu" and options._entries.get("session.disable_cpu_ep_fallback") == "1":
        raise translated(ArgumentError("no GPU is in use, and the options rule out the CPU"))
    try:
        model = load(parsed, device, optimize=_optimizes(options))
    except JitnetError as error:
        raise translated(error, _class_of(error, parsed)) from None
    try:
        if target:
            model.save(target)
    except (JitnetError, OSError) as error:
        raise translated(error, Fail) from None
    return model


def _class_of(error: JitnetError, parsed: proto.ParsedModel | ModelCache) -> type[Exception] | None:
    """The class for a graph that was refused, where that depends on whether its nodes are valid."""
    is_refused = isinstance(error, ModelError)
    verdict = declarations.judge_nodes(_proto(parsed)) if is_refused else "valid"
    if verdict == "invalid":
        return InvalidGraph
    return Fail if verdict == "unknown" and isinstance(error, UnsupportedError) else None
