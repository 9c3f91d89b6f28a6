"""`Decoder`: a language model with the key-value cache of the text that it has seen."""

from __future__ import annotations

import math
import mmap
import numbers
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from jitnet.backends.host import HostStorage
from jitnet.backends.protocol import Storage
from jitnet.compiler.ir.dtypes import Array, DType, is_integer
from jitnet.compiler.passes.mixed_precision import as_precision
from jitnet.eager.ops.arrays import zeros
from jitnet.eager.tensors import Tensor
from jitnet.errors import ArgumentError, BoundsError, InputError, OutOfMemoryError
from jitnet.graph.decoding.interface import interface_of
from jitnet.graph.decoding.programs import Program, Source
from jitnet.graph.decoding.sampling import chooser
from jitnet.graph.io.proto import ModelSource
from jitnet.graph.model import Model, load
from jitnet.lang.tracing import ACTIVE, trace_error
from jitnet.runtime.devices import backend_of, canonical_device
from jitnet.runtime.plan import Executable, Plans
from jitnet.utils.lru import LRUCache

_BLOCK, _GPU_BLOCK = 128, 512  # tokens; each new block costs a GPU one more CUDA graph
_GPU_LOOKAHEAD = 8  # steps that are launched before their tokens are read
_MOST_EXECUTABLES = 64


class Decoder:
    """Decodes from a decoder-only ONNX model, given as for `jn.load` or as a `jn.Model`.

    It holds one text, or one batch of equally long texts, of at most `max_length` tokens. `device`
    and `precision` are as in `jn.load`, or by default those of a `jn.Model`.
    """

    def __init__(
        self,
        model: ModelSource | Model,
        max_length: int = 2048,
        device: str | None = None,
        precision: int | str | None = None,
    ) -> None:
        self.max_length = _count("max_length", max_length, least=1)
        if not isinstance(model, Model):
            model = load(model, device or "cpu")
        settings = replace(model._settings, device=canonical_device(device or model.device))
        if precision is not None:
            settings = replace(settings, precision=as_precision(precision))
        self.device, self._backend = settings.device, backend_of(settings.device)
        block = _GPU_BLOCK if self._backend.cost_model.is_simt else _BLOCK
        weights = {name: model.constant(name) for name in model.graph.constants}
        capacity = -(-self.max_length // block) * block
        self._source = Source(interface_of(model.graph), weights, settings, capacity, block)
        self._programs: dict[tuple[int, bool], list[Program]] = {}
        self._executables: LRUCache[tuple[int, ...], Executable] = LRUCache(_MOST_EXECUTABLES)
        self.reset()

    def reset(self) -> None:
        """Forgets the text, and frees its cache."""
        self._buffers: list[Storage] = []
        self._batch = self._cached = 0
        self._unseen: list[int] = []
        """The last token that `generate` gave. It enters the cache with the next ones."""
        self._turn = object()

    @property
    def length(self) -> int:
        """The number of tokens in the text so far."""
        return self._cached + len(self._unseen)

    def __call__(self, ids: Any) -> Tensor:
        """Appends `ids` of shape (batch, n). Returns the logits that follow, as (batch, words)."""
        tokens = self._checked(ids)
        logits = self._append(tokens)
        self._batch, self._cached = len(tokens), self._cached + tokens.shape[1]
        self._unseen, self._turn = [], object()
        return logits

    def generate(
        self,
        prompt: Iterable[int],
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: Collection[int] | int = (),
    ) -> Iterator[int]:
        """Appends `prompt` to the text, and then yields and appends the tokens that follow.

        At temperature 0 each is the likeliest. A token in `stop` ends it, and is left out.
        """
        count = _count("max_new_tokens", max_new_tokens, least=0)
        choose = chooser(temperature, top_k, top_p, self.device)
        stops = list(stop) if isinstance(stop, Iterable) else [stop]
        ids = _integers(list(prompt) if isinstance(prompt, Iterator) else prompt)
        if ids.ndim != 1:
            raise InputError(f"a prompt is one list of token ids, but this has shape {ids.shape}")
        tokens = self._checked(ids[None])
        self._turn = object()
        return self._generate(
            tokens, count, choose, {_count("stop", x, 0) for x in stops}, self._turn
        )

    def _generate(
        self,
        tokens: Array,
        count: int,
        choose: Callable[[Tensor], Tensor],
        stop: set[int],
        turn: object,
    ) -> Iterator[int]:
        lookahead = _GPU_LOOKAHEAD if self._backend.cost_model.is_simt else 1
        self._check_turn(turn)
        logits = self._append(tokens)
        self._batch, self._cached, self._unseen = 1, self._cached + tokens.shape[1], []
        chosen = [choose(logits)._data]
        for left in range(count, 0, -1):
            self._check_turn(turn)
            self._check_room(1)
            if not chosen:
                ids = self._backend.write(np.array([self._unseen], np.int64))
                for start in range(self._cached, self._cached + min(lookahead, left)):
                    if start + 1 < self.max_length:
                        chosen.append(ids := choose(self._step(ids, start))._data)
            token = self._backend.read(chosen.pop(0)).item()
            self._cached, self._unseen = self.length, [] if token in stop else [token]
            if token in stop:
                return
            yield token

    def _check_turn(self, turn: object) -> None:
        if self._turn is not turn:
            raise InputError("this generation has ended, since its decoder was used or reset")

    def _check_room(self, count: int) -> None:
        if self.length + count > self.max_length:
            raise InputError(
                f"the text would have {self.length + count} tokens, but max_length is "
                f"{self.max_length}: call reset(), or make a Decoder with a greater max_length"
            )

    def _checked(self, ids: Any) -> Array:
        """The tokens that must enter the cache for `ids` to be its last."""
        if ACTIVE.get() is not None:
            raise trace_error("a Decoder is compiled already, and cannot be called under @jn.jit")
        tokens = _integers(ids)
        if tokens.ndim != 2 or not (tokens.size or (self._unseen and len(tokens))):
            raise InputError(f"ids must have a shape (batch, n), neither 0, not {tokens.shape}")
        batch = self._batch or self._source.interface.declared(0) or len(tokens)
        if len(tokens) != batch:
            advice = "; call reset() to change it" * bool(self._batch)
            raise InputError(f"the batch is {batch}, but these ids have {len(tokens)} rows{advice}")
        self._check_room(tokens.shape[1])
        return np.hstack([np.array([self._unseen], np.int64), tokens]) if self._unseen else tokens

    def _append(self, tokens: Array) -> Tensor:
        """Runs the model on `tokens`. They count as cached only once the caller says so."""
        (batch, count), interface = tokens.shape, self._source.interface
        size = 1 if interface.declared(1) == 1 else count
        executable = self._executable(batch, size, self._cached)
        _, words = executable.sizes.shape(executable.plan.graph.outputs[0][1])
        if (wrong := tokens[(tokens < 0) | (tokens >= words)]).size:
            raise BoundsError(f"the token id {wrong[0]} is not among the model's {words} words")
        if not self._cached:
            self._buffers = []
        for first in range(0, count, size):
            ids = self._backend.write(tokens[:, first : first + size])
            logits = self._step(ids, self._cached + first)
        return logits

    def _step(self, ids: Storage, start: int) -> Tensor:
        executable = self._executable(ids.shape[0], ids.shape[1], start)
        if not self._buffers:
            nodes = executable.plan.graph.inputs[2:]
            self._buffers = [self._zeros(executable.sizes.shape(x.shape), x.dtype) for x in nodes]
        position = self._backend.write(np.array(start, np.int64))
        logits, *self._buffers = executable([ids, position, *self._buffers])
        return Tensor(logits, self.device)

    def _zeros(self, shape: tuple[int, ...], dtype: DType) -> Storage:
        """Empty places must be finite. On the host they take no memory until they are used."""
        if not isinstance(self._backend, HostStorage):
            return zeros(shape, dtype, self.device)._data
        try:
            pages = mmap.mmap(
                -1, max(math.prod(shape) * dtype.itemsize, 1), access=mmap.ACCESS_COPY
            )
        except (OSError, OverflowError):
            raise OutOfMemoryError(f"the host has no room for a cache of shape {shape}") from None
        return np.ndarray(shape, dtype, pages)

    def _executable(self, batch: int, count: int, start: int) -> Executable:
        source = self._source
        is_padded = source.is_padded(count)
        key = batch, count, start // source.block + 1 if is_padded else start
        if (executable := self._executables.lookup(key)) is None:
            programs = self._programs.setdefault((batch, count == 1), [])
            if not (executable := next(filter(None, (x.bind(key[1:]) for x in programs)), None)):
                programs.append(source.program(batch, key[1:]))
                executable = programs[-1].bind(key[1:])
            assert executable is not None
            self._executables.put(key, executable)
        return executable

    def _plans(self, ids: Any) -> Plans:
        """The plan that a call with `ids` would run, for `explain`."""
        batch, count = self._checked(ids).shape
        executable = self._executable(batch, count, self._cached)
        return {executable.plan: executable.sizes}

    def __repr__(self) -> str:
        return f"<jitnet decoder on {self.device}: {self.length} of {self.max_length} tokens>"


def _count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not (isinstance(value, numbers.Integral) and int(value) >= least):
        raise ArgumentError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(value)


def _integers(ids: Any) -> Array:
    try:
        array = np.asarray(ids)
    except ValueError:
        raise InputError("the rows of token ids must be equally long") from None
    if array.size and not is_integer(array.dtype):
        raise InputError(f"token ids are integers, not {array.dtype}; tokenize a text first")
    return array.astype(np.int64)
