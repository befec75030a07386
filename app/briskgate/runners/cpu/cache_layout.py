"""Where each layer's part of a cache block lies. A block holds 16 positions of every layer."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from briskgate.runners.cpu.kernels.kv_cache import Pages
from briskgate.runners.cpu.kernels.memory import aligned_zeros


class CacheSpec(NamedTuple):
    """What a mixer keeps in each block."""

    pages: int
    page_length: int  # in int16s


NO_CACHE = CacheSpec(0, 0)


def block_bytes(specs: Sequence[CacheSpec]) -> int:
    return sum(spec.pages * spec.page_length for spec in specs) * np.dtype(np.int16).itemsize


class Cache:
    def __init__(self, specs: Sequence[CacheSpec], blocks: int) -> None:
        self._specs = specs
        self._starts = [0, *accumulate(spec.pages * spec.page_length for spec in specs)]
        self.blocks = aligned_zeros((blocks, self._starts[-1]), np.int16)

    def pages(self, layer: int) -> Pages:
        first = self.blocks[0, self._starts[layer] :]
        return Pages(first, self._specs[layer].page_length, self.blocks.shape[1])
