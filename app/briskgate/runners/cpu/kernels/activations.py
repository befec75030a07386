"""The input of a matmul, rounded to integers, and its layout in memory.

As int16, a row has one scale. As int8, each group of 64 has its own, and is first multiplied by
the matrix's factors and by a Hadamard matrix. That spreads an outlier over the whole group, where
it would otherwise leave the others a few levels each. The weights were packed to undo both.

A GGUF file's weights cannot undo anything, so for them each 32 values have a scale, and no more.

Each row has a record for each group: its integers, then a trailer. Records are laid out as
[tile, group, row of the tile], which is the order in which a matmul reads them.
"""

from typing import NamedTuple

from numba import float32, int16, int32

from briskgate.runners.cpu.kernels.dots import quad_offset
from briskgate.runners.cpu.kernels.elementary import ROUNDER, int16_scale, store_int16
from briskgate.runners.cpu.kernels.jit import has_wide_registers, inlined, kernel
from briskgate.runners.cpu.kernels.memory import Bytes, Floats, pointer
from briskgate.runners.cpu.kernels.vector import (
    LANES,
    Tile,
    absolute,
    butterfly,
    lane_max,
    lane_sum,
    load,
    maximum,
    multiply_add,
    store,
    to_bits,
    zeros,
)

GROUP = 64  # 64 * 127 * 32767 fits in an int32, so a group's sum is exact
TILE_ROWS = 8 if has_wide_registers() else 6

# A trailer is four words. After the scale come the corrections that a product with offset weights
# needs: for each half of a group of int4 weights, and for a whole group of int8 ones.
SCALE, NIBBLE_CORRECTIONS, QUAD_CORRECTION = 0, 1, 3
TRAILER_BYTES = 16
# The `bits` of int8 for GGUF's weights. Its trailer is twice as long, which is two more bits for
# each input: the scale of each half, and the sums of each half's and each quarter's values.
UNROTATED = 10
HALF_SUMS, QUARTER_SUMS = 2, 4
NIBBLE_OFFSET = 8
QUAD_OFFSET = quad_offset()


class Activations(NamedTuple):
    records: Bytes
    bits: int
    width: int
    factors: Floats  # [width], for int8 only


@inlined
def record_bytes(bits: int) -> int:
    return GROUP * bits // 8 + TRAILER_BYTES


def buffer_bytes(rows: int, width: int, bits: int) -> int:
    tiles = -(-rows // TILE_ROWS)
    return tiles * TILE_ROWS * (width // GROUP) * (GROUP * bits // 8 + TRAILER_BYTES)


@inlined
def first_record(x: Activations, row: int) -> Bytes:
    """The row's record for each later group is TILE_ROWS records further on."""
    tile_start = row // TILE_ROWS * (x.width // GROUP) * TILE_ROWS
    return x.records + (tile_start + row % TILE_ROWS) * record_bytes(x.bits)


@inlined
def mix_lanes(row: Tile) -> Tile:
    return butterfly(butterfly(butterfly(butterfly(row, 1), 2), 4), 8)


@inlined
def rotate(x: Floats) -> None:
    """Multiply a group by Sylvester's Hadamard matrix, in place."""
    a = load(x)
    b = load(x + LANES)
    c = load(x + 2 * LANES)
    d = load(x + 3 * LANES)
    store(x, mix_lanes((a + b) + (c + d)))
    store(x + LANES, mix_lanes((a - b) + (c - d)))
    store(x + 2 * LANES, mix_lanes((a + b) - (c + d)))
    store(x + 3 * LANES, mix_lanes((a - b) - (c - d)))


@inlined
def round_group(x: Floats, record: Bytes) -> None:
    """To int8. The rotation has spread any NaN or infinity to every lane, so the scale shows it."""
    peaks = absolute(load(x))
    for i in range(LANES, GROUP, LANES):
        peaks = maximum(peaks, absolute(load(x + i)))
    scale = (lane_max(peaks) + float32(1e-20)) / float32(127)
    factor = float32(1) / scale
    zero_bits = to_bits(zeros(1, float32) + ROUNDER)
    trailer = pointer(record + GROUP, int32)
    total = 0
    for half in range(2):
        sums = zeros(1, int32)
        for i in range(2 * half * LANES, 2 * (half + 1) * LANES, LANES):
            levels = to_bits(multiply_add(load(x + i), factor, ROUNDER)) - zero_bits
            store(record + i, levels)
            sums += levels
        trailer[NIBBLE_CORRECTIONS + half] = -NIBBLE_OFFSET * lane_sum(sums)
        total += lane_sum(sums)
    trailer[QUAD_CORRECTION] = -QUAD_OFFSET * total
    pointer(trailer, float32)[SCALE] = scale


@inlined
def round_unrotated(x: Floats, record: Bytes) -> None:
    trailer = pointer(record + GROUP, float32)
    zero_bits = to_bits(zeros(1, float32) + ROUNDER)
    for half in range(2):
        first = load(x + 2 * half * LANES)
        second = load(x + (2 * half + 1) * LANES)
        peak = lane_max(maximum(absolute(first), absolute(second)))
        nan_if_any = lane_sum((first + second) * 0.0)
        scale = (peak + nan_if_any + float32(1e-20)) / float32(127)
        factor = float32(1) / scale
        for quarter in range(2 * half, 2 * half + 2):
            levels = to_bits(multiply_add(load(x + quarter * LANES), factor, ROUNDER)) - zero_bits
            store(record + quarter * LANES, levels)
            trailer[QUARTER_SUMS + quarter] = float32(lane_sum(levels)) * scale
        quarters = trailer + QUARTER_SUMS + 2 * half
        trailer[HALF_SUMS + half] = quarters[0] + quarters[1]
        trailer[half] = scale


@kernel
def read_row(x: Activations, row: int, out: Floats) -> None:
    """The floats that a row stands for."""
    record = first_record(x, row)
    for start in range(0, x.width, GROUP):
        scales = pointer(record + (2 * GROUP if x.bits == 16 else GROUP), float32)
        for i in range(0, GROUP, LANES):
            levels = load(pointer(record, int16) + i) if x.bits == 16 else load(record + i)
            store(
                out + start + i, levels * scales[2 * i // GROUP if x.bits == UNROTATED else SCALE]
            )
        if x.bits == 8:
            rotate(out + start)
            for i in range(start, start + GROUP, LANES):
                store(out + i, load(out + i) / (load(x.factors + i) * GROUP))
        record += TILE_ROWS * record_bytes(x.bits)


@kernel
def round_row(x: Floats, out: Activations, row: int) -> None:
    """This overwrites x."""
    record = first_record(out, row)
    stride = TILE_ROWS * record_bytes(out.bits)
    if out.bits == 8:
        for i in range(0, out.width, LANES):
            store(x + i, load(x + i) * load(out.factors + i))
        for i in range(0, out.width, GROUP):
            rotate(x + i)
        for i in range(0, out.width, GROUP):
            round_group(x + i, record + i // GROUP * stride)
    elif out.bits == UNROTATED:
        for i in range(0, out.width, GROUP):
            round_unrotated(x + i, record + i // GROUP * stride)
    else:
        scale = int16_scale(x, out.width)
        for i in range(0, out.width, GROUP):
            store_int16(x + i, GROUP, scale, pointer(record, int16))
            pointer(record + 2 * GROUP, float32)[SCALE] = scale
            record += stride
