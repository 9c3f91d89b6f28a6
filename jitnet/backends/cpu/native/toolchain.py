"""Compiling generated source: numba lowers it to LLVM IR, which is optimised and emitted once."""

from __future__ import annotations

import functools
import inspect
import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import compiler, cpu, typed_passes, untyped_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.typing.context import BaseContext
from numba.cpython import builtins, iterators, numbers, rangeobj, tupleobj  # noqa: F401

from jitnet.backends.cpu import words
from jitnet.backends.cpu.native import memory, runner, tiles  # noqa: F401 (memory adds vocabulary)
from jitnet.backends.cpu.native.tiles import VOCABULARY, Argument, Form
from jitnet.backends.cpu.native.vectors import I64, Vector, call
from jitnet.backends.cpu.targets import RUNNER, Target

_RUNNER_FUNCTIONS = ("perform", "work", "launch", "run", "serve")


class _Modules(list[Any]):
    """Stands in for numba's code library, which would optimise and link all that it is given."""

    recorded_timings = None
    has_dynamic_globals = False

    def __init__(self, triple: str) -> None:
        self._triple, self._reload_init = triple, set[Any]()

    def create_ir_module(self, name: str) -> Any:
        module = ir.Module(name)
        module.triple = self._triple
        return module

    def add_ir_module(self, module: Any) -> None:
        self.append(module)

    def __bool__(self) -> bool:
        return True


class _Context(cpu.CPUContext):  # type: ignore[misc]
    """numba's CPU target without arrays, containers or its runtime, which take long to load."""

    def load_additional_registries(self) -> None:
        pass

    def post_lowering(self, module: Any, library: Any) -> None:
        pass


@functools.cache
def _contexts() -> tuple[Any, Any]:
    typing = BaseContext()
    return typing, _Context(typing)


class _Pipeline(compiler.CompilerBase):  # type: ignore[misc]
    """The few of numba's passes that straight loops over tiles need."""

    def define_pipelines(self) -> list[Any]:
        passes = PassManager("kernel")
        for step in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            typed_passes.NopythonTypeInference,
            typed_passes.NativeLowering,
        ):
            passes.add_pass(step)
        passes.finalize()
        return [passes]


def _lower(function: Callable[..., Any], forms: Sequence[Form], triple: str) -> tuple[Any, Any]:
    """The LLVM module for `function`, and the function within it."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.error_model = "numpy"  # Python's would raise, and so need numba's runtime
    modules, contexts = _Modules(triple), _contexts()
    kinds = tuple(map(tiles.numba_type, forms))
    with global_compiler_lock:
        result = compiler.compile_extra(
            *contexts, function, kinds, None, flags, {}, modules, _Pipeline
        )
    [module] = modules
    lowered = module.globals[result.fndesc.llvm_func_name]
    lowered.linkage = "internal"
    lowered.attributes.add("alwaysinline")
    return module, lowered


def _entry(module: Any, name: str, arity: int) -> Any:
    """A builder at the start of a new C function from words to a word."""
    entry = ir.Function(module, ir.FunctionType(I64, [I64] * arity), name)
    entry.attributes.add("nounwind")
    return ir.IRBuilder(entry.append_basic_block())


def _forward(builder: Any, lowered: Any, args: Sequence[Any]) -> Any:
    """Calls a function by numba's convention, and gives the pointer to its result."""
    result, failure = (builder.alloca(arg.type.pointee) for arg in lowered.args[:2])
    builder.call(lowered, [result, failure, *args])
    return result


def _kernel_module(source: str, triple: str) -> Any:
    """The kernel, behind an entry that takes the address of its arguments and of its task's box.

    A parameter's annotation says what it is: "f32*" a pointer, "f32[]" a part of the thread's
    scratch, "bound n" a word of the box, and none an integer.
    """
    scope = dict(VOCABULARY)
    exec(compile(source, "<kernel>", "exec", dont_inherit=True), scope)
    function = scope["kernel"]
    notes = [
        function.__annotations__.get(name, "") for name in inspect.signature(function).parameters
    ]
    forms = [Form(note.replace("[]", "*") if note[-1:] in ("*", "]") else "i64") for note in notes]
    module, lowered = _lower(function, forms, triple)
    builder = _entry(module, "kernel", 2)
    table, box = builder.function.args
    args, position = [], 0
    for note, form in zip(notes, forms, strict=True):
        if note.startswith("bound"):
            base, number = box, int(note.split()[1])
        else:
            base, number, position = table, position, position + 1
        value = builder.load(builder.gep(builder.inttoptr(base, I64.as_pointer()), [I64(number)]))
        if note.endswith("[]"):
            value = builder.add(value, builder.add(box, I64(8 * words.BOX)))
        if form.dtype.endswith("*"):
            pointer = builder.inttoptr(value, ir.PointerType())
            value = builder.insert_value(ir.ArrayType(pointer.type, 1)(ir.Undefined), pointer, 0)
        args.append(value)
    _forward(builder, lowered, args)
    builder.ret(I64(0))
    return module


def _runner_modules(triple: str) -> list[Any]:
    """Each function of the runner as a C function, which those after it call by name."""
    modules, scope = [], dict(vars(runner))
    for name in _RUNNER_FUNCTIONS:
        function = types.FunctionType(getattr(runner, name).__code__, scope)
        arity = function.__code__.co_argcount
        module, lowered = _lower(function, [Form("i64")] * arity, triple)
        builder = _entry(module, f"jitnet_{name}", arity)
        builder.ret(builder.load(_forward(builder, lowered, builder.function.args)))
        modules.append(module)
        scope[name] = _linked(f"jitnet_{name}")
    return modules


@functools.cache
def _linked(symbol: str) -> Any:
    def emit(_: Form, *args: Argument) -> list[Vector]:
        first = args[0].scalar
        return [first.like(call(first.builder, symbol, I64, *(arg.scalar.value for arg in args)))]

    tiles.define(symbol, lambda *_: Form("i64"), emit)
    return VOCABULARY[symbol]


@functools.cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="default"
    )


def _optimised(source: str, target: Target) -> Any:
    triple, machine = target.triple, _machine(target)
    parts = _runner_modules(triple) if source == RUNNER else [_kernel_module(source, triple)]
    # numba promises LLVM that signed arithmetic never overflows; ours wraps. Its environment
    # pointer is never read.
    texts = (
        re.sub(r'(?m)^@"_ZN08NumbaEnv.*$', "", str(part).replace(" nsw ", " ")) for part in parts
    )
    module, *others = map(llvm.parse_assembly, texts)
    for other in others:
        module.link_in(other)
    module.data_layout = str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def object_code(source: str, target: Target) -> bytes:
    """`source`, compiled for `target`."""
    return bytes(_machine(target).emit_object(_optimised(source, target)))


def assembly(source: str, target: Target) -> str:
    """The same code as text."""
    return str(_machine(target).emit_assembly(_optimised(source, target)))
