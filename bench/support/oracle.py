"""An ONNX file as PyTorch calls, so that autograd gives the gradients of its weights.

It covers the node types and attributes of the zoo's models, and shares no code with jitnet.
"""

import operator

import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional


def conv(x, weight, bias=None, *, strides, pads, dilations, group, **_):
    return functional.conv2d(x, weight, bias, strides, pads[:2], dilations, group)


def conv_transpose(x, weight, bias, *, strides, pads, **_):
    return functional.conv_transpose2d(x, weight, bias, strides, pads[:2])


def gather(x, indices, axis=0):
    return x[(*[slice(None)] * (axis % x.ndim), indices)]


def gemm(a, b, c, *, transB, **_):
    return a @ (b.T if transB else b) + c


def reshape(x, shape, allowzero=0):
    sizes = enumerate(shape.tolist())
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in sizes])


def sliced(x, starts, ends, axes=None, steps=None):
    key = [slice(None)] * x.ndim
    for n, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        axis, step = n if axes is None else axes[n], 1 if steps is None else steps[n]
        key[axis] = slice(start, min(end, x.shape[axis]), step)
    return x[tuple(key)]


def unsqueeze(x, axes):
    for axis in sorted(int(axis) % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def divide(a, b):
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def lstm(x, weights, recurrent, biases, _lengths, hidden, cell, *, direction, hidden_size):
    def one_way(way):
        h, c, outputs = hidden[way], cell[way], []
        for step in x.flip(0) if way else x:
            gates = step @ weights[way].T + h @ recurrent[way].T + sum(biases[way].chunk(2))
            keep, show, forget, new = gates.split(hidden_size, -1)
            c = forget.sigmoid() * c + keep.sigmoid() * new.tanh()
            outputs.append(h := show.sigmoid() * c.tanh())
        return torch.stack(outputs[::-1] if way else outputs)

    return torch.stack([one_way(way) for way in range(1 + (direction == b"bidirectional"))], 1)


def rectified(x, like, alpha=0):
    return torch.where(like > 0, x, x * alpha)


def pooled(x, like, kernel_shape, strides, pads, **_):
    _, winners = functional.max_pool2d(like, kernel_shape, strides, pads[:2], return_indices=True)
    return x.flatten(2).gather(2, winners.flatten(2)).reshape(winners.shape)


KINKS = {"Relu": rectified, "LeakyRelu": rectified, "MaxPool": pooled}
"""The nodes that choose a side, as they act when they choose it by the tensor `like`."""
TYPES = {onnx.TensorProto.FLOAT: torch.float64, onnx.TensorProto.BOOL: torch.bool}
NODES = {
    "Add": operator.add,
    "And": operator.and_,
    "Cast": lambda x, to: x.to(TYPES[to]),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Constant": lambda value: torch.tensor(numpy_helper.to_array(value)),
    "ConstantOfShape": lambda shape, value: NODES["Constant"](value).expand(shape.tolist()),
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "Div": divide,
    "Erf": torch.erf,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Gather": gather,
    "GatherND": lambda x, indices, batch_dims: x[indices.unbind(-1)],
    "Gemm": gemm,
    "InstanceNormalization": lambda x, weight, bias, epsilon: functional.instance_norm(
        x, weight=weight, bias=bias, eps=epsilon
    ),
    "IsNaN": torch.isnan,
    "LSTM": lstm,
    "LayerNormalization": lambda x, weight, bias, epsilon, **_: functional.layer_norm(
        x, weight.shape, weight, bias, epsilon
    ),
    "LeakyRelu": lambda x, alpha: functional.leaky_relu(x, alpha),
    "LessOrEqual": operator.le,
    "MatMul": operator.matmul,
    "Max": torch.maximum,
    "MaxPool": lambda x, kernel_shape, strides, pads, **_: functional.max_pool2d(
        x, kernel_shape, strides, pads[:2]
    ),
    "Mul": operator.mul,
    "Pow": operator.pow,
    "Range": torch.arange,
    "ReduceMean": lambda x, axes, **_: x.mean([int(axis) for axis in axes], keepdim=True),
    "Relu": torch.relu,
    "Reshape": reshape,
    "Resize": lambda x, _region, scales, **_: functional.interpolate(
        x, scale_factor=scales[2:].tolist(), mode="bilinear"
    ),
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end]),
    "Slice": sliced,
    "Softmax": lambda x, axis: x.softmax(axis),
    "Split": lambda x, axis, num_outputs: x.chunk(num_outputs, axis),
    "Sqrt": torch.sqrt,
    "Squeeze": torch.squeeze,
    "Sub": operator.sub,
    "Tanh": torch.tanh,
    "Transpose": lambda x, perm: x.permute(perm),
    "Unsqueeze": unsqueeze,
    "Where": torch.where,
}


class Oracle:
    """A model with one output, in `dtype`. `weights` holds its initializers, by name."""

    def __init__(self, path, dtype=torch.float64):
        self.graph, self.dtype = onnx.load(path).graph, dtype
        self.weights = self._tensors(
            {tensor.name: numpy_helper.to_array(tensor) for tensor in self.graph.initializer}
        )

    def __call__(self, inputs, sides=None):
        """`sides` holds another run's inputs of the kinks by name, and makes this one follow it."""
        values = {"": None, **self.weights, **self._tensors(inputs)}
        for node in self.graph.node:
            attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
            operands = [values[name] for name in node.input]
            if sides and node.op_type in KINKS:
                like = torch.from_numpy(sides[node.input[0]])
                result = KINKS[node.op_type](*operands, like, **attributes)
            else:
                result = NODES[node.op_type](*operands, **attributes)
            results = result if isinstance(result, tuple) else [result]
            values.update(zip(node.output, map(self._typed, results), strict=False))
        return values[self.graph.output[0].name]

    def _tensors(self, arrays):
        return {name: self._typed(torch.tensor(array)) for name, array in arrays.items()}

    def _typed(self, tensor):
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor
