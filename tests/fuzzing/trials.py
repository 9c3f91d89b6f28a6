"""One trial of each kind: a random program from a seed, and the ways in which it must agree."""

import contextlib
import faulthandler
import functools
import os
import random
import traceback
import warnings

import devices
import numpy as np
import programs
from compiler.autodiff import test_random_functions as slopes

import jitnet as jn
from jitnet.backends.cuda.codegen.gemm import config, persistent_config
from jitnet.compiler.ir.dtypes import as_dtype
from jitnet.compiler.options import OPTIONS
from jitnet.testing import check_gradients

from . import (
    attention,
    gemms,
    graphs,
    guards,
    layers,
    mutations,
    nests,
    quantized,
    tokens,
    transforms,
    writes,
)

TILE_SIZES = (1, 3, 24, 40, 72, 136, 256, 264)
TILE_SIZES += tuple(n + k for n in (8, 32, 64, 128) for k in (-1, 0, 0, 1))
FORMATS = [
    *[("float32", 32, 2048, 1e-4)] * 4,
    ("float64", 32, 2048, 1e-4),
    ("float16", 32, 2048, 1e-2),
    ("bfloat16", 32, 256, 8e-2),
    ("float32", 16, 2048, 1e-2),
    ("float32", "bf16", 256, 8e-2),
    ("float32", "tf32", 2048, 1e-2),
]
"""A float type and a precision, the whole numbers that they hold, and their tolerance."""
SMALL_ENOUGH_FOR_SLOPES = 300


def check_index_program(random, device, report):
    """A program of index functions equals numpy."""
    results = programs.Author(random).program(random.randint(2, 8))
    report(programs.listing(results))
    programs.check(results, device)


def check_tiled_program(random, device, report):
    """The same around a product, at sizes near those of vectors and tiles, in any precision."""
    dtype, precision, largest, _ = random.choice(FORMATS)
    author = programs.Author(random, sizes=TILE_SIZES, dtypes=[dtype], largest=largest)
    results = author.program(random.randint(1, 4), favoured=[author.product, author.window] * 5)
    report(f"{dtype} at precision={precision!r}\n{programs.listing(results)}")
    programs.check(results, device, precision)


def check_graph(random, device, report):
    """Fused, unfused and oracle runs of an ONNX graph equal onnxruntime's."""
    dtype, precision, largest, tolerance = random.choice(FORMATS)
    sizes = random.choice([programs.SIZES, programs.SIZES[:8], TILE_SIZES])
    results = graphs.GraphAuthor(random, sizes=sizes, largest=largest).graph(random.randint(2, 8))
    proto, operands = graphs.model_of(results, dtype := as_dtype(dtype))
    report(f"{dtype} at precision={precision!r}\n{programs.listing(results)}")
    calls = [feeds_of(operands, call, dtype) for call in range(3)]
    ways = {
        "fused": jn.load(proto, device, precision=precision),
        "unfused": jn.load(proto, device, precision=precision, optimize=False),
        "oracle": jn.load(proto, "oracle"),
    }
    for way, model in ways.items():
        for call, feeds in enumerate(calls):
            for (name, actual), term in zip(model.run(feeds).items(), results, strict=True):
                assert actual.dtype == typed(term.arrays[call], dtype).dtype, f"the type of {name}"
                allowed = 0 if term.exact else tolerance * scale_of(term)
                compare(actual, term.arrays[call], allowed, f"{name}, {way}, in call {call}")
    check_graph_gradients(results, ways["fused"], calls, tolerance)
    with contextlib.suppress(jn.BoundsError):
        ways["fused"].run({name: wild(x) for name, x in calls[-1].items()})
        jn.synchronize()


def typed(array, dtype):
    return array.astype(dtype) if array.dtype == graphs.FLOAT else array


def feeds_of(operands, call, dtype):
    return {name: typed(term.arrays[call], dtype) for name, term in operands.items()}


def scale_of(term):
    """The size of the numbers whose rounding `term` inherits."""
    rounded = [x for x in programs.ancestry([term]) if not x.exact]
    arrays = (
        a for x in rounded for y in (x, *x.sources) if y.dtype == graphs.FLOAT for a in y.arrays
    )
    return max(np.abs(array).max(initial=1) for array in arrays)


def compare(actual, expected, allowed, what):
    actual, expected = actual.astype(float), expected.astype(float)
    np.testing.assert_allclose(actual, expected, 0, allowed, err_msg=what, strict=True)


def wild(array):
    """`array`, with the worst values of its type in half of its places. A count stays small."""
    if array.dtype == bool or not array.ndim:
        return array
    ends = np.iinfo(array.dtype) if array.dtype.kind in "iu" else None
    worst = [ends.min, ends.max, ends.max // 2, 0] if ends else [np.nan, np.inf, -np.inf, 6e4]
    numbers = np.random.default_rng(0)
    chosen = numbers.choice(np.array(worst).astype(array.dtype), array.shape)
    return np.where(numbers.random(array.shape) < 0.5, chosen, array)


def check_graph_gradients(results, model, calls, tolerance):
    """Gradients equal the oracle's in float64, and those equal finite differences."""
    proto, operands = graphs.model_of(results, np.dtype("float64"))
    floats = [name for name, term in operands.items() if term.dtype == graphs.FLOAT]
    wide = jn.load(proto, "oracle")
    if not floats or not any(term.dtype == graphs.FLOAT for term in results):
        return
    for call, feeds in enumerate(calls[:2]):
        expected = gradients(wide, feeds_of(operands, call, "float64"), floats)
        scale = max(np.abs(share).max(initial=1) for share in expected.values())
        scale *= max((scale_of(term) for term in results if not term.exact), default=1)
        if scale < 1000 or tolerance < 1e-3:  # or a half might overflow
            for name, share in gradients(model, feeds, floats).items():
                what = f"the gradient of {name} in call {call}"
                compare(share, expected[name], tolerance * scale, what)
    if all(term.arrays[0].size < SMALL_ENOUGH_FOR_SLOPES for term in programs.ancestry(results)):
        numbers = np.random.default_rng(0)
        point = {name: abs(numbers.normal(size=calls[0][name].shape)) for name in floats}
        tensors = {name: jn.tensor(x, device="oracle") for name, x in (calls[0] | point).items()}
        check_gradients(wide, tensors, atol=1e-5)


def gradients(model, feeds, names):
    """The gradients of a fixed weighting of the float results."""
    tensors = {name: jn.tensor(array, device=model.device) for name, array in feeds.items()}

    def total(chosen):
        results, numbers = model(tensors | chosen), np.random.default_rng(0)
        parts = [jn.zeros((), "float64", model.device)]
        for y in results if isinstance(results, tuple) else [results]:
            if y.dtype.kind not in "biu":
                weights = numbers.integers(-1, 2, y.shape)
                parts.append((y * jn.tensor(weights, "float64", model.device)).sum())
        return sum(parts[1:], parts[0])

    shares = jn.grad(total)({name: tensors[name] for name in names})
    return {name: share.numpy() for name, share in shares.items()}


KINDS = {
    "index": check_index_program,
    "tiles": check_tiled_program,
    "integers": gemms.check_integers,
    "quantized": quantized.check_quantized,
    "recurrence": gemms.check_recurrence,
    "filter": gemms.check_filter,
    "layers": layers.check_layers,
    "graph": check_graph,
    "attention": attention.check_attention,
    "nest": nests.check_nest,
    "function-gradient": slopes.check_function,
    "program-gradient": slopes.check_program,
    "transform": transforms.check_transform,
    "token": tokens.check_token,
    "bit-fields": tokens.check_bit_fields,
    "writes": writes.check_writes,
    "onnx-file": mutations.check_onnx_file,
    "onnx-case": functools.partial(
        mutations.check_onnx_file, originals=mutations.conformance_originals
    ),
    "layer-list": mutations.check_layer_list,
}
PROGRAMS = [*["index", "tiles", "graph"] * 3, "attention", "function-gradient", "program-gradient"]
PROGRAMS += ["integers", "quantized", "recurrence", "filter", *["nest"] * 4, *["transform"] * 2]
PROGRAMS += [*["writes", "layers"] * 2, "token", "bit-fields"]
FILES = [*["onnx-file", "onnx-case"] * 2, "layer-list"]


@functools.cache
def device_named(name):
    """A device of jitnet's, a processor's vectors, or a generation of GPU such as "sm_80"."""
    if name in ("avx512", "neon"):
        return devices.with_vectors_of(name)
    if name == "cuda" and (capability := os.environ.get("EMULATED_GPU")):
        return devices.gpu(int(capability))
    return devices.gpu(int(name[3:])) if name.startswith("sm_") else name


@contextlib.contextmanager
def circumstances(seed, device):
    """The device for a trial. Its seed chooses the guards, threads, cache and a GPU's tiles."""
    pick = random.Random(f"circumstances {seed}").choice
    guard, threads = pick([None, None, "end", "end", "start"]), jn.get_threads()
    options = {
        "verify": True,
        "gemm_tiles": pick([{}, {atom: [pick(shapes)] for atom, shapes in config.SHAPES.items()}]),
        "llc_bytes": pick([0, OPTIONS.llc_bytes]),  # with no cache, every batch is tiled
        "winograd_tiles": (2,),  # tiles of 4 divide by 3, so whole numbers would not stay exact
    }
    if pick([False, True]):  # do with small operands what pays only for large ones
        options |= {
            "force_persistent": True,
            "persistent_tiles": [pick(persistent_config.SHAPES)],
            "persistent_blocks": pick([1, 3]),
            "force_winograd": True,
            "prefetch_stride": 8,
            "column_split": 16,
            "min_transpose": 0,
            "min_reordered": 0,
            "min_column_bytes": 0,
            "max_gemm_k": 96,
            "min_chunked_scan": 16,
            "min_row_scan": 2,
            "max_row_scan": pick([0, OPTIONS.max_row_scan]),
            "min_shared_transpose": 0,
            "min_streamed": 0,
            "max_merged_map": 0,
            "softmax_chunk": 2,
            "min_packed_reads": 0,
            "large_gemm_side": pick([2, OPTIONS.large_gemm_side]),
            "min_gemv_length": 2,
            "min_rounded_result": 0,
            "min_parallel_updates": pick([4, OPTIONS.min_parallel_updates]),
            "ragged_chunk": 2,
            "score_block_bytes": 1024,
            "min_block_mask": 0,
            "key_chunk": 64 if seed % 2 else 8,
            "sort_tile": 256,
            "min_unstored_operand": 0,
            "min_encoded": 2,
            "min_phase_work": 0,
            "min_encoded_operand": 0,
            "block_rows": pick([4, 8]),
            "block_columns": pick([4, 16]),
            "min_masked_length": 8,
            "min_group_work": 0,
            "max_padding": pick([0, OPTIONS.max_padding]),
        }
    with OPTIONS.override(**options), contextlib.ExitStack() as stack:
        stack.callback(jn.set_threads, threads)
        jn.set_threads(pick([1, 1, 3]))
        if guard and device not in ("reference", "oracle"):
            device = stack.enter_context(guards.guarded(device, at_end=guard == "end"))
        yield device


def run(kind, seed, device, report=lambda text: None):
    """Raises unless the trial passes."""
    with circumstances(seed, device_named(device)) as device, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        KINDS[kind](random.Random(f"{kind} {seed}"), device, report)


def failure_of(trial, device, verbose=False):
    """What went wrong in `trial`, a kind and a seed; None if nothing did."""
    if verbose:
        faulthandler.enable()
    try:
        run(*trial, device, functools.partial(print, flush=True) if verbose else str)
    except Exception as error:
        summary = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        return traceback.format_exc() if verbose else summary
    return None
