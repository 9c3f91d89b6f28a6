"""Argument conversion: wraps kernels as public ops that also accept numbers, lists and arrays."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import jitnet.lang as jl
from jitnet.backends import dlpack
from jitnet.backends.cuda.runtime.arrays import is_on_gpu
from jitnet.eager.base import TensorBase
from jitnet.eager.interop.importing import from_dlpack
from jitnet.eager.jit.dispatch import builtin
from jitnet.errors import DTypeError, SignatureError
from jitnet.kernels.complexes import extended
from jitnet.kernels.utils.annotations import parameter_types
from jitnet.lang.host_arrays import array_of

_CONCRETE = (TensorBase, np.ndarray)
_NUMBERS = (int, float, complex, jl.Scalar)
_UNTYPED = (np.float64, np.int64, np.bool_, np.complex128)
"""The numpy scalars that are weakly typed, like Python numbers."""
_FROM_PYTORCH = {"dim": "axis", "dims": "axes", "keepdim": "keepdims"}

TENSOR_LIKE_TYPES = (*_CONCRETE, jl.Value, jl.Complex)
"""The types that need no conversion to be operands."""


def as_tensor_like(x: Any) -> Any:
    """Convert `x` to a tensor, an array or a traced value."""
    if isinstance(x, TENSOR_LIKE_TYPES):
        return x
    if isinstance(x, jl.Scalar):
        return jl.as_value(x)
    if x is None:
        raise DTypeError("expected a tensor, an array, a list or a number, but got None")
    if is_on_gpu(x):
        return from_dlpack(x)
    return dlpack.unpack(x) if hasattr(x, "__dlpack__") else array_of(x)


def as_operand(x: Any) -> Any:
    """Like `as_tensor_like`, but a number stays weakly typed: it adopts the others' dtype."""
    if isinstance(x, TENSOR_LIKE_TYPES):
        return x
    if isinstance(x, _UNTYPED):
        return x.item()
    return x if isinstance(x, _NUMBERS) else as_tensor_like(x)


def as_setting(x: Any) -> Any:
    """Convert an array given for a static argument, such as a shape, to Python numbers."""
    return np.asarray(x).tolist() if isinstance(x, _CONCRETE) else x


_BY_TYPE: dict[Any, Callable[[Any], Any]] = {
    jl.Value: as_tensor_like,
    jl.Value | jl.Complex: as_tensor_like,
    jl.Value | None: lambda x: None if x is None else as_tensor_like(x),
    Sequence[jl.Value]: lambda items: list(map(as_tensor_like, items)),
    jl.Operand: as_operand,
    jl.Operand | None: lambda x: None if x is None else as_operand(x),
}


def check_call(function: Callable[..., Any], args: Any, keywords: dict[str, Any]) -> None:
    """Raise a `SignatureError` that lists the parameters, if the arguments do not fit them."""
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **{name: x for name, x in keywords.items() if name != "device"})
    except TypeError as error:
        names = signature.parameters
        ours = ((theirs, _FROM_PYTORCH.get(theirs)) for theirs in keywords)
        advice = "".join(f"; write {own}= for {theirs}=" for theirs, own in ours if own in names)
        raise SignatureError(f"{function.__name__}({', '.join(names)}): {error}{advice}") from None


def operation(
    function: Callable[..., Any], *sizes: str, module: str = "jitnet"
) -> Callable[..., Any]:
    """Wrap a kernel as a public op, which converts each argument by its parameter's type.

    A number given for an `Operand`, or an integer for one of `sizes`, may change without
    recompiling. `module` exports the op under the kernel's name, and pickle looks for it there.
    """
    parameters = inspect.signature(function).parameters.values()
    types = parameter_types(function)
    scalars = tuple(name for name, kind in types.items() if kind in (jl.Operand, jl.Operand | None))
    run = builtin(extended(function), sizes=sizes, scalars=scalars)
    conversions = [
        (position, p.name, _BY_TYPE.get(types.get(p.name), as_setting))
        for position, p in enumerate(parameters)
        if p.kind != p.VAR_POSITIONAL
    ]

    @functools.wraps(function)
    def public(*args: Any, **keywords: Any) -> Any:
        given = list(args)
        for position, name, convert in conversions:
            if position < len(given):
                given[position] = convert(given[position])
            elif name in keywords:
                keywords[name] = convert(keywords[name])
        try:
            return run(*given, **keywords)
        except TypeError:
            check_call(function, args, keywords)
            raise

    public.__module__ = module
    return public
