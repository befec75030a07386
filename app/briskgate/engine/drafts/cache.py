"""A sequence's KV in the draft model, which has a pool of its own and lags behind."""

import math

from briskgate.engine.batch import Span
from briskgate.engine.blocks import BlockPool, common_length
from briskgate.engine.sequence import Sequence
from briskgate.engine.states import STATES_HELD, States, latest_snapshot


class DraftCache:
    """Its blocks have the names that the served model's have, and so the same scopes."""

    def __init__(self, pool: BlockPool, sequence: Sequence) -> None:
        self._pool = pool
        self._sequence = sequence
        self._size = pool.block_tokens
        self._blocks: list[int] = []
        self._states: States | None = None  # from its first span on
        # So many of the sequence's tokens have their KV. That never includes its last, which a
        # pass must read for its logits.
        self._settled = 0
        self._ahead: list[int] = []  # the tokens after those that have KV, guesses included

    def unread(self) -> int:
        """About how many tokens it must read to catch up, given what the pool has."""
        unread = len(self._sequence.tokens) - self._settled - len(self._ahead)
        if self._states:
            return unread
        blocks, _ = latest_snapshot(self._pool, self._sequence, len(self._cached()))
        return unread - blocks * self._size

    def next_span(self, guessed: list[int], most: int) -> Span | None:
        """Up to `most` tokens towards the end of `guessed`, with an output if they reach it. It
        must be run before the next call. None if the pool has no room."""
        pool = self._pool
        if not (most and (states := self._states or self._start())):
            return None
        wanted = self._sequence.tokens[self._settled :] + guessed
        known = min(common_length(self._ahead, wanted), len(wanted) - 1)
        start = self._settled + known
        stop = self._settled + min(len(wanted), known + most)
        settled = min(stop, len(self._sequence.tokens) - 1)
        self._ahead = self._ahead[:known]
        states.advance(self._settled)  # only now, since the last pass read the states before that
        states.rewind(start)
        missing = max(0, math.ceil(stop / self._size) - len(self._blocks))
        if missing + (stop - max(start, settled)) * pool.state_blocks > pool.available:
            return None
        self._blocks += [pool.allocate() for _ in range(missing)]
        later = states.plan(start, settled, stop, keep_free=STATES_HELD * pool.state_blocks)
        read = wanted[: stop - self._settled]
        outputs = int(len(read) == len(wanted))
        self._settle(settled, read)
        return Span(read[known:], start, self._blocks, outputs, states.after(start), later)

    def release(self) -> None:
        if self._states:
            self._states.advance(self._settled)
            self._states.release()
        self._states = None
        self._pool.release(self._blocks)
        self._blocks = []
        self._settled = 0
        self._ahead = []

    def _cached(self) -> list[int]:
        return self._sequence.cached_blocks(self._pool, len(self._sequence.tokens) - 1)

    def _start(self) -> States | None:
        """Takes what the pool has of the sequence."""
        pool = self._pool
        cached = self._cached()
        blocks, snapshot = latest_snapshot(pool, self._sequence, len(cached))
        held = [*cached[:blocks], *snapshot]
        if sum(not pool.is_held(block) for block in held) + pool.state_blocks > pool.available:
            return None
        for block in held:
            pool.hold(block)
        self._blocks = cached[:blocks]
        self._settled = blocks * self._size
        self._states = States(pool, self._sequence, self._settled, snapshot)
        return self._states

    def _settle(self, settled: int, read: list[int]) -> None:
        """`read` is what will have KV from the old `_settled` on."""
        for index in range(self._settled // self._size, settled // self._size):
            self._pool.publish(self._blocks[index], self._sequence.contents(index, self._size))
        self._ahead = read[settled - self._settled :]
        self._settled = settled
