"""Random ONNX graphs, with onnxruntime's value of every tensor in each of several calls.

Most tensors hold small whole numbers, which no order of summation and no float type rounds.
Only those are given to a node with a jump or a kink, where a rounding could change much.
"""

from dataclasses import dataclass

import numpy as np
import onnxruntime
import programs
from onnx import TensorProto, helper, numpy_helper
from onnx_models import oracle
from onnxruntime.capi import onnxruntime_pybind11_state as runtime
from packaging.version import Version
from program_steps import put

REFUSALS = runtime.Fail, runtime.InvalidArgument, runtime.InvalidGraph, runtime.RuntimeException
DIVIDE_BY_SIZE = {"Einsum", *["TopK"] * (Version(onnxruntime.__version__) < Version("1.32"))}
"""On an empty tensor, these would end onnxruntime's process."""
OPSET = 20
LARGEST_ROUNDED = 32
FLOAT, FLOATING = np.dtype("float32"), "the graph's float type"
INTEGERS = "int32", "int64", "int8", "uint8"

MOVING = """Transpose Reshape Flatten Unsqueeze Slice Pad Tile Expand Concat Split Gather Trilu
    GatherElements GatherND Identity Neg Add Sub Mul Sum Where ReduceSum CumSum MatMul Gemm Einsum
    Conv ConvTranspose DepthToSpace SpaceToDepth ScatterND Shape Compress Loop""".split()  # noqa: SIM905
"""The nodes that keep whole numbers whole, and have neither a jump nor a kink."""
SMOOTH = """Tanh Sigmoid Erf Sin Softplus Gelu Softmax LogSoftmax LayerNormalization ReduceMean
    InstanceNormalization BatchNormalization AveragePool GlobalAveragePool ReduceLogSumExp
    Resize""".split()  # noqa: SIM905


@dataclass(eq=False)
class Tensor(programs.Term):
    exact: bool = True
    """Whether its elements are whole numbers, which all who compute it must agree on."""

    @property
    def dtype(self):
        return self.arrays[0].dtype


def given(values, dtype="int64"):
    """A constant, for as many calls as there are."""
    return Tensor([np.array(values, dtype)] * 3, "constant")


def model_of(results, floating=FLOAT, operands=None):
    """The graph that makes `results` from `operands`, with `floating` as its float type."""
    terms = operands + results if operands else programs.ancestry(results)
    names = {term: f"v{number}" for number, term in enumerate(terms)}
    nodes, inputs, constants = [], [], []
    for term, name in names.items():
        dtype = floating if term.dtype == FLOAT and "fixed" not in term.settings else term.dtype
        if term.step == "constant":
            constants.append(numpy_helper.from_array(term.arrays[0].astype(dtype), name))
        elif term.step == "operand" or term in (operands or ()):
            shape = [size[0] if len({*size}) == 1 else None for size in term.sizes]
            inputs.append(helper.make_tensor_value_info(name, code_of(dtype), shape))
        else:
            nodes.append(node_of(term, [names.get(x, "") for x in term.sources], name, floating))
    outputs = [helper.make_empty_tensor_value_info(names[term]) for term in results]
    graph = helper.make_graph(nodes, "random", inputs, outputs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)
    return model, {i.name: term for i in inputs for term in terms if names[term] == i.name}


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def node_of(term, inputs, name, floating):
    attributes = dict(term.settings)
    place, count = attributes.pop("output", (0, 1))
    outputs = [name if n == place else f"{name}_{n}" for n in range(count)]
    if attributes.get("to") == FLOATING:
        attributes["to"] = code_of(floating)
    if term.step == "LayerNormalization" and floating == "float64":
        attributes["stash_type"] = TensorProto.DOUBLE
    for key in ("body", "then_branch", "else_branch"):
        if key in attributes:
            attributes[key] = subgraph(key == "body", attributes[key], inputs[-1], f"{name}{key}")
    inputs = inputs[:1] if term.step == "If" else inputs  # its branches capture the other
    return helper.make_node(term.step, inputs, outputs, **attributes)


def subgraph(is_body, op_type, outer, own):
    """A branch that combines `outer` with itself, or a body that combines its state with it."""
    declare, state = helper.make_tensor_value_info, f"{own}_state" if is_body else outer
    node = helper.make_node(op_type, [state, outer], [own])
    result = helper.make_empty_tensor_value_info(own)
    if not is_body:
        return helper.make_graph([node], own, [], [result])
    count, going = (
        declare(f"{own}_k", TensorProto.INT64, []),
        declare(f"{own}_on", TensorProto.BOOL, []),
    )
    inputs = [count, going, helper.make_empty_tensor_value_info(state)]
    return helper.make_graph([node], own, inputs, [going, result])


class GraphAuthor(programs.Author):
    """Proposes nodes at random, and keeps those that onnxruntime takes."""

    def graph(self, length):
        """The results of a graph of about `length` nodes."""
        self.terms.append(self.fresh([self.size() for _ in range(self.pick(1, 2, 2, 3, 4, 4))], 0))
        kinds = [self.view, self.pointwise] * 3 + [self.reduction, self.product, self.window] * 2
        kinds += [self.join, self.ordered, self.normalization, self.control, self.indexing]
        for _ in range(20 * length):
            x = self.pick(*self.terms, *[self.terms[-1]] * 2 * len(self.terms))
            if x.ndim:
                self.terms += filter(None, [self.pick(*kinds)(x, self.random.randrange(x.ndim))])
            if len(self.terms) > length:
                break
        return [*{self.terms[-1]: 0} | dict.fromkeys(self.random.choices(self.terms, k=2))]

    def node(self, op_type, *sources, **attributes):
        """The node's result; None if it is refused, too large, or unsafe to compare."""
        if None in sources:
            return None
        exact = all(x.exact for x in sources)
        if not exact and op_type not in MOVING + SMOOTH:
            return None
        if op_type in DIVIDE_BY_SIZE and not all(a.size for x in sources for a in x.arrays):
            return None
        term = Tensor([np.empty(0, bool)], op_type, sources, attributes)
        model, fed = model_of([term], operands=list(dict.fromkeys(sources)))
        try:
            feeds = ({name: x.arrays[n] for name, x in fed.items()} for n in range(self.calls))
            term.arrays = [np.asarray(oracle(model, feed)[0]) for feed in feeds]
        except (*REFUSALS, runtime.NotImplemented):
            return None
        term.exact = term.dtype != FLOAT or (exact and op_type not in SMOOTH)
        largest = self.largest if term.exact else LARGEST_ROUNDED
        fits = all(a.size <= programs.MOST_ELEMENTS and a.ndim <= 5 for a in term.arrays)
        fits = fits and len({a.ndim for a in term.arrays}) == 1
        return term if fits and all(np.all(abs(a * 1.0) <= largest) for a in term.arrays) else None

    def fresh(self, sizes, constant=0.5, dtype=FLOAT):
        term = super().fresh(sizes, constant)
        return Tensor([abs(a).astype(dtype) if dtype == "uint8" else a.astype(dtype)
                       for a in term.arrays], term.step)  # fmt: skip

    def like(self, x, sizes):
        """A tensor of `sizes` and of the type of `x`: an earlier one, if there is one."""
        found = [term for term in self.terms if (term.sizes, term.dtype) == (sizes, x.dtype)]
        return self.pick(*found, *found, self.fresh(sizes, dtype=x.dtype))

    def places(self, sizes, lengths):
        """Indices, some negative, into an axis that has `lengths`."""
        shape, bounds = self.fresh(sizes, 0), [min(n, self.largest) or 1 for n in lengths]
        pairs = zip(shape.arrays, bounds, strict=True)
        return Tensor([np.asarray(self.numbers.integers(-n, n, a.shape)) for a, n in pairs])

    def one_of(self, *options):
        """The node that one of `options` describes: a type, inputs, and perhaps attributes."""
        option = self.pick(*options)
        *parts, attributes = option if isinstance(option[-1], dict) else (*option, {})
        return self.node(*parts, **attributes)

    def view(self, x, axis):
        pick, count = self.pick, [array.size for array in x.arrays]
        like = pick(*(term for term in self.terms if [a.size for a in term.arrays] == count))
        shape = Tensor([np.array(array.shape, "int64") for array in like.arrays], "Shape", (like,))
        bounds = [given([pick(0, 1, -1, -3, 8)]), given([pick(-1, 5, 2**62, -(2**62))])]
        pads = given([pick(0, 0, 1, 2, 8) for _ in range(2)])
        padding = {"mode": pick("constant", "constant", "edge", "reflect")}
        parts = {"axis": axis, "num_outputs": 2, "output": (pick(0, 1), 2)}
        return self.one_of(
            *[("Transpose", x, {"perm": self.random.sample(range(x.ndim), x.ndim)})] * 3,
            ("Reshape", x, given([0] * axis + pick([-1], [2, -1], [-1, 4], [-1, 8]))),
            ("Reshape", x, shape),
            ("Flatten", x, {"axis": axis}),
            ("Unsqueeze", x, given([pick(axis, -1)])),
            *[("Slice", x, *bounds, given([axis]), given([pick(1, 1, 2, -1, -3)]))] * 2,
            ("Pad", x, pads, given(pick(0, 1), x.dtype), given([axis]), padding),
            ("Tile", x, given(put([1] * x.ndim, axis, pick(2, 3)))),
            ("Expand", x, given([pick(1, 2, 8), *[1] * x.ndim])),
            ("Split", x, parts),
            ("Trilu", x, given(pick(0, 1, -2)), {"upper": pick(0, 1)}),
            (pick("DepthToSpace", "SpaceToDepth"), x, {"blocksize": 2}),
            ("Identity", x),
        )

    def pointwise(self, x, axis):
        pick = self.pick
        other = self.like(x, [pick(s, s, (1,) * self.calls) for s in x.sizes[pick(0, axis) :]])
        if x.dtype == bool:
            floats = self.fresh(x.sizes), self.fresh(x.sizes[axis:])
            return self.one_of(("Not", x), ("Xor", x, other), *[("Where", x, *floats)] * 3)
        divisor = given(pick(2, 3, 7), x.dtype)
        return self.one_of(
            *[(pick("Add", "Add", "Sub", "Mul", "Mul", "Max", "Min"), x, other)] * 6,
            *[(pick("Relu", "Relu", "Neg", "Abs", "Sign"), x)] * 2,
            *[(pick(*SMOOTH[:6]), x)] * 2,
            (pick("Less", "Equal", "GreaterOrEqual"), x, other),
            ("Clip", x, given(0, x.dtype), given(6, x.dtype)),
            ("Mod", x, divisor, {"fmod": int(x.dtype == FLOAT)}),
            ("Cast", x, {"to": code_of(pick(*INTEGERS[:2], bool))}),
            *[("Cast", x, {"to": FLOATING}), ("Div", x, divisor)] * 2 * (x.dtype != FLOAT),
            *[("Cast", x, {"to": code_of(pick(*INTEGERS))})] * (x.dtype != FLOAT),
        )

    def join(self, x, axis):
        sizes = [list(put(x.sizes, axis, self.size())) for _ in range(self.pick(1, 1, 2, 4))]
        parts = [x, *(self.like(x, own) for own in sizes)]
        return self.node("Concat", *self.random.sample(parts, len(parts)), axis=axis)

    def indexing(self, x, axis):
        lengths, some = x.sizes[axis], self.size()
        rows = self.places([some, (1,) * self.calls], x.sizes[0])
        return self.one_of(
            ("Gather", x, self.places([some][: self.pick(0, 1, 1)], lengths), {"axis": axis}),
            ("GatherElements", x, self.places(put(x.sizes, axis, some), lengths), {"axis": axis}),
            ("GatherND", x, rows),
            ("ScatterND", x, rows, self.like(x, [some, *x.sizes[1:]]), {"reduction": "add"}),
            ("Compress", x, self.fresh([lengths], 0, np.dtype(bool)), {"axis": axis}),
        )

    def reduction(self, x, axis):
        if not all(array.size for array in x.arrays):
            return self.node("ReduceSum", x, given([axis]))
        pick, keep = self.pick, {"keepdims": self.pick(0, 1, 1)}
        several = self.random.sample(range(x.ndim), self.random.randint(1, x.ndim))
        rounding = ["ReduceMean", "ReduceLogSumExp"] * (x.dtype == FLOAT)
        kind = pick("ReduceSum", "ReduceSum", "ReduceMax", "ReduceMin", *rounding)
        last = {"axis": axis, "select_last_index": pick(0, 1)}
        return self.one_of(
            *[(kind, x, given(pick([axis], [-1], several)), keep)] * 5,
            (pick("ArgMax", "ArgMin"), x, last | keep),
        )

    def normalization(self, x, axis):
        if not all(array.size for array in x.arrays):
            return None
        # A large epsilon keeps a row of nearly equal numbers from magnifying their rounding.
        settings, channels = {"epsilon": 0.5}, x.sizes[1:2]
        scale, shift, mean = (self.fresh(channels, 0.8) for _ in range(3))
        variance = Tensor([abs(array) for array in mean.arrays], mean.step)
        return self.one_of(
            *[(self.pick("Softmax", "LogSoftmax"), x, {"axis": self.pick(axis, -1)})] * 3,
            ("LayerNormalization", x, self.fresh(x.sizes[axis:]), settings | {"axis": axis}),
            ("LayerNormalization", x, *(self.fresh(x.sizes[-1:]) for _ in "sb"), settings),
            ("InstanceNormalization", x, scale, shift, settings),
            *[("BatchNormalization", x, scale, shift, mean, variance, settings)] * (x.ndim > 1),
        )

    def product(self, x, axis):
        columns, batch = self.size(0.7), self.pick([], x.sizes[:-2])
        right = self.like(x, [*batch, x.sizes[-1], columns])
        transposed = self.like(x, [columns, x.sizes[-1]])
        names = "abcde"[: x.ndim]
        equation = f"{names},x{names[axis]}->{names.replace(names[axis], 'x')}"
        return self.one_of(
            *[("MatMul", x, right)] * 3,
            ("MatMul", self.like(x, [columns, *x.sizes[-2:-1]]), x),
            ("Gemm", x, transposed, self.like(x, [columns]), {"transB": 1, "alpha": 2.0}),
            ("Einsum", x, self.like(x, [columns, x.sizes[axis]]), {"equation": equation}),
        )

    def window(self, x, axis):
        if x.ndim < 3 or not all(array.size for array in x.arrays):
            return None
        pick, rank, channels = self.pick, x.ndim - 2, x.sizes[1]
        taps = [min(pick(1, 2, 3, 3), *size) for size in x.sizes[2:]]
        pads = [pick(0, tap // 2) for tap in taps * 2]
        moves = {"kernel_shape": taps, "strides": [pick(1, 1, 2)] * rank, "pads": pads}
        groups = pick(1, 1, 1, 2, channels[0])
        filters = [groups * (n % 5 + 1) if groups > 1 else n or 1 for n in self.size(0.9)]
        kernel = [(tap,) * self.calls for tap in taps]
        weights = self.fresh([filters, [n // groups for n in channels], *kernel], 0.7)
        bias = [self.fresh(weights.sizes[:1], 0.8)][: pick(0, 1)]
        spread = {"group": groups, "dilations": [pick(1, 1, 1, 2)] * rank}
        smooth = "linear" if x.dtype == FLOAT else "nearest"  # onnxruntime truncates integers
        scales = Tensor(given([1, 1, *[2] * rank], FLOAT).arrays, "constant", (), {"fixed": True})
        return self.one_of(
            *[("Conv", x, weights, *bias, moves | spread)] * 5,
            ("ConvTranspose", x, self.fresh([channels, filters, *kernel], 0.7), moves),
            ("MaxPool", x, moves),
            ("AveragePool", x, moves | {"count_include_pad": pick(0, 1)}),
            ("GlobalAveragePool", x),
            ("Resize", x, given([], FLOAT), scales, {"mode": pick("nearest", smooth)}),
        )

    def ordered(self, x, axis):
        pick = self.pick
        best = {"axis": axis, "largest": pick(0, 1), "output": (pick(0, 1), 2)}
        return self.one_of(
            ("CumSum", x, given(axis), {"reverse": pick(0, 1), "exclusive": pick(0, 1)}),
            ("TopK", x, given([pick(1, 2, 5)]), best),
        )

    def control(self, x, axis):
        choice = Tensor([np.array(self.pick(True, False)) for _ in range(self.calls)])
        rounds = Tensor([np.array(self.pick(0, 1, 2, 3)) for _ in range(self.calls)])
        return self.one_of(
            ("If", choice, x, {"then_branch": "Add", "else_branch": "Mul"}),
            ("Loop", self.pick(rounds, given(2)), given(True, bool), x, {"body": "Add"}),
        )
