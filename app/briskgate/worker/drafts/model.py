"""A small model that guesses the served model's tokens."""

import time
from collections import defaultdict
from dataclasses import replace

import numpy as np

from briskgate.engine.batch import Batch
from briskgate.engine.blocks import BlockPool
from briskgate.engine.drafts.cache import DraftCache
from briskgate.engine.drafts.cost import PassCost
from briskgate.engine.drafts.proposer import Guess
from briskgate.engine.sequence import Sequence
from briskgate.protocol import DraftSource
from briskgate.runners.constraint import GrammarError
from briskgate.runners.runner import Runner
from briskgate.runners.sampling import Sampler
from briskgate.worker.drafts.confidence import Record

CATCH_UP_STEPS = 2  # reading prompts may take as long as so many of the served model's steps
FEWEST_ROWS = 32  # that a pass may read, however short those are
LIKELY_LENGTH = 64  # of a reply that has only begun
SAVING_PER_HIT = 0.6  # the share of a step that a right guess saves, after what guessing costs


class ModelProposer:
    """It proposes what the draft model's latest pass for it found."""

    source: DraftSource = "model"

    def __init__(
        self, sequence: Sequence, sampler: Sampler, cache: DraftCache, record: Record
    ) -> None:
        self.sequence = sequence
        self.sampler = sampler
        self.cache = cache
        self._record = record
        self._guesses: dict[tuple[int, ...], list[Guess]] = {}  # by what was guessed before

    @property
    def hit_rate(self) -> float:
        return self._record.overall.chance

    def propose(self, guessed: list[int]) -> list[Guess]:
        return self._guesses.get(tuple(guessed), [])

    def observe(self, token: int) -> None:
        self._record.note(self._guesses.get(()), token)
        self._guesses = {k[1:]: found for k, found in self._guesses.items() if k[:1] == (token,)}

    def take_logits(self, guessed: list[int], logits: np.ndarray) -> None:
        """It chooses as the request's own sampler would, down to the random number."""
        try:
            self._guesses[tuple(guessed)] = self._record.guesses(
                self.sampler.after(guessed), logits
            )
        except GrammarError:  # another source guessed what the grammar forbids
            return


class DraftModel:
    def __init__(self, runner: Runner, vocab_size: int, step_tokens: int) -> None:
        self.cost = PassCost(runner.facts.experts)
        self._runner = runner
        self._vocab_size = vocab_size  # the served model's, which may be padded otherwise
        self._step_tokens = step_tokens
        facts = runner.facts
        self._pool = BlockPool(facts.kv_blocks, facts.block_tokens, state_blocks=facts.state_blocks)
        self._records: defaultdict[tuple[str, bool], Record] = defaultdict(Record)

    def proposer(self, sequence: Sequence, sampler: Sampler) -> ModelProposer:
        record = self._records[sequence.scope, sampler.sampling.is_greedy]
        return ModelProposer(sequence, sampler, DraftCache(self._pool, sequence), record)

    def is_worth_reading(self, proposer: ModelProposer, seconds_per_token: float) -> bool:
        """Whether the rest of the reply will repay catching up with it. For want of better
        knowledge, a long reply is taken to be half done."""
        sequence = proposer.sequence
        if len(sequence.tokens) >= self._runner.facts.context:
            return False
        unread = proposer.cache.unread()
        if unread <= FEWEST_ROWS or not self.cost.is_known:
            return True
        left = min(
            sequence.limit - len(sequence.tokens), max(LIKELY_LENGTH, proposer.sampler.generated)
        )
        saving = left * seconds_per_token * proposer.hit_rate * SAVING_PER_HIT
        return saving > self.cost.seconds(unread)

    def run(self, chains: dict[ModelProposer, list[int]], step_seconds: float) -> None:
        """One pass, after which those that have caught up can propose what follows their chain."""
        started = time.perf_counter()
        facts = self._runner.facts
        budget = self.cost.rows_in(CATCH_UP_STEPS * step_seconds) if self.cost.is_known else 0
        budget = min(max(budget, FEWEST_ROWS), self._step_tokens)
        batch = Batch()
        due = []
        for proposer in sorted(chains, key=lambda proposer: proposer.cache.unread()):
            if len(proposer.sequence.tokens) + len(chains[proposer]) > facts.context:
                continue
            if span := proposer.cache.next_span(chains[proposer], budget):
                # A prompt of ids may hold padding that this model lacks.
                tokens = [token if token < facts.vocab_size else 0 for token in span.tokens]
                batch.spans.append(replace(span, tokens=tokens))
                budget -= len(tokens)
                due += [proposer] * span.outputs
        if not batch.spans:
            return
        for proposer, logits in zip(due, self._runner.forward(batch), strict=True):
            if np.isfinite(logits.max()):
                proposer.take_logits(chains[proposer], self._fit_vocabulary(logits))
        rows = sum(len(span.tokens) for span in batch.spans)
        self.cost.note(rows, time.perf_counter() - started)

    def _fit_vocabulary(self, logits: np.ndarray) -> np.ndarray:
        if (missing := self._vocab_size - len(logits)) > 0:
            return np.pad(logits, (0, missing), constant_values=-np.inf)
        return logits[: self._vocab_size]
