"""Drafts from a small model, or from the served model's own MTP head."""

import time
from collections import defaultdict

import numpy as np

from briskgate.engine.drafts.cost import PassCost
from briskgate.engine.drafts.proposer import Guess
from briskgate.engine.sequence import Sequence
from briskgate.protocol import DraftSource
from briskgate.runners.constraint import GrammarError
from briskgate.runners.sampling import Sampler
from briskgate.worker.drafts.confidence import Record
from briskgate.worker.drafts.passes import DraftRunner

CATCH_UP_STEPS = 2  # reading prompts may take as long as so many of the served model's steps
FEWEST_ROWS = 32  # that a pass may read, however short those are
LIKELY_LENGTH = 64  # of a reply that has only begun
SAVING_PER_HIT = 0.6  # the share of a step that a right guess saves, after what guessing costs


class ModelProposer:
    """It proposes what the draft model's latest pass for it found."""

    source: DraftSource = "model"

    def __init__(self, sequence: Sequence, sampler: Sampler, record: Record) -> None:
        self.sequence = sequence
        self.sampler = sampler
        self.record = record
        self._guesses: dict[tuple[int, ...], list[Guess]] = {}  # by what was guessed before

    @property
    def hit_rate(self) -> float:
        return self.record.overall.chance

    def propose(self, guessed: list[int]) -> list[Guess]:
        return self._guesses.get(tuple(guessed), [])

    def observe(self, token: int) -> None:
        self.record.note(self._guesses.get(()), token)
        self._guesses = {k[1:]: found for k, found in self._guesses.items() if k[:1] == (token,)}

    def take_logits(self, guessed: list[int], logits: np.ndarray) -> None:
        """It chooses as the request's own sampler would, down to the random number."""
        try:
            self._guesses[tuple(guessed)] = self.record.guesses(self.sampler.after(guessed), logits)
        except GrammarError:  # another source guessed what the grammar forbids
            return


class DraftModel:
    def __init__(self, runner: DraftRunner, vocab_size: int, step_tokens: int) -> None:
        self.cost = PassCost(runner.facts.experts)
        self.runner = runner
        self._step_tokens = step_tokens
        self._records: defaultdict[tuple[str, bool], Record] = defaultdict(
            lambda: Record(vocab_size)
        )

    def proposer(self, sequence: Sequence, sampler: Sampler) -> ModelProposer:
        record = self._records[sequence.scope, sampler.sampling.is_greedy]
        return ModelProposer(sequence, sampler, record)

    def is_worth_reading(self, proposer: ModelProposer, seconds_per_token: float) -> bool:
        """Whether the rest of the reply will repay catching up with it. For want of better
        knowledge, a long reply is taken to be half done."""
        sequence = proposer.sequence
        if len(sequence.tokens) >= self.runner.facts.context:
            return False
        unread = self.runner.unread(sequence)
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
        budget = self.cost.rows_in(CATCH_UP_STEPS * step_seconds) if self.cost.is_known else 0
        budget = min(max(budget, FEWEST_ROWS), self._step_tokens)
        fitting = {
            proposer.sequence: chain
            for proposer, chain in chains.items()
            if len(proposer.sequence.tokens) + len(chain) <= self.runner.facts.context
        }
        vocab_size = max(proposer.record.likely_tokens for proposer in chains)
        rows, logits = self.runner.run(fitting, budget, vocab_size)
        for proposer, chain in chains.items():
            if (found := logits.get(proposer.sequence)) is not None:
                proposer.take_logits(chain, found)
        if rows:
            self.cost.note(rows, time.perf_counter() - started)
