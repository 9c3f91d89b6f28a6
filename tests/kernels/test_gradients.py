"""Every operation in `jn`, and the recurrent layers, against finite differences in float64."""

import numpy as np
import pytest
from devices import COMPILED

import jitnet as jn
from jitnet.kernels import recurrent
from jitnet.testing import check_gradients
from jitnet.utils import pytree


class Floats:
    """Stands for an operand. A size of None differs from one call to the next."""

    def __init__(self, *shape, low=-2.0, high=2.0):
        self.shape, self.low, self.high = shape, low, high

    def draw(self, random, length, device):
        shape = [length if size is None else size for size in self.shape]
        return jn.tensor(random.uniform(self.low, self.high, shape), "float64", device)


def case(*args, **statics):
    return args, statics


ROWS, ROW, IMAGE = Floats(None, 4), Floats(4), Floats(2, 4, None, 6)
CUBE, EVEN = Floats(2, None, 4), Floats(None, 4, 4, 6)
POSITIVE, SMALL = Floats(None, 4, low=0.3), Floats(None, 4, low=-0.9, high=0.9)
REPEATED = np.array([[3, 0, 3, 1], [2, 2, 2, 0]])
HEADS = [Floats(2, 2, None, 3)] * 3

SAME_CASES = {
    """abs arcsinh arctan cbrt ceil cos cosh erf erfc exp exp2 expm1 floor negative round sign sin
    sinh square tanh trunc celu elu hardsigmoid hardtanh leaky_relu logsigmoid mish relu selu
    sigmoid silu softplus softsign ravel flatten transpose tril triu zeros_like ones_like""": [
        case(ROWS)
    ],
    "angle conj imag real": [case(ROWS)],
    "fft ifft irfft rfft": [case(ROWS), case(ROWS, 7, 0, "ortho")],
    "hardswish relu6": [case(Floats(None, 4, low=-7, high=7))],
    "log log10 log1p log2 reciprocal rsqrt sqrt": [case(POSITIVE)],
    "arccos arcsin arctanh tan": [case(SMALL)],
    """add arctan2 copysign divide floor_divide fmod heaviside hypot logaddexp maximum minimum
    multiply remainder subtract""": [case(ROWS, ROW), case(ROWS, 0.7)],
    "amax amin max min mean prod std sum var logsumexp": [case(CUBE), case(CUBE, 1, keepdims=True)],
    "cumprod cumsum": [case(ROWS), case(CUBE, 1, exclusive=True, reverse=True)],
    "logcumsumexp flip sort softmax log_softmax unstack": [case(CUBE, -1), case(CUBE, 1)],
    "adaptive_avg_pool adaptive_max_pool": [case(IMAGE, (3, 4)), case(IMAGE, 1)],
    "avg_pool max_pool max_pool_with_indices": [
        case(IMAGE, 2),
        case(IMAGE, 3, 2, 1, ceil_mode=True),
        case(IMAGE, 2, 1, dilation=2),
        case(Floats(1, 2, 3, None, 4), 2, 1),
    ],
    "depth_to_space space_to_depth": [case(EVEN, 2), case(EVEN, 2, blocks_first=False)],
    "pixel_shuffle pixel_unshuffle channel_shuffle": [case(EVEN, 2)],
    "concatenate stack": [case([ROWS, ROWS, ROWS]), case([ROWS, ROWS], 1)],
}
CASES = {name: cases for names, cases in SAME_CASES.items() for name in names.split()} | {
    "arccosh": [case(Floats(None, 4, low=1.2))],
    "astype": [case(ROWS, "float64")],
    "batch_norm": [case(IMAGE, ROW, Floats(4, low=0.5), ROW, ROW)],
    "batch_to_space": [case(Floats(4, 2, None, 3), (2, 2), ((1, 0), (0, 1)))],
    "bincount": [case(REPEATED[0], ROW, 6)],
    "broadcast_to": [case(Floats(3, 1), (2, 3, 4))],
    "clip": [case(ROWS, -1, 1), case(ROWS, Floats(4, high=-0.1), Floats(4, low=0.1))],
    "complex": [case(ROWS, ROW)],
    "compress": [case(np.array([True, False, True, True]), ROWS, 1)],
    "conv": [
        case(IMAGE, Floats(3, 4, 3, 3), Floats(3), stride=2, padding=1),
        case(IMAGE, Floats(6, 2, 2, 3), stride=(3, 2), padding=2, dilation=2, groups=2),
        case(IMAGE, Floats(4, 1, 3, 3), padding=1, groups=4),
        case(IMAGE, Floats(2, 4, 1, 1), stride=2),
        case(Floats(2, 2, None), Floats(3, 2, 2), stride=3, padding=1),
        case(Floats(1, 2, 3, None, 3), Floats(2, 2, 2, 2, 2), padding=1),
    ],
    "conv_transpose": [
        case(IMAGE, Floats(4, 3, 3, 3), Floats(3), stride=2, padding=1, output_padding=1),
        case(IMAGE, Floats(4, 2, 2, 2), stride=(3, 2), groups=2, dilation=2),
    ],
    "crop_and_resize": [
        case(IMAGE, Floats(3, 4, low=-0.2, high=1.2), np.array([1, 0, 1]), (3, 2), mode)
        for mode in ("bilinear", "nearest")
    ],
    "diag": [case(Floats(None), 1), case(ROWS, -1)],
    "diagonal": [case(CUBE, 1, 1, 2)],
    "diff": [case(ROWS), case(CUBE, 2, 1, Floats(), Floats(2, 2, 4))],
    "einsum": [
        case("bij,kj->bki", CUBE, Floats(3, 4)),
        case("ii->i", Floats(None, None)),
        case("ij,j,kj->", ROWS, ROW, ROWS),
    ],
    "embedding": [case(REPEATED, Floats(None, 3))],
    "expand_dims": [case(ROWS, 1)],
    "full": [case((2, 3), Floats(), "float64")],
    "full_like": [case(ROWS, Floats())],
    "gather": [case(ROWS, 0, REPEATED)],
    "gather_nd": [case(Floats(None, 4, 2), REPEATED.T)],
    "gelu": [case(ROWS), case(ROWS, "tanh")],
    "glu": [case(ROWS)],
    "group_norm": [case(IMAGE, 2, ROW, ROW)],
    "instance_norm": [case(IMAGE, ROW, ROW)],
    "interpolate": [
        case(IMAGE, scale_factor=2),
        case(IMAGE, (3, 7)),
        case(IMAGE, (7, 4), mode="bilinear", align_corners=True),
        case(IMAGE, scale_factor=1.5, mode="bicubic"),
        case(IMAGE, (2, 3), mode="bilinear", antialias=True),
    ],
    "layer_norm": [case(CUBE, (4,), ROW, ROW)],
    "linear": [case(CUBE, Floats(3, 4), Floats(3))],
    "local_response_norm": [case(IMAGE, 3, 0.5)],
    "lp_pool": [case(IMAGE, 2, 2), case(IMAGE, 3, 3, 2, padding=1)],
    "matmul": [case(CUBE, Floats(4, 3)), case(ROWS, ROW), case(ROW, Floats(2, 4, None))],
    "max_unpool": [case(Floats(1, 1, 2, 2), np.array([[[[0, 3], [9, 14]]]]), (4, 4))],
    "meshgrid": [case(Floats(None), ROW, Floats(2)), case(ROW, Floats(None), indexing="ij")],
    "moveaxis": [case(CUBE, 0, 2)],
    "normalize": [case(ROWS), case(ROWS, 1, 0), case(ROWS, 3)],
    "pad": [case(ROWS, ((1, 2), (3, 0)), mode) for mode in ("constant", "edge", "reflect", "wrap")],
    "power": [case(POSITIVE, ROW), case(ROWS, 3), case(1.5, ROWS)],
    "prelu": [case(IMAGE, ROW)],
    "repeat": [case(ROWS, 3, 0), case(ROWS, 2)],
    "reshape": [case(IMAGE, (-1, 3)), case(IMAGE, (3, -1, 8))],
    "rms_norm": [case(CUBE, (4,), ROW)],
    "roll": [case(ROWS, 2, 0), case(ROWS, -3)],
    "rotary_embedding": [
        case(Floats(2, 2, None, 4), Floats(None, 2), Floats(None, 2), interleaved=interleaved)
        for interleaved in (False, True)
    ],
    "scaled_dot_product_attention": [
        case(*HEADS, Floats(None, None)),
        case(*HEADS, is_causal=True),
    ],
    "scatter": [
        case(ROWS, 0, REPEATED, Floats(2, 4), how) for how in ("set", "add", "mul", "max", "min")
    ],
    "scatter_nd": [case(ROWS, REPEATED[:1].T, Floats(4, 4), how) for how in ("set", "add")],
    "segment_sum": [case(Floats(4, None), REPEATED[0], 5)],
    "space_to_batch": [case(Floats(None, 2, 3, 4), (2, 2), ((1, 0), (1, 1)))],
    "split": [case(ROWS, 2, 1), case(ROWS, [1, 3])],
    "squeeze": [case(Floats(1, None, 1), 0)],
    "swapaxes": [case(CUBE, 0, 1)],
    "take": [case(ROWS, REPEATED), case(ROWS, -REPEATED, 1)],
    "take_along_axis": [case(Floats(2, None), REPEATED)],
    "tensordot": [case(CUBE, Floats(4, 3), 1), case(CUBE, Floats(4, 3, 2), ([2, 0], [0, 2]))],
    "threshold": [case(ROWS, 0.3, 2.0)],
    "tile": [case(ROWS, (2, 3))],
    "topk": [case(ROWS, 2), case(ROWS, 3, 0, False)],
    "unique": [case(ROWS)],
    "where": [case(REPEATED[0] > 1, ROWS, ROW)],
}

# These give integers or booleans, take no float tensor, or are not operations.
WITHOUT_GRADIENTS = """
    all any arange argmax argmin argsort argwhere bitwise_and bitwise_or bitwise_xor count_nonzero
    equal eye flatnonzero greater greater_equal invert isclose isfinite isinf isnan left_shift less
    less_equal linspace logical_and logical_not logical_or logical_xor nonzero not_equal one_hot
    multinomial nms ones rand randn right_shift searchsorted zeros
    devices explain finfo from_dlpack get_threads grad jit load memory no_grad op profile
    register_backend seed set_threads stats synchronize tensor value_and_grad
    checkpoint functional_call hessian jacfwd jacobian jvp vjp vmap
    export frombuffer fromfile get_available_providers get_device load_checkpoint save_checkpoint
"""
ON_CPU = "conv layer_norm matmul max_pool embedding softmax cumprod"


def check(function, args, statics, device, lengths):
    """Sizes are exact in the first call, and symbolic from then on."""
    random = np.random.default_rng(1)
    leaves, structure = pytree.flatten(args)
    for length in lengths:
        drawn = [x.draw(random, length, device) if isinstance(x, Floats) else x for x in leaves]
        check_gradients(function, *pytree.unflatten(structure, drawn), **statics)


def test_every_operation_has_a_case():
    names = {name for name in jn.__all__ if name.islower()} - set(WITHOUT_GRADIENTS.split())
    assert {name for name in names if callable(getattr(jn, name))} == set(CASES)


@pytest.mark.parametrize("name", sorted(CASES))
def test_operation(name):
    for args, statics in CASES[name]:
        check(getattr(jn, name), args, statics, "reference", (4, 5))


@pytest.mark.parametrize("name", ON_CPU.split())
def test_compiled_operation(name):
    check(getattr(jn, name), *CASES[name][0], COMPILED, (9,))


SMOOTH = "celu elu gelu logsigmoid mish sigmoid silu softplus softsign logsumexp logcumsumexp"


@pytest.mark.parametrize("name", [*SMOOTH.split(), "softmax", "log_softmax", "logaddexp"])
def test_a_smooth_operation_has_no_kink_at_zero(name):
    """Such formulas use `maximum` and `abs` for stability, and a new layer's outputs are zero."""
    others = [0.0] if name == "logaddexp" else []
    check_gradients(getattr(jn, name), jn.zeros(3, "float64", "reference"), *others)


def weights(gates):
    rows = gates * 2
    return Floats(None, 2, 3), Floats(rows, 3), Floats(rows, 2), Floats(rows), Floats(rows)


def lstm_with_peepholes(*operands, **statics):
    return recurrent.lstm(*operands[:-1], peepholes=operands[-1], coupled=True, **statics)


STATE = Floats(2, 2)
LAYERS = {
    "rnn": (recurrent.rnn, *case(*weights(1), STATE)),
    "gru": (recurrent.gru, *case(*weights(3), STATE, reverse=True)),
    "gru reset before": (recurrent.gru, *case(*weights(3), reset_after=False)),
    "lstm": (recurrent.lstm, *case(*weights(4), (STATE, STATE), lengths=np.array([1, 3]))),
    "peepholes": (lstm_with_peepholes, *case(*weights(4), Floats(6), reverse=True)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_recurrent_layer(name):
    layer, args, statics = LAYERS[name]
    check(jn.op(layer), args, statics, "reference", (3, 2) if name in ("rnn", "lstm") else (3,))


def test_compiled_recurrent_layer():
    layer, args, statics = LAYERS["rnn"]
    check(jn.op(layer), args, statics, COMPILED, (4,))
