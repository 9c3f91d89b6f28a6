"""Inline PTX for what LLVM does not emit itself. Shared-memory addresses are 32-bit integers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from jitnet.backends.cuda.targets import VECTOR
from jitnet.backends.llvm.arithmetic import cast
from jitnet.backends.llvm.vectors import (
    I32,
    I64,
    Operand,
    Vector,
    bits,
    build_vector,
    from_words,
    words,
)

_CONSTRAINTS = {"i32": "r", "i64": "l", "float": "f"}


def ptx(
    builder: Any,
    text: str,
    args: Sequence[Any] = (),
    results: Sequence[Any] = (),
    updates: bool = False,
) -> list[Any]:
    """Emits inline assembly. `results` are numbered first; `updates` ties them to leading args."""
    inputs = [_CONSTRAINTS[str(arg.type)] for arg in args]
    inputs[: len(results) * updates] = map(str, range(len(results) * updates))
    constraints = [*(f"={_CONSTRAINTS[str(kind)]}" for kind in results), *inputs, "~{memory}"]
    kind = ir.LiteralStructType(results) if len(results) > 1 else [*results, ir.VoidType()][0]
    signature = ir.FunctionType(kind, [arg.type for arg in args])
    statement = ir.InlineAsm(signature, text, ",".join(constraints), side_effect=True)
    value = builder.call(statement, args, attrs=("convergent", "nounwind"))
    if len(results) > 1:
        return [builder.extract_value(value, n) for n in range(len(results))]
    return [value] * len(results)


def _approximate(name: str, x: Vector) -> Vector:
    text, lanes = f"{name}.approx.ftz.f32 $0, $1;", (x.extract([n]) for n in range(x.lanes))
    return build_vector([y.like(*ptx(x.builder, text, [y.value], [ir.FloatType()])) for y in lanes])


def approx_exp2(x: Vector) -> Vector:
    """`ex2.approx`, which flushes subnormals."""
    return _approximate("ex2", x)


def approx_log2(x: Vector) -> Vector:
    """`lg2.approx`, which flushes subnormals."""
    return _approximate("lg2", x)


def and_or(word: Vector, keep: int, put: int) -> Vector:
    """`word & keep | put` in one instruction. From two constants, ptxas would make two."""
    args = [word.value, I32(keep), I32(put)]
    return word.like(*ptx(word.builder, "lop3.b32 $0, $1, $2, $3, 0xEA;", args, [I32]))


def special(builder: Any, name: str, axis: str = "x") -> Vector:
    """Reads a special register, such as `tid` or `ctaid`."""
    name = f"llvm.nvvm.read.ptx.sreg.{name}.{axis}"
    function = builder.module.declare_intrinsic(name, fnty=ir.FunctionType(I32, []))
    return Vector(builder, builder.call(function, []), "u32")


def sm_id(builder: Any) -> Vector:
    """The SM that the thread is on now. Preemption may change it."""
    return Vector(builder, ptx(builder, "mov.u32 $0, %smid;", (), [I32])[0], "u32")


def shared_memory(builder: Any) -> Vector:
    """The address of the block's shared memory."""
    module = builder.module
    if "shared" not in module.globals:
        memory = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), 0), "shared", addrspace=3)
        memory.linkage, memory.align = "external", 1024  # the period of the swizzle
    return Vector(builder, builder.ptrtoint(module.globals["shared"], I32), "u32")


def operands(start: int, count: int) -> str:
    """The text of a vector of `count` assembly operands, from `$start` on."""
    return "{" + ", ".join(f"${n}" for n in range(start, start + count)) + "}"


def barrier(builder: Any) -> None:
    """`__syncthreads()`."""
    ptx(builder, "bar.sync 0;")


def warp_barrier(builder: Any) -> None:
    """`__syncwarp()`."""
    ptx(builder, "bar.warp.sync -1;")


def pdl_wait(builder: Any, condition: Any) -> None:
    """Programmatic dependent launch: if `condition`, waits for the earlier kernels to end."""
    with builder.if_then(condition):
        ptx(builder, "griddepcontrol.wait;")


def pdl_trigger(builder: Any) -> None:
    """Lets the next kernel start, up to its `pdl_wait`."""
    ptx(builder, "griddepcontrol.launch_dependents;")


def shuffle_xor(word: Vector, distance: Operand) -> Vector:
    """A butterfly shuffle: `word` from the lane whose index is this one's XOR `distance`."""
    text = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"
    return word.like(*ptx(word.builder, text, [word.value, word.lift(distance).value], [I32]))


def ballot(holds: Vector) -> Vector:
    """A word with a bit for each lane of the warp, set where `holds`."""
    text = "{.reg .pred p; setp.ne.u32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1;}"
    return holds.like(ptx(holds.builder, text, [cast(holds, "u32").value], [I32])[0], "u32")


def _suffix(count: int) -> str:
    return f".v{count}.b32" if count > 1 else ".b32"


def read(address: Vector, dtype: str, lanes: int = 1, offset: int = 0) -> Vector:
    """Loads consecutive elements from shared memory."""
    size, parts = lanes * bits(dtype) // 8, list[Any]()
    if size == 2:  # half of a word
        word = read(address & -4, "u32", 1, offset)
        return (word >> (address & 2) * 8).instruction("trunc", dtype)
    count = min(size, VECTOR) // 4
    for start in range(offset, offset + size, VECTOR):
        text = f"ld.shared{_suffix(count)} {operands(0, count)}, [${count}+{start}];"
        parts += ptx(address.builder, text, [address.value], [I32] * count)
    return from_words([address.like(part) for part in parts], dtype)


def write(address: Vector, x: Vector, offset: int = 0) -> None:
    """Stores up to 16 bytes in shared memory."""
    parts = [word.value for word in words(x)]
    text = f"st.shared{_suffix(len(parts))} [$0+{offset}], {operands(1, len(parts))};"
    ptx(x.builder, text, [address.value, *parts])


def fetch_add(address: Vector, word: Vector) -> Vector:
    """Atomically adds to a word in shared memory, and returns its old value."""
    text = "atom.shared.add.u32 $0, [$1], $2;"
    return word.like(*ptx(word.builder, text, [address.value, word.value], [I32]))


def cp_async(address: Vector, pointer: Vector, size: Vector, through_l1: bool) -> None:
    """Starts to copy `size` bytes to shared memory, and fills them up to 16 with zeros."""
    source = address.builder.ptrtoint(pointer.value, I64)
    text = f"cp.async.{'ca' if through_l1 else 'cg'}.shared.global [$0], [$1], 16, $2;"
    ptx(address.builder, text, [address.value, source, size.value])


def ldmatrix(address: Vector, offset: int, transposed: bool) -> list[Any]:
    """Loads four 8 x 16-byte matrices as a warp's fragments. Each thread addresses one row."""
    suffix = ".trans" * transposed
    text = f"ldmatrix.sync.aligned.m8n8.x4{suffix}.shared.b16 {operands(0, 4)}, [$4+{offset}];"
    return ptx(address.builder, text, [address.value], [I32] * 4)


def to_tf32(builder: Any, word: Any) -> Any:
    """Rounds a float32 to the nearest tf32. The tensor cores would truncate it."""
    return ptx(builder, "cvt.rna.tf32.f32 $0, $1;", [word], [I32])[0]


def _mma_types(dtypes: Sequence[str]) -> tuple[int, str, str]:
    """For operands of `dtypes`: the K of an MMA, and PTX's types of its result and of them."""
    names = ".".join({"f32": "tf32", "i8": "s8"}.get(dtype, dtype) for dtype in dtypes)
    size = bits(dtypes[0])
    return 256 // size, "s32" if size == 8 else "f32", names


def mma_sync(
    builder: Any, dtypes: Sequence[str], acc: Sequence[Any], fragments: Sequence[Any]
) -> list[Any]:
    """A 16 x 8 MMA over 32 bytes of K. `fragments` are four registers of A, then two of B."""
    k, result, names = _mma_types(dtypes)
    lists = ", ".join([operands(0, 4), operands(8, 4), operands(12, 2), operands(0, 4)])
    text = f"mma.sync.aligned.m16n8k{k}.row.col.{result}.{names}.{result} {lists};"
    return ptx(builder, text, [*acc, *fragments], [x.type for x in acc], updates=True)


def descriptor(address: Vector, panel_bytes: int) -> Vector:
    """The `wgmma` descriptor of a matrix in shared memory with the 128-byte swizzle."""
    layout = (panel_bytes >> 4) << 16 | (1024 >> 4) << 32 | 1 << 62
    return cast((address & 0x3FFFF) >> 4, "u64") | layout


def wgmma(
    dtypes: Sequence[str],
    acc: Sequence[Any] | int,
    pairs: Sequence[tuple[Sequence[Vector], Vector]],
    transposed: Sequence[bool],
) -> list[Any]:
    """Issues and commits a `wgmma` for each (A, B) in `pairs`, each over 32 bytes of K.

    A is a descriptor or four registers, and B a descriptor. An integer `acc` is a number of
    accumulators that start from zero.
    """
    count, args = (acc, []) if isinstance(acc, int) else (len(acc), list(acc))
    k, result, names = _mma_types(dtypes)
    name = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{k}.{result}.{names}"
    flags = ", 1, 1" * (result == "f32")  # the signs of A and B
    flags += "".join(f", {flag:d}" for flag in transposed if k == 16)  # the others are K-major
    lines = ["wgmma.fence.sync.aligned;"]
    for a, b in pairs:
        first, adds = count + len(args), int(len(args) > 0)
        source = operands(first, 4) if len(a) > 1 else f"${first}"
        lines += [f"{name} {operands(0, count)}, {source}, ${first + len(a)}, {adds}{flags};"]
        args += [operand.value for operand in (*a, b)]
    text = "\n".join([*lines, "wgmma.commit_group.sync.aligned;"])
    results = [I32 if result == "s32" else ir.FloatType()] * count
    return ptx(pairs[0][1].builder, text, args, results, updates=not isinstance(acc, int))


def wgmma_wait(builder: Any, in_flight: int, acc: Sequence[Any] = ()) -> list[Any]:
    """Waits until at most `in_flight` groups are pending. Only then can `acc` be read."""
    text = f"wgmma.wait_group.sync.aligned {in_flight};"
    return ptx(builder, text, acc, [x.type for x in acc], updates=True)


def wait_acc(acc: Sequence[Vector]) -> list[Vector]:
    """Returns `acc` once every `wgmma` has completed."""
    return list(map(acc[0].like, wgmma_wait(acc[0].builder, 0, [x.value for x in acc])))
