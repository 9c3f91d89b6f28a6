"""The tile type, a 2-D block of registers that numba sees as one value, and its basic intrinsics.

A tile has rows, and each row is a vector of lanes. An axis of length one broadcasts. A single int64
or bool is numba's own scalar, and a Python literal takes the dtype of the tile that it meets.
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
from jitnet.backends.llvm.vectors import Vector, build_vector, call, if_else, mangled, vector_type
from jitnet.compiler.ir.dtypes import SHORT_NAMES

INTRINSICS: dict[str, Any] = {"inf": math.inf, "nan": math.nan}
"""The names that generated source may use."""


class TileType(NamedTuple):
    """The dtype and shape of a value. A pointer's dtype ends in a star, as in "f32*"."""

    dtype: str
    rows: int = 1
    lanes: int = 1


class Tile(types.Type):  # type: ignore[misc]
    """The numba type of a tile."""

    def __init__(self, tile: TileType) -> None:
        self.type = tile
        super().__init__(name=f"{tile.dtype}[{tile.rows}x{tile.lanes}]")


def _row_type(tile: TileType) -> Any:
    return ir.PointerType() if tile.dtype.endswith("*") else vector_type(tile.dtype, tile.lanes)


@register_model(Tile)
class _TileModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, tile: Tile) -> None:
        super().__init__(manager, tile, ir.ArrayType(_row_type(tile.type), tile.type.rows))


def numba_type(tile: TileType) -> Any:
    """The numba type for values of type `tile`."""
    return {TileType("i64"): types.int64, TileType("b8"): types.boolean}.get(tile) or Tile(tile)


class Rows(list[Any]):
    """A tile during lowering: the LLVM value of each row."""

    @classmethod
    def of(cls, builder: Any, tile: Any) -> Rows:
        """The rows of a tile, which may be an LLVM array."""
        if isinstance(tile, cls):
            return tile
        return cls(builder.extract_value(tile, row) for row in range(tile.type.count))

    def packed(self, builder: Any) -> Any:
        """The tile as an LLVM array."""
        array = ir.ArrayType(self[0].type, len(self))(ir.Undefined)
        for position, row in enumerate(self):
            array = builder.insert_value(array, row, position)
        return array


class Argument:
    """An intrinsic's argument: a type during inference, and also LLVM values during lowering."""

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
        return [Vector(builder, value, dtype) for value in Rows.of(builder, self._value)]

    @property
    def scalar(self) -> Vector:
        """The first row, for an argument that has only one."""
        return self.rows[0]

    def broadcast(self, out: TileType) -> list[Vector]:
        """The rows, broadcast to the shape of `out`. A literal is also cast to its dtype."""
        rows = self.rows
        if not self.is_tile and self.type.dtype != "b8":
            rows = [arithmetic.cast(rows[0], out.dtype)]
        rows = [row.splat(out.lanes) for row in rows]
        if not self.is_tile and self.type.dtype == "f64":
            rows = [Vector(self.builder, rows[0].value, out.dtype, literal=True)]
        return rows * (out.rows // len(rows))


def common(args: Sequence[Argument]) -> TileType:
    """The type that `args` broadcast to. Its dtype is that of the last non-boolean tile."""
    typed = sorted(args, key=lambda arg: (arg.type.dtype != "b8", arg.is_tile))[-1].type.dtype
    return TileType(typed, max(a.type.rows for a in args), max(a.type.lanes for a in args))


def define(key: Any, typer: Callable[..., TileType | None], emit: Callable[..., Any]) -> Any:
    """Registers a name or operator with numba, and returns the function that source calls.

    `typer(*args)` gives the result type `out`, or None for no result. `emit(out, *args)` builds the
    IR, and returns the result's rows.
    """
    is_operator = not isinstance(key, str)

    def generic(self: Any, args: Sequence[Any], keywords: Any) -> Any:
        if is_operator and not any(isinstance(arg, Tile) for arg in args):
            return None
        out = typer(*map(Argument, args))
        return templates.signature(numba_type(out) if out else types.none, *args)

    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        pairs = zip(signature.args, values, strict=True)
        args = [Argument(kind, builder, value) for kind, value in pairs]
        out = typer(*args)
        rows = emit(out, *args or [Argument(types.none, builder)])  # it needs the builder
        if out is None:
            return context.get_dummy_value()
        is_tile = isinstance(signature.return_type, Tile)
        return Rows(row.value for row in rows) if is_tile else rows[0].value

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
    """Calls `define`, and makes the intrinsic visible to all generated source."""
    function = define(key, typer, emit)
    if isinstance(key, str):
        INTRINSICS[key] = function


def elementwise(key: Any, function: Callable[..., Vector], dtype: str | None = None) -> None:
    """Adds a broadcasting intrinsic. The result has the arguments' dtype, or else `dtype`."""

    def emit(_: TileType, *args: Argument) -> list[Vector]:
        out = common(args)
        return [function(*row) for row in zip(*(arg.broadcast(out) for arg in args), strict=True)]

    add(key, lambda *args: common(args)._replace(dtype=dtype or common(args).dtype), emit)


for _name, _function in (arithmetic.FUNCTIONS | transcendental.FUNCTIONS).items():
    elementwise(_name, _function)
for _operator, _function in arithmetic.OPERATORS.items():
    elementwise(_operator, _function, "b8" if len(_operator.__name__) == 2 else None)
elementwise("clipped_to_i32", arithmetic.clipped_to_i32, "i32")
for _dtype in SHORT_NAMES.values():
    elementwise(_dtype, functools.partial(arithmetic.cast, dtype=_dtype), _dtype)
    elementwise(f"as_{_dtype}", functools.partial(Vector.bitcast, dtype=_dtype), _dtype)


def intrinsic(typer: Callable[..., TileType | None]) -> Callable[[Callable[..., Any]], None]:
    """Adds the decorated function as an intrinsic of the same name."""
    return lambda emit: add(emit.__name__, typer, emit)


@intrinsic(lambda value, rows, lanes: TileType(value.type.dtype, rows.literal, lanes.literal))
def tile(out: TileType, value: Argument, *_: Argument) -> list[Vector]:
    """`tile(value, rows, lanes)`: `value`, broadcast."""
    return value.broadcast(out)


@intrinsic(lambda start, rows: TileType("i64", rows.literal))
def row_iota(out: TileType, start: Argument, _: Argument) -> list[Vector]:
    """`row_iota(start, rows)`: consecutive integers, one in each row."""
    return [start.scalar + row for row in range(out.rows)]


@intrinsic(lambda value, _: value.type._replace(rows=1))
def extract_row(_: TileType, value: Argument, number: Argument) -> list[Vector]:
    """`extract_row(value, n)`: row `n`, which may be chosen at run time."""
    chosen, *others = value.rows
    for position, row in enumerate(others, 1):
        chosen = number.scalar.compare("==", position).select(row, chosen)
    return [chosen]


@intrinsic(lambda value, _, lanes: value.type._replace(lanes=lanes.literal))
def extract_lanes(out: TileType, value: Argument, first: Argument, _: Argument) -> list[Vector]:
    """`extract_lanes(value, first, lanes)`: adjacent lanes, from a literal one on."""
    return [row.extract(range(first.literal, first.literal + out.lanes)) for row in value.rows]


def _picked_type(*args: Argument) -> TileType:
    tiles = [arg for arg in args if arg.literal is None]
    rows = max(tile.type.rows for tile in tiles)
    return TileType(tiles[0].type.dtype, rows, len(args) - len(tiles))


@intrinsic(_picked_type)
def pick_lanes(out: TileType, *args: Argument) -> list[Vector]:
    """`pick_lanes(*tiles, *places)`: the lanes at literal `places` in the tiles laid end to end."""
    tiles = [x.broadcast(x.type._replace(rows=out.rows)) for x in args[: -out.lanes]]
    rows = ([(x, n) for x in row for n in range(x.lanes)] for row in zip(*tiles, strict=True))
    picked = ([row[place.literal] for place in args[-out.lanes :]] for row in rows)
    return [build_vector([x.extract([n]) for x, n in row]) for row in picked]


@intrinsic(lambda value: value.type)
def reverse_lanes(out: TileType, value: Argument) -> list[Vector]:
    """`reverse_lanes(value)`: the lanes in the opposite order."""
    return [row.extract(range(out.lanes)[::-1]) for row in value.rows]


@intrinsic(lambda *values: common(values)._replace(lanes=len(values)))
def join_lanes(out: TileType, *values: Argument) -> list[Vector]:
    """`join_lanes(a, b, ...)`: the vector of these scalars."""
    return [build_vector([x.broadcast(out._replace(lanes=1))[0] for x in values])]


def _iota(like: Vector, lanes: int, dtype: str) -> Vector:
    """0, 1, 2 and so on."""
    return like.like(vector_type(dtype, lanes)(list(range(lanes))), dtype)


@intrinsic(lambda start, lanes: TileType("i64", 1, lanes.literal))
def lane_iota(out: TileType, start: Argument, _: Argument) -> list[Vector]:
    """`lane_iota(start, lanes)`: consecutive integers, one in each lane."""
    return [start.scalar.splat(out.lanes) + _iota(start.scalar, out.lanes, "i64")]


def first_lanes(count: Vector, lanes: int) -> Vector:
    """A mask of the first `count` lanes."""
    count = arithmetic.minimum(arithmetic.maximum(count, count.lift(0)), count.lift(lanes))
    return _iota(count, lanes, "i32") < arithmetic.cast(count, "i32").splat(lanes)


@intrinsic(lambda count, lanes: TileType("b8", count.type.rows, lanes.literal))
def tail_mask(out: TileType, count: Argument, _: Argument) -> list[Vector]:
    """`tail_mask(count, lanes)`: a mask of the first `count` lanes."""
    return [first_lanes(row, out.lanes) for row in count.rows]


@intrinsic(lambda new, old, count: old.type)
def masked_update(out: TileType, new: Argument, old: Argument, count: Argument) -> list[Vector]:
    """`masked_update(new, old, count)`: `new` in the first `count` lanes, and else `old`."""

    def row(fresh: Vector, stale: Vector) -> Vector:
        def mixed() -> Any:
            return first_lanes(count.scalar, out.lanes).select(fresh, stale).value

        full = (count.scalar >= out.lanes).value
        return fresh.like(if_else(new.builder, full, lambda: fresh.value, mixed))

    return [*map(row, new.broadcast(out), old.rows)]


@intrinsic(lambda _: TileType("b8"))
def any_lane(_: TileType, mask: Argument) -> list[Vector]:
    """`any_lane(mask)`: whether it holds in some lane."""
    return [Vector(mask.builder, mask.scalar.any(), "b8")]


COMBINERS: dict[str, Callable[[Vector, Vector], Vector]] = {
    "add": Vector.__add__,
    "mul": Vector.__mul__,
    "maximum": arithmetic.maximum,
    "minimum": arithmetic.minimum,
}


def _horizontal(combine: Callable[[Vector, Vector], Vector], _: TileType, value: Argument) -> Any:
    """`add_lanes(value)` and the like: reduces all rows and lanes to one scalar."""
    row = functools.reduce(combine, value.rows)
    if combine is Vector.__add__ and row.lanes > 1 and not row.is_float:
        # LLVM 22 mistakes a tree sum of bytes for a `vpdpbusd` or `psadbw`, and drops lanes.
        name = f"llvm.vector.reduce.add.{mangled(row.value.type)}"
        return [row.like(call(row.builder, name, row.value.type.element, row.value))]
    while (half := row.lanes // 2) > 0:
        row = combine(row.extract(range(half)), row.extract(range(half, 2 * half)))
    return [row]


def _vertical(combine: Callable[[Vector, Vector], Vector], _: TileType, value: Argument) -> Any:
    """`add_rows(value)` and the like: reduces all rows to one."""
    return [functools.reduce(combine, value.rows)]


def _each_row(combine: Callable[[Vector, Vector], Vector], _: TileType, value: Argument) -> Any:
    """`add_each(value)` and the like: reduces each row to one lane.

    The rows are a power of two, and no more than the lanes.
    """
    rows = value.rows
    while len(rows) > 1 or rows[0].lanes > value.type.rows:
        pairs = [*map(Vector.concat, rows[::2], rows[1::2])] or rows
        rows = [combine(*(x.extract(range(n, x.lanes, 2)) for n in (0, 1))) for x in pairs]
    return rows


for _name, _function in COMBINERS.items():
    _emit = functools.partial(_each_row, _function)
    add(f"{_name}_each", lambda x: TileType(x.type.dtype, 1, x.type.rows), _emit)
    add(f"{_name}_rows", lambda x: x.type._replace(rows=1), functools.partial(_vertical, _function))
    _emit = functools.partial(_horizontal, _function)
    add(f"{_name}_lanes", lambda x: TileType(x.type.dtype), _emit)
