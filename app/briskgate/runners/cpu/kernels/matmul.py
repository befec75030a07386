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
from briskgate.runners.cpu.kernels.groups import (
    Cursor,
    add_nibbles,
    add_pairs,
    add_quads,
    group_bytes,
    spread_x,
)
from briskgate.runners.cpu.kernels.jit import inlined, kernel, pasted
from briskgate.runners.cpu.kernels.memory import CACHE_LINE, Bytes, Floats, pointer
from briskgate.runners.cpu.kernels.stacks import STACK_PANELS, by_panel, for_all_panels, of_panel
from briskgate.runners.cpu.kernels.vector import (
    LANES,
    load,
    load_rows,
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


@inlined
def stack_count(op: Matmul) -> int:
    """Stack n is panel n, with panel n + this count if that exists. So a run of stacks reads
    memory in order, in two places."""
    return -(-op.panels // STACK_PANELS)


@inlined
def second_panel(op: Matmul, panel: int) -> int:
    """One that has no partner is computed twice."""
    return panel + stack_count(op) if panel + stack_count(op) < op.panels else panel


@inlined
def advance(at: Cursor, op: Matmul) -> Cursor:
    size = group_bytes(op.bits)
    x = at.x + TILE_ROWS * record_bytes(op.x.bits) // 4
    return Cursor(at.group + size, at.apart, x, at.ahead + size // CACHE_LINE * at.pace, at.pace)


@kernel
def multiply_tile(op: Matmul, panel: int, row: int, rows: int, ahead: Bytes, pace: int) -> None:
    """`rows` tokens by one stack of panels."""
    other = second_panel(op, panel)
    size = panel_bytes(op)
    x = pointer(first_record(op.x, row), int32)
    at = Cursor(op.weights + panel * size, (other - panel) * size, x, ahead, pace)
    groups = op.x.width // GROUP
    total = for_all_panels(zeros(rows, float32))
    if op.x.bits == 16:
        for _ in range(groups):
            total = add_pairs(total, rows, at)
            at = advance(at, op)
        total *= spread_x(pointer(x + GROUP // 2, float32), 16, rows)
    elif op.bits == 8:
        for _ in range(groups):
            total = add_quads(total, rows, at)
            at = advance(at, op)
    else:
        for _ in range(groups):
            total = add_nibbles(total, rows, at)
            at = advance(at, op)
    total += by_panel(load(op.bias + panel * LANES), load(op.bias + other * LANES), rows)

    y = op.y + row * op.y_stride + panel * LANES
    other_y = y + (other - panel) * LANES
    if op.accumulate:
        earlier = load_rows(y, op.y_stride, rows)
        total += by_panel(earlier, load_rows(other_y, op.y_stride, rows), rows)
    store_rows(y, op.y_stride, of_panel(total, 0))
    if other != panel:
        store_rows(other_y, op.y_stride, of_panel(total, 1))


@pasted
def matmul(op: Matmul, rows: int, job: int, jobs: int) -> None:
    size = panel_bytes(op)
    passes = -(-rows // TILE_ROWS)
    pace = -(-CACHE_LINE // passes)
    for panel in range(stack_count(op) * job // jobs, stack_count(op) * (job + 1) // jobs):
        # The passes over one panel share the fetching of the next, so memory is never idle.
        ahead = op.weights + panel * size + (size if rows > TILE_ROWS else STREAM_AHEAD)
        for row in range(0, rows, TILE_ROWS):
            count = min(rows - row, TILE_ROWS)
            start = ahead + size * (row // TILE_ROWS) // passes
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
def first_weights(op: Matmul, job: int, jobs: int) -> tuple[Bytes, int]:
    """Where a job starts reading, and how many bytes from there its second panel starts."""
    panel = stack_count(op) * job // jobs
    size = panel_bytes(op)
    return op.weights + panel * size, (second_panel(op, panel) - panel) * size
