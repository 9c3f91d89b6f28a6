"""Lowers generated source to LLVM IR with numba's front end, and optimizes it with LLVM.

numba translates the bytecode, infers types, and lowers control flow and scalar arithmetic. Its
arrays, runtime, optimizer, linker and cache are not used.
"""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import (
    compiler,
    cpu,
    errors,
    interpreter,
    transforms,
    typed_passes,
    typeinfer,
    untyped_passes,
    utils,
)
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager, register_pass
from numba.core.typing.context import BaseContext
from numba.cpython import builtins, iterators, numbers, rangeobj, tupleobj  # noqa: F401

from jitnet.backends.llvm import memory, quantize  # noqa: F401 (registers intrinsics)
from jitnet.backends.llvm.numba_lowering import KernelLowering
from jitnet.backends.llvm.tiles import INTRINSICS, Rows, TileType, numba_type


class _Modules(list[Any]):
    """Replaces numba's code library, which would optimize and link every module added to it."""

    recorded_timings = None
    has_dynamic_globals = False

    def __init__(self, triple: str, missing: frozenset[str]) -> None:
        self._triple, self._missing, self._reload_init = triple, missing, set[Any]()

    def create_ir_module(self, name: str) -> Any:
        module = ir.Module(name)
        module.triple, module.missing_features = self._triple, self._missing
        return module

    def add_ir_module(self, module: Any) -> None:
        self.append(module)

    def __bool__(self) -> bool:
        return True


class _Context(cpu.CPUContext):  # type: ignore[misc]
    """numba's CPU target without arrays, containers or its runtime, which are slow to load."""

    def load_additional_registries(self) -> None:
        pass

    def post_lowering(self, module: Any, library: Any) -> None:
        pass

    def make_tuple(self, builder: Any, kind: Any, values: Sequence[Any]) -> Any:
        packed = [x.packed(builder) if isinstance(x, Rows) else x for x in values]
        return super().make_tuple(builder, kind, packed)

    # numba would take a loop's next value and its validity apart in stack memory.
    def pair_first(self, builder: Any, pair: Any, kind: Any) -> Any:
        return builder.extract_value(pair, 0)

    def pair_second(self, builder: Any, pair: Any, kind: Any) -> Any:
        return builder.extract_value(pair, 1)

    # numba inspects an implementation at each call site, and parses a module for each size.
    get_function = functools.lru_cache(1 << 12)(cpu.CPUContext.get_function)
    get_abi_sizeof = functools.cache(cpu.CPUContext.get_abi_sizeof)


class _Typing(BaseContext):  # type: ignore[misc]
    """Memoizes overload resolution. numba would retry every template at each call site."""

    def __init__(self) -> None:
        super().__init__()
        self._signature = functools.lru_cache(1 << 12)(self._resolve)
        self._function_type = functools.lru_cache(1 << 10)(super().resolve_value_type)

    def resolve_value_type(self, value: Any) -> Any:
        return self._function_type(value) if callable(value) else super().resolve_value_type(value)

    def _resolve(self, function: Any, *args: Any) -> Any:
        return super().resolve_function_type(function, args, {})

    def resolve_function_type(self, function: Any, args: Any, keywords: Any) -> Any:
        assert not keywords
        return self._signature(function, *args)

    def install_registry(self, registry: Any, *args: Any, **options: Any) -> None:
        super().install_registry(_without_attributes(registry), *args, **options)


@functools.cache
def _without_attributes(registry: Any) -> Any:
    """Drops attribute templates: kernels use none, and they would load numba's array support."""
    view = copy.copy(registry)
    view.attributes = []
    return view


class _Interpreter(interpreter.Interpreter):  # type: ignore[misc]
    def post_process(self, peepholes: Any, function: Any) -> Any:
        """Kernels need numba's peepholes only where Python builds a list of many arguments."""
        builds_lists = any(step.opname == "BUILD_LIST" for step in self.bytecode)
        return super().post_process(peepholes, function) if builds_lists else function


@register_pass(mutates_CFG=True, analysis_only=False)
class _Translation(untyped_passes.TranslateByteCode):  # type: ignore[misc]
    _name = "jitnet_translation"

    def run_pass(self, state: Any) -> bool:
        """Leaves out numba's liveness analysis, which serves its reference counting."""
        state.func_ir = _Interpreter(state.func_id).interpret(state.bc)
        state.func_ir.blocks = transforms.canonicalize_cfg(state.func_ir.blocks)
        return True


class _Constraints(typeinfer.ConstraintNetwork):  # type: ignore[misc]
    def propagate(self, inferer: Any) -> list[Exception]:
        """Leaves out numba's contexts for warnings and messages, which take half of the time."""
        failures: list[Exception] = []
        for constraint in self.constraints:
            try:
                if isinstance(constraint, typeinfer.IntrinsicCallConstraint):
                    function = constraint.func
                    if function in utils.OPERATORS_TO_BUILTINS:
                        function = inferer.context.resolve_value_type(function)
                    constraint.resolve(inferer, inferer.typevars, function)
                elif isinstance(constraint, typeinfer.CallConstraint):
                    function = inferer.typevars[constraint.func].getone()
                    constraint.resolve(inferer, inferer.typevars, function)
                else:
                    constraint(inferer)
            except errors.TypingError as error:  # a later round may mend it
                failures.append(error)
        return failures


@register_pass(mutates_CFG=True, analysis_only=False)
class _Inference(typed_passes.NopythonTypeInference):  # type: ignore[misc]
    _name = "jitnet_inference"

    def run_pass(self, state: Any) -> bool:
        inferer = typeinfer.TypeInferer(state.typingctx, state.func_ir, None)
        inferer.constraints = _Constraints()
        for position, name in enumerate(state.func_ir.arg_names):
            inferer.seed_argument(name, position, state.args[position])
        inferer.build_constraint()
        inferer.propagate()
        state.typemap, state.return_type, state.calltypes = inferer.unify()
        return True


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(typed_passes.BaseNativeLowering):  # type: ignore[misc]
    _name, lowering_class = "jitnet_lowering", KernelLowering


@functools.cache
def _contexts() -> tuple[Any, Any]:
    typing = _Typing()
    return typing, _Context(typing)


class _Pipeline(compiler.CompilerBase):  # type: ignore[misc]
    """The four numba passes that kernels need."""

    def define_pipelines(self) -> list[Any]:
        passes = PassManager("kernel")
        for step in (
            _Translation,
            untyped_passes.FixupArgs,
            _Inference,
            _Lowering,
        ):
            passes.add_pass(step)
        passes.finalize()
        return [passes]


def lower(
    function: Callable[..., Any],
    types: Sequence[TileType],
    triple: str,
    missing: frozenset[str] = frozenset(),
) -> tuple[Any, Any]:
    """Returns an llvmlite module and `function` in it, using no `missing` target feature."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.error_model = "numpy"  # Python's would raise, and so need numba's runtime
    modules, kinds = _Modules(triple, missing), tuple(map(numba_type, types))
    with global_compiler_lock:
        args: Any = function, kinds, None, flags, {}, modules, _Pipeline
        result = compiler.compile_extra(*_contexts(), *args)
    [module] = modules
    lowered = module.globals[result.fndesc.llvm_func_name]
    lowered.linkage = "internal"
    lowered.attributes.add("alwaysinline")
    # numba promises LLVM that signed arithmetic never overflows, but a kernel's wraps.
    for instruction in (x for block in lowered.blocks for x in block.instructions):
        if "nsw" in instruction.flags:
            instruction.flags.remove("nsw")
    del module.globals[result.fndesc.env_name]  # numba's environment pointer, which is never read
    return module, lowered


def evaluate(source: str, **names: Any) -> dict[str, Any]:
    """Executes generated `source` with the intrinsics in scope, and returns its globals."""
    scope = INTRINSICS | names
    exec(compile(source, "<kernel>", "exec", dont_inherit=True), scope)
    return scope


def annotations_of(kernel: Callable[..., Any]) -> list[str]:
    """Each parameter's annotation: "f32*" is a pointer, "f32[]" scratch, all else an integer."""
    return [kernel.__annotations__.get(name, "") for name in inspect.signature(kernel).parameters]


def parameter_type(annotation: str) -> TileType:
    """The type of a parameter with this annotation."""
    return TileType(annotation.replace("[]", "*") if annotation.endswith(("*", "[]")) else "i64")


def forward(builder: Any, lowered: Any, args: Sequence[Any]) -> Any:
    """Calls `lowered` by numba's calling convention, and returns the pointer to its result."""

    def passed(value: Any) -> Any:  # a pointer is a tile of one row
        if not value.type.is_pointer:
            return value
        return builder.insert_value(ir.ArrayType(value.type, 1)(ir.Undefined), value, 0)

    result, failure = (builder.alloca(arg.type.pointee) for arg in lowered.args[:2])
    builder.call(lowered, [result, failure, *map(passed, args)])
    return result


def parse(module: Any, machine: Any) -> Any:
    """Converts a module from `lower` to a native LLVM module with the data layout of `machine`."""
    layout = f'target datalayout = "{machine.target_data}"'
    return llvm.parse_assembly(str(module).replace('target datalayout = ""', layout))


def optimise(module: Any, machine: Any, unroll: bool) -> None:
    """Runs LLVM's -O2 passes without the vectorizers, since the schedule has already vectorized."""
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    options.loop_unrolling = unroll
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)


@functools.cache
def machine_for(triple: str, cpu: str, features: str) -> Any:
    """LLVM's code generator for a target."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="default")
