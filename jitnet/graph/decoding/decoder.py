"""`Decoder`: a language model with the key-value cache of the text that it has seen."""

from __future__ import annotations

import functools
import math
import mmap
import numbers
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jitnet.backends.host import HostStorage
from jitnet.backends.protocol import Storage
from jitnet.compiler.ir.dtypes import Array, DType, is_integer
from jitnet.errors import ArgumentError, BoundsError, InputError, OutOfMemoryError
from jitnet.graph.decoding.saved import Programs
from jitnet.graph.loading import DeferredModel, load
from jitnet.runtime.devices import backend_of, canonical_device
from jitnet.utils.lazy import LazyModule, is_imported

if TYPE_CHECKING:
    from jitnet.eager import tensors
    from jitnet.eager.ops import arrays
    from jitnet.graph.decoding import programs, sampling
    from jitnet.graph.io.proto import ModelSource
    from jitnet.graph.model import Model
    from jitnet.lang import tracing
    from jitnet.runtime.plan import Plans
else:
    tensors = LazyModule("jitnet.eager.tensors")
    arrays = LazyModule("jitnet.eager.ops.arrays")
    programs = LazyModule("jitnet.graph.decoding.programs")
    sampling = LazyModule("jitnet.graph.decoding.sampling")
    tracing = LazyModule("jitnet.lang.tracing")

_GPU_LOOKAHEAD = 8  # steps that are launched before their tokens are read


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
        whole: Any = model if hasattr(model, "_cache") else load(model, device or "cpu")
        self.device = canonical_device(device or whole.device)
        self._backend = backend_of(self.device)
        self._programs = _programs_of(whole, self.max_length, self.device, precision)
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

    def __call__(self, ids: Any) -> tensors.Tensor:
        """Appends `ids` of shape (batch, n). Returns the logits that follow, as (batch, words)."""
        tokens = self._checked(ids)
        logits = self._append(tokens)
        self._batch, self._cached = len(tokens), self._cached + tokens.shape[1]
        self._unseen, self._turn = [], object()
        return tensors.Tensor(logits, self.device)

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
        choose = self._chooser(temperature, top_k, top_p)
        stops = list(stop) if isinstance(stop, Iterable) else [stop]
        ids = _integers(list(prompt) if isinstance(prompt, Iterator) else prompt)
        if ids.ndim != 1:
            raise InputError(f"a prompt is one list of token ids, but this has shape {ids.shape}")
        tokens = self._checked(ids[None])
        self._turn = object()
        return self._generate(
            tokens, count, choose, {_count("stop", x, 0) for x in stops}, self._turn
        )

    def _chooser(self, temperature: Any, top_k: Any, top_p: Any) -> Callable[[Storage], Storage]:
        if type(temperature) in (int, float) and not temperature and top_k is top_p is None:
            return self._programs.likeliest
        choose = sampling.chooser(temperature, top_k, top_p, self.device)
        return lambda logits: choose(tensors.Tensor(logits, self.device))._data

    def _generate(
        self,
        tokens: Array,
        count: int,
        choose: Callable[[Storage], Storage],
        stop: set[int],
        turn: object,
    ) -> Iterator[int]:
        lookahead = _GPU_LOOKAHEAD if self._programs.traits.is_gpu else 1
        self._check_turn(turn)
        logits = self._append(tokens)
        self._batch, self._cached, self._unseen = 1, self._cached + tokens.shape[1], []
        chosen = [choose(logits)]
        for left in range(count, 0, -1):
            self._check_turn(turn)
            self._check_room(1)
            if not chosen:
                ids = self._backend.write(np.array([self._unseen], np.int64))
                for start in range(self._cached, self._cached + min(lookahead, left)):
                    if start + 1 < self.max_length:
                        chosen.append(ids := choose(self._step(ids, start)))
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
        if is_imported("jitnet.lang.tracing") and tracing.ACTIVE.get() is not None:
            message = "a Decoder is compiled already, and cannot be called under @jn.jit"
            raise tracing.trace_error(message)
        tokens = _integers(ids)
        if tokens.ndim != 2 or not (tokens.size or (self._unseen and len(tokens))):
            raise InputError(f"ids must have a shape (batch, n), neither 0, not {tokens.shape}")
        batch = self._batch or self._programs.traits.batch or len(tokens)
        if len(tokens) != batch:
            advice = "; call reset() to change it" * bool(self._batch)
            raise InputError(f"the batch is {batch}, but these ids have {len(tokens)} rows{advice}")
        self._check_room(tokens.shape[1])
        return np.hstack([np.array([self._unseen], np.int64), tokens]) if self._unseen else tokens

    def _append(self, tokens: Array) -> Storage:
        """Runs the model on `tokens`. They count as cached only once the caller says so."""
        batch, count = tokens.shape
        size = 1 if self._programs.traits.tokens == 1 else count
        (_, words), _ = self._programs.plan(batch, size, self._cached).outputs[0]
        if (wrong := tokens[(tokens < 0) | (tokens >= words)]).size:
            raise BoundsError(f"the token id {wrong[0]} is not among the model's {words} words")
        if not self._cached:
            self._buffers = []
        for first in range(0, count, size):
            ids = self._backend.write(tokens[:, first : first + size])
            logits = self._step(ids, self._cached + first)
        return logits

    def _step(self, ids: Storage, start: int) -> Storage:
        plan = self._programs.plan(ids.shape[0], ids.shape[1], start)
        if not self._buffers:
            self._buffers = [self._zeros(*form) for form in plan.inputs[2:]]
        position = self._backend.write(np.array(start, np.int64))
        logits, *self._buffers = plan([ids, position, *self._buffers])
        return logits

    def _zeros(self, shape: tuple[int, ...], dtype: DType) -> Storage:
        """Empty places must be finite. On the host they take no memory until they are used."""
        if not isinstance(self._backend, HostStorage):
            return arrays.zeros(shape, dtype, self.device)._data
        try:
            pages = mmap.mmap(
                -1, max(math.prod(shape) * dtype.itemsize, 1), access=mmap.ACCESS_COPY
            )
        except (OSError, OverflowError):
            raise OutOfMemoryError(f"the host has no room for a cache of shape {shape}") from None
        return np.ndarray(shape, dtype, pages)

    def _plans(self, ids: Any) -> Plans:
        """The plan that a call with `ids` would run, for `explain`."""
        batch, count = self._checked(ids).shape
        executable = self._programs.executable(batch, count, self._cached)
        return {executable.plan: executable.sizes}

    def __repr__(self) -> str:
        return f"<jitnet decoder on {self.device}: {self.length} of {self.max_length} tokens>"


def _programs_of(model: Any, max_length: int, device: str, precision: Any) -> Programs:
    """The programs for the weights that `model` has now."""
    cache, options = model._cache, (max_length, repr(precision))
    if type(model) is DeferredModel:
        own: Any = DeferredModel(cache, model.device)  # the caller may change or release theirs
        make = functools.partial(_source, own, max_length, device, precision)
        return Programs(make, cache.plans(device), options, device)
    source = _source(model, max_length, device, precision)
    plans = cache.plans(device) if cache and not model._lifted.reads_variables() else None
    return Programs(lambda: source, plans, options, device)


def _source(model: Model, max_length: int, device: str, precision: Any) -> programs.Source:
    return programs.Source.of(model, max_length, device, precision)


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
