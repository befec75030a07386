"""Tiles: a few rows of 16 lanes that live in vector registers.

They take `+ - * /` and broadcast as NumPy does: a scalar fills a tile, and one row stands for all.
LLVM splits a row into whatever registers the target has. A `rows` argument must be a constant.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from briskgate.runners.cpu.kernels.jit import inlined, primitive
from briskgate.runners.cpu.kernels.memory import I32, call

LANES = 16
Tile: TypeAlias = Any

FLOATS, INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)


class TileType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, rows: int) -> None:
        self.element, self.rows = element, rows
        super().__init__(f"Tile({element}, {rows})")


@register_model(TileType)
class TileModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, tile: TileType) -> None:
        row = FLOATS if tile.element == types.float32 else INTS
        super().__init__(manager, tile, ir.ArrayType(row, tile.rows))


def pick(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def _splat(builder: Any, scalar: Any) -> Any:
    row = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, I32(0))
    return pick(builder, row, row, [0] * LANES)


def rowwise(operands: tuple[Any, ...], emit_row: Callable[..., Any], element: Any = None) -> Any:
    """Define an operation by what it does to one row of each broadcast operand."""
    tiles = [operand for operand in operands if isinstance(operand, TileType)]
    result = TileType(element or tiles[0].element, max(tile.rows for tile in tiles))

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        def row(kind: Any, value: Any, index: int) -> Any:
            if isinstance(kind, TileType):
                return builder.extract_value(value, index if kind.rows > 1 else 0)
            return _splat(builder, context.cast(builder, value, kind, tiles[0].element))

        pairs = list(zip(operands, values, strict=True))
        rows = [emit_row(builder, *(row(*p, index) for p in pairs)) for index in range(result.rows)]
        return cgutils.pack_array(builder, rows)

    return result(*operands), emit


def _define_operator(names: tuple[Any, Any], on_floats: str, on_ints: str) -> None:
    @primitive
    def apply(_: Any, a: Any, b: Any) -> Any:
        return rowwise(
            (a, b),
            lambda builder, x, y: getattr(builder, on_floats if x.type == FLOATS else on_ints)(
                x, y
            ),
        )

    def choose(a: Any, b: Any) -> Callable[..., Any] | None:
        def on_tiles(a: Any, b: Any) -> Any:
            return apply(a, b)

        return on_tiles if isinstance(a, TileType) or isinstance(b, TileType) else None

    for name in names:
        overload(name, jit_options={"forceinline": True})(choose)


_define_operator((operator.add, operator.iadd), "fadd", "add")
_define_operator((operator.sub, operator.isub), "fsub", "sub")
_define_operator((operator.mul, operator.imul), "fmul", "mul")
_define_operator((operator.truediv, operator.itruediv), "fdiv", "sdiv")
_define_operator((operator.and_, operator.iand), "", "and_")
_define_operator((operator.or_, operator.ior), "", "or_")
_define_operator((operator.lshift, operator.ilshift), "", "shl")
_define_operator((operator.rshift, operator.irshift), "", "lshr")


@primitive
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    return rowwise(
        (a, b, c), lambda builder, *rows: call(builder, "llvm.fmuladd.v16f32", FLOATS, *rows)
    )


@primitive
def maximum(_: Any, a: Any, b: Any) -> Any:
    """The larger of each pair of lanes, and `b` if either is NaN."""
    return rowwise(
        (a, b), lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y)
    )


@primitive
def minimum(_: Any, a: Any, b: Any) -> Any:
    """The smaller of each pair of lanes, and `b` if either is NaN."""
    return rowwise(
        (a, b), lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), x, y)
    )


@primitive
def absolute(_: Any, a: Any) -> Any:
    return rowwise((a,), lambda builder, x: call(builder, "llvm.fabs.v16f32", FLOATS, x))


@primitive
def to_floats(_: Any, a: Any) -> Any:
    return rowwise((a,), lambda builder, x: builder.sitofp(x, FLOATS), types.float32)


@primitive
def to_bits(_: Any, a: Any) -> Any:
    return rowwise((a,), lambda builder, x: builder.bitcast(x, INTS), types.int32)


@primitive
def from_bits(_: Any, a: Any) -> Any:
    return rowwise((a,), lambda builder, x: builder.bitcast(x, FLOATS), types.float32)


@primitive
def butterfly(_: Any, a: Any, distance: Any) -> Any:
    """Each two lanes `distance` apart become their sum and their difference."""

    def emit_row(builder: Any, row: Any) -> Any:
        partners = pick(builder, row, row, [lane ^ distance.literal_value for lane in range(LANES)])
        signs = FLOATS([-1.0 if lane & distance.literal_value else 1.0 for lane in range(LANES)])
        return call(builder, "llvm.fmuladd.v16f32", FLOATS, row, signs, partners)

    emit = rowwise((a,), emit_row)[1]
    return a(a, distance), lambda context, builder, _, values: emit(context, builder, _, values[:1])


@primitive
def keep_lanes(_: Any, a: Any, start: Any, stop: Any, fill: Any) -> Any:
    """One row of floats with `fill` in the lanes outside [start, stop)."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        row, lanes = builder.extract_value(values[0], 0), INTS(list(range(LANES)))
        low, high, other = (_splat(builder, value) for value in values[1:])
        after, before = builder.icmp_signed(">=", lanes, low), builder.icmp_signed("<", lanes, high)
        kept = builder.select(builder.and_(after, before), row, other)
        return cgutils.pack_array(builder, [kept])

    return a(a, types.int32, types.int32, types.float32), emit


def _fold(a: Any, combine: Callable[..., Any]) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        row = builder.extract_value(values[0], 0)
        while half := row.type.count // 2:
            halves = (pick(builder, row, row, range(at, at + half)) for at in (0, half))
            row = combine(builder, *halves)
        return builder.extract_element(row, I32(0))

    return a.element(a), emit


@primitive
def lane_sum(_: Any, a: Any) -> Any:
    return _fold(a, ir.IRBuilder.fadd if a.element == types.float32 else ir.IRBuilder.add)


@primitive
def lane_max(_: Any, a: Any) -> Any:
    return _fold(a, lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y))


@primitive
def zeros(_: Any, rows: Any, element: Any) -> Any:
    result = TileType(element.instance_type, rows.literal_value)
    return result(rows, element), lambda context, *_: context.get_constant_null(result)


def _row_starts(builder: Any, start: Any, stride: Any, rows: int) -> list[Any]:
    return [builder.gep(start, [builder.mul(stride, stride.type(row))]) for row in range(rows)]


def read_lanes(builder: Any, start: Any, lanes: int = LANES) -> Any:
    row = ir.VectorType(start.type.pointee, lanes)
    return builder.load(builder.bitcast(start, row.as_pointer()), align=1)


@primitive
def load(_: Any, start: Any) -> Any:
    """One row of floats, from float32, int16 or int8 memory."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        row = read_lanes(builder, values[0])
        floats = row if row.type == FLOATS else builder.sitofp(builder.sext(row, INTS), FLOATS)
        return cgutils.pack_array(builder, [floats])

    return TileType(types.float32, 1)(start), emit


@primitive
def load_bfloats(_: Any, start: Any) -> Any:
    """One row of floats from bfloat16, which is the top half of a float32."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        bits = builder.shl(builder.zext(read_lanes(builder, values[0]), INTS), INTS([16] * LANES))
        return cgutils.pack_array(builder, [builder.bitcast(bits, FLOATS)])

    return TileType(types.float32, 1)(start), emit


@primitive
def load_halves(_: Any, start: Any) -> Any:
    """One row of floats from finite float16, which not every processor can convert. Its fields
    move to those of a float32, and a product makes up for the exponent's bias."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        moved = builder.shl(builder.sext(read_lanes(builder, values[0]), INTS), INTS([13] * LANES))
        small = builder.bitcast(builder.and_(moved, INTS([~0x70000000] * LANES)), FLOATS)
        return cgutils.pack_array(builder, [builder.fmul(small, FLOATS([2.0**112] * LANES))])

    return TileType(types.float32, 1)(start), emit


def _gather(start: Any, rows: Any, read_row: Callable[..., Any]) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        starts = _row_starts(builder, values[0], values[1], rows.literal_value)
        return cgutils.pack_array(builder, [read_row(builder, at) for at in starts])

    return TileType(start.dtype, rows.literal_value)(start, types.int64, rows), emit


@primitive
def load_rows(_: Any, start: Any, stride: Any, rows: Any) -> Any:
    """Row r is start[r * stride :][:16]."""
    return _gather(start, rows, read_lanes)


@primitive
def spread(_: Any, start: Any, stride: Any, rows: Any) -> Any:
    """Row r is start[r * stride] in every lane."""
    return _gather(start, rows, lambda builder, at: _splat(builder, builder.load(at)))


@primitive
def store_rows(_: Any, start: Any, stride: Any, tile: Any) -> Any:
    """Write row r at start[r * stride]. Integer lanes are cut to the pointer's width."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
        for index, at in enumerate(_row_starts(builder, values[0], values[1], tile.rows)):
            row = builder.extract_value(values[2], index)
            if row.type == INTS:
                row = builder.trunc(row, ir.VectorType(at.type.pointee, LANES))
            builder.store(row, builder.bitcast(at, row.type.as_pointer()), align=1)

    return types.void(start, types.int64, tile), emit


@inlined
def store(start: Any, row: Tile) -> None:
    store_rows(start, 0, row)
