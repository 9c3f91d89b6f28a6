"""Models written in ONNX's text format, with arrays for their weights."""

import numpy as np
import onnx
from onnx import numpy_helper


def parsed_with(text, opset=21, /, **weights):
    """The model of the graph `text`, with `weights` as further initializers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    model = onnx.parser.parse_model(header + text)
    for name, array in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model
