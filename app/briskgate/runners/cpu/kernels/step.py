"""What changes from one forward pass to the next."""

from typing import NamedTuple

from briskgate.runners.cpu.kernels.memory import Longs

TILE_FIELDS = 3
FORK_FIELDS = 3


class Step(NamedTuple):
    """A pass has two: one of all its rows, and one of the rows whose logits are wanted."""

    rows: int
    tokens: Longs  # [rows]
    positions: Longs  # [rows]
    horizons: Longs  # [rows] the last position that each attends to. In a decoder, its own
    types: Longs  # [rows] for BERT: which text of a pair each belongs to
    adapters: Longs  # [rows] the address of each one's table of Loras, or 0
    source_rows: Longs  # [rows] where each is among all the rows
    table_starts: Longs  # [rows] where the block table of the row's sequence starts in `tables`
    tables: Longs  # the block tables, end to end
    state_sources: Longs  # [rows] where the blocks of the recurrent state that it reads are listed
    state_targets: Longs  # [rows] likewise, of the one that it writes
    tile_starts: Longs  # [tilings + 1] in `tiles`. Each size of GQA group has its own tiling
    tiles: Longs  # [tiles, TILE_FIELDS] of attention: the first query, how many, the segment
    forks: int
    fork_list: Longs  # [forks, FORK_FIELDS], each as a Fork of engine/batch.py
