"""8-bit or 4-bit weights by int16 or int8 activations."""

from collections.abc import Callable
from typing import NamedTuple

from numba import float32, int32, int64

from briskgate.runners.cpu.kernels.activations import (
    GROUP,
    TILE_ROWS,
    Activations,
    first_record,
    record_bytes,
)
from briskgate.runners.cpu.kernels.groups import (
    Cursor,
    add_fp4,
    add_nibbles,
    add_pairs,
    add_quads,
    group_bytes,
    spread_x,
)
from briskgate.runners.cpu.kernels.jit import inlined, kernel, named
from briskgate.runners.cpu.kernels.memory import (
    CACHE_LINE,
    Bytes,
    Floats,
    Longs,
    Rows,
    align_stack,
    from_slots,
    pointer,
)
from briskgate.runners.cpu.kernels.stacks import STACK_PANELS, by_panel, for_all_panels, of_panel
from briskgate.runners.cpu.kernels.vector import (
    LANES,
    Tile,
    load,
    load_rows,
    store_rows,
    zeros,
)

ONE_SHORT = TILE_ROWS - 1
STREAM_AHEAD = 2048  # bytes
BATCH_FIELDS = 3


class Matmul(NamedTuple):
    """y = x @ weights.T + bias, or y += that. Of experts, each multiplies a batch of the rows."""

    weights: Bytes  # [experts, panels, x.width / GROUP] groups
    bits: int
    bias: Floats  # [experts, panels * LANES]
    panels: int
    panel_bytes: int
    x: Activations
    y: Rows  # [rows, panels * LANES]
    accumulate: bool
    top_k: int = 0  # the experts of each token, if it has experts
    batches: Longs = 0  # their count, and then for each: its expert, first row and number of rows
    factor: float = 1.0  # of the weights
    routine: int = 0  # the address of the kernel for its form of weights


Product = Callable[[Matmul, int, Cursor], Tile]
MultiplyTile = Callable[[Matmul, int, int, int, int, Bytes, int], None]


@inlined
def batch_count(op: Matmul) -> int:
    count: int = op.batches[0] if op.top_k else 1
    return count


@inlined
def batch_of(op: Matmul, index: int, rows: int) -> tuple[int, int, int]:
    if not op.top_k:
        return 0, 0, rows
    batch = op.batches + 1 + index * BATCH_FIELDS
    return batch[0], batch[1], batch[2]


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


def own_product(add_group: Callable[[Tile, int, Cursor], Tile], *, is_int16: bool) -> Product:
    """For one of our own forms of weights, whose groups `add_group` reads."""

    @inlined
    def product(op: Matmul, rows: int, at: Cursor) -> Tile:
        x_scale = pointer(at.x + GROUP // 2, float32)  # of int16
        total = for_all_panels(zeros(rows, float32))
        for _ in range(op.x.width // GROUP):
            total = add_group(total, rows, at)
            at = advance(at, op)
        return total * spread_x(x_scale, 16, rows) if is_int16 else total

    return product


OWN_PRODUCTS = {
    "pairs": own_product(add_pairs, is_int16=True),
    "fp4": own_product(add_fp4, is_int16=True),
    "quads": own_product(add_quads, is_int16=False),
    "nibbles": own_product(add_nibbles, is_int16=False),
}


def tile_multiplier(product: Product, form: str) -> MultiplyTile:
    """For the form of weights that `product` reads, from a cursor to the end of its panel."""

    def multiply_tile(
        op: Matmul, expert: int, panel: int, row: int, rows: int, ahead: Bytes, pace: int
    ) -> None:
        """`rows` tokens by one stack of panels."""
        align_stack()
        other = second_panel(op, panel)
        size = op.panel_bytes
        x = pointer(first_record(op.x, row), int32)
        weights = op.weights + (expert * op.panels + panel) * size
        at = Cursor(weights, (other - panel) * size, x, ahead, pace)
        total = product(op, rows, at) * op.factor
        bias = op.bias + expert * op.panels * LANES
        total += by_panel(load(bias + panel * LANES), load(bias + other * LANES), rows)

        stride = op.y.stride
        y = op.y.start + row * stride + panel * LANES
        other_y = y + (other - panel) * LANES
        if op.accumulate:
            total += by_panel(load_rows(y, stride, rows), load_rows(other_y, stride, rows), rows)
        store_rows(y, stride, of_panel(total, 0))
        if other != panel:
            store_rows(other_y, stride, of_panel(total, 1))

    return kernel(named(multiply_tile, form))


def matmul_routine(product: Product, form: str) -> Callable[[int, int, int, int], None]:
    """What `execute` calls for a Matmul. Each form's is compiled when a model first has it."""
    multiply_tile = tile_multiplier(product, form)

    def matmul(op_at: int, step_rows: int, job: int, jobs: int) -> None:
        """A job is a run of the stacks of all the batches."""
        op = from_slots(Matmul, pointer(op_at, int64))
        size = op.panel_bytes
        stacks = stack_count(op)
        total = batch_count(op) * stacks
        for stack in range(total * job // jobs, total * (job + 1) // jobs):
            expert, first, rows = batch_of(op, stack // stacks, step_rows)
            panel = stack % stacks
            # The passes over one panel share the fetching of the next, so memory is never idle.
            # Each fetches in proportion to its rows, or a short last pass would wait for its share.
            weights = op.weights + (expert * op.panels + panel) * size
            following = weights + (size if rows > TILE_ROWS else STREAM_AHEAD)
            for done in range(0, rows, TILE_ROWS):
                count = min(rows - done, TILE_ROWS)
                row = first + done
                ahead = following + size * done // rows
                pace = -(-CACHE_LINE * count // rows)
                # A tile's height must be a constant, so that it can live in registers.
                if count == TILE_ROWS:
                    multiply_tile(op, expert, panel, row, TILE_ROWS, ahead, pace)
                elif count == 1:
                    multiply_tile(op, expert, panel, row, 1, ahead, pace)
                elif count == 2:
                    multiply_tile(op, expert, panel, row, 2, ahead, pace)
                elif count == 3:
                    multiply_tile(op, expert, panel, row, 3, ahead, pace)
                elif count == 4:
                    multiply_tile(op, expert, panel, row, 4, ahead, pace)
                elif count == 5:
                    multiply_tile(op, expert, panel, row, 5, ahead, pace)
                elif count == 6:
                    multiply_tile(op, expert, panel, row, 6, ahead, pace)
                else:
                    multiply_tile(op, expert, panel, row, ONE_SHORT, ahead, pace)

    return named(matmul, form)


@inlined
def first_weights(op: Matmul, job: int, jobs: int) -> tuple[Bytes, int]:
    """Where a job starts reading, and how many bytes from there its second panel starts.

    Until the rows are routed this reads the last pass's batches, which only wastes a prefetch.
    """
    stacks = stack_count(op)
    stack = batch_count(op) * stacks * job // jobs
    expert, _, _ = batch_of(op, stack // stacks, 0)
    panel = stack % stacks
    size = op.panel_bytes
    start = op.weights + (expert * op.panels + panel) * size
    return start, (second_panel(op, panel) - panel) * size
