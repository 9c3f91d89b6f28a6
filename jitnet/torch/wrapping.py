"""`wrap`: jitnet's ops as differentiable PyTorch functions."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from jitnet.eager.jit.decorator import Jit
from jitnet.eager.jit.dispatch import Op
from jitnet.errors import ArgumentError, GradientError, TraceError
from jitnet.torch import custom_op, functions, tape, templates

_PYTHON = torch._C.DispatchKey.Python
_NUMBERS = bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat


def wrap(op: Callable[..., Any]) -> Wrapped:
    """`op`, or any function of jitnet's tensors, as one that takes and gives torch's.

    It runs where its operands are, on their own memory if they are contiguous, and torch's
    autograd goes through it by the derived gradient. To torch's tracers and transforms it is a
    custom op, which jitnet's backend inlines.
    """
    return Wrapped(op)


class Wrapped:
    """A function of jitnet's tensors that is called with torch's."""

    def __init__(self, op: Callable[..., Any]) -> None:
        functools.update_wrapper(self, op, updated=())
        self._given, self._op = op, op if isinstance(op, Op) else Jit(op)
        self._name = functions.register(self._op)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """As a decorator it has taken the function's name, and is saved by that."""
        name = getattr(self, "__qualname__", "")
        home: Any = sys.modules.get(self.__module__)
        found = functools.reduce(lambda x, part: getattr(x, part, None), name.split("."), home)
        return name if found is self else (wrap, (self._given,))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or _is_intercepted((args, kwargs)):
            return self.through_custom_op(*args, **kwargs)
        if torch.jit.is_tracing():
            raise TraceError(
                "torch.jit.trace cannot record a wrapped op, and would keep this call's result "
                "as a constant: use torch.compile or torch.export"
            )
        template = templates.split((args, kwargs), torch.Tensor, [], lambda x: x)
        return tape.call(self._op, args, kwargs, functools.partial(self._pullback, template))

    def _pullback(
        self, template: Any, operands: list[Any], needed: Sequence[bool], seeds: Sequence[Any]
    ) -> list[Any]:
        key = functions.key_of("call", self._name, template)
        try:
            custom_op.infer([x.detach().to("meta") for x in operands], key)
        except TraceError as error:
            raise GradientError(str(error)) from None
        return custom_op.pullback(key, operands, needed, seeds)

    def custom_op(self, /, *args: Any, **kwargs: Any) -> tuple[Any, tuple[list[Any], str]]:
        """The registered op and its arguments for this call, for `torch.library.opcheck`."""
        operands: list[Any] = []
        template = templates.split((args, kwargs), torch.Tensor, operands, _specialized)
        if not operands:
            raise ArgumentError("to be traced, a wrapped op needs a tensor among its arguments")
        return custom_op.call, (operands, _key(self._name, template))

    def through_custom_op(self, /, *args: Any, **kwargs: Any) -> Any:
        """The call as one node of torch's graph."""
        operands, key = self.custom_op(*args, **kwargs)[1]
        results = custom_op.apply(operands, key)
        return templates.fill(_result_template(key), iter(results))


def _is_intercepted(arguments: Any) -> bool:
    """Whether a tracer, a transform or a tensor without plain memory must see the call."""
    if torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack():
        return True
    operands = tape.leaves(arguments, torch.Tensor)
    return any(x.is_meta or torch._C._dispatch_keys(x).has(_PYTHON) for x in operands)


def _specialized(x: Any) -> Any:
    return guard_scalar(x) if isinstance(x, _NUMBERS) else x


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _key(name: str, template: templates.Template) -> str:
    return functions.key_of("call", name, template)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _result_template(key: str) -> templates.Template:
    return functions.RESULTS[key]
