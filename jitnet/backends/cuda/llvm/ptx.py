"""The PTX that LLVM does not write by itself. Shared memory is addressed by 32-bit integers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from jitnet.backends.cuda.targets import VECTOR
from jitnet.backends.llvm.arithmetic import cast
from jitnet.backends.llvm.vectors import I32, I64, Vector, bits, build_vector, vector_type

_CONSTRAINTS = {"i32": "r", "i64": "l", "float": "f"}


def ptx(
    builder: Any,
    text: str,
    args: Sequence[Any] = (),
    results: Sequence[Any] = (),
    updates: bool = False,
) -> list[Any]:
    """One statement. `results` are numbered first; with `updates` they start as its first args."""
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


def approx_exp2(x: Vector) -> Vector:
    """The hardware's power of two, which flushes subnormals."""

    def power(lane: Vector) -> Vector:
        text = "ex2.approx.ftz.f32 $0, $1;"
        return lane.like(*ptx(x.builder, text, [lane.value], [ir.FloatType()]))

    return build_vector([power(x.extract([n])) for n in range(x.lanes)])


def special(builder: Any, name: str, axis: str = "x") -> Vector:
    """One of the registers that say where a thread is."""
    name = f"llvm.nvvm.read.ptx.sreg.{name}.{axis}"
    function = builder.module.declare_intrinsic(name, fnty=ir.FunctionType(I32, []))
    return Vector(builder, builder.call(function, []), "u32")


def sm_id(builder: Any) -> Vector:
    """The number of the multiprocessor that the thread is on just now."""
    return Vector(builder, ptx(builder, "mov.u32 $0, %smid;", (), [I32])[0], "u32")


def shared_memory(builder: Any) -> Vector:
    """The address of the block's shared memory."""
    module = builder.module
    if "shared" not in module.globals:
        memory = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), 0), "shared", addrspace=3)
        memory.linkage, memory.align = "external", 1024  # the period of the swizzle
    return Vector(builder, builder.ptrtoint(module.globals["shared"], I32), "u32")


def operands(start: int, count: int) -> str:
    """A statement's `count` operands from number `start` on, as a vector."""
    return "{" + ", ".join(f"${n}" for n in range(start, start + count)) + "}"


def barrier(builder: Any) -> None:
    """Waits for all threads of the block, and for what they have written."""
    ptx(builder, "bar.sync 0;")


def warp_barrier(builder: Any) -> None:
    """The same, for the threads of a warp."""
    ptx(builder, "bar.warp.sync -1;")


def pdl_wait(builder: Any, condition: Any) -> None:
    """Waits for the end of the kernels before this one, if the bit `condition` is set."""
    with builder.if_then(condition):
        ptx(builder, "griddepcontrol.wait;")


def pdl_trigger(builder: Any) -> None:
    """Lets the next kernel start, up to its `pdl_wait`."""
    ptx(builder, "griddepcontrol.launch_dependents;")


def words(x: Vector) -> list[Vector]:
    """The bits of `x`, in pieces of 32."""
    count = x.lanes * bits(x.dtype) // 32
    packed = x.like(x.builder.bitcast(x.value, vector_type("u32", count)), "u32")
    return [packed.extract([n]) for n in range(count)]


def from_words(pieces: Sequence[Vector], dtype: str) -> Vector:
    """The inverse of `words`."""
    packed, kind = build_vector(pieces), vector_type(dtype, len(pieces) * 32 // bits(dtype))
    return packed.like(packed.builder.bitcast(packed.value, kind), dtype)


def shuffle_xor(word: Vector, distance: int) -> Vector:
    """`word` as that thread of the warp has it whose number differs in the bit `distance`."""
    text = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;"
    return word.like(*ptx(word.builder, text, [word.value], [I32]))


def _suffix(count: int) -> str:
    return f".v{count}.b32" if count > 1 else ".b32"


def read(address: Vector, dtype: str, lanes: int = 1) -> Vector:
    """Consecutive elements of shared memory."""
    size, pieces = lanes * bits(dtype) // 8, list[Any]()
    count = min(size, VECTOR) // 4
    for offset in range(0, size, VECTOR):
        text = f"ld.shared{_suffix(count)} {operands(0, count)}, [${count}];"
        pieces += ptx(address.builder, text, [(address + offset).value], [I32] * count)
    return from_words([address.like(piece) for piece in pieces], dtype)


def write(address: Vector, x: Vector, offset: int = 0) -> None:
    """Stores up to 16 bytes in shared memory."""
    pieces = [word.value for word in words(x)]
    text = f"st.shared{_suffix(len(pieces))} [$0+{offset}], {operands(1, len(pieces))};"
    ptx(x.builder, text, [address.value, *pieces])


def cp_async(address: Vector, pointer: Vector, mask: Vector) -> None:
    """Starts to copy 16 bytes into shared memory; zeros where `mask` fails, with no read."""
    size = mask.select(address.lift(VECTOR), 0)
    source = address.builder.ptrtoint(pointer.value, I64)
    text = "cp.async.cg.shared.global [$0], [$1], 16, $2;"
    ptx(address.builder, text, [address.value, source, size.value])


def ldmatrix(address: Vector, transposed: bool) -> list[Any]:
    """Four 8 by 16-byte matrices as a warp's registers. Each thread gives the address of a line."""
    text = (
        f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {operands(0, 4)}, [$4];"
    )
    return ptx(address.builder, text, [address.value], [I32] * 4)


def to_tf32(builder: Any, word: Any) -> Any:
    """A float32 rounded to nearest. The tensor cores would truncate it."""
    return ptx(builder, "cvt.rna.tf32.f32 $0, $1;", [word], [I32])[0]


def mma_sync(builder: Any, dtype: str, acc: Sequence[Any], fragments: Sequence[Any]) -> list[Any]:
    """16 by 8 `acc` plus a product 32 bytes deep: four registers of left, then two of right."""
    k, kind = (8, "tf32") if dtype == "f32" else (16, dtype)
    lists = ", ".join([operands(0, 4), operands(8, 4), operands(12, 2), operands(0, 4)])
    text = f"mma.sync.aligned.m16n8k{k}.row.col.f32.{kind}.{kind}.f32 {lists};"
    return ptx(builder, text, [*acc, *fragments], [ir.FloatType()] * 4, updates=True)


def descriptor(address: Vector, panel_bytes: int) -> Vector:
    """How `wgmma` is told of a matrix in swizzled lines of 128 bytes."""
    layout = (panel_bytes >> 4) << 16 | (1024 >> 4) << 32 | 1 << 62
    return cast((address & 0x3FFFF) >> 4, "u64") | layout


def wgmma(
    dtype: str,
    acc: Sequence[Any] | int,
    pairs: Sequence[tuple[Sequence[Vector], Vector]],
    transposed: Sequence[bool],
) -> list[Any]:
    """Starts to add to 64 rows of `acc`, or to so many zeros, a product for each pair.

    A left factor is one descriptor or four registers, and a right one a descriptor. Each is
    32 bytes deep.
    """
    count, args = (acc, []) if isinstance(acc, int) else (len(acc), list(acc))
    k, kind = (8, "tf32") if dtype == "f32" else (16, dtype)
    name = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{k}.f32.{kind}.{kind}"
    flags = "".join(
        f", {flag:d}" for flag in transposed if kind != "tf32"
    )  # only halves can be turned
    lines = ["wgmma.fence.sync.aligned;"]
    for a, b in pairs:
        first, adds = count + len(args), int(len(args) > 0)
        source = operands(first, 4) if len(a) > 1 else f"${first}"
        lines += [f"{name} {operands(0, count)}, {source}, ${first + len(a)}, {adds}, 1, 1{flags};"]
        args += [operand.value for operand in (*a, b)]
    text = "\n".join([*lines, "wgmma.commit_group.sync.aligned;"])
    updates = not isinstance(acc, int)
    return ptx(pairs[0][1].builder, text, args, [ir.FloatType()] * count, updates)


def wgmma_wait(builder: Any, in_flight: int, acc: Sequence[Any] = ()) -> list[Any]:
    """Waits until at most `in_flight` groups of products are left. Only then can `acc` be read."""
    text = f"wgmma.wait_group.sync.aligned {in_flight};"
    return ptx(builder, text, acc, [ir.FloatType()] * len(acc), updates=True)
