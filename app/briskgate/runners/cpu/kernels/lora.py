"""Adds each row's own adapter to the result of a matmul."""

from typing import NamedTuple

from numba import float32, int8, int16, int32, int64

from briskgate.runners.cpu.kernels.activations import GROUP, Activations, read_row
from briskgate.runners.cpu.kernels.dots import add_pair_dot, load_pairs, load_quads
from briskgate.runners.cpu.kernels.elementary import quantize
from briskgate.runners.cpu.kernels.jit import inlined, kernel
from briskgate.runners.cpu.kernels.memory import (
    Bytes,
    Floats,
    Ints,
    Rows,
    Shorts,
    from_slots,
    pointer,
    prefetch,
    slot_count,
)
from briskgate.runners.cpu.kernels.step import Step
from briskgate.runners.cpu.kernels.vector import (
    LANES,
    Tile,
    lane_sum,
    load,
    multiply_add,
    spread,
    store,
    to_floats,
    zeros,
)

MAX_RANK = 4096
EXACT_RANK = 512  # so many products of an int8 and an int16 fit in an int32
AHEAD = 1024  # bytes


class Adapt(NamedTuple):
    """A row's adapter is the address of a table. For each site that has where its Loras start
    among the table's slots, and they end where the next site's start."""

    site: int
    is_embedding: bool  # then its input is the row's token, and not x
    x: Activations
    y: Rows


class Lora(NamedTuple):
    """y += b @ a @ x, for a run of y's panels."""

    rank: int  # which is even
    a: Bytes  # [rank, x.width], or for an embedding [tokens, rank]
    a_scales: Floats  # [rank]
    b: Bytes  # [panels, rank / 2, LANES, 2]
    b_scales: Floats  # [panels, LANES]
    first_panel: int
    panels: int


LORA_SLOTS = slot_count(Lora)


@inlined
def dot(weights: Bytes, x: Shorts, width: int) -> float:
    total = zeros(1, float32)
    for start in range(0, width, GROUP):
        prefetch(weights + start + AHEAD)
        exact = zeros(1, int32)
        for i in range(start, start + GROUP, 2 * LANES):
            exact = add_pair_dot(exact, load_pairs(weights + i), load_quads(pointer(x + i, int8)))
        total += to_floats(exact)
    found: float = lane_sum(total)
    return found


@inlined
def times_panel(panel: Bytes, pairs: Ints, rank: int) -> Tile:
    total = zeros(1, float32)
    for start in range(0, rank, EXACT_RANK):
        exact = zeros(1, int32)
        for pair in range(start // 2, min(rank, start + EXACT_RANK) // 2):
            weights = panel + pair * 2 * LANES
            prefetch(weights + AHEAD)
            exact = add_pair_dot(exact, load_pairs(weights), spread(pairs + pair, 0, 1))
        total += to_floats(exact)
    return total


@kernel
def adapt(op: Adapt, step: Step, row: int, scratch: Floats) -> None:
    """x, and then a @ x, are rounded to int16 in place."""
    if not step.adapters[row]:
        return
    table = pointer(step.adapters[row], int64)
    width = op.x.width
    x = pointer(scratch, int16)
    x_scale: float = float32(0)
    inner = scratch + width  # [rank], in whole rows of lanes
    if table[op.site] < table[op.site + 1] and not op.is_embedding:
        read_row(op.x, row, scratch)
        x_scale = quantize(scratch, width, x)
    for slot in range(table[op.site], table[op.site + 1], LORA_SLOTS):
        rank, a, a_scales, b, b_scales, first_panel, panels = from_slots(Lora, table + slot)
        last_lanes = (rank - 1) // LANES * LANES
        store(inner + last_lanes, zeros(1, float32))
        for r in range(rank):
            if op.is_embedding:
                inner[r] = float32(a[step.tokens[row] * rank + r]) * a_scales[r]
            else:
                inner[r] = dot(a + r * width, x, width) * x_scale * a_scales[r]
        inner_scale = quantize(inner, last_lanes + LANES, pointer(inner, int16))
        y = op.y.start + row * op.y.stride + first_panel * LANES
        for i in range(0, panels * LANES, LANES):
            total = times_panel(b + i * rank, pointer(inner, int32), rank) * inner_scale
            store(y + i, multiply_add(total, load(b_scales + i), load(y + i)))
