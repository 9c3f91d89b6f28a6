"""Compiles generated source for a GPU: numba to LLVM IR, LLVM to PTX, and ptxas to a cubin."""

from __future__ import annotations

import contextlib
import functools
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from jitnet.backends.cuda.codegen.attention.config import FlashConfig
from jitnet.backends.cuda.codegen.gemm.config import TileConfig
from jitnet.backends.cuda.codegen.gemm.persistent_config import PersistentConfig
from jitnet.backends.cuda.llvm import (
    atomic,  # noqa: F401
    block_reduce,  # noqa: F401
    cp_async,
    fast_math,  # noqa: F401
    mma_gemv,  # noqa: F401
    pdl,  # noqa: F401
    ptx,
    softmax,
    tma_pipeline,
    warp,  # noqa: F401
)
from jitnet.backends.cuda.runtime import packages
from jitnet.backends.cuda.targets import Target
from jitnet.backends.llvm import numba_frontend
from jitnet.backends.llvm.vectors import I32, I64, if_else
from jitnet.errors import CompileError, DeviceError

_TRIPLE = "nvptx64-nvidia-cuda"
_OWN = "thread", "block", "waits"
# Assemblers that know only versions before 8.6 get the strides of a tensor map wrong.
_PTX_VERSIONS = {"sm_88": "+ptx90", "sm_90a": "+ptx86"}


def kernel_module(source: str, target: Target) -> tuple[Any, dict[str, Any]]:
    """Returns the LLVM module with the kernel's entry point, and the source's globals."""
    types = {kind.__name__: kind for kind in (TileConfig, FlashConfig, PersistentConfig)}
    scope = numba_frontend.evaluate(source, **types)
    if "TILE_CONFIG" in scope:
        scope |= cp_async.intrinsics(scope["TILE_CONFIG"], target)
    if "FLASH_CONFIG" in scope:
        scope |= softmax.intrinsics(scope["FLASH_CONFIG"])
    if "PERSISTENT_CONFIG" in scope:
        scope |= tma_pipeline.intrinsics(scope["PERSISTENT_CONFIG"])
    kinds = numba_frontend.annotations_of(scope["kernel"])
    parameters = list(map(numba_frontend.parameter_type, kinds))
    module, lowered = numba_frontend.lower(scope["kernel"], parameters, _TRIPLE)
    signature = ir.FunctionType(ir.VoidType(), [I64] * (sum(n not in _OWN for n in kinds) + 1))
    builder = ir.IRBuilder(ir.Function(module, signature, "kernel").append_basic_block())
    words, own = iter(builder.function.args), _own(builder, scope["THREADS"])
    args = [own[n] if n in _OWN else _argument(builder, n, next(words)) for n in kinds]
    # Programmatic dependent launch: nothing above reads what the previous kernel writes. A kernel
    # that takes `waits` has more such setup, and emits these two itself.
    if target.has_pdl and "waits" not in kinds:
        ptx.pdl_wait(builder, builder.trunc(own["waits"], ir.IntType(1)))
        ptx.pdl_trigger(builder)
    numba_frontend.forward(builder, lowered, args)
    if target.has_pdl:  # even a kernel that did not wait ends after those before it
        ptx.pdl_wait(builder, builder.icmp_unsigned("==", own["block"], I64(0)))
    builder.ret_void()
    return module, scope


def _own(builder: Any, threads: int) -> dict[str, Any]:
    """The thread and block indices, and the last argument: whether to wait for earlier kernels."""
    thread = ptx.special(builder, "tid") & (1 << (threads - 1).bit_length()) - 1
    block = ptx.special(builder, "ctaid") & 2**31 - 1
    ids = (builder.zext(x.value, I64) for x in (thread, block))
    return dict(zip(_OWN, (*ids, builder.function.args[-1]), strict=True))


def _argument(builder: Any, annotation: str, word: Any) -> Any:
    """Decodes an argument. A pointer, or twice a counter, is even; an odd word points to one.

    That indirection lets a CUDA graph stay as it is while its operands move. The entries for the
    copies of a grid (`blockIdx.y`) are consecutive.
    """
    if not annotation:
        return word
    copy = builder.zext(ptx.special(builder, "ctaid", "y").value, I64)
    entry = builder.gep(builder.inttoptr(builder.sub(word, I64(1)), I64.as_pointer(1)), [copy])
    is_even = builder.not_(builder.trunc(word, ir.IntType(1)))
    value = if_else(builder, is_even, lambda: word, lambda: builder.load(entry))
    if annotation == "counter":
        return builder.lshr(value, I64(1))
    pointer = builder.inttoptr(value, ir.PointerType(addrspace=1))
    return builder.addrspacecast(pointer, ir.PointerType())


@functools.cache
def _math_library() -> bytes:
    return Path(packages.math_library()).read_bytes()


def _link_math(module: Any, bitcode: bytes) -> None:
    """Links in the functions of libdevice that `module` calls."""
    if any(function.name.startswith("__nv_") for function in module.functions):
        library = llvm.parse_bitcode(bitcode)
        library.triple, library.data_layout = module.triple, module.data_layout
        for function in library.functions:
            if not function.is_declaration:
                function.linkage = "linkonce_odr"  # so that only those in use are taken
        module.link_in(library)


def _ptx(source: str, target: Target, library: bytes | None) -> str:
    version = _PTX_VERSIONS.get(target.ptx_name, "+ptx80" if target.capability < 90 else "")
    machine = numba_frontend.machine_for(_TRIPLE, target.ptx_name, version)
    unparsed, scope = kernel_module(source, target)
    limits = {"kernel": 1, "maxntidx": scope["THREADS"], "minctasm": scope.get("OCCUPANCY")}
    for name, limit in limits.items():
        if limit:
            annotation = [unparsed.globals["kernel"], name, I32(limit)]
            unparsed.add_named_metadata("nvvm.annotations", annotation)
    module = numba_frontend.parse(unparsed, machine)
    if library is not None:
        _link_math(module, library)
    numba_frontend.optimise(module, machine, unroll=True)
    return str(machine.emit_assembly(module))


def assembly(source: str, target: Target) -> str:
    """The PTX for `source`. Without NVIDIA's packages, its math functions are only declared."""
    with contextlib.suppress(DeviceError):
        return _ptx(source, target, _math_library())
    return _ptx(source, target, None)


def object_code(source: str, target: Target) -> bytes:
    """The cubin for `source`. No GPU is needed."""
    # Not nvJitLink: it makes a division an external call, which serialises the tensor cores.
    command = [packages.assembler(), f"--gpu-name={target.name}", "kernel.ptx"]
    command += ["-o", "kernel.cubin"]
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
