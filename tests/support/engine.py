"""Drives a Scheduler with a cache whose contents can be read back."""

import random

from briskgate.engine.blocks import BlockPool
from briskgate.engine.scheduler import Scheduler
from briskgate.engine.sequence import Draft, Sequence
from tests.support.scripted import PagedTokens

BLOCK = 4


def random_drafts(seed):
    """Tokens are 0 or 1, so wherever the chain is wrong an alternative is right."""
    chance = random.Random(seed)

    def make_drafts(rooms, rows):
        drafts = {}
        for sequence, room in rooms.items():
            chain = chance.choices([0, 1], k=chance.randint(0, max(0, min(room, rows))))
            depths = [depth for depth in range(len(chain)) if chance.random() < 0.5]
            others = {depth: 1 - chain[depth] for depth in depths[: rows - len(chain)]}
            drafts[sequence] = Draft(chain, others)
            rows -= drafts[sequence].rows
        return drafts

    return make_drafts


class Engine:
    """Checks at each step that every sequence would attend to exactly its own tokens."""

    def __init__(self, blocks=100, step_tokens=10, max_batch=4, make_drafts=None, state_blocks=0):
        self.make_drafts = make_drafts
        pool = BlockPool(blocks, BLOCK, state_blocks=state_blocks)
        self.scheduler = Scheduler(pool, step_tokens, max_batch)
        self.kv, self.budget, self.final_lengths = PagedTokens(blocks, BLOCK), step_tokens, {}

    def add(self, prompt, reply_length=1, **fields):
        sequence = Sequence(0, list(prompt), limit=len(prompt) + reply_length, **fields)
        self.final_lengths[sequence] = len(prompt) + reply_length
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.final_lengths[sequence]

    def step(self, tokens_in_time=None):
        batch = self.scheduler.schedule(tokens_in_time, self.make_drafts)
        sizes = [len(span.tokens) for span in batch.spans]
        assert bool(sizes) == bool(self.final_lengths)
        assert sum(sizes) <= self.budget
        outputs = []  # what each has attended to
        for span, seen in zip(batch.spans, self.kv.write(batch), strict=True):
            self._recur(span, seen)
            outputs += [seen[: len(seen) - back] for back in reversed(range(span.outputs))]
        self.scheduler.commit()
        for sequence in self.scheduler.due:
            own = [outputs.pop(0) for _ in range(1 + sequence.draft.rows)]
            assert max(map(len, own)) < sequence.limit
            row = depth = 0
            while row is not None:
                assert own[row] == sequence.tokens
                sequence.tokens.append(sum(sequence.tokens) % 2)
                row = self.scheduler.accept(sequence, depth)
                depth += 1
            if len(sequence.tokens) == self.final_lengths[sequence]:
                self.remove(sequence)
        return sizes

    def _recur(self, span, seen):
        """A state is a hash of the tokens so far, and lies in the same blocks as KV would."""
        cache = self.kv.cache
        source = span.state
        for count in range(span.start + 1, len(seen) + 1):
            later = [at for at in span.later_states if at >= count]
            target = span.later_states[min(later)] if later else span.state
            assert len(target) == self.scheduler.pool.state_blocks
            for part, (old, new) in enumerate(zip(source, target, strict=True)):
                assert count == 1 or cache[old, 0] == hash((part, *seen[: count - 1]))
                cache[new] = hash((part, *seen[:count]))
            source = target

    def finish(self):
        steps = []
        while self.final_lengths:
            steps.append(self.step())
            assert len(steps) < 2000
        return steps
