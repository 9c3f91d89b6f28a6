"""Training checkpoints: save a run to one safetensors file, and resume from it.

Tensors are named `model/<name>`, `optimizer/<position>/<name>` and `random`. The metadata holds the
format's version, the settings as JSON, and a checksum of both settings and tensors. The rest of an
optimizer's state is among the settings, where `{"__tensor__": "nested/<n>"}` stands for a tensor.
"""

from __future__ import annotations

import functools
import json
import os
import zlib
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jitnet.compiler.ir.dtypes import Array, as_dtype
from jitnet.eager.ops import rng
from jitnet.eager.tensors import Tensor
from jitnet.errors import ArgumentError, JitnetError, MissingModelError, ModelError
from jitnet.lang.tracing import ACTIVE, trace_error
from jitnet.nn.module import Module
from jitnet.nn.tied import untied_optimizer_state
from jitnet.utils.atomic import Sources, check_spares, replacing

FORMAT_VERSION = "1"
_TENSOR = "__tensor__"


def save_checkpoint(
    path: str | os.PathLike[str], model: Module, optimizer: Any = None, scheduler: Any = None
) -> None:
    """Save the model, optimizer, scheduler and random state. The file is replaced atomically."""
    _check_call(model)
    check_spares(path, sources_of([model]))
    tensors: dict[str, Any] = {f"model/{name}": x for name, x in model.state_dict().items()}
    tensors["random"] = rng.get_state()
    settings = {}
    if optimizer is not None:
        settings["optimizer"] = dict(optimizer.state_dict())
        if others := _split_state(settings["optimizer"].pop("state"), tensors):
            settings["optimizer"]["state"] = others
    if scheduler is not None:
        settings["scheduler"] = scheduler.state_dict()
    text = json.dumps(settings, default=functools.partial(_plain, tensors))
    arrays = {name: np.asarray(x, order="C") for name, x in tensors.items()}
    metadata = {"jitnet_checkpoint": FORMAT_VERSION, "settings": text}
    metadata["checksum"] = _checksum(text, arrays)
    with replacing(path) as partial:
        try:
            safetensors.numpy.save_file(arrays, partial, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {os.fspath(path)!r}: {error}") from None


def load_checkpoint(
    path: str | os.PathLike[str], model: Module, optimizer: Any = None, scheduler: Any = None
) -> None:
    """Restore what `save_checkpoint` wrote. If anything does not match, nothing is changed."""
    _check_call(model)
    name = os.fspath(path)
    settings, arrays = _read(name)
    if "optimizer" in settings:
        others = settings["optimizer"].get("state", ())
        state = settings["optimizer"]["state"] = {
            key: dict(value) if isinstance(key, int) else value for key, value in others
        }
        for key, array in _section(arrays, "optimizer/").items():
            position, _, part = key.partition("/")
            state.setdefault(int(position), {})[part] = array
        if optimizer is not None:
            settings["optimizer"] = untied_optimizer_state(
                model, _section(arrays, "model/"), optimizer, settings["optimizer"]
            )
    try:
        with ExitStack() as undo:
            for role, owner in (("optimizer", optimizer), ("scheduler", scheduler)):
                if owner is not None:
                    if role not in settings:
                        raise ArgumentError(f"it was saved without the {role}")
                    before = owner.state_dict()
                    owner.load_state_dict(settings[role])
                    undo.callback(owner.load_state_dict, before)
            model.load_state_dict(_section(arrays, "model/"))
            undo.pop_all()
    except JitnetError as error:
        raise ModelError(f"cannot load the checkpoint {name!r}: {error}") from None
    rng.set_state(arrays["random"])


def sources_of(modules: Iterable[Module]) -> Sources:
    """The source files of the loaded ONNX models among `modules` and their descendants."""
    parts = (part for module in modules for part in module.modules())
    found = (part._source_files() for part in parts if hasattr(part, "_source_files"))
    return {file: role for sources in found for file, role in sources.items()}


def _check_call(model: Any) -> None:
    if not isinstance(model, Module):
        raise ArgumentError(f"expected a path and then a Module, not a {type(model).__name__}")
    if ACTIVE.get() is not None:
        raise trace_error("a checkpoint is saved or loaded between steps, not under @jn.jit")


def _split_state(states: Mapping[Any, Any], tensors: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Add the parameters' named tensors to `tensors`. Returns the rest, as (key, value) pairs."""
    others = []
    for key, state in states.items():
        if not isinstance(key, int):
            others.append((key, state))
            continue
        if not isinstance(state, Mapping):
            raise ArgumentError(f"the state of a parameter must be a dict, not {state!r:.60}")
        is_named = {
            n: isinstance(n, str) and isinstance(x, Tensor | np.ndarray) for n, x in state.items()
        }
        tensors |= {f"optimizer/{key}/{n}": x for n, x in state.items() if is_named[n]}
        if rest := [(n, x) for n, x in state.items() if not is_named[n]]:
            others.append((key, rest))
    return others


def _plain(tensors: dict[str, Any], setting: Any) -> Any:
    """What JSON holds for a value that it has no type for."""
    if isinstance(setting, Tensor):
        tensors[name := f"nested/{len(tensors)}"] = setting
        return {_TENSOR: name}
    if not hasattr(setting, "tolist"):
        raise ArgumentError(f"a checkpoint holds numbers and strings as settings, not {setting!r}")
    return setting.tolist()


def _checksum(settings: str, arrays: Mapping[str, Array]) -> str:
    total = zlib.crc32(settings.encode())
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(f"{name}{array.dtype}{array.shape}".encode(), total)
        total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
    return f"{total:08x}"


def _section(arrays: Mapping[str, Array], prefix: str) -> dict[str, Array]:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def _read(path: str) -> tuple[dict[str, Any], dict[str, Array]]:
    """Read a checkpoint's settings and tensors, checking its version and checksum."""
    if not os.path.isfile(path):
        raise MissingModelError(f"there is no checkpoint file at {path!r}")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata, names = file.metadata() or {}, file.keys()
            if (version := metadata.get("jitnet_checkpoint")) != FORMAT_VERSION:
                found = "has no format version" if version is None else f"has version {version}"
                raise ModelError(
                    f"{path!r} is not a jitnet checkpoint of version {FORMAT_VERSION}: it {found}"
                )
            if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
                as_dtype("bfloat16")  # registers the dtype with numpy
            arrays = {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, TypeError) as error:
        raise ModelError(f"{path!r} is not a whole safetensors file: {error}") from None
    settings = metadata.get("settings", "")
    if metadata.get("checksum") != _checksum(settings, arrays):
        raise ModelError(f"the checkpoint {path!r} is damaged: its checksum does not match")
    return json.loads(settings, object_hook=lambda x: arrays.get(x.get(_TENSOR, ""), x)), arrays
