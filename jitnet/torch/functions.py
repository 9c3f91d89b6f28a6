"""The functions that the custom op can call. Each maps traced values to traced values.

A graph names one by a string, its *key*: the literal `(kind, subject, detail)`. So an exported
program runs in any process that has wrapped the same ops.

    ("call", name, template)   a wrapped op, with the arguments that are not tensors
    ("vjp", key, detail)       takes a function's operands and cotangents, and gives gradients
    ("vmap", key, axes)        maps a function over an axis of some operands
"""

from __future__ import annotations

import ast
import functools
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import jitnet.lang as jl
from jitnet.eager.base import TensorBase
from jitnet.eager.jit.decorator import Jit
from jitnet.eager.jit.dispatch import for_caller
from jitnet.eager.transforms.vmap import vmap
from jitnet.errors import ArgumentError
from jitnet.lang import Value
from jitnet.torch import templates
from jitnet.torch.vjp import vjp

_TRACED = TensorBase, Value, jl.Scalar
_OPS = weakref.WeakValueDictionary[str, Callable[..., Any]]()
_NAMESAKES = Counter[str]()
_OBJECTS: dict[int, Any] = {}
"""The static arguments that have no literal, by identity."""
RESULTS: dict[str, templates.Template] = {}
"""For the key of a wrapped op: how its result held the tensors when it was last traced."""


def register(op: Callable[..., Any]) -> str:
    """Gives `op` a name, which is the same in each process that defines its ops in one order."""
    name = f"{getattr(op, '__module__', '')}.{getattr(op, '__qualname__', type(op).__name__)}"
    _NAMESAKES[name] += 1
    name += f"#{_NAMESAKES[name]}" * (_NAMESAKES[name] > 1)
    _OPS[name] = op
    return name


def _encoded(item: Any) -> Any:
    if type(item) is tuple:
        return tuple(map(_encoded, item))
    if isinstance(item, float):
        return ["float", item.hex()]
    if item is None or type(item) in (bool, int, str):
        return item
    _OBJECTS[id(item)] = item
    return ["object", id(item)]


def _decoded(item: Any) -> Any:
    if type(item) is list:
        if item[0] == "object" and item[1] not in _OBJECTS:
            raise ArgumentError("a static argument of this wrapped op was not saved with the graph")
        return float.fromhex(item[1]) if item[0] == "float" else _OBJECTS[item[1]]
    return tuple(map(_decoded, item)) if type(item) is tuple else item


def key_of(kind: str, subject: str, detail: Any) -> str:
    """The key of a function. Its op is kept alive from now on, since a graph may name it."""
    function_of(key := repr((kind, subject, _encoded(detail))))
    return key


@functools.cache
def parse(key: str) -> tuple[str, str, Any]:
    """The kind, the subject and the detail of a key."""
    kind, subject, detail = ast.literal_eval(key)
    return kind, subject, _decoded(detail)


@functools.cache
def function_of(key: str) -> Callable[..., list[Value]]:
    """The function that `key` names."""
    kind, subject, detail = parse(key)
    if kind != "call":
        return functools.partial({"vjp": _vjp, "vmap": _vmap}[kind], function_of(subject), detail)
    if (op := _OPS.get(subject)) is None:
        raise ArgumentError(f"no op named {subject} has been wrapped; import its module first")
    return functools.partial(_call, key, op, detail)


@functools.cache
def compiled(key: str) -> Jit:
    """The same, as a function of jitnet's tensors."""
    function = function_of(key)
    return Jit(lambda *operands: function(*map(jl.as_value, operands)))


def _call(key: str, op: Callable[..., Any], template: Any, *operands: Value) -> list[Value]:
    args, kwargs = templates.fill(template, iter(operands))
    results: list[Any] = []
    RESULTS[key] = templates.split(op(*args, **kwargs), _TRACED, results, lambda x: x)
    return [jl.as_value(x) for x in results]


def _vjp(function: Callable[..., list[Value]], detail: Any, *operands: Value) -> list[Value]:
    """`detail` lists the operands that want gradients, and the results that have cotangents."""
    wanted, seeded = detail
    primals = operands[: len(operands) - len(seeded)]

    def chosen(*leaves: Value) -> list[Value]:
        replaced = dict(zip(wanted, leaves, strict=True))
        results = function(*(replaced.get(n, x) for n, x in enumerate(primals)))
        return [results[n] for n in seeded]

    return vjp(chosen, [primals[n] for n in wanted], operands[len(primals) :])


def _vmap(function: Callable[..., list[Value]], axes: Any, *operands: Value) -> list[Value]:
    mapped = vmap(lambda *example: function(*map(jl.as_value, example)), axes)
    return [jl.as_value(x) for x in mapped(*map(for_caller, operands))]
