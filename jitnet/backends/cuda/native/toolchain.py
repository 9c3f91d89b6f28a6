"""Compiling for a GPU: LLVM turns a kernel into PTX, and NVIDIA's assembler that into a cubin."""

from __future__ import annotations

import contextlib
import functools
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from jitnet.backends.cuda import packages
from jitnet.backends.cuda.blockings import Blocking
from jitnet.backends.cuda.native import collectives, instructions, pipeline, softening  # noqa: F401
from jitnet.backends.cuda.targets import Target
from jitnet.backends.cuda.tilings import Tiling
from jitnet.backends.native import lowering
from jitnet.backends.native.vectors import I32, I64, either
from jitnet.errors import CompileError, DeviceError

_TRIPLE = "nvptx64-nvidia-cuda"
_OWN = {"thread": "tid", "block": "ctaid"}


def kernel_module(source: str, target: Target) -> tuple[Any, dict[str, Any]]:
    """The kernel behind its entry, and what else the source defines."""
    scope = lowering.evaluate(source, Tiling=Tiling, Blocking=Blocking)
    if "TILING" in scope:
        scope |= pipeline.vocabulary(scope["TILING"], target)
    if "BLOCKING" in scope:
        scope |= softening.vocabulary(scope["BLOCKING"])
    notes = lowering.notes_of(scope["kernel"])
    module, lowered = lowering.lower(scope["kernel"], list(map(lowering.form_of, notes)), _TRIPLE)
    signature = ir.FunctionType(ir.VoidType(), [I64] * (len(notes) - len(_OWN) + 1))
    builder = ir.IRBuilder(ir.Function(module, signature, "kernel").append_basic_block())
    words = iter(builder.function.args)
    args = [
        _own(builder, n, scope) if n in _OWN else _given(builder, n, next(words)) for n in notes
    ]
    if target.overlaps_launches:  # nothing above reads what the kernel before this one writes
        _wait_if(builder, builder.trunc(next(words), ir.IntType(1)))  # the last word says whether
        instructions.ptx(builder, "griddepcontrol.launch_dependents;")
    lowering.forward(builder, lowered, args)
    if target.overlaps_launches:  # even a kernel that did not wait ends after those before it
        _wait_if(builder, builder.icmp_unsigned("==", _own(builder, "block", scope), I64(0)))
    builder.ret_void()
    return module, scope


def _wait_if(builder: Any, condition: Any) -> None:
    with builder.if_then(condition):
        instructions.ptx(builder, "griddepcontrol.wait;")


def _own(builder: Any, note: str, scope: dict[str, Any]) -> Any:
    limit = scope["THREADS"] if note == "thread" else 2**31
    return builder.zext((instructions.special(builder, _OWN[note]) & limit - 1).value, I64)


def _given(builder: Any, note: str, word: Any) -> Any:
    """An argument. A pointer, or twice a counter, is even; an odd word says where one is kept.

    That lets a graph's launches stay as they are while its operands move. The copies of a grid
    find theirs side by side.
    """
    if not note:
        return word
    copy = builder.zext(instructions.special(builder, "ctaid", "y").value, I64)
    place = builder.gep(builder.inttoptr(builder.sub(word, I64(1)), I64.as_pointer(1)), [copy])
    is_even = builder.not_(builder.trunc(word, ir.IntType(1)))
    value = either(builder, is_even, lambda: word, lambda: builder.load(place))
    if note == "counter":
        return builder.lshr(value, I64(1))
    return builder.addrspacecast(
        builder.inttoptr(value, ir.PointerType(addrspace=1)), ir.PointerType()
    )


@functools.cache
def _math_library() -> bytes:
    return Path(packages.math_library()).read_bytes()


def _link_math(module: Any, bitcode: bytes) -> None:
    """Adds the functions of NVIDIA's math library that `module` calls."""
    if any(function.name.startswith("__nv_") for function in module.functions):
        library = llvm.parse_bitcode(bitcode)
        library.triple, library.data_layout = module.triple, module.data_layout
        for function in library.functions:
            if not function.is_declaration:
                function.linkage = "linkonce_odr"  # so that only those in use are taken
        module.link_in(library)


def _ptx(source: str, target: Target, library: bytes | None) -> str:
    machine = lowering.machine_for(_TRIPLE, target.name, "+ptx80" * (target.capability <= 90))
    unparsed, scope = kernel_module(source, target)
    limits = {"kernel": 1, "maxntidx": scope["THREADS"], "minctasm": scope.get("RESIDENT")}
    for name, limit in limits.items():
        if limit:
            note = [unparsed.globals["kernel"], name, I32(limit)]
            unparsed.add_named_metadata("nvvm.annotations", note)
    module = lowering.parsed(unparsed, machine)
    if library is not None:
        _link_math(module, library)
    lowering.optimise(module, machine, unroll=True)
    return str(machine.emit_assembly(module))


def assembly(source: str, target: Target) -> str:
    """The PTX for `source`. Without NVIDIA's packages, its math functions are only declared."""
    with contextlib.suppress(DeviceError):
        return _ptx(source, target, _math_library())
    return _ptx(source, target, None)


def object_code(source: str, target: Target) -> bytes:
    """The cubin for `source`. No GPU is needed."""
    # Not nvJitLink: it makes a division an external call, which serialises the tensor cores.
    command = [
        packages.assembler(),
        f"--gpu-name={target.name}",
        "kernel.ptx",
        "-o",
        "kernel.cubin",
    ]
    with tempfile.TemporaryDirectory(prefix="jitnet-") as folder:
        Path(folder, "kernel.ptx").write_text(_ptx(source, target, _math_library()))
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if "gpu-name" in done.stderr:
            raise DeviceError(
                f"the installed ptxas does not know {target.name}: cards before sm_75 need "
                '"jitnet[cuda12]", and the newest ones a newer nvidia-cuda-nvcc'
            )
        if done.returncode:
            raise CompileError(f"this kernel did not assemble: {done.stderr}\n{source}")
        return Path(folder, "kernel.cubin").read_bytes()
