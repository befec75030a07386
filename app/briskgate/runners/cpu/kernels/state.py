"""Where a layer's recurrent state lies.

A state is cut into tiles that do not depend on one another, and is kept in blocks of the KV cache.
A job takes some tiles through all of a step's rows in order, so a row may read what an earlier one
wrote. Each row reads one state and writes one, which is mostly the same.
"""

from typing import NamedTuple

from numba import float32

from briskgate.runners.cpu.kernels.jit import inlined
from briskgate.runners.cpu.kernels.memory import Floats, Longs
from briskgate.runners.cpu.kernels.step import Step
from briskgate.runners.cpu.kernels.vector import LANES, store, zeros


class StateTiles(NamedTuple):
    cache: Floats
    block_stride: int
    total: int
    length: int  # of each, in floats
    blocks: Longs  # [total] which of a state's blocks holds each
    offsets: Longs  # [total] in that block


@inlined
def tile_at(tiles: StateTiles, step: Step, table_start: int, tile: int) -> Floats:
    block = step.tables[table_start + tiles.blocks[tile]]
    return tiles.cache + block * tiles.block_stride + tiles.offsets[tile]


@inlined
def open_tile(tiles: StateTiles, step: Step, row: int, tile: int) -> tuple[Floats, Floats]:
    """What the row reads, and where it writes. A sequence starts from zeros."""
    target = tile_at(tiles, step, step.state_targets[row], tile)
    if step.positions[row]:
        return tile_at(tiles, step, step.state_sources[row], tile), target
    for i in range(0, tiles.length, LANES):
        store(target + i, zeros(1, float32))
    return target, target
