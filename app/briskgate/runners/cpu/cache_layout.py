"""Where each layer's part of the cache lies. A block holds 16 positions of every layer's KV, or
else a part of one recurrent state. So KV and states share one budget, and one order of eviction."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from briskgate.runners.cpu.kernels.kv_cache import Pages
from briskgate.runners.cpu.kernels.memory import aligned_zeros
from briskgate.runners.cpu.kernels.state import StateTiles


class StateSpec(NamedTuple):
    tiles: int
    tile_length: int  # in floats


class CacheSpec(NamedTuple):
    """What a mixer keeps: pages in each block of KV, and arrays in each state."""

    pages: int = 0
    page_length: int = 0  # in int16s
    state: tuple[StateSpec, ...] = ()


NO_CACHE = CacheSpec()


class CacheLayout:
    def __init__(self, specs: Sequence[CacheSpec]) -> None:
        self.specs = specs
        self.page_starts = [0, *accumulate(spec.pages * spec.page_length for spec in specs)]
        tile_lengths = [array.tile_length for spec in specs for array in spec.state]
        self.block_floats = max([self.page_starts[-1] // 2, *tile_lengths])
        self.block_bytes = self.block_floats * np.dtype(np.float32).itemsize
        self._end = 0  # of the tiles so far, in floats from the start of a state's first block
        self.tile_starts = [[self._place(array) for array in spec.state] for spec in specs]
        self.state_blocks = -(-self._end // self.block_floats)
        self.state_bytes = self.state_blocks * self.block_bytes

    def gaps(self) -> list[tuple[int, int]]:
        """Each block of a state that its tiles do not fill, and where in it they end."""
        ends = np.zeros(self.state_blocks, np.int64)
        for spec, arrays in zip(self.specs, self.tile_starts, strict=True):
            for array, starts in zip(spec.state, arrays, strict=True):
                blocks, offsets = np.divmod(starts, self.block_floats)
                np.maximum.at(ends, blocks, offsets + array.tile_length)
        return [(block, int(end)) for block, end in enumerate(ends) if end < self.block_floats]

    def _place(self, array: StateSpec) -> np.ndarray:
        """No tile crosses the end of a block."""
        starts = []
        for _ in range(array.tiles):
            if (room := -self._end % self.block_floats) < array.tile_length:
                self._end += room
            starts.append(self._end)
            self._end += array.tile_length
        return np.array(starts, np.int64)


class Cache:
    def __init__(self, layout: CacheLayout, blocks: int) -> None:
        self.layout = layout
        self.blocks = aligned_zeros((blocks, 2 * layout.block_floats), np.int16)
        self._gaps = layout.gaps()

    def clear_gaps(self, state: list[int]) -> None:
        """A snapshot's blocks are stored whole, and must keep nothing of their last user."""
        for part, end in self._gaps:
            self.blocks[state[part], 2 * end :] = 0

    def pages(self, layer: int) -> Pages:
        first = self.blocks[0, self.layout.page_starts[layer] :]
        return Pages(first, self.layout.specs[layer].page_length, self.blocks.shape[1])

    def read_state(self, layer: int, state: list[int]) -> np.ndarray:
        """The tiles of a layer that keeps one array, end to end."""
        (tiles,) = self.state(layer)
        blocks = np.take(state, tiles.blocks)[:, None]
        places = tiles.offsets[:, None] + np.arange(tiles.length)
        return np.asarray(self.blocks.view(np.float32)[blocks, places].ravel())

    def state(self, layer: int) -> list[StateTiles]:
        layout = self.layout
        stride = layout.block_floats
        arrays = zip(layout.specs[layer].state, layout.tile_starts[layer], strict=True)
        return [
            StateTiles(self.blocks, stride, *spec, *np.divmod(starts, stride))
            for spec, starts in arrays
        ]
