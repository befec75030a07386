"""int8 or int4 weights by int16 or int8 activations."""

from typing import NamedTuple

from numba import float32, int32

from briskgate.runners.cpu.kernels.activations import (
    GROUP,
    TILE_ROWS,
    Activations,
    first_record,
    record_bytes,
)
from briskgate.runners.cpu.kernels.groups import add_nibbles, add_pairs, add_quads, group_bytes
from briskgate.runners.cpu.kernels.jit import inlined, kernel
from briskgate.runners.cpu.kernels.memory import CACHE_LINE, Bytes, Floats, pointer
from briskgate.runners.cpu.kernels.vector import (
    LANES,
    load,
    load_rows,
    multiply_add,
    spread,
    store_rows,
    zeros,
)

ONE_SHORT = TILE_ROWS - 1
STREAM_AHEAD = 2048  # bytes


class Matmul(NamedTuple):
    """y = x @ weights.T + bias, or y += that."""

    weights: Bytes  # [panels, x.width / GROUP] groups
    bits: int
    bias: Floats  # [panels * LANES]
    panels: int
    x: Activations
    y: Floats  # [rows, panels * LANES]
    y_stride: int
    accumulate: bool


@inlined
def panel_bytes(op: Matmul) -> int:
    return op.x.width // GROUP * group_bytes(op.bits)


@kernel
def multiply_tile(op: Matmul, panel: int, row: int, rows: int, ahead: Bytes, pace: int) -> None:
    """`rows` tokens by one panel, while prefetching from `ahead`, `pace` bytes per line read."""
    weights = op.weights + panel * panel_bytes(op)
    size = group_bytes(op.bits)
    advance = size // CACHE_LINE * pace
    x = pointer(first_record(op.x, row), int32)
    stride = TILE_ROWS * record_bytes(op.x.bits) // 4
    groups = op.x.width // GROUP
    bias = load(op.bias + panel * LANES)
    total = zeros(rows, float32)
    if op.x.bits == 16:
        for n in range(groups):
            total = add_pairs(
                total, rows, weights + n * size, x + n * stride, ahead + n * advance, pace
            )
        scales = spread(pointer(x + GROUP // 2, float32), record_bytes(16) // 4, rows)
        total = multiply_add(total, scales, bias)
    elif op.bits == 8:
        for n in range(groups):
            total = add_quads(
                total, rows, weights + n * size, x + n * stride, ahead + n * advance, pace
            )
        total += bias
    else:
        for n in range(groups):
            total = add_nibbles(
                total, rows, weights + n * size, x + n * stride, ahead + n * advance, pace
            )
        total += bias

    y = op.y + row * op.y_stride + panel * LANES
    if op.accumulate:
        total += load_rows(y, op.y_stride, rows)
    store_rows(y, op.y_stride, total)


@kernel
def matmul(op: Matmul, rows: int, job: int, jobs: int) -> None:
    size = panel_bytes(op)
    for panel in range(op.panels * job // jobs, op.panels * (job + 1) // jobs):
        # The passes over one panel share the fetching of the next, each in proportion to its
        # rows, so memory is never idle.
        ahead = op.weights + panel * size + (size if rows > TILE_ROWS else STREAM_AHEAD)
        for row in range(0, rows, TILE_ROWS):
            count = min(rows - row, TILE_ROWS)
            start = ahead + size * row // rows
            pace = -(-CACHE_LINE * count // rows)
            # A tile's height must be a constant, so that it can live in registers.
            if count == TILE_ROWS:
                multiply_tile(op, panel, row, TILE_ROWS, start, pace)
            elif count == 1:
                multiply_tile(op, panel, row, 1, start, pace)
            elif count == 2:
                multiply_tile(op, panel, row, 2, start, pace)
            elif count == 3:
                multiply_tile(op, panel, row, 3, start, pace)
            elif count == 4:
                multiply_tile(op, panel, row, 4, start, pace)
            elif count == 5:
                multiply_tile(op, panel, row, 5, start, pace)
            elif count == 6:
                multiply_tile(op, panel, row, 6, start, pace)
            else:
                multiply_tile(op, panel, row, ONE_SHORT, start, pace)


@inlined
def first_weights(op: Matmul, job: int, jobs: int) -> Bytes:
    return op.weights + op.panels * job // jobs * panel_bytes(op)
