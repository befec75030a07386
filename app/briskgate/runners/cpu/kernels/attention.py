"""Causal attention over the paged cache.

A job takes a bundle: up to six queries of one sequence that share a KV head, and so share each
load. Positions that a query may not see get a weight of exactly zero, which is why its result
does not depend on the rest of its bundle.
"""

import math
from typing import NamedTuple

from numba import float32

from briskgate.runners.cpu.kernels.elementary import exp
from briskgate.runners.cpu.kernels.jit import inlined, kernel
from briskgate.runners.cpu.kernels.kv_cache import BLOCK_TOKENS, page_scales, page_values
from briskgate.runners.cpu.kernels.memory import Floats, Shorts, prefetch
from briskgate.runners.cpu.kernels.step import Step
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

BUNDLE = 6  # two AVX2 registers each, which leaves four for the operands
TILE = BUNDLE * LANES
RECORD = TILE + LANES  # what scratch holds for a block: a tile of scores, then its value scales


class Attend(NamedTuple):
    queries: Floats  # [kv_heads, rows * share, head_width]
    kv_heads: int
    share: int
    head_width: int
    pages: Shorts  # this layer's, in block 0
    page_stride: int
    block_stride: int
    score_scale: float
    window: int  # positions that a query sees, its own included
    out: Floats  # [rows, out_width], head after head
    out_width: int


def scratch_length(head_width: int, context: int) -> int:
    """Floats for the masses, the mixed values and each block's record."""
    return LANES + BUNDLE * head_width + math.ceil(context / BLOCK_TOKENS) * RECORD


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
def softmax(scores: Floats, value_scales: Floats, blocks: int, start: int, stop: int) -> float:
    """Turn one query's scores at [start, stop) into weights for int16 values; return their mass."""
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
        weights *= load(value_scales + at)
        store(scores + at, keep_lanes(weights, start - first, stop - first, 0.0))
    mass: float = lane_sum(masses)
    return mass


@kernel
def attend(op: Attend, step: Step, job: int, scratch: Floats) -> None:
    head, bundle = job // step.bundles, job % step.bundles
    first = step.bundle_starts[bundle]
    count, width = step.bundle_starts[bundle + 1] - first, op.head_width
    queries = op.queries + (head * step.rows * op.share + first) * width

    skipped = max(0, step.positions[first // op.share] + 1 - op.window) // BLOCK_TOKENS
    blocks = step.positions[(first + count - 1) // op.share] // BLOCK_TOKENS + 1 - skipped
    table = step.tables + step.table_starts[first // op.share] + skipped
    pages = op.pages + head * op.page_stride
    masses, mixed = scratch, scratch + LANES  # [BUNDLE], [width / 16, BUNDLE, 16]
    scores = mixed + BUNDLE * width  # [blocks, RECORD]

    for block in range(blocks):
        page = pages + table[block] * op.block_stride
        ahead = pages + table[min(block + 1, blocks - 1)] * op.block_stride
        prefetch(page_scales(ahead, width))
        prefetch(page_scales(ahead, width) + BLOCK_TOKENS)
        tile, scales = scores + block * RECORD, page_scales(page, width)
        store_rows(tile, LANES, zeros(BUNDLE, float32))
        add_product(count, tile, queries, width, page, BLOCK_TOKENS, width, ahead)
        store_rows(tile, LANES, load_rows(tile, LANES, BUNDLE) * (load(scales) * op.score_scale))
        store(tile + TILE, load(scales + BLOCK_TOKENS))

    for query in range(count):
        stop = step.positions[(first + query) // op.share] + 1 - skipped * BLOCK_TOKENS
        start = max(0, stop - op.window)
        masses[query] = softmax(scores + query * LANES, scores + TILE, blocks, start, stop)

    for i in range(0, width, LANES):
        store_rows(mixed + i * BUNDLE, LANES, zeros(BUNDLE, float32))
    for block in range(blocks):
        values = page_values(pages + table[block] * op.block_stride, width)
        ahead = page_values(pages + table[min(block + 1, blocks - 1)] * op.block_stride, width)
        tile = scores + block * RECORD
        for i in range(0, width, LANES):
            y, part = mixed + i * BUNDLE, ahead + i * BLOCK_TOKENS
            add_product(count, y, tile, LANES, values + i, width, BLOCK_TOKENS, part)

    for query in range(count):
        row, member = (first + query) // op.share, (first + query) % op.share
        out = op.out + row * op.out_width + (head * op.share + member) * width
        for i in range(0, width, LANES):
            store(out + i, load(mixed + i * BUNDLE + query * LANES) / masses[query])
