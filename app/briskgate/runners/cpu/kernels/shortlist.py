"""Scores exactly only those panels of the head in which a coarse copy finds a likely token."""

import math
from typing import NamedTuple

from numba import float32, int16

from briskgate.runners.cpu.kernels.activations import (
    GROUP,
    SCALE,
    TILE_ROWS,
    Activations,
    first_record,
    record_bytes,
)
from briskgate.runners.cpu.kernels.jit import inlined, kernel
from briskgate.runners.cpu.kernels.matmul import OWN_PRODUCTS, STREAM_AHEAD, Matmul, tile_multiplier
from briskgate.runners.cpu.kernels.memory import CACHE_LINE, Floats, Longs, Rows, pointer
from briskgate.runners.cpu.kernels.vector import (
    LANES,
    keep_lanes,
    lane_max,
    lane_sum,
    load,
    multiply_add,
    store,
    zeros,
)

multiply_tile = tile_multiplier(OWN_PRODUCTS["pairs"], "pairs")  # as any head with a copy is


class Rescore(NamedTuple):
    """Each panel of `exact.y` gets what the whole product would put there, or minus infinity if
    none of its tokens is among the row's best."""

    exact: Matmul
    vocab: int
    estimates: Floats  # [rows, panels * LANES] of each logit, less the row's mean logit
    coarse_x: Activations  # what they were computed from
    margins: Floats  # [panels * LANES] how far each may be off, for an x of length 1
    column_means: Floats  # [width] of the head
    ceiling: float  # past it, a soft cap might make two logits equal
    wanted: Longs  # [1] how many of the best
    scored: Longs  # [rows] gets the number of panels that were scored


@inlined
def length_of(x: Activations, row: int) -> float:
    """Of a row of int8 activations."""
    record = first_record(x, row)
    squares = float32(0)
    for _ in range(x.width // GROUP):
        levels = 0
        for i in range(GROUP):
            levels += record[i] * record[i]
        scale = pointer(record + GROUP, float32)[SCALE]
        squares += float32(levels) * scale * scale
        record += TILE_ROWS * record_bytes(8)
    length: float = float32(math.sqrt(squares))
    return length


@inlined
def mean_logit(op: Rescore, row: int) -> float:
    first = first_record(op.exact.x, row)
    total = zeros(1, float32)
    for i in range(0, op.exact.x.width, LANES):
        levels = pointer(first + i // GROUP * TILE_ROWS * record_bytes(16), int16) + i % GROUP
        total = multiply_add(load(levels), load(op.column_means + i), total)
    mean: float = lane_sum(total) * pointer(first + 2 * GROUP, float32)[SCALE]
    return mean


@inlined
def clear(best: Floats, count: int) -> None:
    for i in range(count):
        best[i] = -math.inf


@inlined
def offer(best: Floats, count: int, value: float) -> None:
    """`best` holds the largest so far, in falling order."""
    at = count - 1
    if value > best[at]:
        while at and value > best[at - 1]:
            best[at] = best[at - 1]
            at -= 1
        best[at] = value


@kernel
def score_panel(op: Matmul, row: int, panel: int) -> None:
    """As a matrix of its own, so that no second panel is stacked on it."""
    weights = op.weights + panel * op.panel_bytes
    y = Rows(op.y.start + panel * LANES, op.y.stride)
    bias = op.bias + panel * LANES
    alone = Matmul(weights, op.bits, bias, 1, op.panel_bytes, op.x, y, *op[7:])
    multiply_tile(alone, 0, 0, row, 1, weights + STREAM_AHEAD, CACHE_LINE)


@kernel
def rescore(op: Rescore, row: int, scratch: Floats) -> None:
    """The panels with the best estimates go first. Their exact logits set the bar that any other
    token must be able to reach. A NaN fails every comparison, which has all panels scored."""
    panels = op.exact.panels
    wanted = op.wanted[0]
    estimates = op.estimates + row * panels * LANES
    logits = op.exact.y.start + row * op.exact.y.stride
    peaks = scratch  # [panels]
    best = scratch + panels  # [wanted]

    clear(best, wanted)
    for panel in range(panels):
        start = panel * LANES
        peaks[panel] = lane_max(keep_lanes(load(estimates + start), 0, op.vocab - start, -math.inf))
        offer(best, wanted, peaks[panel])
    least_peak = best[wanted - 1]

    scored = 0
    clear(best, wanted)
    for panel in range(panels):
        if not peaks[panel] < least_peak:
            score_panel(op.exact, row, panel)
            scored += 1
            for token in range(panel * LANES, min(op.vocab, (panel + 1) * LANES)):
                offer(best, wanted, logits[token])
    bar = min(best[wanted - 1], op.ceiling) - mean_logit(op, row)

    length = length_of(op.coarse_x, row)
    for panel in range(panels):
        if peaks[panel] < least_peak:
            start = panel * LANES
            highest = multiply_add(load(op.margins + start), length, load(estimates + start))
            if lane_max(highest) < bar:
                store(logits + start, zeros(1, float32) - math.inf)
            else:
                score_panel(op.exact, row, panel)
                scored += 1
    op.scored[row] = scored
