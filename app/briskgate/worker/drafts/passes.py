"""The two things that can run a draft's pass: a model of its own, or the served one's MTP head."""

from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from briskgate.engine.batch import Batch, Span
from briskgate.engine.blocks import BlockPool
from briskgate.engine.drafts.cache import DraftCache
from briskgate.engine.scheduler import Scheduler
from briskgate.engine.sequence import Sequence
from briskgate.protocol import ModelFacts
from briskgate.runners.runner import MtpRunner, Runner

Chains = dict[Sequence, list[int]]  # what has been drafted after each


class Pass(NamedTuple):
    rows: int
    logits: dict[Sequence, np.ndarray]  # after the chain, of those that got that far


class DraftRunner(Protocol):
    facts: ModelFacts

    def unread(self, sequence: Sequence) -> int:
        """About how many tokens it must read before it can draft."""

    def run(self, chains: Chains, most_rows: int, vocab_size: int) -> Pass:
        """Only the first `vocab_size` tokens need logits."""

    def release(self, sequence: Sequence) -> None: ...


class SeparateModel:
    """It has a KV cache of its own, and reads each prompt for itself."""

    def __init__(self, runner: Runner) -> None:
        self.facts = facts = runner.facts
        self.pool = BlockPool(facts.kv_blocks, facts.block_tokens, state_blocks=facts.state_blocks)
        self._runner = runner
        self._caches: dict[Sequence, DraftCache] = {}

    def unread(self, sequence: Sequence) -> int:
        return self._cache(sequence).unread()

    def run(self, chains: Chains, most_rows: int, vocab_size: int) -> Pass:
        batch = Batch(vocab_size=vocab_size)
        due = []
        rows = 0
        for sequence in sorted(chains, key=self.unread):
            if span := self._cache(sequence).next_span(chains[sequence], most_rows - rows):
                # A prompt of ids may hold padding that this model lacks.
                tokens = [token if token < self.facts.vocab_size else 0 for token in span.tokens]
                batch.spans.append(replace(span, tokens=tokens))
                rows += len(tokens)
                due += [sequence] * span.outputs
        logits = self._runner.forward(batch) if rows else np.empty(0)
        return Pass(rows, dict(zip(due, logits, strict=True)))

    def release(self, sequence: Sequence) -> None:
        if cache := self._caches.pop(sequence, None):
            cache.release()

    def _cache(self, sequence: Sequence) -> DraftCache:
        if sequence not in self._caches:
            self._caches[sequence] = DraftCache(self.pool, sequence)
        return self._caches[sequence]


class Progress(NamedTuple):
    """Of an MTP head along a chain."""

    start: int  # the position of the sequence's last token
    tokens: list[int]  # those that it has read, from there on
    hidden: np.ndarray  # what the next row reads


class MtpHead:
    """It writes to the served model's blocks, at positions that the next step writes again."""

    def __init__(self, runner: MtpRunner, scheduler: Scheduler) -> None:
        self.facts = runner.facts
        self._runner = runner
        self._scheduler = scheduler
        self._progress: dict[Sequence, Progress] = {}

    def unread(self, sequence: Sequence) -> int:
        return 1

    def run(self, chains: Chains, most_rows: int, vocab_size: int) -> Pass:
        """Each row reads the hidden state of the one before. So tokens that other sources have
        drafted take a pass each, and the passes are lined up to end together."""
        unread = {
            sequence: self._resume(sequence, chain)
            for sequence, chain in chains.items()
            if self._scheduler.make_room(sequence, len(sequence.tokens) + len(chain))
        }
        logits = np.empty(0)
        for left in range(max(map(len, unread.values()), default=0), 0, -1):
            tokens = {each: rest[-left] for each, rest in unread.items() if len(rest) >= left}
            logits = self._read(tokens, vocab_size if left == 1 else 1)
        return Pass(sum(map(len, unread.values())), dict(zip(unread, logits, strict=True)))

    def release(self, sequence: Sequence) -> None:
        self._progress.pop(sequence, None)

    def _resume(self, sequence: Sequence, chain: list[int]) -> list[int]:
        """Returns the tokens that it has yet to read, of which there is at least one."""
        start = len(sequence.tokens) - 1
        wanted = [sequence.tokens[-1], *chain]
        known = self._progress.get(sequence)
        if not (
            known and known.start == start and known.tokens == wanted[:-1][: len(known.tokens)]
        ):
            hidden = self._runner.last_hidden(self._scheduler.state_of(sequence))
            known = self._progress[sequence] = Progress(start, [], hidden)
        return wanted[len(known.tokens) :]

    def _read(self, tokens: dict[Sequence, int], vocab_size: int) -> np.ndarray:
        batch = Batch(vocab_size=vocab_size)
        hidden = []
        for sequence, token in tokens.items():
            progress = self._progress[sequence]
            position = progress.start + len(progress.tokens)
            batch.spans.append(Span([token], position, sequence.blocks, 1))
            hidden.append(progress.hidden)
        logits, following = self._runner.draft(batch, np.stack(hidden))
        for (sequence, token), row in zip(tokens.items(), following, strict=True):
            start, read, _ = self._progress[sequence]
            self._progress[sequence] = Progress(start, [*read, token], row)
        return logits
