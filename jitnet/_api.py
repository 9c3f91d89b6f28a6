"""The public names. `jitnet` imports this module when one of them is first used."""

# ruff: noqa: I001, RUF022 (the long lists are packed, and grouped by family)

from typing import TYPE_CHECKING

from jitnet import distributed, nn, optim, sparse, testing
from jitnet.backends.cpu.runtime.threads import get_threads, set_threads
from jitnet.compiler.ir.dtypes import finfo
from jitnet.eager.ops.arrays import (
    all, amax, amin, any, arange, argmax, argmin, argsort, argwhere, bincount, broadcast_to,
    compress, concatenate, count_nonzero, cumprod, cumsum, diag, diagonal, diff, einsum,
    expand_dims, eye, flatnonzero, flatten, flip, full, full_like, gather, gather_nd, linspace,
    logcumsumexp, logsumexp, matmul, max, mean, meshgrid, min, moveaxis, nonzero, ones, ones_like,
    pad, prod, ravel, repeat, reshape, roll, scatter, scatter_nd, searchsorted, segment_sum, sort,
    split, squeeze, stack, std, sum, swapaxes, take, take_along_axis, tensordot, tile, topk,
    transpose, tril, triu, unique, unstack, var, zeros, zeros_like,
)  # fmt: skip
from jitnet.eager.interop.buffers import frombuffer, fromfile
from jitnet.eager.complexes import angle, complex, conj, fft, ifft, imag, irfft, real, rfft
from jitnet.eager.jit.dispatch import op
from jitnet.eager.jit.explain import explain
from jitnet.eager.ops.elementwise import (
    abs, add, arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh, astype, bitwise_and,
    bitwise_or, bitwise_xor, cbrt, ceil, clip, copysign, cos, cosh, divide, equal, erf, erfc, exp,
    exp2, expm1, floor, floor_divide, fmod, greater, greater_equal, heaviside, hypot, invert,
    isclose, isfinite, isinf, isnan, left_shift, less, less_equal, log, log10, log1p, log2,
    logaddexp, logical_and, logical_not, logical_or, logical_xor, maximum, minimum, multiply,
    negative, not_equal, power, reciprocal, remainder, right_shift, round, rsqrt, sign, sin, sinh,
    sqrt, square, subtract, tan, tanh, trunc, where,
)  # fmt: skip
from jitnet.eager.jit.decorator import jit
from jitnet.eager.ops.nn import (
    adaptive_avg_pool, adaptive_max_pool, avg_pool, batch_norm, batch_to_space, celu,
    channel_shuffle, conv, conv_transpose, crop_and_resize, depth_to_space, elu, embedding, gelu,
    glu, group_norm, hardsigmoid, hardswish, hardtanh, instance_norm, interpolate, layer_norm,
    leaky_relu, linear, local_response_norm, log_softmax, logsigmoid, lp_pool, max_pool,
    max_pool_with_indices, max_unpool, mish, nms, normalize, one_hot, pixel_shuffle,
    pixel_unshuffle, prelu, relu, relu6, rms_norm, rotary_embedding, selu, sigmoid, silu, softmax,
    softplus, softsign, space_to_batch, space_to_depth, threshold,
)  # fmt: skip
from jitnet.eager.ops.attention import scaled_dot_product_attention
from jitnet.eager.ops.rng import seed
from jitnet.eager.ops.sampling import multinomial, rand, randn
from jitnet.eager.interop.importing import from_dlpack
from jitnet.eager.autograd.tape import no_grad
from jitnet.eager.tensors import Tensor, tensor
from jitnet.eager.autograd.transforms import grad, value_and_grad
from jitnet.eager.transforms.checkpoint import checkpoint
from jitnet.eager.transforms.jacobians import hessian, jacfwd, jacobian
from jitnet.eager.transforms.jvp import jvp
from jitnet.eager.transforms.stand_ins import functional_call
from jitnet.eager.transforms.vjp import vjp
from jitnet.eager.transforms.vmap import vmap
from jitnet.eager.variables import Variable
from jitnet.errors import (
    ArgumentError, AxisError, BoundsError, CompileError, DTypeError, DeviceError, DistributedError,
    GradientError, InputError, JitnetError, ModelError, OutOfMemoryError, ShapeError, TraceError,
    UnsupportedError,
)  # fmt: skip
from jitnet.nn.checkpoints import load_checkpoint, save_checkpoint
from jitnet.runtime.stats import stats
from jitnet.runtime.profiling import profile
from jitnet.runtime.devices import devices, register_backend, synchronize
from jitnet.runtime.memory_stats import memory

if TYPE_CHECKING:
    from jitnet.graph import Decoder, Model, export, load
    from jitnet.ort import (
        ExecutionMode, GraphOptimizationLevel, InferenceSession, RunOptions, SessionOptions,
        get_available_providers, get_device,
    )  # fmt: skip

    __version__: str

__all__ = [
    # Ops, models, and the runtime
    "Model", "devices", "explain", "jit", "load", "memory", "op", "profile", "register_backend",
    "Decoder", "export", "get_threads", "set_threads", "stats", "synchronize", "__version__",
    # onnxruntime's interface
    "ExecutionMode", "GraphOptimizationLevel", "InferenceSession", "RunOptions", "SessionOptions",
    "get_available_providers", "get_device",
    # Gradients
    "Variable", "grad", "no_grad", "seed", "testing", "value_and_grad",
    # Transforms
    "checkpoint", "functional_call", "hessian", "jacfwd", "jacobian", "jvp", "vjp", "vmap",
    # Training
    "load_checkpoint", "multinomial", "nn", "optim", "rand", "randn", "save_checkpoint",
    "distributed",
    # Tensors
    "Tensor", "finfo", "from_dlpack", "frombuffer", "fromfile", "sparse", "tensor",
    # Elementwise operations
    "abs", "add", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh",
    "astype", "bitwise_and", "bitwise_or", "bitwise_xor", "cbrt", "ceil", "clip", "copysign", "cos",
    "cosh", "divide", "equal", "erf", "erfc", "exp", "exp2", "expm1", "floor", "floor_divide",
    "fmod", "greater", "greater_equal", "heaviside", "hypot", "invert", "isclose", "isfinite",
    "isinf", "isnan", "left_shift", "less", "less_equal", "log", "log10", "log1p", "log2",
    "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor", "maximum", "minimum",
    "multiply", "negative", "not_equal", "power", "reciprocal", "remainder", "right_shift", "round",
    "rsqrt", "sign", "sin", "sinh", "sqrt", "square", "subtract", "tan", "tanh", "trunc", "where",
    # Making, moving, indexing and reducing
    "all", "amax", "amin", "any", "arange", "argmax", "argmin", "argsort", "argwhere", "bincount",
    "broadcast_to", "compress", "concatenate", "count_nonzero", "cumprod", "cumsum", "diag",
    "diagonal", "diff", "einsum", "expand_dims", "eye", "flatnonzero", "flatten", "flip", "full",
    "full_like", "gather", "gather_nd", "linspace", "logcumsumexp", "logsumexp", "matmul", "max",
    "mean", "meshgrid", "min", "moveaxis", "nonzero", "ones", "ones_like", "pad", "prod", "ravel",
    "repeat", "reshape", "roll", "scatter", "scatter_nd", "searchsorted", "segment_sum", "sort",
    "split", "squeeze", "stack", "std", "sum", "swapaxes", "take", "take_along_axis", "tensordot",
    "tile", "topk", "transpose", "tril", "triu", "unique", "unstack", "var", "zeros", "zeros_like",
    # Complex numbers
    "angle", "complex", "conj", "fft", "ifft", "imag", "irfft", "real", "rfft",
    # Networks
    "adaptive_avg_pool", "adaptive_max_pool", "avg_pool", "batch_norm", "batch_to_space", "celu",
    "channel_shuffle", "conv", "conv_transpose", "crop_and_resize", "depth_to_space", "elu",
    "embedding", "gelu", "glu", "group_norm", "hardsigmoid", "hardswish", "hardtanh",
    "instance_norm", "interpolate", "layer_norm", "leaky_relu", "linear", "local_response_norm",
    "log_softmax", "logsigmoid", "lp_pool", "max_pool", "max_pool_with_indices", "max_unpool",
    "mish", "nms", "normalize", "one_hot", "pixel_shuffle", "pixel_unshuffle", "prelu", "relu",
    "relu6", "rms_norm", "rotary_embedding", "scaled_dot_product_attention", "selu", "sigmoid",
    "silu", "softmax", "softplus", "softsign", "space_to_batch", "space_to_depth", "threshold",
    # Errors
    "ArgumentError", "AxisError", "BoundsError", "CompileError", "DTypeError", "DeviceError",
    "GradientError", "InputError", "JitnetError", "ModelError", "ShapeError", "TraceError",
    "DistributedError", "OutOfMemoryError", "UnsupportedError",
]  # fmt: skip
