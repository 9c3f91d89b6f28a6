"""`InferenceSession`: onnxruntime's ways to run a `Model`."""

from __future__ import annotations

import contextlib
import functools
import os
import traceback
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from jitnet.backends import cancellation
from jitnet.backends.cpu.runtime import threads
from jitnet.errors import JitnetError
from jitnet.graph.ir.interface import ModelMetadata
from jitnet.ort import loading
from jitnet.ort.binding import IOBinding
from jitnet.ort.errors import Fail, translated
from jitnet.ort.options import RunOptions, SessionOptions
from jitnet.ort.profiling import Profiler
from jitnet.ort.providers import Provider, ProviderOptions, choose, in_use
from jitnet.ort.signature import NodeArg
from jitnet.ort.values import OrtValue, of_result
from jitnet.runtime.devices import backend_of

if TYPE_CHECKING:
    from jitnet.graph.io.proto import ModelSource

_SHRINK = "memory.enable_memory_arena_shrinkage"


class InferenceSession:
    """A model on the first available of `providers`; by default, on the CPU.

    Other keywords tune onnxruntime's optimizer and its fallback, and have no effect.
    """

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        self._sess_options = options = sess_options or SessionOptions()
        device, self._device_options = choose(providers or options._providers, provider_options)
        self._pool = _pool_for(options, self)
        profiler = Profiler(options.profile_file_prefix) if options.enable_profiling else None
        span = profiler.span if profiler else contextlib.nullcontext
        # Libraries read these two attributes, though onnxruntime does not document them.
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None  # type: ignore[arg-type]
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        with span("model_loading_uri" if is_path else "model_loading_array"):
            parsed = loading.parse(path_or_bytes, options, device)
        with span("session_initialization"):
            self.model = loading.build(parsed, options, device)
            """The underlying `Model`."""
            self._signature = loading.signature(parsed)
        self._profiler, self._profiling_start = profiler, profiler.start_ns if profiler else 0
        self._write_profile = weakref.finalize(self, profiler.write) if profiler else None

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The outputs `output_names` in their order, or else all, as arrays."""
        return self._compute(output_names, input_feed, run_options, as_tensors=False)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Like `run`, for values. The outputs are on the CPU; a binding can keep them on a GPU."""
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on another thread, which then calls `callback(outputs, user_data, error)`.

        `error` is empty, or else the message of a failure, and then there are no outputs.
        """
        self._signature.require_inputs(input_feed)
        names = None if output_names is None else output_names[:]
        run = functools.partial(self.run, names, dict(input_feed), run_options)
        _workers(os.getpid()).submit(_report, run, callback, user_data)

    def io_binding(self) -> IOBinding:
        """An empty binding for `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """Computes the bound outputs from the bound inputs, and waits until they are written."""

        def run(names: list[str], inputs: Mapping[str, OrtValue]) -> list[OrtValue]:
            return list(map(of_result, self._compute(names, inputs, run_options, as_tensors=True)))

        try:
            iobinding._run(run)
            backend_of(self.model.device).synchronize()
            iobinding.synchronize_outputs()
        except JitnetError as error:
            raise translated(error, RuntimeError) from None

    def _compute(
        self,
        output_names: Sequence[str] | None,
        given: Mapping[str, Any],
        options: RunOptions | None,
        as_tensors: bool,
    ) -> list[Any]:
        feeds, names = self._signature.feeds(given), self._signature.fetches(output_names)
        stop = cancellation.STOP.set(options._stop if options else None)
        pool = threads.PRIVATE.set(self._pool)
        try:
            cancellation.check()
            if (profiler := self._profiler) is None:
                results = self.model._run(feeds, names, as_tensors)
            else:
                with profiler.run(self._op_types, self.get_providers()[0]):
                    results = self.model._run(feeds, names, as_tensors)
        except CancelledError:
            stopped = CancelledError("the run was stopped by the terminate flag of its options")
            raise translated(stopped, Fail) from None
        except JitnetError as error:
            self._signature.blame(feeds)
            raise translated(error) from error.__cause__
        finally:
            threads.PRIVATE.reset(pool)
            cancellation.STOP.reset(stop)
        if options and "gpu" in options._entries.get(_SHRINK, ""):
            backend_of(self.model.device).trim()
        return [results[name] for name in names]

    @property
    def _input_names(self) -> Collection[str]:
        return self._signature.inputs

    @functools.cached_property
    def _op_types(self) -> dict[str, str]:
        return {x.label: x.op_type for graph in self.model.graph.all_graphs() for x in graph.nodes}

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that must be fed."""
        return list(map(NodeArg, self._signature.declared.inputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        return list(map(NodeArg, self._signature.declared.defaults))

    def get_outputs(self) -> list[NodeArg]:
        """The model's outputs."""
        return list(map(self._signature.output, self._signature.declared.outputs))

    def get_modelmeta(self) -> ModelMetadata:
        """The file's metadata."""
        return self._signature.declared.metadata

    def get_session_options(self) -> SessionOptions:
        """The options that it was made with."""
        return self._sess_options

    def get_providers(self) -> list[str]:
        """The provider in use, followed by its fallbacks."""
        return list(self.get_provider_options())

    def get_provider_options(self) -> ProviderOptions:
        """The options of each of `get_providers`."""
        return in_use(self.model.device, self._device_options)

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Moves the model to the first available of `providers`."""
        device, self._device_options = choose(providers, provider_options)
        if device != self.model.device:
            self.model.to(device)

    def disable_fallback(self) -> None:
        """Has no effect: a run that fails is never tried on another provider."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """Stops profiling, and returns the name of the trace's file; "" if it was not running."""
        self._profiler = None
        return (self._write_profile and self._write_profile()) or ""

    def get_profiling_start_time_ns(self) -> int:
        """When profiling began, on the clock of `time.time_ns`; 0 if it never did."""
        return self._profiling_start


def _pool_for(options: SessionOptions, session: InferenceSession) -> threads.Pool | None:
    """The session's own threads, if it cannot share the process's."""
    count = max(options.intra_op_num_threads, 0) if options.use_per_session_threads else 0
    flushes = options._entries.get("session.set_denormal_as_zero") == "1"
    if not count and not flushes:
        return None
    return threads.private_pool(count or threads.get_threads(), session, flushes)


@functools.cache
def _workers(process: int) -> ThreadPoolExecutor:
    """The threads of `run_async`. A forked child needs its own."""
    return ThreadPoolExecutor(thread_name_prefix="jitnet-run")


def _report(run: Callable[[], list[Any]], callback: Callable[..., object], data: Any) -> None:
    try:
        outputs, message = run(), ""
    except Exception as error:
        outputs, message = [], str(error) or type(error).__name__
    try:
        callback(outputs, data, message)
    except Exception:  # nothing waits for this thread, so nothing else would show it
        traceback.print_exc()
