"""Running one of onnx's cases, and comparing what comes with what it expects."""

import traceback

import numpy as np

import jitnet as jn
from jitnet.graph import backend

_BFLOAT16_RTOL = 2**-6  # two units in the last place, which onnx's own runner allows this type


def failure_of(case, device, verbose=False):
    """Why `case` fails on `device`; None if it passes."""
    jn.seed(0)  # so that a case which holds one random draw does not pass now and then
    try:
        prepared = backend.prepare(case.model, device)
        for inputs, outputs in case.data_sets:
            actual = prepared.run(inputs)
            compare(list(actual), outputs, case.rtol, case.atol)
    except Exception as error:
        brief = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        return traceback.format_exc() if verbose else brief
    return None


def compare(actual, expected, rtol, atol, place="output"):
    """Lengths, shapes, types, integers and strings must be equal, and floats close."""
    if not isinstance(expected, np.ndarray):
        _require(f"the kind of {place}", type(actual), type(expected))
        _require(f"the length of {place}", len(actual or ()), len(expected or ()))
        for number, pair in enumerate(zip(actual or (), expected or (), strict=True)):
            compare(*pair, rtol, atol, f"{place}[{number}]")
        return
    _require(f"the kind of {place}", type(actual), np.ndarray)
    _require(f"the shape of {place}", actual.shape, expected.shape)
    _require(f"the type of {place}", _type_name(actual), _type_name(expected))
    if "float" not in expected.dtype.name and expected.dtype.kind != "c":
        np.testing.assert_array_equal(actual, expected, place)
        return
    if expected.dtype.name == "bfloat16":
        rtol = max(rtol, _BFLOAT16_RTOL)
    if not issubclass(expected.dtype.type, np.inexact):  # numpy cannot compare it
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_allclose(actual, expected, rtol, atol, err_msg=place)


def _type_name(array):
    return "string" if array.dtype.kind in "OU" else array.dtype.name


def _require(what, actual, expected):
    if actual != expected:
        raise AssertionError(f"{what} is {actual}, not {expected}")
