"""int8 or int4 weights by int16 activations."""

from typing import NamedTuple

from numba import float32, int32

from briskgate.runners.cpu.kernels.groups import GROUP, add_int4_group, add_int8_group, group_bytes
from briskgate.runners.cpu.kernels.jit import has_wide_registers, inlined, kernel
from briskgate.runners.cpu.kernels.memory import CACHE_LINE, Bytes, Floats, Shorts, pointer
from briskgate.runners.cpu.kernels.vector import (
    LANES,
    load,
    load_rows,
    multiply_add,
    spread,
    store_rows,
    zeros,
)

TILE_ROWS = 8 if has_wide_registers() else 4
STREAM_AHEAD = 2048  # bytes


class Matmul(NamedTuple):
    """y = x @ weights.T + bias, or y += that."""

    weights: Bytes  # [panels, inputs / GROUP] groups
    bits: int
    bias: Floats  # [panels * LANES]
    panels: int
    inputs: int
    x: Shorts  # [rows, inputs]
    x_scales: Floats  # [rows]
    y: Floats  # [rows, panels * LANES]
    y_stride: int
    accumulate: bool


@inlined
def panel_bytes(op: Matmul) -> int:
    return op.inputs // GROUP * group_bytes(op.bits)


@inlined
def multiply_tile(op: Matmul, panel: int, row: int, rows: int, ahead: Bytes, pace: int) -> None:
    """`rows` tokens by one panel, while prefetching from `ahead`, `pace` bytes per line read."""
    weights = op.weights + panel * panel_bytes(op)
    x, x_stride = pointer(op.x + row * op.inputs, int32), op.inputs // 2
    total = zeros(rows, float32)
    size = group_bytes(op.bits)
    advance = size // CACHE_LINE * pace
    if op.bits == 8:
        for n in range(op.inputs // GROUP):
            group, pairs = weights + n * size, x + n * (GROUP // 2)
            total = add_int8_group(total, rows, group, pairs, x_stride, ahead + n * advance, pace)
    else:
        for n in range(op.inputs // GROUP):
            group, pairs = weights + n * size, x + n * (GROUP // 2)
            total = add_int4_group(total, rows, group, pairs, x_stride, ahead + n * advance, pace)

    y = op.y + row * op.y_stride + panel * LANES
    total = multiply_add(total, spread(op.x_scales + row, 1, rows), load(op.bias + panel * LANES))
    if op.accumulate:
        total += load_rows(y, op.y_stride, rows)
    store_rows(y, op.y_stride, total)


@kernel
def matmul(op: Matmul, rows: int, job: int, jobs: int) -> None:
    passes = rows // TILE_ROWS + -(-(rows % TILE_ROWS) // 4)  # what is left goes by fours
    pace = -(-CACHE_LINE // passes)
    size = panel_bytes(op)
    for panel in range(op.panels * job // jobs, op.panels * (job + 1) // jobs):
        # The passes over one panel share the fetching of the next, so memory is never idle.
        ahead = op.weights + panel * size + (size if passes > 1 else STREAM_AHEAD)
        row = 0
        for _ in range(passes):
            count = TILE_ROWS if rows - row >= TILE_ROWS else min(rows - row, 4)
            if TILE_ROWS == 8 and count == 8:
                multiply_tile(op, panel, row, 8, ahead, pace)
            elif count == 4:
                multiply_tile(op, panel, row, 4, ahead, pace)
            elif count == 3:
                multiply_tile(op, panel, row, 3, ahead, pace)
            elif count == 2:
                multiply_tile(op, panel, row, 2, ahead, pace)
            else:
                multiply_tile(op, panel, row, 1, ahead, pace)
            row, ahead = row + count, ahead + size // passes


@inlined
def first_weights(op: Matmul, job: int, jobs: int) -> Bytes:
    return op.weights + op.panels * job // jobs * panel_bytes(op)
