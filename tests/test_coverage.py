"""docs/coverage.md is true: its names exist, and its operations give what TensorFlow.js's do."""

import ast
import inspect
import math
import re
from pathlib import Path

import numpy as np
import pytest
from devices import normal, on_each_device
from numpy.lib.stride_tricks import sliding_window_view
from onnx_texts import parsed_with

import jitnet as jn
import jitnet.lang as jl
from jitnet.utils import pytree

PAGE = (Path(__file__).parents[1] / "docs" / "coverage.md").read_text()
CODE = re.compile(r"`([^`]+)`")


def operations():
    section = PAGE[PAGE.index("## Operations") : PAGE.index("## ppljs")]
    for theirs, ours in re.findall(r"^\| (?!theirs)(.+?) \| (.+) \|$", section, re.MULTILINE):
        calls = [code for code in CODE.findall(ours) if not code.isidentifier()]
        yield from zip(theirs.split(", "), calls, strict=True)


OPERATIONS = dict(operations())


def test_every_name_resolves_and_every_keyword_is_taken():
    model = jn.load(parsed_with("same (float[1] x) => (float[1] y) { y = Neg(x) }"), "reference")
    with jn.profile() as profile:
        x = model([1.0])
    owners = {"jn": jn, "jl": jl, "x": x, "model": model, "info": model.inputs[0]}
    owners |= {"profile": profile, "memory": jn.memory(), "finfo": jn.finfo()}
    owners |= {"kernel": jn.explain(jn.exp, np.ones(1))[0]}
    owners |= {"a": jn.sparse.tensor(x, "reference")}
    owners |= {"subgraph": jn.graph.execution_subgraph(model)}
    names = set(re.findall(r"(?<![\w./])([a-z]+(?:\.\w+)+)", " ".join(CODE.findall(PAGE))))
    names -= {"images.mT", "y.T", "jitnet.lang", "model.json"}
    assert len(names) > 150
    for name in names:
        eval(name, owners)
    for code in re.findall(r"`((?:jn|model)\.[\w.]+\(.*?\))`", PAGE):
        call = ast.parse(code, mode="eval").body
        if call.keywords:
            signature = inspect.signature(eval(ast.unparse(call.func), owners))
            signature.bind(*call.args, **{keyword.arg: 0 for keyword in call.keywords})


x = np.array([[-2.5, -0.4, 0, 0.7], [1.5, 7.2, -1.1, 0.3], [3, -0.9, 2.2, 1.3]])
y = np.where(x == 3, 3, normal(3, 4, dtype=float))
z, mask = x + 1j * y, np.array([[1, 1, 1, 1], [0, 1, 0, 0], [0, 0, 0, 0]], bool)
images, filters = normal(2, 4, 4, 6, dtype=float), normal(4, 4, 3, 3, dtype=float)
volumes, (bias, slopes, mean) = images[:, None], normal(3, 4, dtype=float)
variance, values, logits = mean**2, np.array([0.5, 2, -3]), np.array([[-np.inf, 0], [0, -np.inf]])
indices, places = np.array([3, 0, 3]), np.array([[0, 1], [2, 3], [0, 1]])
boxes = np.array([[0, 0, 1, 1], [0, 0, 1, 0.8], [1 / 3, 0.6, 2 / 3, 1]])
OPERANDS = {name: array for name, array in globals().items() if isinstance(array, np.ndarray)}


def channel(vector):
    return vector[:, None, None]


def windows(images):
    return sliding_window_view(images, (3, 3), (2, 3))


def conv(images):
    return np.einsum("nchwij,fcij->nfhw", windows(images), filters)


def scattered(base, combine):
    for place, value in zip(map(tuple, places), values, strict=True):
        base[place] = combine(base[place], value)
    return base


def halfway(images, axis):
    return np.apply_along_axis(
        lambda v: np.convolve(v.repeat(2), [0.5, 0.5], "valid"), axis, images
    )


SAME_IN_NUMPY = """
    abs sign ceil floor round reciprocal square sqrt exp expm1 log log1p sin cos tan asin acos atan
    sinh cosh tanh asinh acosh atanh isNaN isInf isFinite
"""
BINARY = {"realDivide": "divide", "floorDiv": "floor_divide", "notEqual": "not_equal"}
BINARY |= {"lessEqual": "less_equal", "greaterEqual": "greater_equal"}
BINARY |= {name: name for name in ("add", "subtract", "multiply", "mod", "pow", "atan2", "equal")}
BINARY |= {name: name for name in ("minimum", "maximum", "less", "greater")}
DEPTHWISE = np.einsum("nchwij,cij->nchw", windows(images), filters[:, 0])
BIASED = conv(images) + channel(bias)
CUBES = volumes.reshape(2, 1, 2, 2, 2, 2, 3, 2)
NEIGHBOURS = sliding_window_view(np.pad(images**2, [[0], [1], [0], [0]]), 3, 1).sum(-1)
SPREAD = np.pad(np.ones((2, 4, 2, 4)), [[0], [0], [2], [2]])

with np.errstate(all="ignore"):
    EXPECTED = {
        **{name: getattr(np, name.lower())(x) for name in SAME_IN_NUMPY.split()},
        **{name: getattr(np, ufunc)(x, y) for name, ufunc in BINARY.items()},
        **{
            n: getattr(np, n.lower())(x, 1)
            for n in ("sum", "prod", "min", "max", "argMin", "argMax")
        },
        "neg": -x,
        "rsqrt": 1 / np.sqrt(x),
        "erf": np.vectorize(math.erf)(x),
        "step": 1.0 * (x > 0),
        "clip": x.clip(-1, 1),
        "int": np.int32(x),
        "cast": np.float16(x),
        "addN": 2 * x + y,
        "squaredDifference": (x - y) ** 2,
        "logicalNot": ~mask,
        "logicalAnd": mask & (x > 0),
        "logicalOr": mask | (x > 0),
        "select": np.where(mask, x, y),
        "relu": x.clip(0),
        "relu6": x.clip(0, 6),
        "prelu": np.where(images > 0, images, images * channel(slopes)),
        "elu": np.where(x > 0, x, np.expm1(x)),
        "eluDer": np.where(x > 0, 1, np.exp(x)),
        "selu": 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
        "sigmoid": 1 / (1 + np.exp(-x)),
        "softplus": np.logaddexp(x, 0),
        "softmax": np.exp(x) / np.exp(x).sum(1, keepdims=True),
        "all": mask.all(1),
        "any": mask.any(1),
        "cumsum": x.sum(1, keepdims=True) - x.cumsum(1),
        "topk": (np.sort(x)[:, :1:-1], np.argsort(x)[:, :1:-1]),
        "unsortedSegmentSum": np.eye(4)[indices].T @ x,
        "where": np.argwhere(mask),
        "reshape": x.reshape(2, 6),
        "transpose": np.moveaxis(images, 1, -1),
        "slice": x[1:3, :2],
        "stridedSlice": x[::-1, 1::2],
        "split": np.hsplit(x, 2),
        "unstack": list(x),
        "concat": np.hstack([x, y]),
        "reverse": x[:, ::-1],
        "tile": np.vstack([x, x]),
        "pad": np.pad(x, [(1, 0), (0, 2)]),
        "gather": x[:, indices],
        "gatherND": x[*places.T],
        "scatterND": scattered(np.zeros_like(x), np.add),
        "sparseToDense": scattered(np.full_like(x, -1), lambda old, new: new),
        "spaceToBatchND": np.concatenate([images[:, :, ::2], images[:, :, 1::2]]),
        "batchToSpaceND": np.stack(images, 2).reshape(1, 4, 8, 6),
        "depthToSpace": images.reshape(2, 2, 2, 4, 6).transpose(0, 3, 1, 4, 2).reshape(2, 1, 8, 12),
        "diag": np.diag(values),
        "oneHot": np.eye(4, dtype=int)[indices],
        "fill": np.full((2, 3), 7, "float32"),
        "onesLike": np.ones_like(x),
        "zerosLike": np.zeros_like(x),
        "linspace": np.linspace(0, 1, 5, dtype="float32"),
        "multinomial": np.array([[1] * 5, [0] * 5]),
        "batchMatMul": images.mT @ images,
        "conv2d": conv(np.pad(images, [[0], [0], [1], [1]]))[..., ::2, ::2],
        "depthwiseConv2D": DEPTHWISE,
        "conv3d": conv(images)[:, :, None],
        "conv2dDerInput": np.einsum("nfhwij,fcij->nchw", windows(SPREAD), filters[..., ::-1, ::-1]),
        "conv2dDerFilter": np.broadcast_to(windows(images).sum((0, 2, 3)), filters.shape),
        "fusedBatchMatMul": (x @ y.T + values).clip(0),
        "fusedConv2d": np.where(BIASED > 0, BIASED, BIASED * channel(slopes)),
        "fusedDepthwiseConv2D": (DEPTHWISE + channel(bias)).clip(0, 6),
        "maxPool": images.reshape(2, 4, 2, 2, 3, 2).max((3, 5)),
        "avgPool": images.reshape(2, 4, 2, 2, 3, 2).mean((3, 5)),
        "maxPool3d": CUBES.max((3, 5, 7)),
        "avgPool3d": CUBES.mean((3, 5, 7)),
        "resizeBilinear": halfway(halfway(images, 2), 3),
        "resizeNearestNeighbor": images.repeat(2, 2).repeat(2, 3),
        "localResponseNormalization": images / np.sqrt(1 + 0.1 * NEIGHBOURS),
        "batchNormalization": (images - channel(mean)) * channel(slopes / np.sqrt(variance + 1e-5))
        + channel(bias),
        "cropAndResize": np.stack(
            [images[1, :, ::3, ::5], images[0, :, ::3, ::4], images[1, :, 1:3, 3::2]]
        ),
        "nonMaxSuppression": np.array([1, 2]),
        "complex": z,
        "real": x,
        "imag": y,
        "complexAbs": abs(z),
        "fft": np.fft.fft(z),
        "ifft": np.fft.ifft(z),
    }


def tensors(device):
    return {"jn": jn} | {name: jn.tensor(array, device=device) for name, array in OPERANDS.items()}


def test_the_page_lists_every_operation():
    assert OPERATIONS.keys() == EXPECTED.keys()


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_gives_what_theirs_does(name):
    results = eval(OPERATIONS[name], tensors("reference"))
    results = [results] if isinstance(results, jn.Tensor) else results
    for actual, expected in zip(results, pytree.flatten(EXPECTED[name])[0], strict=True):
        np.testing.assert_allclose(actual.numpy(), expected, 1e-12, 1e-12, strict=True)


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name.startswith("fused")])
def test_a_bias_and_an_activation_take_no_kernel_of_their_own(name):
    call, operands = ast.parse(OPERATIONS[name], mode="eval").body, tensors("cpu")
    function, *arguments = (eval(ast.unparse(part), operands) for part in (call.func, *call.args))
    assert len(jn.explain(function, *arguments)) == 1


@on_each_device
def test_an_op_takes_ten_axes(device):
    array = normal(2, 1, 3, 2, 2, 1, 2, 3, 2, 2)
    transposed = jn.op(lambda x: jl.compute(x.shape[::-1], lambda *index: x[index[::-1]] * 2))
    np.testing.assert_array_equal(transposed(jn.tensor(array, device=device)), array.T * 2)


@pytest.mark.parametrize("activation", ["Relu(normal)", "Clip(normal, zero, six)"])
def test_a_convolution_takes_in_its_batch_norm_and_its_rectifier(activation):
    text = f"""
        block (double[2, 4, 4, 6] images) => (y) <double zero = {{0}}, double six = {{6}}> {{
            maps = Conv(images, filters)
            normal = BatchNormalization(maps, slopes, bias, mean, variance)
            y = {activation}
        }}
    """
    weights = {name: OPERANDS[name] for name in ("filters", "slopes", "bias", "mean", "variance")}
    kernels = jn.explain(jn.load(parsed_with(text, **weights)), images)
    assert {"maps", "normal", "y"} <= set(kernels[-1].nodes)


def test_the_debug_setting_prints_each_kernel(monkeypatch, capsys):
    monkeypatch.setenv("JITNET_DEBUG", "1")
    halved = jn.op(lambda x: x / 2)
    halved(x)
    jn.synchronize()
    assert jn.explain(halved, x)[0].key in capsys.readouterr().err
