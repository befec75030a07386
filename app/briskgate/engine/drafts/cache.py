"""A sequence's KV in the draft model, which has a pool of its own and lags behind."""

import math

from briskgate.engine.batch import Span
from briskgate.engine.blocks import BlockPool, common_length
from briskgate.engine.sequence import Sequence


class DraftCache:
    """Its blocks have the names that the served model's have, and so the same scopes."""

    def __init__(self, pool: BlockPool, sequence: Sequence) -> None:
        self._pool = pool
        self._sequence = sequence
        self._size = pool.block_tokens
        self._blocks: list[int] = []
        # So many of the sequence's tokens have their KV. That never includes its last, which a
        # pass must read for its logits.
        self._settled = 0
        self._ahead: list[int] = []  # the tokens after those that have KV, guesses included

    def unread(self) -> int:
        """About how many tokens it must read to catch up, after taking what the pool has."""
        last_block = (len(self._sequence.tokens) - 1) // self._size
        while self._settled == len(self._blocks) * self._size and len(self._blocks) < last_block:
            name = self._sequence.prefix_name(len(self._blocks) + 1, self._size)
            if (block := self._pool.find(name)) is None:
                break
            self._pool.hold(block)
            self._blocks.append(block)
            self._settled += self._size
        return len(self._sequence.tokens) - self._settled - len(self._ahead)

    def next_span(self, guessed: list[int], most: int) -> Span | None:
        """Up to `most` tokens towards the end of `guessed`, with an output if they reach it. It
        must be run before the next call. None if the pool has no room."""
        wanted = self._sequence.tokens[self._settled :] + guessed
        known = min(common_length(self._ahead, wanted), len(wanted) - 1)
        stop = min(len(wanted), known + most)
        missing = math.ceil((self._settled + stop) / self._size) - len(self._blocks)
        if not most or missing > self._pool.available:
            return None
        self._blocks += [self._pool.allocate() for _ in range(missing)]
        span = Span(
            wanted[known:stop], self._settled + known, self._blocks, int(stop == len(wanted))
        )
        self._settle(min(self._settled + stop, len(self._sequence.tokens) - 1), wanted[:stop])
        return span

    def release(self) -> None:
        self._pool.release(self._blocks)
        self._blocks = []
        self._settled = 0
        self._ahead = []

    def _settle(self, settled: int, read: list[int]) -> None:
        """`read` is what will have KV from the old `_settled` on."""
        for index in range(self._settled // self._size, settled // self._size):
            tokens = self._sequence.tokens[index * self._size : (index + 1) * self._size]
            parent = self._sequence.parent_name(index, self._size)
            self._pool.publish(self._blocks[index], parent, tokens)
        self._ahead = read[settled - self._settled :]
        self._settled = settled
