"""Inline PTX for TMA (`cp.async.bulk.tensor`), tensor maps built on the device, and mbarriers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from jitnet.backends.cuda.codegen.gemm.persistent_config import TENSOR_MAP_BYTES
from jitnet.backends.cuda.llvm import ptx
from jitnet.backends.cuda.targets import WARP
from jitnet.backends.llvm.arithmetic import cast
from jitnet.backends.llvm.vectors import I32, I64, Vector, bits

_TYPES = {"i8": 0, "f16": 6, "bf16": 10, "f32": 11}  # TMA rounds a float32 to tf32
_SWIZZLE_128B = 3
_SLOTS = 2 * 144  # two tensor maps per block, for the most SMs that the chip can have


class TensorLayout(NamedTuple):
    """An array in global memory, with the unit-stride axis first."""

    dtype: str
    address: Vector
    extents: Sequence[Vector]
    strides: Sequence[Vector]
    """In bytes, for all axes but the first."""


def _statement(text: str, *args: Vector) -> None:
    ptx.ptx(args[0].builder, text, [arg.value for arg in args])


def _lane(builder: Any) -> Vector:
    return ptx.special(builder, "tid") & WARP - 1


def init_barrier(barrier: Vector, arrivals: int) -> None:
    """Initializes an mbarrier, whose phase ends after `arrivals` and the bytes that they expect."""
    text = "mbarrier.init.shared::cta.b64 [$0], $1; fence.mbarrier_init.release.cluster;"
    _statement(text, barrier, barrier.lift(arrivals))


def arrive(barrier: Vector) -> None:
    """Arrives once for the whole warp."""
    arrival = "mbarrier.arrive.shared::cta.b64 _, [$0];"
    text = f"{{ .reg .pred p; setp.eq.u32 p, $1, 0; @p {arrival} }}"
    _statement(text, barrier, _lane(barrier.builder))


def arrive_expect_tx(barrier: Vector, size: int) -> None:
    """Arrives, and keeps the phase open until `size` more bytes have been copied."""
    text = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"
    _statement(text, barrier, barrier.lift(size))


def wait(barrier: Vector, parity: Vector) -> None:
    """Waits for the end of the current phase, if it has this parity."""
    test = "mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1;"
    _statement(f"{{ .reg .pred p; again: {test} @!p bra again; }}", barrier, parity)


def _pool(slot: Vector, name: str, size: int) -> Vector:
    """The address of a slot's `size` bytes, in a global variable of the kernel's module."""
    module = slot.builder.module
    if name not in module.globals:
        kind = ir.ArrayType(ir.IntType(8), _SLOTS * size)
        memory = ir.GlobalVariable(module, kind, name, addrspace=1)
        memory.initializer, memory.linkage, memory.align = kind(None), "internal", size
    return cast(slot, "u64") * size + slot.like(slot.builder.ptrtoint(module.globals[name], I64))


def claim_slot(builder: Any, side: int) -> Vector:
    """Claims a tensor-map slot that no other block is using, the same for a whole warp.

    Launches overlap, so the block index cannot serve. The SM's own slot is free unless the driver
    has moved a running block.
    """
    first, before = ptx.sm_id(builder) * 2 + side, builder.block
    builder.branch(search := builder.append_basic_block("search"))
    builder.position_at_end(search)
    slot = first.like(builder.urem((tried := builder.phi(I32)), I32(_SLOTS)))
    text = (
        "{ .reg .pred p; setp.eq.u32 p, $2, 0; mov.b32 $0, 0; "
        "@p atom.relaxed.gpu.global.exch.b32 $0, [$1], 1; shfl.sync.idx.b32 $0, $0, 0, 31, -1; }"
    )
    args = _pool(slot, "taken", 4).value, _lane(builder).value
    is_taken = slot.like(*ptx.ptx(builder, text, args, [I32])) > 0
    tried.add_incoming(first.value, before)
    tried.add_incoming((slot + 1).value, search)
    builder.cbranch(is_taken.value, search, found := builder.append_basic_block("found"))
    builder.position_at_end(found)
    return slot


def free_slot(slot: Vector) -> None:
    """Releases a slot. All copies that use its map must have completed."""
    _statement("st.relaxed.gpu.global.b32 [$0], 0;", _pool(slot, "taken", 4))


def build_map(staging: Vector, layout: TensorLayout, box: Sequence[tuple[int, int]]) -> None:
    """Builds a tensor map in shared memory, by a whole warp.

    `box` has, for the first axes, how many elements a copy takes and their distance. What lies out
    of bounds is zero.
    """
    builder, lane = staging.builder, _lane(staging.builder)

    def replace(field: str, value: Vector | int, *axis: int) -> None:
        args = [value] if isinstance(value, Vector) else []
        name = f"tensormap.replace.tile.{field}.shared::cta.b1024"
        operands = ", ".join(map(str, ("[$0]", *axis, "$1" if args else value)))
        _statement(f"{name}.b{bits(args[0].dtype) if args else 32} {operands};", staging, *args)

    ptx.write(staging + lane * 4, lane.lift(0))
    ptx.warp_barrier(builder)
    with builder.if_then((lane < 1).value):
        replace("global_address", layout.address)
        replace("rank", len(layout.extents) - 1)
        replace("elemtype", _TYPES[layout.dtype])
        replace("swizzle_mode", _SWIZZLE_128B)
        for axis, extent in enumerate(layout.extents):
            count, pace = box[axis] if axis < len(box) else (1, 1)
            replace("global_dim", extent, axis)
            replace("box_dim", count * pace, axis)
            replace("element_stride", pace, axis)
        for axis, stride in enumerate(layout.strides):
            replace("global_stride", stride, axis)
    ptx.warp_barrier(builder)


def publish_map(slot: Vector, staging: Vector) -> None:
    """Copies a tensor map from `staging` to its slot in global memory, where TMA reads it."""
    address = _pool(slot, "maps", TENSOR_MAP_BYTES)
    name = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
    _statement(f"{name} [$0], [$1], {TENSOR_MAP_BYTES};", address, staging)
    _statement(f"fence.proxy.tensormap::generic.acquire.gpu [$0], {TENSOR_MAP_BYTES};", address)
    # Some versions of ptxas let a copy overtake that fence, but not this wait.
    ptx.ptx(slot.builder, "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;")
    _statement("prefetch.tensormap [$0];", address)


def load(target: Vector, slot: Vector, origin: Sequence[Vector], barrier: Vector) -> None:
    """Starts to copy the box at `origin` into shared memory. `barrier` counts its bytes."""
    name = f"cp.async.bulk.tensor.{len(origin)}d.shared::cluster.global"
    text = f"[$0], [$1, {ptx.operands(3, len(origin))}], [$2];"
    args = target, _pool(slot, "maps", TENSOR_MAP_BYTES), barrier, *origin
    _statement(f"{name}.mbarrier::complete_tx::bytes {text}", *args)
