"""int8 weights by int16 activations.

A matrix is stored as panels of 16 outputs. A panel is a run of groups, each holding 64 inputs'
weights and then their 16 scales, so that a product reads memory strictly in order.
"""

from typing import NamedTuple

import numpy as np
from numba import float32, int32

from briskgate.runners.cpu.kernels.jit import inlined, kernel
from briskgate.runners.cpu.kernels.memory import (
    CACHE_LINE,
    Bytes,
    Floats,
    Shorts,
    pointer,
    prefetch,
)
from briskgate.runners.cpu.kernels.vector import (
    LANES,
    load,
    load_pairs,
    load_rows,
    multiply_add,
    pair_dot,
    spread,
    store_rows,
    to_floats,
    zeros,
)

GROUP = 64  # inputs per scale; 64 * 127 * 32767 fits in an int32, so a group's sum is exact
GROUP_LAYOUT = np.dtype(
    [("weights", np.int8, (GROUP // 2, LANES, 2)), ("scales", np.float32, (LANES,))]
)
GROUP_BYTES = GROUP_LAYOUT.itemsize
SCALES_AT = GROUP * LANES
TILE_ROWS = 4
STREAM_AHEAD = 2048  # bytes


class Matmul(NamedTuple):
    """y = x @ weights.T + bias, or y += that."""

    weights: Bytes  # [panels, inputs / GROUP] of GROUP_LAYOUT
    bias: Floats  # [panels * LANES]
    panels: int
    inputs: int
    x: Shorts  # [rows, inputs]
    x_scales: Floats  # [rows]
    y: Floats  # [rows, panels * LANES]
    accumulate: bool


@inlined
def panel_bytes(op: Matmul) -> int:
    return op.inputs // GROUP * GROUP_BYTES


@inlined
def multiply_tile(op: Matmul, panel: int, row: int, rows: int, ahead: Bytes, pace: int) -> None:
    """`rows` tokens by one panel, while prefetching from `ahead`, `pace` bytes per line read."""
    weights = op.weights + panel * panel_bytes(op)
    x, x_stride = pointer(op.x + row * op.inputs, int32), op.inputs // 2
    total = zeros(rows, float32)
    for _ in range(op.inputs // GROUP):
        exact = zeros(rows, int32)
        for line in range(SCALES_AT // CACHE_LINE):
            prefetch(ahead)
            at = weights + line * CACHE_LINE
            exact += pair_dot(load_pairs(at), spread(x, x_stride, rows))
            exact += pair_dot(load_pairs(at + 2 * LANES), spread(x + 1, x_stride, rows))
            ahead += pace
            x += 2
        prefetch(ahead)
        total = multiply_add(to_floats(exact), load(pointer(weights + SCALES_AT, float32)), total)
        ahead += pace
        weights += GROUP_BYTES

    y_stride = op.panels * LANES
    y = op.y + row * y_stride + panel * LANES
    total = multiply_add(total, spread(op.x_scales + row, 1, rows), load(op.bias + panel * LANES))
    if op.accumulate:
        total += load_rows(y, y_stride, rows)
    store_rows(y, y_stride, total)


@kernel
def matmul(op: Matmul, rows: int, job: int, jobs: int) -> None:
    passes = -(-rows // TILE_ROWS)
    pace = -(-CACHE_LINE // passes)
    size = panel_bytes(op)
    for panel in range(op.panels * job // jobs, op.panels * (job + 1) // jobs):
        # The passes over one panel share the fetching of the next, so memory is never idle.
        ahead = op.weights + panel * size + (size if passes > 1 else STREAM_AHEAD)
        for row in range(0, rows, TILE_ROWS):
            if rows - row >= 4:
                multiply_tile(op, panel, row, 4, ahead, pace)
            elif rows - row == 3:
                multiply_tile(op, panel, row, 3, ahead, pace)
            elif rows - row == 2:
                multiply_tile(op, panel, row, 2, ahead, pace)
            else:
                multiply_tile(op, panel, row, 1, ahead, pace)
            ahead += size // passes


@inlined
def first_weights(op: Matmul, job: int, jobs: int) -> Bytes:
    return op.weights + op.panels * job // jobs * panel_bytes(op)
