"""Typed LLVM values with Python's operators: one row of a tile, or a single scalar.

A vector may be wider than the machine's. LLVM splits it into registers, so one code generator
serves AVX2, AVX-512 and NEON.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir


class _BFloatType(ir.Type):  # type: ignore[misc]
    """LLVM's `bfloat`, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


I32, I64, BFLOAT = ir.IntType(32), ir.IntType(64), _BFloatType()
FLOAT16_TYPES = ("f16", "bf16")

Operand: TypeAlias = "Vector | float"


def element_type(dtype: str) -> Any:
    """The LLVM type of one element in a register. 16-bit floats are held as integers."""
    if dtype in ("f32", "f64"):
        return ir.FloatType() if dtype == "f32" else ir.DoubleType()
    return ir.IntType(1 if dtype == "b8" else bits(dtype))


def vector_type(dtype: str, lanes: int) -> Any:
    """The LLVM type of `lanes` elements. A single lane is a plain scalar."""
    return element_type(dtype) if lanes == 1 else ir.VectorType(element_type(dtype), lanes)


def bits(dtype: str) -> int:
    """The width of `dtype` in memory."""
    return int(dtype.lstrip("bfiu"))


def mangled(kind: Any) -> str:
    """The suffix for `kind` in the name of an LLVM intrinsic, such as "v8f32"."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{mangled(kind.element)}"
    return "p0" if kind.is_pointer else str(kind.intrinsic_name)


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Calls an LLVM intrinsic, or a function of the C library."""
    function = builder.module.globals.get(name)
    if function is None:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        function = ir.Function(builder.module, signature, name)
    return builder.call(function, args)


def _arithmetic(integer: str, floating: str = "") -> Callable[[Vector, Operand], Vector]:
    def apply(self: Vector, other: Operand) -> Vector:
        instruction = getattr(self.builder, floating if self.is_float else integer)
        return self.like(instruction(self.value, self.lift(other).value))

    return apply


def comparison(symbol: str) -> Callable[[Vector, Operand], Vector]:
    """The method that compares two vectors by the operator `symbol`."""
    return lambda self, other: self.compare(symbol, other)


@dataclass(frozen=True, eq=False)
class Vector:
    """An LLVM value and its dtype, which also says whether an integer is signed."""

    builder: Any
    value: Any
    dtype: str
    literal: bool = False
    """Whether it is a number in the source, and so certainly not NaN."""

    @property
    def lanes(self) -> int:
        return self.value.type.count if isinstance(self.value.type, ir.VectorType) else 1

    @property
    def is_float(self) -> bool:
        return self.dtype in ("f32", "f64")

    @property
    def is_signed(self) -> bool:
        return self.dtype[0] == "i"

    @property
    def on_gpu(self) -> bool:
        return bool(self.builder.module.triple.startswith("nvptx"))

    @property
    def is_constant(self) -> bool:
        return self.literal or isinstance(self.value, ir.Constant)

    def lacks(self, feature: str) -> bool:
        """Whether the target has no instructions for `feature`: "fma" or "f16c"."""
        return feature in self.builder.module.missing_features

    def like(self, value: Any, dtype: str | None = None) -> Vector:
        """`value`, with this vector's builder and by default its type."""
        return Vector(self.builder, value, dtype or self.dtype)

    def lift(self, other: Operand, dtype: str | None = None) -> Vector:
        """Makes a number a constant vector with this one's lanes, and by default its dtype."""
        if isinstance(other, Vector):
            return other
        dtype = dtype or self.dtype
        return self.like(ir.Constant(element_type(dtype), other), dtype).splat(self.lanes)

    def splat(self, lanes: int) -> Vector:
        """Broadcasts a scalar to `lanes` lanes."""
        if self.lanes == lanes:
            return self
        kind = vector_type(self.dtype, lanes)
        if isinstance(self.value, ir.Constant):
            return self.like(kind([self.value] * lanes))
        first = self.builder.insert_element(kind(ir.Undefined), self.value, I32(0))
        return self.like(self.builder.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None)))

    def extract(self, positions: Sequence[int]) -> Vector:
        """The lanes at `positions`, by a shuffle."""
        if self.lanes == 1:
            return self
        if len(positions) == 1:
            return self.like(self.builder.extract_element(self.value, I32(positions[0])))
        mask = ir.VectorType(I32, len(positions))(list(positions))
        return self.like(self.builder.shuffle_vector(self.value, self.value, mask))

    def concat(self, other: Vector) -> Vector:
        """These lanes, and then those of `other`."""
        mask = ir.VectorType(I32, 2 * self.lanes)(list(range(2 * self.lanes)))
        return self.like(self.builder.shuffle_vector(self.value, other.value, mask))

    def intrinsic(self, name: str, *others: Operand) -> Vector:
        """An LLVM intrinsic whose operands and result all have this type."""
        args = [self.value, *(self.lift(other).value for other in others)]
        kind = self.value.type
        return self.like(call(self.builder, f"llvm.{name}.{mangled(kind)}", kind, *args))

    def instruction(self, name: str, dtype: str) -> Vector:
        """Applies the LLVM conversion `name`, such as "zext"."""
        kind = vector_type(dtype, self.lanes)
        return self.like(getattr(self.builder, name)(self.value, kind), dtype)

    def bitcast(self, dtype: str) -> Vector:
        return self.instruction("bitcast", dtype)

    def compare(self, symbol: str, other: Operand) -> Vector:
        """Compares as Python does: only `!=` is true of NaN."""
        if self.is_float:
            name = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        else:
            name = "icmp_signed" if self.is_signed else "icmp_unsigned"
        mask = getattr(self.builder, name)(symbol, self.value, self.lift(other).value)
        return self.like(mask, "b8")

    def select(self, left: Operand, right: Operand) -> Vector:
        """`left` in the lanes where this condition holds, and `right` in the others."""
        typed = left if isinstance(left, Vector) else right
        assert isinstance(typed, Vector)
        choices = typed.lift(left).value, typed.lift(right).value
        return typed.like(self.builder.select(self.value, *choices))

    def fma(self, scale: Operand, addend: Operand) -> Vector:
        """`self * scale + addend`, rounded once if the target has FMA, and otherwise twice."""
        if self.is_float and not self.lacks("fma"):
            return self.intrinsic("fma", scale, addend)
        return self * scale + addend

    def any(self) -> Any:
        """Whether any lane of this mask is set, as an LLVM i1."""
        packed = self.builder.bitcast(self.value, ir.IntType(self.lanes))
        return self.builder.icmp_unsigned("!=", packed, packed.type(0))

    def __neg__(self) -> Vector:
        return self.like(self.builder.fneg(self.value)) if self.is_float else self.lift(0) - self

    def __invert__(self) -> Vector:
        return self ^ -1

    def __rshift__(self, other: Operand) -> Vector:
        shift = self.builder.ashr if self.is_signed else self.builder.lshr
        return self.like(shift(self.value, self.lift(other).value))

    def __truediv__(self, other: Operand) -> Vector:
        """A GPU divides lane by lane: LLVM 22 lets a vector's constant 0 / 0 through a select."""
        divisor = self.lift(other)
        if self.lanes == 1 or not self.on_gpu:
            return self.like(self.builder.fdiv(self.value, divisor.value))
        return build_vector([self.extract([n]) / divisor.extract([n]) for n in range(self.lanes)])

    __add__, __sub__ = _arithmetic("add", "fadd"), _arithmetic("sub", "fsub")
    __mul__ = _arithmetic("mul", "fmul")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __lt__, __le__, __gt__, __ge__ = map(comparison, ("<", "<=", ">", ">="))


def build_vector(scalars: Sequence[Vector]) -> Vector:
    """The vector whose lanes are `scalars`."""
    first = scalars[0]
    if len(scalars) == 1:
        return first
    value = ir.VectorType(first.value.type, len(scalars))(ir.Undefined)
    for lane, scalar in enumerate(scalars):
        value = first.builder.insert_element(value, scalar.value, I32(lane))
    return first.like(value)


def words(x: Vector) -> list[Vector]:
    """Splits `x` into 32-bit words."""
    count = x.lanes * bits(x.dtype) // 32
    packed = x.like(x.builder.bitcast(x.value, vector_type("u32", count)), "u32")
    return [packed.extract([n]) for n in range(count)]


def from_words(parts: Sequence[Vector], dtype: str) -> Vector:
    """The inverse of `words`."""
    packed, kind = build_vector(parts), vector_type(dtype, len(parts) * 32 // bits(dtype))
    return packed.like(packed.builder.bitcast(packed.value, kind), dtype)


def if_else(builder: Any, usual: Any, fast: Callable[[], Any], slow: Callable[[], Any]) -> Any:
    """Branches on the likely condition `usual`, and merges `fast()` and `slow()` with a phi."""
    results = []
    with builder.if_else(usual, likely=True) as branches:
        for branch, make in zip(branches, (fast, slow), strict=True):
            with branch:
                results.append((make(), builder.block))
    if results[0][0] is None:
        return None
    merged = builder.phi(results[0][0].type)
    for value, block in results:
        merged.add_incoming(value, block)
    return merged


def library(name: str, *args: Vector) -> Vector:
    """Calls a function of libm, or of libdevice on a GPU, once for each lane."""
    x = args[0]
    name = "__nv_" * x.on_gpu + name + "f" * (x.dtype == "f32")
    lanes = ([arg.extract([lane]).value for arg in args] for lane in range(x.lanes))
    kind = element_type(x.dtype)
    return build_vector([x.like(call(x.builder, name, kind, *one)) for one in lanes])
