"""Decides what each step computes: schedule, run, commit."""

import math
from collections import deque

from briskgate.engine.batch import Batch, Span
from briskgate.engine.blocks import BlockPool
from briskgate.engine.sequence import Sequence


class Scheduler:
    """Spends one token budget per step, on running sequences first and then on new prompts.

    A prompt is admitted only when budget is left over, so only the newest running sequence can
    be part-way through its prompt, and with `max_batch <= step_tokens` no stream skips a step.
    """

    def __init__(self, pool: BlockPool, step_tokens: int, max_batch: int) -> None:
        self.pool = pool
        self.running: list[Sequence] = []  # oldest first
        self.waiting: deque[Sequence] = deque()
        self.preemptions = 0
        self._size = pool.block_tokens
        self._step_tokens, self._max_batch = step_tokens, min(max_batch, step_tokens)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.blocks:
            self._stop_running(sequence)
        else:
            self.waiting.remove(sequence)

    def schedule(self) -> Batch:
        """Span i of the batch belongs to running[i]."""
        batch, budget = Batch(), self._step_tokens
        self._grow_running()
        while budget and (len(batch.spans) < len(self.running) or self._admit(batch)):
            sequence = self.running[len(batch.spans)]
            tokens = sequence.tokens[sequence.computed : sequence.computed + budget]
            is_last = sequence.computed + len(tokens) == len(sequence.tokens)
            batch.spans.append(Span(tokens, sequence.computed, sequence.blocks, is_last))
            budget -= len(tokens)
        return batch

    def commit(self, batch: Batch) -> list[Sequence]:
        """Record a computed batch, and return the sequences that are due a token, in order."""
        due = []
        for sequence, span in zip(self.running, batch.spans, strict=False):
            sequence.computed += len(span.tokens)
            for index in range(span.start // self._size, sequence.computed // self._size):
                self._publish(sequence, index)
            if span.wants_logits:
                due.append(sequence)
        return due

    def _grow_running(self) -> None:
        """Give a block to each sequence that has filled its last, at the newest ones' expense."""
        for sequence in list(self.running):
            while sequence.blocks and len(sequence.blocks) * self._size < len(sequence.tokens):
                if self.pool.available:
                    sequence.blocks.append(self.pool.allocate())
                else:
                    newest = self.running[-1]
                    self._stop_running(newest)
                    self.waiting.appendleft(newest)
                    self.preemptions += 1

    def _admit(self, batch: Batch) -> bool:
        if not self.waiting or len(self.running) == self._max_batch:
            return False
        sequence, pool = self.waiting[0], self.pool
        reusable = len(sequence.tokens) - 1  # the last token is always computed, for its logits
        shared: list[int] = []
        while len(shared) < reusable // self._size:
            name = sequence.prefix_name(len(shared) + 1, self._size)
            if (block := pool.find(name)) is None:
                if self._is_being_computed(name, len(shared) + 1):
                    return False  # one step from now it can be shared
                break
            shared.append(block)

        fresh = math.ceil(len(sequence.tokens) / self._size) - len(shared)
        revived = sum(not pool.is_held(block) for block in shared)
        if fresh + revived + len(self.running) > pool.available:  # a spare block for each stream
            return False

        sequence.computed = len(shared) * self._size
        rest = sequence.tokens[sequence.computed : min(sequence.computed + self._size, reusable)]
        partial = pool.find_partial(sequence.prefix_name(len(shared), self._size), rest)
        for block in shared:
            pool.hold(block)
        sequence.blocks = shared + [pool.allocate() for _ in range(fresh)]
        if partial:  # even if its block was just evicted: copies come before any other write
            batch.copies.append((partial[0], sequence.blocks[len(shared)]))
            sequence.computed += partial[1]
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self.running.append(self.waiting.popleft())
        return True

    def _is_being_computed(self, name: bytes, blocks: int) -> bool:
        return any(
            other.computed < blocks * self._size <= len(other.tokens)
            and other.prefix_name(blocks, self._size) == name
            for other in self.running
        )

    def _stop_running(self, sequence: Sequence) -> None:
        if sequence.computed % self._size:
            self._publish(sequence, sequence.computed // self._size)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0
        self.running.remove(sequence)

    def _publish(self, sequence: Sequence, index: int) -> None:
        start = index * self._size
        tokens = sequence.tokens[start : min(start + self._size, sequence.computed)]
        self.pool.publish(sequence.blocks[index], sequence.prefix_name(index, self._size), tokens)
