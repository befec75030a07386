"""Linear attention. Each head has a matrix S of keys by values, and each token does

    S = decay * S + outer(key, strength * value)
    y = query @ S + skip * value

which is Mamba-2. The delta rule first takes from the value what the decayed S gives for the key.

Tokens go one at a time, since the usual scan by chunks would round differently for each chunking.
"""

from typing import NamedTuple

from numba import float32

from briskgate.runners.cpu.kernels.activate import SILU, apply
from briskgate.runners.cpu.kernels.activations import Activations, round_row
from briskgate.runners.cpu.kernels.elementary import exp, rms_normalize, sigmoid, softplus
from briskgate.runners.cpu.kernels.jit import inlined, kernel
from briskgate.runners.cpu.kernels.memory import Floats, Rows, prefetch
from briskgate.runners.cpu.kernels.state import StateTiles, open_tile, tile_at
from briskgate.runners.cpu.kernels.step import Step
from briskgate.runners.cpu.kernels.vector import (
    LANES,
    Tile,
    load,
    load_rows,
    multiply_add,
    spread,
    store,
    store_rows,
    zeros,
)

UNIT_LENGTH_EPS = 1e-6
CHAINS = 2  # of sums over a tile's keys, so that each addition need not wait for the last


class Inputs(NamedTuple):
    qkv: Rows  # [rows] the key heads' queries, their keys, and then each head's values
    gates: Rows  # [rows, 2, gate_width] each head's decay, and its strength
    gate_width: int
    heads: int
    key_heads: int
    key_width: int
    value_width: int
    is_delta_rule: bool


class Discretize(NamedTuple):
    """Turns the gates' logits into the gates, in place. The delta rule's queries and keys are
    brought to their lengths."""

    inputs: Inputs
    time_step_bias: Floats  # [gate_width]
    decay_rates: Floats  # [gate_width]
    lengths: Floats  # [2, key_width] of a query and of a key, in every lane


class Recur(NamedTuple):
    inputs: Inputs
    skip: Floats  # [heads]
    y: Rows  # [rows, heads, value_width]
    tiles: StateTiles  # each [key_width, LANES] of a head's S
    key_heads_cycle: bool = False


class GatedNorm(NamedTuple):
    """An RMSNorm over each group of y, and a product with silu(gate) before it or after."""

    y: Rows  # zero past the last group
    gate: Rows
    gates_first: bool
    groups: int
    group_width: int
    group_size: int  # before padding
    gain: Floats  # [groups, group_width]
    eps: float
    out: Activations


@kernel
def discretize(op: Discretize, row: int) -> None:
    inputs = op.inputs
    decays = inputs.gates.start + row * inputs.gates.stride
    strengths = decays + inputs.gate_width
    for i in range(0, inputs.gate_width, LANES):
        time_step = softplus(load(decays + i) + load(op.time_step_bias + i))
        store(decays + i, exp(time_step * load(op.decay_rates + i) * -1.0))
        store(strengths + i, sigmoid(load(strengths + i)) if inputs.is_delta_rule else time_step)
    if inputs.is_delta_rule:
        width = inputs.key_width
        for head in range(2 * inputs.key_heads):
            x = inputs.qkv.start + row * inputs.qkv.stride + head * width
            length = op.lengths + head // inputs.key_heads * width
            rms_normalize(x, width, 1, length, float32(UNIT_LENGTH_EPS), x)


@inlined
def join_chains(sums: Tile, scratch: Floats) -> Tile:
    store_rows(scratch, LANES, sums)
    return load(scratch) + load(scratch + LANES)


@inlined
def recall(state: Floats, key: Floats, width: int, scratch: Floats) -> Tile:
    sums = zeros(CHAINS, float32)
    for i in range(0, width, CHAINS):
        rows = load_rows(state + i * LANES, LANES, CHAINS)
        sums = multiply_add(rows, spread(key + i, 1, CHAINS), sums)
    return join_chains(sums, scratch)


@kernel
def recur(op: Recur, step: Step, job: int, jobs: int, scratch: Floats) -> None:
    """A tile goes through all the rows before the next, so it stays in the nearest cache."""
    qkv, gates, gate_width, heads, key_heads, width, value_width, is_delta_rule = op.inputs
    count = op.tiles.total
    for tile in range(count * job // jobs, count * (job + 1) // jobs):
        head = tile * LANES // value_width
        key_head = head % key_heads if op.key_heads_cycle else head // (heads // key_heads)
        for row in range(step.rows):
            start = qkv.start + row * qkv.stride
            query = start + key_head * width
            key = query + key_heads * width
            value = load(start + 2 * key_heads * width + tile * LANES)
            decay = gates.start[row * gates.stride + head]
            strength = gates.start[row * gates.stride + gate_width + head]
            source, target = open_tile(op.tiles, step, row, tile)
            next_row = (row + 1) % step.rows
            next_tile = tile if next_row else min(tile + 1, count - 1)
            ahead = tile_at(op.tiles, step, step.state_sources[next_row], next_tile)

            change = value - recall(source, key, width, scratch) * decay if is_delta_rule else value
            change *= strength
            sums = zeros(CHAINS, float32)
            for i in range(0, width, CHAINS):
                for line in range(CHAINS):
                    prefetch(ahead + (i + line) * LANES)
                decayed = load_rows(source + i * LANES, LANES, CHAINS) * decay
                state = multiply_add(spread(key + i, 1, CHAINS), change, decayed)
                store_rows(target + i * LANES, LANES, state)
                sums = multiply_add(state, spread(query + i, 1, CHAINS), sums)
            y = multiply_add(value, op.skip[head], join_chains(sums, scratch))
            store(op.y.start + row * op.y.stride + tile * LANES, y)


@kernel
def gated_norm(op: GatedNorm, row: int, scratch: Floats) -> None:
    y = op.y.start + row * op.y.stride
    gate = op.gate.start + row * op.gate.stride
    for i in range(0, op.out.width, LANES):
        value = load(y + i)
        store(scratch + i, value * apply(SILU, load(gate + i)) if op.gates_first else value)
    for i in range(0, op.groups * op.group_width, op.group_width):
        rms_normalize(scratch + i, op.group_width, op.group_size, op.gain + i, op.eps, scratch + i)
    if not op.gates_first:
        for i in range(0, op.out.width, LANES):
            store(scratch + i, load(scratch + i) * apply(SILU, load(gate + i)))
    round_row(scratch, op.out, row)
