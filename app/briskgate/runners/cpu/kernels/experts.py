"""A mixture of experts: choose each row's experts, sort the rows by expert, and add up the results.

A row has a slot for each of its experts. An expert's slots are consecutive and start a tile, so
its weights are read once, by an ordinary matmul. Where a slot lies depends on the batch, but what
is computed in it does not.
"""

import math
from typing import NamedTuple

from numba import float32, int64

from briskgate.runners.cpu.kernels.activate import Activate, activate
from briskgate.runners.cpu.kernels.activations import (
    GROUP,
    TILE_ROWS,
    Activations,
    first_record,
    record_bytes,
)
from briskgate.runners.cpu.kernels.elementary import exp, sigmoid
from briskgate.runners.cpu.kernels.jit import inlined, kernel
from briskgate.runners.cpu.kernels.matmul import BATCH_FIELDS
from briskgate.runners.cpu.kernels.memory import Floats, Longs, Rows, pointer
from briskgate.runners.cpu.kernels.vector import LANES, load, multiply_add, store, zeros


class Routing(NamedTuple):
    top_k: int
    chosen: Longs  # [rows, top_k] experts, the best first
    weights: Floats  # [rows, top_k]
    slots: Longs  # [rows, top_k]


class Route(NamedTuple):
    """One job for all the rows, since it sorts them."""

    logits: Rows
    experts: int
    is_sigmoid: bool  # else the scores are a softmax
    choice_bias: Floats  # [experts] counts in choosing, and not in the weights. Only with a sigmoid
    renormalizes: bool  # the weights of the chosen, to a sum of 1
    scales: Floats  # [experts] of the weights, after that
    routing: Routing
    batches: Longs  # as a Matmul reads them


class Scatter(NamedTuple):
    """Copies each row to its slots."""

    x: Activations
    routing: Routing
    out: Activations


class ActivateSlots(NamedTuple):
    activate: Activate  # whose factors are [experts, width]
    routing: Routing


class Combine(NamedTuple):
    """out = the weighted sum of each row's slots."""

    y: Floats  # [slots, width]
    width: int
    routing: Routing
    out: Floats  # [rows, width]


def slot_count(rows: int, experts: int, top_k: int) -> int:
    return rows * top_k + experts * (TILE_ROWS - 1)


def scratch_length(experts: int) -> int:
    return 2 * (experts + LANES)


@inlined
def score(op: Route, logits: Floats, scores: Floats, ranks: Floats) -> float:
    """Returns what the scores must be divided by."""
    if op.is_sigmoid:
        for i in range(0, op.experts, LANES):
            store(scores + i, sigmoid(load(logits + i)))
        for i in range(op.experts):
            ranks[i] = scores[i] + op.choice_bias[i]
        return float32(1)  # type: ignore[no-any-return]
    peak = logits[0]
    for i in range(op.experts):
        ranks[i] = logits[i]
        peak = max(peak, logits[i])
    for i in range(0, op.experts, LANES):
        store(scores + i, exp(load(logits + i) - peak))
    total: float = float32(0)
    for i in range(op.experts):
        total += scores[i]
    return total


@inlined
def choose(op: Route, row: int, scratch: Floats) -> None:
    """A tie goes to the lower expert. NaN still chooses some, whose weights are then NaN."""
    top_k = op.routing.top_k
    chosen = op.routing.chosen + row * top_k
    scores = scratch
    ranks = scratch + op.experts + LANES
    total = score(op, op.logits.start + row * op.logits.stride, scores, ranks)
    chosen_total = float32(1e-20)
    for k in range(top_k):
        best = 0
        for expert in range(1, op.experts):
            if ranks[expert] > ranks[best]:
                best = expert
        ranks[best] = -math.inf
        chosen[k] = best
        chosen_total += scores[best]
    divisor = chosen_total if op.renormalizes else total
    for k in range(top_k):
        op.routing.weights[row * top_k + k] = scores[chosen[k]] / divisor * op.scales[chosen[k]]


@kernel
def route(op: Route, rows: int, scratch: Floats) -> None:
    for row in range(rows):
        choose(op, row, scratch)

    top_k, chosen, _, slots = op.routing
    counts = pointer(scratch, int64)
    for expert in range(op.experts):
        counts[expert] = 0
    for i in range(rows * top_k):
        counts[chosen[i]] += 1

    next_slots = counts
    batches = 0
    start = 0
    for expert in range(op.experts):
        count = counts[expert]
        if count:
            batch = op.batches + 1 + batches * BATCH_FIELDS
            batch[0], batch[1], batch[2] = expert, start, count
            batches += 1
            next_slots[expert] = start
            start += -(-count // TILE_ROWS) * TILE_ROWS
    op.batches[0] = batches
    for i in range(rows * top_k):
        slots[i] = next_slots[chosen[i]]
        next_slots[chosen[i]] += 1


@kernel
def scatter(op: Scatter, row: int) -> None:
    words = record_bytes(op.x.bits) // 4
    source = pointer(first_record(op.x, row), float32)
    for k in range(op.routing.top_k):
        slot = op.routing.slots[row * op.routing.top_k + k]
        target = pointer(first_record(op.out, slot), float32)
        for group in range(op.x.width // GROUP):
            start = group * TILE_ROWS * words
            for i in range(0, words, LANES):
                at = start + min(i, words - LANES)  # the last copy overlaps the one before
                store(target + at, load(source + at))


@kernel
def activate_slots(op: ActivateSlots, row: int, scratch: Floats) -> None:
    function, x, gated, up, (records, bits, width, factors) = op.activate
    for i in range(row * op.routing.top_k, (row + 1) * op.routing.top_k):
        out = Activations(records, bits, width, factors + op.routing.chosen[i] * width)
        activate(Activate(function, x, gated, up, out), op.routing.slots[i], scratch)


@kernel
def combine(op: Combine, row: int) -> None:
    top_k, _, weights, slots = op.routing
    for i in range(0, op.width, LANES):
        total = zeros(1, float32)
        for k in range(row * top_k, (row + 1) * top_k):
            total = multiply_add(load(op.y + slots[k] * op.width + i), weights[k], total)
        store(op.out + row * op.width + i, total)
