"""The packed forms of a matrix, and the product of one group of each.

A matrix is stored as panels of 16 outputs. A panel is a run of groups, each holding 64 inputs'
weights and then their scales, so that a product reads memory strictly in order.

Each product takes the records of a tile's activations as `x`. For each cache line of weights that
it reads, it prefetches `pace` bytes further on from `ahead`.
"""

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
    load_nibbles,
    load_pairs,
    load_quads,
    nibble_total,
)
from briskgate.runners.cpu.kernels.jit import inlined
from briskgate.runners.cpu.kernels.memory import CACHE_LINE, Bytes, Floats, Ints, pointer, prefetch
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


@inlined
def group_bytes(bits: int) -> int:
    return GROUP * LANES * bits // 8 + CACHE_LINE


@inlined
def add_pairs(total: Tile, rows: int, group: Bytes, x: Ints, ahead: Bytes, pace: int) -> Tile:
    """The caller applies the scales of x, which are the same in every group."""
    stride = record_bytes(16) // 4
    exact = zeros(rows, int32)
    for line in range(GROUP // 4):
        prefetch(ahead + line * pace)
        at = group + line * CACHE_LINE
        pairs = x + 2 * line
        exact = add_pair_dot(exact, load_pairs(at), spread(pairs, stride, rows))
        exact = add_pair_dot(exact, load_pairs(at + 2 * LANES), spread(pairs + 1, stride, rows))
    prefetch(ahead + GROUP // 4 * pace)
    return multiply_add(to_floats(exact), load(pointer(group + GROUP * LANES, float32)), total)


@inlined
def add_quads(total: Tile, rows: int, group: Bytes, x: Ints, ahead: Bytes, pace: int) -> Tile:
    stride = record_bytes(8) // 4
    trailer = x + GROUP // 4
    exact = spread(trailer + QUAD_CORRECTION, stride, rows)
    for line in range(GROUP // 4):
        prefetch(ahead + line * pace)
        weights = load_quads(group + line * CACHE_LINE)
        exact = add_quad_dot(exact, weights, spread(x + line, stride, rows))
    prefetch(ahead + GROUP // 4 * pace)
    scaled = to_floats(exact) * load(pointer(group + GROUP * LANES, float32))
    return multiply_add(scaled, spread(pointer(trailer + SCALE, float32), stride, rows), total)


@inlined
def add_nibbles(total: Tile, rows: int, group: Bytes, x: Ints, ahead: Bytes, pace: int) -> Tile:
    stride = record_bytes(8) // 4
    trailer = x + GROUP // 4
    scales = pointer(group + HALF_GROUP * LANES, int16)
    for half in range(2):
        partial = zeros(rows, int32)
        for line in range(4 * half, 4 * half + 4):
            prefetch(ahead + line * pace)
            at = group + line * CACHE_LINE
            quads = x + 2 * line
            partial = add_nibble_dot(partial, load_nibbles(at, 0), spread(quads, stride, rows))
            partial = add_nibble_dot(partial, load_nibbles(at, 4), spread(quads + 1, stride, rows))
        exact = nibble_total(partial) + spread(trailer + NIBBLE_CORRECTIONS + half, stride, rows)
        scaled = to_floats(exact) * load_bfloats(scales + half * LANES)
        total = multiply_add(scaled, spread(pointer(trailer + SCALE, float32), stride, rows), total)
    prefetch(ahead + GROUP // 8 * pace)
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
