"""`jitnet compile`: fill a cache folder, so that no later process traces or compiles the model."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jitnet.backends.protocol import Backend
from jitnet.cli import inputs, reports
from jitnet.errors import ArgumentError, BoundsError, InputError, ShapeError
from jitnet.graph import Decoder, Model, TensorInfo, load
from jitnet.graph.caching.models import ModelCache
from jitnet.runtime import disk_cache
from jitnet.runtime.devices import backend_for_architecture, backend_of, canonical_device

_Shapes = dict[str, tuple[int, ...]]
_BATCH, _LENGTH = 2, 64


def execute(options: argparse.Namespace) -> None:
    """Save the model's plans, for any size of its dynamic axes and for the given shapes."""
    device = canonical_device(options.device)
    target = backend_for_architecture(options.arch) if options.arch else backend_of(device)
    with _cache_folder(options.cache) as folder:
        before = set(disk_cache.entries())
        for model in _compiled(options, device, target):
            plans = model._cache and model._cache.plans(device)
            if not (plans and plans.is_complete):
                raise ArgumentError(
                    f"cannot save the plans in {folder}: it is read-only or full, or the weights "
                    "take over half of JITNET_CACHE_SIZE"
                )
            if not plans.index.records:
                raise ArgumentError("the plans of a model that is random or complex are not saved")
        if options.cache:
            _share(set(disk_cache.entries()) - before)
        size = sum(path.stat().st_size for path in disk_cache.entries())
    if options.json:
        reports.print_json({"folder": str(folder), "target": target.target, "bytes": size})
    else:
        print(f"Compiled {options.model} for {target.target}; {folder} holds {size / 1e6:.1f} MB")


@contextlib.contextmanager
def _cache_folder(chosen: Path | None) -> Iterator[Path]:
    old = os.environ.get("JITNET_CACHE_DIR", "")
    if chosen:
        try:
            chosen.mkdir(mode=0o755, parents=True, exist_ok=True)
        except OSError as error:
            raise ArgumentError(f"cannot make the folder {chosen}: {error.strerror}") from None
        os.environ["JITNET_CACHE_DIR"] = str(chosen)
    try:
        yield disk_cache.folder()
    finally:
        os.environ["JITNET_CACHE_DIR"] = old


def _share(written: set[Path]) -> None:
    """An image is often built by root and run by another user, who must be able to read it."""
    os.umask(umask := os.umask(0o022))
    for path in {*written, *(x for x in disk_cache.entries() if x.suffix != ".kernel")}:
        with contextlib.suppress(OSError):
            if path.stat().st_mode & 0o777 == 0o600:
                path.chmod(0o644 & ~umask)


def _loaded(options: argparse.Namespace, device: str, target: Backend, symbolic: bool) -> Model:
    if (cache := ModelCache.of(options.model, device, options.precision)) is None:
        load(options.model, device, precision=options.precision)  # which names a fault of the file
        raise ArgumentError(
            f"{options.model} has no plans to save on {device!r}: that takes the CPU or a GPU, an "
            "ONNX file of at most half of JITNET_CACHE_SIZE, and no JITNET_DEBUG"
        )
    cache.ahead, cache.starts_symbolic = target, lambda _: symbolic
    return load(cache, device, precision=options.precision)


def _compiled(options: argparse.Namespace, device: str, target: Backend) -> Iterator[Model]:
    model = _loaded(options, device, target, symbolic=True)
    if options.max_length:
        decoder = Decoder(model, options.max_length)
        for prompt in ([0, 0], [0, 0], [0]):
            with contextlib.suppress(InputError):  # a short cache is full before the last
                list(decoder.generate(prompt, 3))
        yield model
        return
    examples = list(_examples(model, options))
    for feeds in examples:
        _prepare(model, feeds)
        for shapes in _other_shapes(model.inputs, feeds):
            with contextlib.suppress(ShapeError, BoundsError, InputError):  # the model rules it out
                _prepare(model, {n: _resized(x, shapes.get(n)) for n, x in feeds.items()})
    yield model
    if (options.shape or options.inputs) and any(map(_dynamic_axes, model.inputs)):
        for feeds in examples:
            _prepare(exact := _loaded(options, device, target, symbolic=False), feeds)
            yield exact


def _prepare(model: Model, feeds: Mapping[str, Any]) -> None:
    try:
        prepared, fed = model._prepared(feeds)
        prepared.plans(fed, compiled=True)
    except (ShapeError, BoundsError) as error:
        made = "; ".join(reports.described(*pair) for pair in feeds.items())
        advice = "Choose others with --shape or --inputs"
        raise InputError(f"{error}. The inputs were {made}. {advice}") from None


def _dynamic_axes(info: TensorInfo) -> list[int]:
    shape = () if info.sequence else info.shape or ()
    return [axis for axis, size in enumerate(shape) if not isinstance(size, int)]


def _examples(model: Model, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The inputs that are traced. Each further `--shape` for an input starts another example."""
    if options.inputs:
        yield inputs.from_file(model, options.inputs)
        return
    given: dict[str, list[tuple[int, ...]]] = {}
    for name, shape in options.shape:
        given.setdefault(name, []).append(shape)
    usual = {
        info.name: tuple(
            size if isinstance(size, int) else _LENGTH if axis else _BATCH
            for axis, size in enumerate(info.shape or ())
        )
        for info in model.inputs
        if _dynamic_axes(info) and not given
    }
    for number in range(max(map(len, given.values()), default=1)):
        shapes = {name: own[min(number, len(own) - 1)] for name, own in given.items()}
        yield inputs.at_random(model.inputs, usual | shapes)


def _other_shapes(infos: Sequence[TensorInfo], feeds: Mapping[str, Any]) -> Iterator[_Shapes]:
    """Sizes that often fail a trace's guards. One that passes them costs nothing."""
    infos = [x for x in infos if _dynamic_axes(x) and feeds.get(x.name) is not None]
    is_text = all(len(info.shape or ()) <= 2 for info in infos)
    for batch, scale in itertools.product((_BATCH, 1), (1, 4, 0)[: 2 + is_text]):
        shapes = {}
        for info in infos:
            shape, axes = list(feeds[info.name].shape), _dynamic_axes(info)
            shape[axes[-1]] = max(shape[axes[-1]] * scale, 1)
            if axes[0] == 0 and len(shape) > 1:
                shape[0] = batch
            shapes[info.name] = tuple(shape)
        yield shapes


def _resized(value: Any, shape: tuple[int, ...] | None) -> Any:
    return value if shape is None else np.resize(value, shape)
