"""Compiles a kernel, or the plan runner, to object code for a CPU."""

from __future__ import annotations

import functools
from typing import Any

from llvmlite import ir

from jitnet.backends.cpu.llvm import dots, linker, lookup, runner, softmax, transpose  # noqa: F401
from jitnet.backends.cpu.llvm.ranges import with_counting_range
from jitnet.backends.cpu.runtime import opcodes
from jitnet.backends.cpu.targets import RUNNER, Target
from jitnet.backends.llvm import numba_frontend, tiles
from jitnet.backends.llvm.tiles import Argument, TileType
from jitnet.backends.llvm.vectors import I64, Vector, call

_RUNNER_FUNCTIONS = ("perform", "work", "launch", "run", "serve")


def _entry(module: Any, name: str, arity: int) -> Any:
    """Starts a C function of `arity` int64s that returns an int64."""
    entry = ir.Function(module, ir.FunctionType(I64, [I64] * arity), name)
    entry.attributes.add("nounwind")
    return ir.IRBuilder(entry.append_basic_block())


def _kernel_module(source: str, target: Target) -> Any:
    """Lowers a kernel, behind the entry point `kernel(arguments, bounds)`.

    A parameter annotated "bound n" is word `n` of the task's bounds. Scratch follows the bounds.
    """
    scope = numba_frontend.evaluate(source)
    annotations = numba_frontend.annotations_of(scope["kernel"])
    kernel = with_counting_range(scope["kernel"], scope)
    kinds = list(map(numba_frontend.parameter_type, annotations))
    module, lowered = numba_frontend.lower(kernel, kinds, target.triple, target.missing)
    builder = _entry(module, "kernel", 2)
    table, bounds = builder.function.args

    def argument(arg: int, annotation: str) -> Any:
        base, n = (bounds, int(annotation.split()[1])) if "bound" in annotation else (table, arg)
        value = builder.load(builder.gep(builder.inttoptr(base, I64.as_pointer()), [I64(n)]))
        if annotation.endswith("[]"):
            value = builder.add(value, builder.add(bounds, I64(8 * opcodes.BOUNDS)))
        is_pointer = numba_frontend.parameter_type(annotation).dtype.endswith("*")
        return builder.inttoptr(value, ir.PointerType()) if is_pointer else value

    numba_frontend.forward(builder, lowered, [argument(*pair) for pair in enumerate(annotations)])
    builder.ret(I64(0))
    return module


def _runner_modules(triple: str) -> list[Any]:
    """Lowers each function of the runner to a C function, which later ones call by name."""
    modules, scope = [], dict(vars(runner))
    for name in _RUNNER_FUNCTIONS:
        function = with_counting_range(getattr(runner, name), scope)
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
    triple = target.triple
    machine = numba_frontend.machine_for(triple, target.cpu, target.features)
    parts = _runner_modules(triple) if source == RUNNER else [_kernel_module(source, target)]
    module, *others = (numba_frontend.parse(part, machine) for part in parts)
    for other in others:
        module.link_in(other)
    numba_frontend.optimise(module, machine, unroll=False)
    return module, machine


def object_code(source: str, target: Target) -> bytes:
    """`source`, compiled and linked for `target`."""
    module, machine = _optimised(source, target)
    return linker.link(machine.emit_object(module)).encoded()


def assembly(source: str, target: Target) -> str:
    """The assembly text of `source` for `target`."""
    module, machine = _optimised(source, target)
    return str(machine.emit_assembly(module))
