"""The language of index functions: `import jitnet.lang as jl`."""

# ruff: noqa: I001 (the long lists are packed)

from math import e, inf, nan, pi, tau

from jitnet.compiler.ir.dtypes import (
    DType, as_dtype, finfo, is_float, is_half, is_integer, limits, part_type,
)  # fmt: skip
from jitnet.lang.broadcasting import broadcast_index, broadcast_shapes
from jitnet.lang.complexes import Complex
from jitnet.lang.control import loop, normalize_axis, scan, scatter, unfold
from jitnet.lang.folds import fold, while_loop
from jitnet.lang.functions import (
    abs, acos, acosh, asin, asinh, atan, atan2, atanh, bitcast, cast, cbrt, ceil, clip, copysign,
    cos, cosh, degrees, erf, erfc, exp, exp2, expm1, fabs, floor, fma, fmod, gamma, hypot, isfinite,
    isinf, isnan, ldexp, lgamma, log, log1p, log2, log10, maximum, minimum, nextafter, pow, radians,
    random, round, rsqrt, sigmoid, sign, sin, sinh, softplus, sqrt, stop_gradient,
    straight_through, tan, tanh, trunc, truncdiv, where,
)  # fmt: skip
from jitnet.lang.reductions import all, any, argmax, argmin, logsumexp, max, min, prod, range, sum
from jitnet.lang.scalars import Scalar, Size
from jitnet.lang.shapes import known, ravel, unravel, vector
from jitnet.lang.slices import resolve_slice
from jitnet.lang.sorting import sort
from jitnet.lang.tracing import define
from jitnet.lang.values import (
    Operand, Shape, Value, as_value, compute, constant, elementwise, full, load, zeros,
)  # fmt: skip

__all__ = [
    "Complex", "DType", "Operand", "Scalar", "Shape", "Size", "Value", "abs", "acos", "acosh",
    "all", "any", "argmax", "argmin", "as_dtype", "as_value", "asin", "asinh", "atan", "atan2",
    "atanh", "bitcast", "broadcast_index", "broadcast_shapes", "cast", "cbrt", "ceil", "clip",
    "compute", "constant", "copysign", "cos", "cosh", "define", "degrees", "e", "elementwise",
    "erf", "erfc", "exp", "exp2", "expm1", "fabs", "finfo", "floor", "fma", "fmod", "fold", "full",
    "gamma", "hypot", "inf", "is_float", "is_half", "is_integer", "isfinite", "isinf", "isnan",
    "known", "ldexp", "lgamma", "limits", "load", "log", "log1p", "log2", "log10", "logsumexp",
    "loop", "max", "maximum", "min", "minimum", "nan", "nextafter", "normalize_axis", "part_type",
    "pi", "pow", "prod", "radians", "random", "range", "ravel", "resolve_slice", "round", "rsqrt",
    "scan", "scatter", "sigmoid", "sign", "sin", "sinh", "softplus", "sort", "sqrt",
    "stop_gradient", "straight_through", "sum", "tan", "tanh", "tau", "trunc", "truncdiv", "unfold",
    "unravel", "vector", "where", "while_loop", "zeros",
]  # fmt: skip
