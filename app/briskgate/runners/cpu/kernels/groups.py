"""The two packed forms of a matrix, and the product of one group of either.

A matrix is stored as panels of 16 outputs. A panel is a run of groups, each holding 64 inputs'
weights and then their scales, so that a product reads memory strictly in order.
"""

import numpy as np
from numba import float32, int16, int32

from briskgate.runners.cpu.kernels.jit import inlined
from briskgate.runners.cpu.kernels.memory import CACHE_LINE, Bytes, Floats, Ints, pointer, prefetch
from briskgate.runners.cpu.kernels.vector import (
    LANES,
    Tile,
    add_pair_dot,
    load,
    load_bfloats,
    load_nibble_pairs,
    load_pairs,
    multiply_add,
    spread,
    store,
    to_floats,
    zeros,
)

GROUP = 64  # 64 * 127 * 32767 fits in an int32, so a group's sum is exact
HALF_GROUP = GROUP // 2

# Weights are [input pair, output, 2], with a float32 scale for each output.
INT8 = np.dtype([("weights", np.int8, (GROUP // 2, LANES, 2)), ("scales", np.float32, (LANES,))])
# Four input pairs share each int16, lowest nibble first. Each half has its own bfloat16 scales.
INT4 = np.dtype([("weights", np.uint16, (GROUP // 8, LANES, 2)), ("scales", np.uint16, (2, LANES))])
LAYOUTS = {8: INT8, 4: INT4}


@inlined
def group_bytes(bits: int) -> int:
    return GROUP * LANES * bits // 8 + CACHE_LINE


@inlined
def add_int8_group(
    total: Tile, rows: int, group: Bytes, x: Ints, stride: int, ahead: Bytes, pace: int
) -> Tile:
    """`x` is pairs of int16. For each line of weights read, prefetch `pace` bytes further on."""
    exact = zeros(rows, int32)
    for line in range(GROUP // 4):
        prefetch(ahead + line * pace)
        at, pairs = group + line * CACHE_LINE, x + 2 * line
        exact = add_pair_dot(exact, load_pairs(at), spread(pairs, stride, rows))
        exact = add_pair_dot(exact, load_pairs(at + 2 * LANES), spread(pairs + 1, stride, rows))
    prefetch(ahead + GROUP // 4 * pace)
    return multiply_add(to_floats(exact), load(pointer(group + GROUP * LANES, float32)), total)


@inlined
def add_int4_group(
    total: Tile, rows: int, group: Bytes, x: Ints, stride: int, ahead: Bytes, pace: int
) -> Tile:
    scales = pointer(group + HALF_GROUP * LANES, int16)
    for half in range(2):
        exact = zeros(rows, int32)
        for line in range(4 * half, 4 * half + 4):
            prefetch(ahead + line * pace)
            at, pairs = pointer(group + line * CACHE_LINE, int16), x + 4 * line
            exact = add_pair_dot(exact, load_nibble_pairs(at, 0), spread(pairs, stride, rows))
            exact = add_pair_dot(exact, load_nibble_pairs(at, 1), spread(pairs + 1, stride, rows))
            exact = add_pair_dot(exact, load_nibble_pairs(at, 2), spread(pairs + 2, stride, rows))
            exact = add_pair_dot(exact, load_nibble_pairs(at, 3), spread(pairs + 3, stride, rows))
        total = multiply_add(to_floats(exact), load_bfloats(scales + half * LANES), total)
    prefetch(ahead + GROUP // 8 * pace)
    return total


@inlined
def read_weight(group: Bytes, bits: int, output: int, i: int, scratch: Floats) -> float:
    """The weight of a group's input `i`."""
    weight: float
    if bits == 8:
        scale = pointer(group + GROUP * LANES, float32)[output]
        weight = float32(group[(i // 2 * LANES + output) * 2 + i % 2]) * scale
    else:
        scales = pointer(group + HALF_GROUP * LANES, int16)
        store(scratch, load_bfloats(scales + i // HALF_GROUP * LANES))
        nibble = pointer(group, int16)[(i // 8 * LANES + output) * 2 + i % 2] >> i % 8 // 2 * 4 & 15
        weight = float32((nibble ^ 8) - 8) * scratch[output]
    return weight
