"""Counts of what is in use just now, which all of a server's processes add to."""

import functools
import mmap
import zlib
from typing import Literal, get_args

Kind = Literal["streams", "scope's streams", "bytes", "tenant's bytes"]
SLOTS = 2**16  # for each kind. Two keys seldom share one, and then they share a limit
ROW = SLOTS * len(get_args(Kind))
COUNT_BYTES = 8


class Occupancy:
    """A table in shared memory. Each process writes only its own row, so nothing is locked, and
    the row of one that has died is simply cleared."""

    def __init__(self, rows: int = 1, row: int = 0, descriptor: int = -1) -> None:
        """Without the descriptor of a file of `size(rows)` bytes, it is this process's alone."""
        self._counts = memoryview(mmap.mmap(descriptor, self.size(rows))).cast("q")
        self._start = row * ROW

    @staticmethod
    def size(rows: int) -> int:
        return rows * ROW * COUNT_BYTES

    def add(self, kind: Kind, key: str, amount: int) -> None:
        self._counts[self._start + _slot(kind, key)] += amount

    def total(self, kind: Kind, key: str) -> int:
        return sum(self._counts[_slot(kind, key) :: ROW])

    def clear(self, row: int) -> None:
        self._counts[row * ROW : (row + 1) * ROW] = memoryview(bytes(self.size(1))).cast("q")


@functools.lru_cache(4096)
def _slot(kind: Kind, key: str) -> int:
    return get_args(Kind).index(kind) * SLOTS + zlib.crc32(key.encode()) % SLOTS
