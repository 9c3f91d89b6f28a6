"""Compiles a GPU kernel for the host, with a call into gpu.c for each statement of PTX."""

import functools
import re
from unittest import mock

import llvmlite.binding as llvm
from llvmlite import ir

from jitnet.backends.cpu.targets import host
from jitnet.backends.cuda.llvm import ptx as instructions
from jitnet.backends.cuda.llvm import toolchain
from jitnet.backends.llvm import numba_frontend
from jitnet.backends.llvm.vectors import I32, I64, Vector, call

# In the order of the operations in gpu.c.
PATTERNS = [
    *(r"bar\.warp", r"mbarrier\.init", r"{.*mbarrier\.arrive", r"mbarrier\.arrive", r"{.*try_wait"),
    *(r"tensormap\.replace", r"tensormap\.cp", r"cp\.async\.bulk\.tensor\.(\d)"),
    *("mov.*smid", r"{.*atom", r"st\.relaxed"),
    *("tid", "ctaid", r"bar\.sync", "shfl", "{.*ballot"),
    *(r"ld\.shared.*\+(\d+)", r"st\.shared.*\+(\d+)", r"atom\.shared"),
    *(
        r"cp\.async\.c[ag]",
        r"cp\.async\.commit",
        r"cp\.async\.wait_group (\d+)",
        r"ldmatrix.*\+(\d+)",
    ),
    *(r"cvt\.rna", "ex2", "lg2", r"mma\.sync", r"wgmma\.fence"),
    r"wgmma\.wait|fence|griddep|setmaxnreg|prefetch|cp\.async\.bulk\.commit",
]
FIELDS = [
    *("global_address", "rank", "elemtype", "swizzle_mode"),
    *("global_dim", "box_dim", "element_stride", "global_stride"),
]


def decoded(text):
    [(op, found)] = [(n, m) for n, p in enumerate(PATTERNS) if (m := re.match(p, text))]
    kind = 2 if ".bf16" in text else ".f16" in text
    if signs := re.search(r"\.([su])8\.([su])8", text):
        kind = 4 + (signs[1] == "u") + 2 * (signs[2] == "u")
    if "wgmma.fence" in text:
        flags = re.search(r"(}?), \$\d+, (\d)(?:, 1, 1)?(?:, (\d))??(?:, (\d))?;", text)
        in_registers, adds, a, b = flags.groups("0")
        fresh = adds == "0"
        return op, int(a) + 2 * int(b) + 4 * kind + 32 * bool(in_registers) + 64 * fresh
    if field := re.search(r"replace\.tile\.(\w+)\S* \S+ (?:(\d), )?\$?(\d+);", text):
        return op, FIELDS.index(field[1]) + 8 * int(field[2] or 0) + 64 * int(field[3])
    return op, int(found[1]) + (".trans" in text) if found.groups() else int(kind)


def ptx(builder, text, args=(), results=(), updates=False):
    with builder.goto_entry_block():
        builder.position_at_start(builder.block)
        inputs, outputs = (builder.alloca(I64, len(side) + 1) for side in (args, results))
    for n, arg in enumerate(args):
        word = arg if arg.type == I64 else builder.zext(builder.bitcast(arg, I32), I64)
        builder.store(word, builder.gep(inputs, [I32(n)]))
    numbers = map(I32, (*decoded(text), len(args), len(results)))
    call(builder, "emulate", ir.VoidType(), *numbers, inputs, outputs)
    words = (builder.load(builder.gep(outputs, [I32(n)])) for n in range(len(results)))
    return [builder.bitcast(builder.trunc(w, I32), k) for w, k in zip(words, results, strict=True)]


def special(builder, name, axis="x"):
    """The driver runs each copy of a grid as a launch of its own."""
    return Vector(builder, ptx(builder, name, (), [I32])[0] if axis == "x" else I32(0), "u32")


@functools.cache
def machine():
    """It does not optimize: that would take longer than the tests' kernels run."""
    triple, cpu, features, *_ = host()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=0, reloc="pic", codemodel="default")


def object_code(source, target):
    replacements = {
        "ptx": ptx,
        "special": special,
        "and_or": lambda word, keep, put: word & keep | put,
        "shared_memory": lambda builder: Vector(builder, I32(1024), "u32"),
    }
    with mock.patch.multiple(instructions, **replacements):
        module, _ = toolchain.kernel_module(source, target)
    kernel = module.globals["kernel"]
    start = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64.as_pointer()]), "start")
    builder = ir.IRBuilder(start.append_basic_block())
    slots = [builder.gep(start.args[0], [I32(n)]) for n in range(len(kernel.args))]
    builder.call(kernel, [builder.load(slot) for slot in slots])
    builder.ret_void()
    kernel.linkage, module.triple = "internal", host().triple
    text = str(module).replace("__nv_", "").replace("llvm.nvvm.rcp.approx.ftz.f", "reciprocal")
    return machine().emit_object(numba_frontend.parse(text, machine()))
