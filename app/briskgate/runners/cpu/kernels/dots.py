"""Integer dot products within each int32 lane, in the form that each instruction set runs best.

All are exact, so every form gives the same numbers. Weights are one row of 16 outputs, and
activations a tile with a row for each token.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from briskgate.runners.cpu.kernels.jit import instruction_set, primitive
from briskgate.runners.cpu.kernels.memory import I32, call
from briskgate.runners.cpu.kernels.vector import INTS, LANES, TileType, pick, read_lanes, rowwise

PAIRS = ir.VectorType(ir.IntType(16), 2 * LANES)
QUADS = ir.VectorType(ir.IntType(8), 4 * LANES)
ROW_BITS = 32 * LANES
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12)  # twice the magnitudes of E2M1

# LLVM's names for the instructions, each with the bits in its registers.
Instruction = tuple[str, int]
VPDPWSSD = {
    "avx512-vnni": ("llvm.x86.avx512.vpdpwssd.512", 512),
    "avx-vnni": ("llvm.x86.avx512.vpdpwssd.256", 256),
}
VPDPBUSD = {
    "avx512-vnni": ("llvm.x86.avx512.vpdpbusd.512", 512),
    "avx-vnni": ("llvm.x86.avx512.vpdpbusd.256", 256),
}
PMADDWD = {
    "avx512": ("llvm.x86.avx512.pmaddw.d.512", 512),
    "avx2": ("llvm.x86.avx2.pmadd.wd", 256),
}
PMADDUBSW = {
    "avx512": ("llvm.x86.avx512.pmaddubs.w.512", 512),
    "avx2": ("llvm.x86.avx2.pmadd.ub.sw", 256),
}
PSHUFB = dict.fromkeys(("avx512-vnni", "avx512", "avx-vnni", "avx2"), "llvm.x86.avx2.pshuf.b")
PSIGNB = ("llvm.x86.avx2.psign.b", 256)
SDOT = ("llvm.aarch64.neon.sdot.v4i32.v16i8", 128)


def _by_register(builder: Any, instruction: Instruction, result: Any, *rows: Any) -> Any:
    """Run an instruction on each register's part of the rows, and join the results to a row."""
    name, bits = instruction
    registers = ROW_BITS // bits

    def part(row: Any, index: int) -> Any:
        lanes = row.type.count // registers
        return pick(builder, row, row, range(index * lanes, (index + 1) * lanes))

    kind = ir.VectorType(result.element, result.count // registers)
    parts = [call(builder, name, kind, *(part(row, n) for row in rows)) for n in range(registers)]
    while len(parts) > 1:
        lanes = range(2 * parts[0].type.count)
        parts = [pick(builder, parts[n], parts[n + 1], lanes) for n in range(0, len(parts), 2)]
    return parts[0]


def _add_neighbours(builder: Any, row: Any) -> Any:
    even, odd = (pick(builder, row, row, range(first, row.type.count, 2)) for first in (0, 1))
    return builder.add(even, odd)


def _pair_dot(builder: Any, a: Any, b: Any) -> Any:
    if instruction := PMADDWD.get(instruction_set()):
        return _by_register(builder, instruction, INTS, a, b)
    wide = ir.VectorType(I32, 2 * LANES)
    return _add_neighbours(builder, builder.mul(builder.sext(a, wide), builder.sext(b, wide)))


def _byte_pair_dot(builder: Any, a: Any, b: Any) -> Any:
    """To int16 lanes. Where it runs as pmaddubsw, `a` must not be negative."""
    if instruction := PMADDUBSW.get(instruction_set()):
        return _by_register(builder, instruction, PAIRS, a, b)
    wide = ir.VectorType(PAIRS.element, 4 * LANES)
    return _add_neighbours(builder, builder.mul(builder.sext(a, wide), builder.sext(b, wide)))


def _widen(builder: Any, pairs: Any) -> Any:
    return _pair_dot(builder, pairs, PAIRS([1] * PAIRS.count))


def _byte_dot_instruction() -> Instruction | None:
    return SDOT if instruction_set() == "neon-dot" else VPDPBUSD.get(instruction_set())


def _on_lanes(kind: Any, operands: tuple[Any, ...], emit_row: Callable[..., Any]) -> Any:
    """Define an operation on a total, and on weights and activations seen as `kind`."""
    return rowwise(
        operands,
        lambda builder, total, *rows: emit_row(
            builder, total, *(builder.bitcast(row, kind) for row in rows)
        ),
    )


@primitive
def add_pair_dot(_: Any, total: Any, weights: Any, x: Any) -> Any:
    """Each lane holds two int16s. Adds both products to `total`."""

    def emit_row(builder: Any, total: Any, weights: Any, x: Any) -> Any:
        if instruction := VPDPWSSD.get(instruction_set()):
            return _by_register(builder, instruction, INTS, total, weights, x)
        return builder.add(total, _pair_dot(builder, weights, x))

    return _on_lanes(PAIRS, (total, weights, x), emit_row)


def quad_offset() -> int:
    """What `add_quad_dot` adds to each weight, since vpdpbusd takes only unsigned ones."""
    return 128 if instruction_set() in VPDPBUSD else 0


@primitive
def add_quad_dot(_: Any, total: Any, weights: Any, x: Any) -> Any:
    """Each lane holds four int8s, none of them -128. Adds the products of (weight + the
    `quad_offset`) and x to `total`."""

    def emit_row(builder: Any, total: Any, weights: Any, x: Any) -> Any:
        if instruction := _byte_dot_instruction():
            raised = builder.xor(weights, QUADS([-quad_offset()] * QUADS.count))
            return _by_register(builder, instruction, INTS, total, raised, x)
        # An offset would make pmaddubsw saturate, so each weight's sign moves to x.
        if instruction_set() in PMADDUBSW:
            is_negative = builder.icmp_signed("<", weights, QUADS(None))
            if instruction_set() == "avx2":
                x = _by_register(builder, PSIGNB, QUADS, x, weights)
            else:
                x = builder.select(is_negative, builder.neg(x), x)
            weights = builder.select(is_negative, builder.neg(weights), weights)
        return builder.add(total, _widen(builder, _byte_pair_dot(builder, weights, x)))

    return _on_lanes(QUADS, (total, weights, x), emit_row)


@primitive
def add_nibble_dot(_: Any, partial: Any, weights: Any, x: Any) -> Any:
    """Each lane holds four weights of 0 to 15, and four int8s of x. Up to eight calls may add
    to one `partial`, which starts at zero and is read with `nibble_total`.

    Without a dot product of bytes, a lane of `partial` is two int16s, which halves the work.
    """

    def emit_row(builder: Any, partial: Any, weights: Any, x: Any) -> Any:
        if instruction := _byte_dot_instruction():
            return _by_register(builder, instruction, INTS, partial, weights, x)
        pairs = builder.add(builder.bitcast(partial, PAIRS), _byte_pair_dot(builder, weights, x))
        return builder.bitcast(pairs, INTS)

    return _on_lanes(QUADS, (partial, weights, x), emit_row)


@primitive
def settled(_: Any, partial: Any) -> Any:
    """The same sums, which must be in registers here. Without this, LLVM regroups an unrolled run
    of them as a tree, whose branches do not fit in AVX2's 16 registers."""
    half = ir.VectorType(I32, LANES // 2)

    def emit_row(builder: Any, row: Any) -> Any:
        if instruction_set() != "avx2":
            return row
        parts = (pick(builder, row, row, range(at, at + half.count)) for at in (0, half.count))
        kept = [builder.asm(ir.FunctionType(half, [half]), "", "=x,0", [p], True) for p in parts]
        return pick(builder, kept[0], kept[1], range(LANES))

    return rowwise((partial,), emit_row)


@primitive
def nibble_total(_: Any, partial: Any) -> Any:
    def emit_row(builder: Any, row: Any) -> Any:
        return row if _byte_dot_instruction() else _widen(builder, builder.bitcast(row, PAIRS))

    return rowwise((partial,), emit_row)


def _loader(lanes: int, unpack: Callable[..., Any]) -> Callable[..., Any]:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        row = unpack(builder, read_lanes(builder, values[0], lanes))
        return cgutils.pack_array(builder, [builder.bitcast(row, INTS)])

    return emit


@primitive
def load_pairs(_: Any, start: Any) -> Any:
    """32 int8s, widened to int16 for `add_pair_dot`."""
    emit = _loader(PAIRS.count, lambda builder, row: builder.sext(row, PAIRS))
    return TileType(types.int32, 1)(start), emit


@primitive
def load_quads(_: Any, start: Any) -> Any:
    """64 int8s, for `add_quad_dot`."""
    return TileType(types.int32, 1)(start), _loader(QUADS.count, lambda _, row: row)


def _nibbles(builder: Any, row: Any, shift: Any) -> Any:
    lowered = builder.lshr(row, row.type([shift.literal_value] * row.type.count))
    return builder.and_(lowered, row.type([15] * row.type.count))


@primitive
def load_nibbles(_: Any, start: Any, shift: Any) -> Any:
    """The four bits from `shift` up in each of 64 bytes, for `add_nibble_dot`."""
    emit = _loader(QUADS.count, lambda builder, row: _nibbles(builder, row, shift))
    return TileType(types.int32, 1)(start, shift), emit


def _fp4_levels(builder: Any, codes: Any) -> Any:
    """A code is a sign bit above an index into FP4_LEVELS."""

    def each(value: int) -> Any:
        return codes.type([value] * codes.type.count)

    if shuffle := PSHUFB.get(instruction_set()):
        table = codes.type([*FP4_LEVELS, *(-level for level in FP4_LEVELS)] * 2)
        return call(builder, shuffle, codes.type, table, codes)
    index = builder.and_(codes, each(7))
    level = index
    for knee in (4, 6, 6):  # the steps between levels are 1 up to 4, then 2, and last 4
        is_past = builder.icmp_signed(">", index, each(knee))
        level = builder.add(level, builder.select(is_past, builder.sub(index, each(knee)), each(0)))
    return builder.select(builder.icmp_signed(">", codes, each(7)), builder.neg(level), level)


@primitive
def load_fp4_pairs(_: Any, start: Any, shift: Any) -> Any:
    """The FP4 codes from `shift` up in each of 32 bytes, as int16 levels for `add_pair_dot`."""

    def unpack(builder: Any, row: Any) -> Any:
        return builder.sext(_fp4_levels(builder, _nibbles(builder, row, shift)), PAIRS)

    return TileType(types.int32, 1)(start, shift), _loader(PAIRS.count, unpack)
