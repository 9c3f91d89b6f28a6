"""Compiling for a processor: the entry of a kernel, the runner, and object code."""

from __future__ import annotations

import functools
import types
from typing import Any

from llvmlite import ir

from jitnet.backends.cpu.llvm import (
    int_dot,  # noqa: F401
    runner,
    softmax,  # noqa: F401
    transpose,  # noqa: F401
)
from jitnet.backends.cpu.runtime import opcodes
from jitnet.backends.cpu.targets import RUNNER, Target
from jitnet.backends.llvm import numba_frontend, tiles
from jitnet.backends.llvm.tiles import Argument, TileType
from jitnet.backends.llvm.vectors import I64, Vector, call

_RUNNER_FUNCTIONS = ("perform", "work", "launch", "run", "serve")


def _entry(module: Any, name: str, arity: int) -> Any:
    """A builder at the start of a new C function from words to a word."""
    entry = ir.Function(module, ir.FunctionType(I64, [I64] * arity), name)
    entry.attributes.add("nounwind")
    return ir.IRBuilder(entry.append_basic_block())


def _kernel_module(source: str, target: Target) -> Any:
    """The kernel, behind an entry that takes the address of its arguments and of its task's box.

    A parameter marked "bound n" is a word of the box, and a thread's scratch lies behind that.
    """
    kernel = numba_frontend.evaluate(source)["kernel"]
    notes = numba_frontend.annotations_of(kernel)
    forms = list(map(numba_frontend.parameter_type, notes))
    module, lowered = numba_frontend.lower(kernel, forms, target.triple, target.missing)
    builder = _entry(module, "kernel", 2)
    table, box = builder.function.args

    def argument(position: int, note: str) -> Any:
        base, number = (box, int(note.split()[1])) if "bound" in note else (table, position)
        value = builder.load(builder.gep(builder.inttoptr(base, I64.as_pointer()), [I64(number)]))
        if note.endswith("[]"):
            value = builder.add(value, builder.add(box, I64(8 * opcodes.BOX)))
        is_pointer = numba_frontend.parameter_type(note).dtype.endswith("*")
        return builder.inttoptr(value, ir.PointerType()) if is_pointer else value

    numba_frontend.forward(builder, lowered, [argument(*pair) for pair in enumerate(notes)])
    builder.ret(I64(0))
    return module


def _runner_modules(triple: str) -> list[Any]:
    """Each function of the runner as a C function, which those after it call by name."""
    modules, scope = [], dict(vars(runner))
    for name in _RUNNER_FUNCTIONS:
        function = types.FunctionType(getattr(runner, name).__code__, scope)
        arity = function.__code__.co_argcount
        module, lowered = numba_frontend.lower(function, [TileType("i64")] * arity, triple)
        builder = _entry(module, f"jitnet_{name}", arity)
        builder.ret(builder.load(numba_frontend.forward(builder, lowered, builder.function.args)))
        modules.append(module)
        scope[name] = _linked(f"jitnet_{name}")
    return modules


@functools.cache
def _linked(symbol: str) -> Any:
    def emit(_: TileType, *args: Argument) -> list[Vector]:
        first = args[0].scalar
        return [first.like(call(first.builder, symbol, I64, *(arg.scalar.value for arg in args)))]

    return tiles.define(symbol, lambda *_: TileType("i64"), emit)


def _optimised(source: str, target: Target) -> tuple[Any, Any]:
    """The module, and the machine that emits it."""
    triple = target.triple
    machine = numba_frontend.machine_for(triple, target.cpu, target.features)
    parts = _runner_modules(triple) if source == RUNNER else [_kernel_module(source, target)]
    module, *others = (numba_frontend.parse(part, machine) for part in parts)
    for other in others:
        module.link_in(other)
    numba_frontend.optimise(module, machine, unroll=False)
    return module, machine


def object_code(source: str, target: Target) -> bytes:
    """`source`, compiled for `target`."""
    module, machine = _optimised(source, target)
    return bytes(machine.emit_object(module))


def assembly(source: str, target: Target) -> str:
    """The same code as text."""
    module, machine = _optimised(source, target)
    return str(machine.emit_assembly(module))
