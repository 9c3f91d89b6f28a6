"""Tiles: blocks of registers that numba sees as one value, so that a statement covers them all.

A tile has rows, and lanes along each row; either may be one, and then broadcasts. A single int64
or bool is numba's own scalar, and a Python literal takes the type of the tile that it meets.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core.imputils import lower_builtin
from numba.core.typing import templates
from numba.extending import models, register_model

from jitnet.backends.llvm import arithmetic, transcendental
from jitnet.backends.llvm.vectors import Vector, call, if_else, mangled, vector_type
from jitnet.compiler.ir.dtypes import SHORT_NAMES

INTRINSICS: dict[str, Any] = {"inf": math.inf, "nan": math.nan}
"""The names that generated source may use."""


class TileType(NamedTuple):
    """The element type and the shape of a value. A pointer's type ends in a star."""

    dtype: str
    rows: int = 1
    lanes: int = 1


class Tile(types.Type):  # type: ignore[misc]
    """The numba type of a tile."""

    def __init__(self, form: TileType) -> None:
        self.type = form
        super().__init__(name=f"{form.dtype}[{form.rows}x{form.lanes}]")


def _row_type(form: TileType) -> Any:
    return ir.PointerType() if form.dtype.endswith("*") else vector_type(form.dtype, form.lanes)


@register_model(Tile)
class _TileModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, tile: Tile) -> None:
        super().__init__(manager, tile, ir.ArrayType(_row_type(tile.type), tile.type.rows))


def numba_type(form: TileType) -> Any:
    """The type under which numba knows values of `form`."""
    return {TileType("i64"): types.int64, TileType("b8"): types.boolean}.get(form) or Tile(form)


class Argument:
    """What an intrinsic is given: a form while it is typed, and the rows too when it is lowered."""

    def __init__(self, kind: Any, builder: Any = None, value: Any = None) -> None:
        self.literal: Any = getattr(kind, "literal_value", None)
        self.is_tile = isinstance(kind, Tile)
        plain = {types.boolean: "b8", types.float64: "f64"}
        self.type = kind.type if self.is_tile else TileType(plain.get(types.unliteral(kind), "i64"))
        self.builder, self._value = builder, value

    @functools.cached_property
    def rows(self) -> list[Vector]:
        """The LLVM value of each row."""
        builder, dtype = self.builder, self.type.dtype
        if self.literal is not None:
            return [Vector(builder, vector_type(dtype, 1)(self.literal), dtype)]
        if not self.is_tile:
            return [Vector(builder, self._value, dtype)]
        return [
            Vector(builder, builder.extract_value(self._value, r), dtype)
            for r in range(self.type.rows)
        ]

    @property
    def scalar(self) -> Vector:
        """The only row."""
        return self.rows[0]

    def broadcast(self, form: TileType) -> list[Vector]:
        """The rows, broadcast to the shape of `form`. A literal takes its type as well."""
        rows = self.rows
        if not self.is_tile and self.type.dtype != "b8":
            rows = [arithmetic.cast(rows[0], form.dtype)]
        rows = [row.splat(form.lanes) for row in rows]
        if not self.is_tile and self.type.dtype == "f64":
            rows = [Vector(self.builder, rows[0].value, form.dtype, literal=True)]
        return rows * (form.rows // len(rows))


def common(args: Sequence[Argument]) -> TileType:
    """The form that `args` broadcast to. Its type is the last tile's that is not a condition."""
    typed = sorted(args, key=lambda arg: (arg.type.dtype != "b8", arg.is_tile))[-1].type.dtype
    return TileType(typed, max(a.type.rows for a in args), max(a.type.lanes for a in args))


def define(key: Any, typer: Callable[..., TileType | None], emit: Callable[..., Any]) -> Any:
    """Teaches numba a name or operator: `typer(*args)` types it, `emit(form, *args)` lowers it.

    Returns the function that source calls.
    """
    is_operator = not isinstance(key, str)

    def generic(self: Any, args: Sequence[Any], keywords: Any) -> Any:
        if is_operator and not any(isinstance(arg, Tile) for arg in args):
            return None
        form = typer(*map(Argument, args))
        return templates.signature(numba_type(form) if form else types.none, *args)

    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        args = [
            Argument(kind, builder, value)
            for kind, value in zip(signature.args, values, strict=True)
        ]
        form = typer(*args)
        rows = emit(form, *args or [Argument(types.none, builder)])  # it needs the builder
        if form is None:
            return context.get_dummy_value()
        if not isinstance(signature.return_type, Tile):
            return rows[0].value
        packed = ir.ArrayType(_row_type(form), form.rows)(ir.Undefined)
        for position, row in enumerate(rows):
            packed = builder.insert_value(packed, row.value, position)
        return packed

    if not is_operator:
        name, key = key, lambda *args: None
        key.__name__ = name
    members = {"key": key, "generic": generic, "prefer_literal": True}
    template = type("Template", (templates.AbstractTemplate,), members)
    templates.infer_global(key, types.Function(template))
    shapes = [(Tile,), (Tile, Tile), (Tile, types.Any), (types.Any, Tile)]
    for shape in shapes if is_operator else [(types.VarArg(types.Any),)]:
        lower_builtin(key, *shape)(lower)
    return key


def add(key: Any, typer: Callable[..., TileType | None], emit: Callable[..., Any]) -> None:
    """`define`, for all generated source."""
    function = define(key, typer, emit)
    if isinstance(key, str):
        INTRINSICS[key] = function


def elementwise(key: Any, function: Callable[..., Vector], dtype: str | None = None) -> None:
    """Adds a function of rows that broadcast. Its result has their type, unless `dtype` is set."""

    def emit(_: TileType, *args: Argument) -> list[Vector]:
        form = common(args)
        return [function(*row) for row in zip(*(arg.broadcast(form) for arg in args), strict=True)]

    add(key, lambda *args: common(args)._replace(dtype=dtype or common(args).dtype), emit)


for _name, _function in (arithmetic.FUNCTIONS | transcendental.FUNCTIONS).items():
    elementwise(_name, _function)
for _operator, _function in arithmetic.OPERATORS.items():
    elementwise(_operator, _function, "b8" if len(_operator.__name__) == 2 else None)
for _dtype in SHORT_NAMES.values():
    elementwise(_dtype, functools.partial(arithmetic.cast, dtype=_dtype), _dtype)
    elementwise(f"as_{_dtype}", functools.partial(Vector.bitcast, dtype=_dtype), _dtype)


def intrinsic(typer: Callable[..., TileType | None]) -> Callable[[Callable[..., Any]], None]:
    """Adds the decorated function to the vocabulary, under its own name."""
    return lambda emit: add(emit.__name__, typer, emit)


@intrinsic(lambda value, rows, lanes: TileType(value.type.dtype, rows.literal, lanes.literal))
def tile(form: TileType, value: Argument, *_: Argument) -> list[Vector]:
    """`tile(value, rows, lanes)`: `value`, broadcast."""
    return value.broadcast(form)


@intrinsic(lambda start, rows: TileType("i64", rows.literal))
def row_iota(form: TileType, start: Argument, _: Argument) -> list[Vector]:
    """`row_iota(start, rows)`: consecutive integers, one a row."""
    return [start.scalar + row for row in range(form.rows)]


@intrinsic(lambda value, _: value.type._replace(rows=1))
def extract_row(_: TileType, value: Argument, number: Argument) -> list[Vector]:
    """`extract_row(value, n)`: one row."""
    chosen, *others = value.rows
    for position, row in enumerate(others, 1):
        chosen = number.scalar.compare("==", position).select(row, chosen)
    return [chosen]


def lane_numbers(like: Vector, lanes: int, dtype: str) -> Vector:
    """0, 1, 2 and so on."""
    return like.like(vector_type(dtype, lanes)(list(range(lanes))), dtype)


@intrinsic(lambda start, lanes: TileType("i64", 1, lanes.literal))
def lane_iota(form: TileType, start: Argument, _: Argument) -> list[Vector]:
    """`lane_iota(start, lanes)`: consecutive integers, one a lane."""
    return [start.scalar.splat(form.lanes) + lane_numbers(start.scalar, form.lanes, "i64")]


def first_lanes(count: Vector, lanes: int) -> Vector:
    """A condition that holds in the first `count` lanes."""
    count = arithmetic.minimum(arithmetic.maximum(count, count.lift(0)), count.lift(lanes))
    return lane_numbers(count, lanes, "i32") < arithmetic.cast(count, "i32").splat(lanes)


@intrinsic(lambda count, lanes: TileType("b8", count.type.rows, lanes.literal))
def tail_mask(form: TileType, count: Argument, _: Argument) -> list[Vector]:
    """`tail_mask(count, lanes)`: a condition that holds in the first `count` lanes."""
    return [first_lanes(row, form.lanes) for row in count.rows]


@intrinsic(lambda new, old, count: old.type)
def masked_update(form: TileType, new: Argument, old: Argument, count: Argument) -> list[Vector]:
    """`masked_update(new, old, count)`: `new` in the first `count` lanes, usually all of them."""
    [fresh], stale, full = new.broadcast(form), old.scalar, (count.scalar >= form.lanes).value

    def mixed() -> Any:
        return first_lanes(count.scalar, form.lanes).select(fresh, stale).value

    return [fresh.like(if_else(new.builder, full, lambda: fresh.value, mixed))]


COMBINERS: dict[str, Callable[[Vector, Vector], Vector]] = {
    "add": Vector.__add__,
    "mul": Vector.__mul__,
    "maximum": arithmetic.maximum,
    "minimum": arithmetic.minimum,
}


def _horizontal(combine: Callable[[Vector, Vector], Vector], _: TileType, value: Argument) -> Any:
    """`add_lanes(value)` and its like: all rows and lanes, combined into one scalar."""
    row = functools.reduce(combine, value.rows)
    if combine is Vector.__add__ and row.lanes > 1 and not (row.is_float or row.on_gpu):
        # LLVM 22 takes a halving sum of bytes for a `vpdpbusd` or `psadbw`, and drops lanes.
        name = f"llvm.vector.reduce.add.{mangled(row.value.type)}"
        return [row.like(call(row.builder, name, row.value.type.element, row.value))]
    while (half := row.lanes // 2) > 0:
        row = combine(row.extract(range(half)), row.extract(range(half, 2 * half)))
    return [row]


for _name, _function in COMBINERS.items():
    add(
        f"{_name}_lanes",
        lambda x: TileType(x.type.dtype),
        functools.partial(_horizontal, _function),
    )
