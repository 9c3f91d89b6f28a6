"""Loading a session's model as its options say, with onnxruntime's class for each failure."""

from __future__ import annotations

import os
from dataclasses import replace

from jitnet.errors import ArgumentError, JitnetError, ModelError, UnsupportedError
from jitnet.graph.io.declarations import judge_nodes
from jitnet.graph.io.proto import ModelSource, ParsedModel, is_in_memory
from jitnet.graph.model import Model, load
from jitnet.ort.errors import Fail, InvalidGraph, refusal, translated
from jitnet.ort.options import GraphOptimizationLevel, SessionOptions

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def parse(source: ModelSource, options: SessionOptions) -> ParsedModel:
    """Reads the model's file, with the overrides of `options`."""
    is_path = isinstance(source, str | os.PathLike)
    if not is_path and not is_in_memory(source):
        message = f"a model is a path, bytes or a ModelProto, not {type(source).__name__}"
        raise translated(ArgumentError(message), TypeError)
    folder = "" if is_path else options._entries.get(_DATA_FOLDER, "")
    try:
        return ParsedModel(source, edit=replace(options._overrides, folder=folder).apply)
    except JitnetError as error:
        raise translated(error) from None


def build(parsed: ParsedModel, options: SessionOptions, device: str) -> Model:
    """The model on `device`. It is also saved, if `options` ask for that."""
    if (target := os.fspath(options.optimized_model_filepath or "")).endswith(".ort"):
        raise refusal(f"the .ort format, which optimized_model_filepath={target!r} asks for")
    if device == "cpu" and options._entries.get("session.disable_cpu_ep_fallback") == "1":
        raise translated(ArgumentError("no GPU is in use, and the options rule out the CPU"))
    optimize = int(options.graph_optimization_level) != GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        model = load(parsed, device, optimize=optimize)
    except JitnetError as error:
        raise translated(error, _class_of(error, parsed)) from None
    try:
        if target:
            model.save(target)
    except (JitnetError, OSError) as error:
        raise translated(error, Fail) from None
    return model


def _class_of(error: JitnetError, parsed: ParsedModel) -> type[Exception] | None:
    """The class for a graph that was refused, where that depends on whether its nodes are valid."""
    verdict = judge_nodes(parsed.proto) if isinstance(error, ModelError) else "valid"
    if verdict == "invalid":
        return InvalidGraph
    return Fail if verdict == "unknown" and isinstance(error, UnsupportedError) else None
