"""onnx's node cases, with arrays for their data."""

import dataclasses
import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests


def node_cases():
    """All of them, by name. Building them takes some seconds."""
    with warnings.catch_warnings(action="ignore"):  # some cases overflow on purpose
        cases = sorted(load_model_tests(kind="node"), key=lambda case: case.name)
    return [dataclasses.replace(case, data_sets=_plain(case.data_sets)) for case in cases]


def _plain(value):
    """A case holds arrays, numpy scalars and protos, and lists of them."""
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if value is None else np.asarray(value)
