"""The packed forms of a matrix, and the product of one group of each.

A matrix is stored as panels of 16 outputs. A panel is a run of groups, each holding 64 inputs'
weights and then their scales, so that a product reads memory strictly in order.
"""

from typing import NamedTuple

import numpy as np
from numba import float32, int16, int32

from briskgate.runners.cpu.kernels.activations import (
    GROUP,
    NIBBLE_CORRECTIONS,
    NIBBLE_OFFSET,
    QUAD_CORRECTION,
    SCALE,
    record_bytes,
)
from briskgate.runners.cpu.kernels.dots import (
    add_nibble_dot,
    add_pair_dot,
    add_quad_dot,
    load_fp4_pairs,
    load_nibbles,
    load_pairs,
    load_quads,
    nibble_total,
)
from briskgate.runners.cpu.kernels.jit import inlined
from briskgate.runners.cpu.kernels.memory import CACHE_LINE, Bytes, Floats, Ints, pointer, prefetch
from briskgate.runners.cpu.kernels.stacks import STACK_PANELS, by_panel, for_all_panels
from briskgate.runners.cpu.kernels.vector import (
    LANES,
    Tile,
    load,
    load_bfloats,
    multiply_add,
    spread,
    store,
    to_floats,
    zeros,
)

HALF_GROUP = GROUP // 2

# For int16 activations: [input pair, output, 2], with a float32 scale for each output.
PAIRS = np.dtype([("weights", np.int8, (GROUP // 2, LANES, 2)), ("scales", np.float32, (LANES,))])
# For int8 activations: the same by fours.
QUADS = np.dtype([("weights", np.int8, (GROUP // 4, LANES, 4)), ("scales", np.float32, (LANES,))])
# Also for int8 activations. Two quads share each four bytes, the first in the low nibbles, and
# each level is raised by NIBBLE_OFFSET. Each half of the group has its own bfloat16 scales.
NIBBLES = np.dtype(
    [("weights", np.uint8, (GROUP // 8, LANES, 4)), ("scales", np.uint16, (2, LANES))]
)
# For int16 activations: MXFP4's own values, unrotated. Two pairs share each two bytes, the first in
# the low nibbles, and each half of the group has its own bfloat16 scales.
FP4 = np.dtype([("weights", np.uint8, (GROUP // 4, LANES, 2)), ("scales", np.uint16, (2, LANES))])


class Cursor(NamedTuple):
    """Where a product is. Its `total` is a stack."""

    group: Bytes  # of the first panel
    apart: int  # bytes from there to the second panel's
    x: Ints  # the records of the tile's activations for this group
    ahead: Bytes  # where to prefetch from
    pace: int  # bytes to go on by there, for each cache line that is read


@inlined
def group_bytes(bits: int) -> int:
    return GROUP * LANES * bits // 8 + CACHE_LINE


@inlined
def fetch_line(at: Cursor, line: int) -> None:
    prefetch(at.ahead + line * at.pace)
    if STACK_PANELS == 2:
        prefetch(at.ahead + line * at.pace + at.apart)


@inlined
def spread_x(start: Ints | Floats, bits: int, rows: int) -> Tile:
    """The same word of each row's record."""
    return for_all_panels(spread(start, record_bytes(bits) // 4, rows))


@inlined
def int8_scales(at: Cursor, rows: int) -> Tile:
    scales = at.group + GROUP * LANES
    return by_panel(load(pointer(scales, float32)), load(pointer(scales + at.apart, float32)), rows)


@inlined
def half_scales(at: Cursor, half: int, rows: int) -> Tile:
    scales = pointer(at.group + HALF_GROUP * LANES, int16) + half * LANES
    return by_panel(load_bfloats(scales), load_bfloats(scales + at.apart // 2), rows)


@inlined
def add_pairs(total: Tile, rows: int, at: Cursor) -> Tile:
    """The caller applies the scales of x, which are the same in every group."""
    exact = for_all_panels(zeros(rows, int32))
    for line in range(GROUP // 4):
        fetch_line(at, line)
        for pair in range(2 * line, 2 * line + 2):
            start = at.group + pair * 2 * LANES
            weights = by_panel(load_pairs(start), load_pairs(start + at.apart), rows)
            exact = add_pair_dot(exact, weights, spread_x(at.x + pair, 16, rows))
    fetch_line(at, GROUP // 4)
    return multiply_add(to_floats(exact), int8_scales(at, rows), total)


@inlined
def add_quads(total: Tile, rows: int, at: Cursor) -> Tile:
    trailer = at.x + GROUP // 4
    exact = spread_x(trailer + QUAD_CORRECTION, 8, rows)
    for line in range(GROUP // 4):
        fetch_line(at, line)
        start = at.group + line * CACHE_LINE
        weights = by_panel(load_quads(start), load_quads(start + at.apart), rows)
        exact = add_quad_dot(exact, weights, spread_x(at.x + line, 8, rows))
    fetch_line(at, GROUP // 4)
    scaled = to_floats(exact) * int8_scales(at, rows)
    return multiply_add(scaled, spread_x(pointer(trailer + SCALE, float32), 8, rows), total)


@inlined
def add_nibbles(total: Tile, rows: int, at: Cursor) -> Tile:
    trailer = at.x + GROUP // 4
    for half in range(2):
        partial = for_all_panels(zeros(rows, int32))
        for line in range(4 * half, 4 * half + 4):
            fetch_line(at, line)
            start = at.group + line * CACHE_LINE
            low = by_panel(load_nibbles(start, 0), load_nibbles(start + at.apart, 0), rows)
            partial = add_nibble_dot(partial, low, spread_x(at.x + 2 * line, 8, rows))
            high = by_panel(load_nibbles(start, 4), load_nibbles(start + at.apart, 4), rows)
            partial = add_nibble_dot(partial, high, spread_x(at.x + 2 * line + 1, 8, rows))
        exact = nibble_total(partial) + spread_x(trailer + NIBBLE_CORRECTIONS + half, 8, rows)
        scaled = to_floats(exact) * half_scales(at, half, rows)
        total = multiply_add(scaled, spread_x(pointer(trailer + SCALE, float32), 8, rows), total)
    fetch_line(at, GROUP // 8)
    return total


@inlined
def add_fp4(total: Tile, rows: int, at: Cursor) -> Tile:
    """The caller applies the scales of x."""
    for half in range(2):
        exact = for_all_panels(zeros(rows, int32))
        for run in range(8 * half, 8 * half + 8):
            fetch_line(at, run // 2)
            start = at.group + run * 2 * LANES
            low = by_panel(load_fp4_pairs(start, 0), load_fp4_pairs(start + at.apart, 0), rows)
            exact = add_pair_dot(exact, low, spread_x(at.x + 2 * run, 16, rows))
            high = by_panel(load_fp4_pairs(start, 4), load_fp4_pairs(start + at.apart, 4), rows)
            exact = add_pair_dot(exact, high, spread_x(at.x + 2 * run + 1, 16, rows))
        total = multiply_add(to_floats(exact), half_scales(at, half, rows), total)
    fetch_line(at, GROUP // 8)
    return total


@inlined
def read_weights(group: Bytes, bits: int, output: int, out: Floats) -> None:
    """One output's 64 weights, from a group of PAIRS or of NIBBLES."""
    if bits == 8:
        scale = pointer(group + GROUP * LANES, float32)[output]
        for i in range(GROUP):
            out[i] = float32(group[(i // 2 * LANES + output) * 2 + i % 2]) * scale
        return
    for half in range(2):
        start = half * HALF_GROUP
        store(out + start, load_bfloats(pointer(group + HALF_GROUP * LANES, int16) + half * LANES))
        scale = out[start + output]
        for i in range(start, start + HALF_GROUP):
            nibble = group[(i // 8 * LANES + output) * 4 + i % 4] >> (i & 4) & 15
            out[i] = float32(nibble - NIBBLE_OFFSET) * scale
