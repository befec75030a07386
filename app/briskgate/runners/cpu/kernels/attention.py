"""Attention over the paged cache.

A job takes a tile: a bundle of one sequence's queries that share a KV head, and so share each
load, by one segment of the history. That keeps a long prompt's keys in the processor's cache, and
spreads one long stream over all threads. Each query's parts are then merged in order.

Segments are fixed by position, and positions that a query may not see get a weight of exactly
zero, which is why its result does not depend on the rest of its bundle.
"""

import math
from typing import NamedTuple

from numba import float32

from briskgate.runners.cpu.kernels.activations import Activations, round_row
from briskgate.runners.cpu.kernels.elementary import exp, sigmoid
from briskgate.runners.cpu.kernels.jit import has_wide_registers, inlined, kernel
from briskgate.runners.cpu.kernels.kv_cache import (
    BLOCK_TOKENS,
    Heads,
    Pages,
    page_scales,
    page_values,
)
from briskgate.runners.cpu.kernels.memory import Floats, Rows, Shorts, prefetch
from briskgate.runners.cpu.kernels.step import TILE_FIELDS, Step
from briskgate.runners.cpu.kernels.vector import (
    LANES,
    keep_lanes,
    lane_max,
    lane_sum,
    load,
    load_rows,
    maximum,
    multiply_add,
    spread,
    store,
    store_rows,
    zeros,
)

BUNDLE = 12 if has_wide_registers() else 6  # a row of registers each, with some left for operands
SCORES = BUNDLE * LANES
RECORD = SCORES + LANES  # what scratch holds for a block: its scores, then its value scales
PEAK, MASS = 0, 1  # a part is a head's unnormalized values, then a row that starts with these
SHORTEST_SEGMENT, MOST_SEGMENTS = 256, 32


class Attend(NamedTuple):
    queries: Floats  # [kv_heads, rows * group, width]
    heads: Heads
    tiling: int  # the step's for this size of group
    pages: Pages
    score_scale: float
    window: int  # positions that a query sees, its own included
    first_position: int  # that any query sees. It is in the first block
    segment: int  # positions in each
    parts: Floats  # [segments, rows, heads, width + LANES]


class Merge(NamedTuple):
    """Joins the parts that Attend left, into the integer form that a matmul reads."""

    parts: Floats
    heads: int
    head_width: int
    window: int
    segment: int
    has_sinks: bool
    sinks: Floats  # [heads] a score that takes its share of the softmax, and has no value
    out: Activations  # head after head
    is_gated: bool
    gates: Rows  # [rows, heads, head_width] logits of a sigmoid that scales the result


def segment_length(model_context: int) -> int:
    """From the model alone, since it decides the last bits of the result."""
    blocks = math.ceil(model_context / (MOST_SEGMENTS * BLOCK_TOKENS))
    return max(SHORTEST_SEGMENT, blocks * BLOCK_TOKENS)


def scratch_length(head_width: int, segment: int) -> int:
    """Floats for the mixed values and each block's record."""
    return BUNDLE * head_width + segment // BLOCK_TOKENS * RECORD


@inlined
def add_product_rows(
    rows: int, y: Floats, a: Floats, a_stride: int, m: Shorts, m_stride: int, n: int, ahead: Shorts
) -> None:
    total = load_rows(y, LANES, rows)
    for i in range(n):
        prefetch(ahead + i * LANES)
        total = multiply_add(spread(a + i, a_stride, rows), load(m + i * m_stride), total)
    store_rows(y, LANES, total)


@kernel
def add_product(
    rows: int, y: Floats, a: Floats, a_stride: int, m: Shorts, m_stride: int, n: int, ahead: Shorts
) -> None:
    """y[rows, 16] += a[rows, n] @ m[n, 16], while prefetching as many int16s from `ahead`."""
    if BUNDLE == 12 and rows == 12:
        add_product_rows(12, y, a, a_stride, m, m_stride, n, ahead)
        return
    if rows > 6:
        add_product_rows(6, y, a, a_stride, m, m_stride, n, ahead)
        rows, y, a = rows - 6, y + 6 * LANES, a + 6 * a_stride
    if rows == 6:
        add_product_rows(6, y, a, a_stride, m, m_stride, n, ahead)
    elif rows == 5:
        add_product_rows(5, y, a, a_stride, m, m_stride, n, ahead)
    elif rows == 4:
        add_product_rows(4, y, a, a_stride, m, m_stride, n, ahead)
    elif rows == 3:
        add_product_rows(3, y, a, a_stride, m, m_stride, n, ahead)
    elif rows == 2:
        add_product_rows(2, y, a, a_stride, m, m_stride, n, ahead)
    else:
        add_product_rows(1, y, a, a_stride, m, m_stride, n, ahead)


@kernel
def softmax(
    scores: Floats, scales: Floats, blocks: int, start: int, stop: int, out: Floats
) -> None:
    """Turn one query's scores at [start, stop) into weights for int16 values of these `scales`.
    `out` gets their peak and their mass."""
    peaks = zeros(1, float32) - math.inf
    for block in range(blocks):
        at, first = block * RECORD, block * BLOCK_TOKENS
        peaks = maximum(
            peaks, keep_lanes(load(scores + at), start - first, stop - first, -math.inf)
        )
    peak, masses = lane_max(peaks), zeros(1, float32)
    for block in range(blocks):
        at, first = block * RECORD, block * BLOCK_TOKENS
        weights = exp(load(scores + at) - peak)
        masses += keep_lanes(weights, start - first, stop - first, 0.0)
        weights *= load(scales + at)
        store(scores + at, keep_lanes(weights, start - first, stop - first, 0.0))
    out[PEAK], out[MASS] = peak, lane_sum(masses)


@kernel
def attend(op: Attend, step: Step, job: int, scratch: Floats) -> None:
    tiles = step.tile_starts[op.tiling + 1] - step.tile_starts[op.tiling]
    head = job // tiles
    tile = step.tiles + (step.tile_starts[op.tiling] + job % tiles) * TILE_FIELDS
    first, count, segment = tile[0], tile[1], tile[2]
    _, group, width, _ = op.heads
    queries = op.queries + (head * step.rows * group + first) * width

    earliest = max(segment * op.segment, step.horizons[first // group] + 1 - op.window)
    latest = min((segment + 1) * op.segment - 1, step.horizons[(first + count - 1) // group])
    if latest < earliest:
        return
    skipped = earliest // BLOCK_TOKENS
    blocks = latest // BLOCK_TOKENS + 1 - skipped
    table = step.tables + step.table_starts[first // group] + skipped
    pages = op.pages.first + head * op.pages.head_stride
    stride = op.pages.block_stride
    mixed = scratch  # [width / 16, BUNDLE, 16]
    scores = mixed + BUNDLE * width  # [blocks, RECORD]

    for block in range(blocks):
        page = pages + table[block] * stride
        following = pages + table[(block + 1) % blocks] * stride
        ahead = following if block + 1 < blocks else page_values(following, width)
        prefetch(page_scales(following, width))
        prefetch(page_scales(following, width) + BLOCK_TOKENS)
        record, scales = scores + block * RECORD, page_scales(page, width)
        store_rows(record, LANES, zeros(BUNDLE, float32))
        add_product(count, record, queries, width, page, BLOCK_TOKENS, width, ahead)
        for query in range(count):
            row = record + query * LANES
            store(row, load(row) * (load(scales) * op.score_scale))
        store(record + SCORES, load(scales + BLOCK_TOKENS))

    for query in range(count):
        stop = step.horizons[(first + query) // group] + 1 - skipped * BLOCK_TOKENS
        out = part_of(op, step, segment, head, first + query) + width
        start = max(stop - op.window, op.first_position - skipped * BLOCK_TOKENS)
        softmax(scores + query * LANES, scores + SCORES, blocks, start, stop, out)

    for i in range(0, width, LANES):
        store_rows(mixed + i * BUNDLE, LANES, zeros(BUNDLE, float32))
    for block in range(blocks):
        values = page_values(pages + table[block] * stride, width)
        ahead = page_values(pages + table[min(block + 1, blocks - 1)] * stride, width)
        record = scores + block * RECORD
        for i in range(0, width, LANES):
            y, part = mixed + i * BUNDLE, ahead + i * BLOCK_TOKENS
            add_product(count, y, record, LANES, values + i, width, BLOCK_TOKENS, part)

    for query in range(count):
        out = part_of(op, step, segment, head, first + query)
        for i in range(0, width, LANES):
            store(out + i, load(mixed + i * BUNDLE + query * LANES))


@inlined
def part_of(op: Attend, step: Step, segment: int, head: int, query: int) -> Floats:
    kv_heads, group, width, _ = op.heads
    row = query // group
    index = ((segment * step.rows + row) * kv_heads + head) * group + query % group
    return op.parts + index * (width + LANES)


@kernel
def merge(op: Merge, step: Step, row: int, scratch: Floats) -> None:
    position = step.horizons[row]
    size = op.head_width + LANES
    first = max(0, position + 1 - op.window) // op.segment
    last = position // op.segment
    stride = step.rows * op.heads * size
    for i in range(0, op.out.width, LANES):
        store(scratch + i, zeros(1, float32))
    for head in range(op.heads):
        parts = op.parts + (row * op.heads + head) * size
        out = scratch + head * op.head_width
        peak = op.sinks[head] if op.has_sinks else float32(-math.inf)
        for segment in range(first, last + 1):
            peak = max(peak, parts[segment * stride + op.head_width + PEAK])
        mass = zeros(1, float32)
        if op.has_sinks:
            mass = exp(mass + (op.sinks[head] - peak))
        for segment in range(first, last + 1):
            part = parts + segment * stride
            weight = exp(zeros(1, float32) + (part[op.head_width + PEAK] - peak))
            mass = multiply_add(weight, part[op.head_width + MASS], mass)
            for i in range(0, op.head_width, LANES):
                store(out + i, multiply_add(weight, load(part + i), load(out + i)))
        for i in range(0, op.head_width, LANES):
            store(out + i, load(out + i) / mass)
    if op.is_gated:
        gates = op.gates.start + row * op.gates.stride
        for i in range(0, op.heads * op.head_width, LANES):
            store(scratch + i, load(scratch + i) * sigmoid(load(gates + i)))
    round_row(scratch, op.out, row)
