"""What changes from one forward pass to the next."""

from typing import NamedTuple

from briskgate.runners.cpu.kernels.memory import Longs

TILE_FIELDS = 3
FORK_FIELDS = 3


class Step(NamedTuple):
    rows: int
    tokens: Longs  # [rows]
    positions: Longs  # [rows]
    horizons: Longs  # [rows] the last position that each attends to. In a decoder, its own
    types: Longs  # [rows] for BERT: which text of a pair each belongs to
    table_starts: Longs  # [rows] where the block table of the row's sequence starts in `tables`
    tables: Longs  # the block tables, end to end
    outputs: int
    output_rows: Longs  # [outputs] the rows whose logits are wanted
    tiles: int
    tile_list: Longs  # [tiles, TILE_FIELDS] of attention: the first query, how many, the segment
    forks: int
    fork_list: Longs  # [forks, FORK_FIELDS], each as a Fork of engine/batch.py
