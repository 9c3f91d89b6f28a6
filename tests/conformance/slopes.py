"""Finding out, by finite differences, which inputs of a node its gradient reaches."""

import collections

import numpy as np
import onnx

import jitnet as jn
from jitnet.errors import GradientError, TraceError
from jitnet.utils import pytree

CAPTURED = -1
"""The position of a tensor that is no input of the node, and that its subgraphs read."""

_PROBES = [(1e-7, 1e-4), (1e-3, 1e-2)]
"""Steps, each with how closely the slopes must agree. The second is for a node in float32."""
_FLAT = 1e-3  # a smaller slope drowns in rounding
_TRIES = 3  # an example may hide a gradient, as an empty tensor or a branch that is not taken does


def differentiable_inputs(examples):
    """The positions of the inputs of a node that have a gradient in one of `examples`.

    An example is a model that ends in the node, and its feeds. A wrong gradient is an error.
    """
    found, tries = set(), collections.Counter()
    for model, feeds in examples:
        inputs = list(model.graph.node[-1].input)
        for name in (name for name in feeds if _floats(feeds[name])):
            position = inputs.index(name) if name in inputs else CAPTURED
            tries[position] += 1
            if position not in found and tries[position] <= _TRIES and _reaches(model, feeds, name):
                found.add(position)
    return sorted(found)


def _reaches(model, feeds, name):
    """Whether the gradient for the input `name` is other than zero."""
    if model.graph.node[-1].op_type != "BitCast":  # whose meaning depends on the width
        model, feeds = _widened(model), pytree.map_leaves(_wide, feeds)
    loaded, (leaves, structure) = jn.load(model, "reference"), pytree.flatten(feeds[name])

    def total(point):
        """A fixed random weighting of the float results."""
        jn.seed(0)
        results = _floats(loaded(feeds | {name: pytree.unflatten(structure, point)}))
        weighted = ((y * _uniform(0.5, 1.5, y)).sum() for y in results)
        return sum(weighted, jn.zeros((), "float64", "reference"))

    # Cases are fond of ties, whole numbers and NaN, and at those ops have no slope.
    point = [np.nan_to_num(x, posinf=9, neginf=-9) for x in leaves]
    point = [np.asarray(x * _uniform(0.99, 1, x) + _uniform(0, 1e-3, x), x.dtype) for x in point]
    try:
        shares = jn.grad(total)([jn.tensor(x, device="reference") for x in point])
    except (GradientError, TraceError):  # the second is a node that runs on the host
        return False
    derived = np.sqrt(sum(np.sum(share.numpy() ** 2) for share in shares))
    if derived < _FLAT:
        return False

    def total_at(distance):  # along the gradient the slope is its length, and nothing cancels
        moves = (distance / derived * share.numpy() for share in shares)
        return total([np.asarray(x + move) for x, move in zip(point, moves, strict=True)]).item()

    for step, tolerance in _PROBES:
        measured = (total_at(step) - total_at(-step)) / (2 * step)
        if abs(measured - derived) <= tolerance * derived:
            return True
    raise AssertionError(f"the slope for {name!r} is {measured}, but {derived} is derived")


def _uniform(low, high, like):
    return np.random.default_rng(0).uniform(low, high, like.shape)


def _floats(value):
    """The tensors in `value` that are precise enough to take differences of."""
    typed = (x for x in pytree.flatten(value)[0] if hasattr(x, "dtype"))
    return [x for x in typed if x.dtype.name in ("float32", "float64") and x.size]


def _wide(x):
    return x.astype("float64") if x is not None and x.dtype == "float32" else x


def _widened(model):
    """`model` with float64 inputs, and drawing by `jn.seed` so that its draws repeat."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for info in model.graph.input:
        kind = info.type
        while (part := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
            kind = getattr(kind, part).elem_type
        if kind.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            kind.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    attributes = model.graph.node[-1].attribute
    for seed in [attribute for attribute in attributes if attribute.name == "seed"]:
        attributes.remove(seed)
    return model
