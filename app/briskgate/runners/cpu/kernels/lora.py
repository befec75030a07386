"""Adds each row's own adapter to the result of a matmul."""

from typing import NamedTuple

from numba import float32, int64

from briskgate.runners.cpu.kernels.activations import GROUP, Activations, read_row
from briskgate.runners.cpu.kernels.jit import inlined, kernel
from briskgate.runners.cpu.kernels.memory import (
    Bytes,
    Floats,
    Rows,
    from_slots,
    pointer,
    prefetch,
    slot_count,
)
from briskgate.runners.cpu.kernels.step import Step
from briskgate.runners.cpu.kernels.vector import (
    LANES,
    lane_sum,
    load,
    multiply_add,
    store,
    zeros,
)

MAX_RANK = 4096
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

    rank: int
    a: Bytes  # [rank, x.width], or for an embedding [tokens, rank]
    a_scales: Floats  # [rank]
    b: Bytes  # [panels, rank, LANES]
    b_scales: Floats  # [panels, LANES]
    first_panel: int
    panels: int


LORA_SLOTS = slot_count(Lora)


@inlined
def dot(weights: Bytes, x: Floats, width: int) -> float:
    even = zeros(1, float32)
    odd = zeros(1, float32)
    for start in range(0, width, GROUP):
        prefetch(weights + start + AHEAD)
        for i in range(start, start + GROUP, 2 * LANES):
            even = multiply_add(load(weights + i), load(x + i), even)
            odd = multiply_add(load(weights + i + LANES), load(x + i + LANES), odd)
    total: float = lane_sum(even + odd)
    return total


@kernel
def adapt(op: Adapt, step: Step, row: int, scratch: Floats) -> None:
    if not step.adapters[row]:
        return
    table = pointer(step.adapters[row], int64)
    width = op.x.width
    inner = scratch + width  # [rank]
    if table[op.site] < table[op.site + 1] and not op.is_embedding:
        read_row(op.x, row, scratch)
    for slot in range(table[op.site], table[op.site + 1], LORA_SLOTS):
        rank, a, a_scales, b, b_scales, first_panel, panels = from_slots(Lora, table + slot)
        for r in range(rank):
            if op.is_embedding:
                inner[r] = float32(a[step.tokens[row] * rank + r]) * a_scales[r]
            else:
                inner[r] = dot(a + r * width, scratch, width) * a_scales[r]
        y = op.y.start + row * op.y.stride + first_panel * LANES
        for i in range(0, panels * LANES, LANES):
            total = zeros(1, float32)
            for r in range(rank):
                prefetch(b + i * rank + r * LANES + AHEAD)
                total = multiply_add(load(b + i * rank + r * LANES), inner[r], total)
            store(y + i, multiply_add(total, load(b_scales + i), load(y + i)))
