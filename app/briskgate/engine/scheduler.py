"""Decides what each step computes: schedule, run, commit."""

import heapq
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator

from briskgate.engine.batch import Batch, Fork, Span
from briskgate.engine.blocks import BlockPool, Contents
from briskgate.engine.sequence import Draft, Sequence
from briskgate.engine.states import States, latest_snapshot

LONG_PROMPTS = 4  # read at once
SHORT_PROMPT = 256  # tokens to compute, at most
LOOKAHEAD = 8  # waiting sequences to try, past those that wait for a shared prefix
SCORED_TOKENS = 128  # in a step, since each has a row of logits
SPARE_SHARE = 4  # spare work takes steps this much shorter, as a request may have to wait one out
DRAFT_STATES_SHARE = 4  # the states of guessed tokens may evict one part in so many of the cache
FEWEST_PARTED = 2  # blocks past a snapshot at which two prompts must part, to be worth another

# Takes the longest chain that each stream has room for, and the rows that all drafts may have.
MakeDrafts = Callable[[dict[Sequence, int], int], dict[Sequence, Draft]]


class Scheduler:
    """Spends one token budget per step: a token for each running stream, then chunks of prompts,
    or if there are none, drafts of the streams' next tokens.

    With `max_batch <= step_tokens`, no stream skips a step.
    """

    def __init__(self, pool: BlockPool, step_tokens: int, max_batch: int) -> None:
        self.pool = pool
        self.running: list[Sequence] = []  # oldest first
        self.waiting: deque[Sequence] = deque()
        self.spare: list[Sequence] = []  # holding no blocks; the last is the next
        self.due: list[Sequence] = []  # a token from the last batch, in the order of its outputs
        self.scored: dict[
            Sequence, range
        ] = {}  # the positions whose outputs come first in its span
        self.preemptions = 0
        self._turns: dict[str, int] = {}  # when each scope last had a sequence admitted
        self._turn_numbers = itertools.count(1)
        self._grants: dict[Sequence, int] = {}  # of each, the tokens that the last batch reads
        self._states: dict[Sequence, States] = {}  # of those that run
        self._size = pool.block_tokens
        self._step_tokens, self.max_batch = step_tokens, min(max_batch, step_tokens)

    @property
    def is_idle(self) -> bool:
        return not (self.running or self.waiting or self.spare)

    @property
    def has_short_prompt(self) -> bool:
        """Being read, or about to be."""
        read = (each for each in self.running if each.unread > 1)
        next_ones = itertools.islice(self.waiting, LOOKAHEAD)
        lengths = itertools.chain(
            (len(each.tokens) - (each.cached_tokens or 0) for each in read),
            map(self.uncached_tokens, next_ones),
        )
        return any(length <= SHORT_PROMPT for length in lengths)

    def add(self, sequence: Sequence) -> None:
        (self.spare if sequence.is_spare else self.waiting).append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.blocks:
            self._stop_running(sequence)
        else:
            (self.spare if sequence.is_spare else self.waiting).remove(sequence)

    def cached_blocks(self, sequence: Sequence) -> list[int]:
        """The full ones that it starts with, short of its last token."""
        return sequence.cached_blocks(self.pool, sequence.reusable)

    def uncached_tokens(self, sequence: Sequence) -> int:
        """About how many it has yet to compute."""
        if sequence.blocks:
            return sequence.unread
        resumable, _ = latest_snapshot(self.pool, sequence, len(self.cached_blocks(sequence)))
        return len(sequence.tokens) - resumable * self._size

    def schedule(
        self, tokens_in_time: int | None = None, make_drafts: MakeDrafts | None = None
    ) -> Batch:
        """While streams wait on this step, prompts get no more than `tokens_in_time`.

        A stream's outputs are those of its own token, of its draft's chain, and then of each
        alternative.
        """
        batch = Batch()
        for sequence in self._grants:
            self._drop_draft(sequence)
        is_spare_step = self._fit_in_spare_work(batch)
        self._grow_running()
        grants = {sequence: 1 for sequence in self.running if sequence.unread == 1}
        budget = self._step_tokens - len(grants)
        if grants and tokens_in_time:
            budget = min(budget, tokens_in_time)
        if is_spare_step:
            budget = math.ceil(budget / SPARE_SHARE)
        prompts = [sequence for sequence in self.running if sequence.unread > 1]
        while sum(min(prompt.unread, budget / LONG_PROMPTS) for prompt in prompts) < budget:
            if not (admitted := self._admit_next(batch)):
                break
            prompts.append(admitted)
        grants |= _share_out(budget, prompts)

        self.scored = _limit_scoring(grants)
        self._grants = grants
        self.due = [sequence for sequence, count in grants.items() if count == sequence.unread]
        drafts = {}
        if make_drafts and grants and not (prompts or self.waiting):
            rooms = {each: self._draft_room(each) for each in grants}
            drafts = make_drafts(rooms, self._with_states(budget))
        for sequence, count in grants.items():
            self._add_spans(batch, sequence, count, drafts.get(sequence, Draft()))
        return batch

    def commit(self) -> None:
        """Record that the last batch was computed."""
        for sequence, count in self._grants.items():
            self._advance(sequence, count)
        for sequence, positions in self.scored.items():
            sequence.unscored = sequence.unscored[len(positions) :]

    def outputs(self) -> Iterator[tuple[Sequence, slice, slice]]:
        """Where the last batch's outputs for each sequence are: those that score its prompt, and
        those from which its next tokens are chosen. Read it just after `commit`."""
        row = 0
        for sequence in self._grants:
            middle = row + len(self.scored.get(sequence, ()))
            end = middle + (0 if sequence.unread else 1 + sequence.draft.rows)
            yield sequence, slice(row, middle), slice(middle, end)
            row = end

    def accept(self, sequence: Sequence, depth: int) -> int | None:
        """The sequence has a new token, for this depth of its draft. If the draft guessed it, its
        KV is kept, and the result says which of the sequence's outputs follows it."""
        draft, token = sequence.draft, sequence.tokens[-1]
        if draft.chain[depth : depth + 1] == [token]:
            self._advance(sequence, 1)
            return 1 + depth
        if draft.alternatives.get(depth) != token:
            return None
        index = sequence.computed // self._size
        self.pool.release([sequence.blocks[index]])
        sequence.blocks[index] = sequence.forks.pop(depth)
        self._states[sequence].take_alternative(sequence.computed + 1)
        self._advance(sequence, 1)
        self._drop_draft(sequence)  # nothing was guessed after an alternative
        return 1 + len(draft.chain) + list(draft.alternatives).index(depth)

    def state_of(self, sequence: Sequence) -> list[int]:
        """The recurrent state of one that runs, after the tokens that it has computed."""
        return self._states[sequence].after(sequence.computed)

    def make_room(self, sequence: Sequence, tokens: int) -> bool:
        """In its blocks, for so many tokens with its drafts. False if no block is spare."""
        while tokens > len(sequence.blocks) * self._size:
            if not self._has_block_for_drafts:
                return False
            sequence.blocks.append(self.pool.allocate())
        return True

    def _advance(self, sequence: Sequence, count: int) -> None:
        """So many more of its tokens have their KV."""
        start, sequence.computed = sequence.computed, sequence.computed + count
        for index in range(start // self._size, sequence.computed // self._size):
            self.pool.publish(sequence.blocks[index], sequence.contents(index, self._size))
        self._states[sequence].advance(sequence.computed)

    @property
    def _has_block_for_drafts(self) -> bool:
        """They take none of those kept spare for the streams."""
        return self.pool.available > len(self.running)

    def _with_states(self, rows: int) -> int:
        """How many of so many guessed tokens there is room to give a state each."""
        pool = self.pool
        if not pool.state_blocks:
            return rows
        free = pool.available - len(self.running) - 1  # a guess may take a block for its KV too
        return max(0, min(rows, min(free, pool.count // DRAFT_STATES_SHARE) // pool.state_blocks))

    def _draft_room(self, sequence: Sequence) -> int:
        fits = (len(sequence.blocks) + self._has_block_for_drafts) * self._size
        return min(fits, sequence.limit - 1) - len(sequence.tokens)

    def _add_spans(self, batch: Batch, sequence: Sequence, count: int, draft: Draft) -> None:
        """With as much of the draft as there are blocks for."""
        length = len(sequence.tokens)
        chain = draft.chain[: self._draft_room(sequence)] if draft.chain else []
        chain = chain[: self._with_states(len(chain))]
        if chain:
            self.make_room(sequence, length + len(chain))
        start = sequence.computed
        tokens = sequence.tokens[start : start + count] + chain
        outputs = len(self.scored.get(sequence, ())) + (count == sequence.unread) + len(chain)
        states = self._states[sequence]
        later = states.plan(start, start + count, start + len(tokens), len(self.running))
        state = states.after(start)
        batch.spans.append(
            Span(tokens, start, sequence.blocks, outputs, state, later, sequence.adapter)
        )

        # An alternative has the position of a token of the chain, and so needs a block of its own.
        for depth, token in draft.alternatives.items():
            if depth < len(chain) and self._has_block_for_drafts and self._with_states(1):
                index, slot = divmod(length + depth, self._size)
                block = sequence.forks[depth] = self.pool.allocate()
                if slot:
                    batch.forks.append(Fork(sequence.blocks[index], block, slot))
                table = [*sequence.blocks[:index], block]
                position = length + depth
                state = states.after(position)
                later = {position + 1: states.plan_alternative(position + 1)}
                batch.spans.append(
                    Span([token], position, table, 1, state, later, sequence.adapter)
                )
        sequence.draft = Draft(
            chain, {depth: draft.alternatives[depth] for depth in sequence.forks}
        )

    def _drop_draft(self, sequence: Sequence) -> None:
        self.pool.release(list(sequence.forks.values()))
        sequence.forks.clear()
        sequence.draft = Draft()
        if states := self._states.get(sequence):
            states.rewind(sequence.computed)

    def _fit_in_spare_work(self, batch: Batch) -> bool:
        """It runs alone. When it gives way, what it has computed is there for others to use."""
        if self.running and self.running[0].is_spare and self.waiting:
            self.spare.append(self.running[0])
            self._stop_running(self.running[0])
        if self.spare and not self.running and not self.waiting:
            self.waiting.append(self.spare.pop())
            self._admit_next(batch)  # alone, any sequence fits
        return bool(self.running) and self.running[0].is_spare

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

    def _admit_next(self, batch: Batch) -> Sequence | None:
        if len(self.running) == self.max_batch or not self.waiting:
            return None
        for sequence in self._next_in_line():
            if (shared := self._find_prefix(sequence)) is not None:
                return sequence if self._admit(sequence, shared, batch) else None
        return None

    def _next_in_line(self) -> list[Sequence]:
        """Any that were preempted; then the scope with the fewest running, or that has waited
        longest for a turn; and within a scope by priority, then by age."""
        running = Counter(sequence.scope for sequence in self.running)

        def place(each: Sequence) -> tuple[bool, int, int, int]:
            turn = self._turns.get(each.scope, 0)
            return each.cached_tokens is None, running[each.scope], turn, each.priority

        return heapq.nsmallest(LOOKAHEAD, self.waiting, key=place)

    def _find_prefix(self, sequence: Sequence) -> list[int] | None:
        """Its full blocks that are cached, or None if waiting for another prompt will give more."""
        shared = self.cached_blocks(sequence)
        resumable, _ = latest_snapshot(self.pool, sequence, len(shared))
        for other in self.running:
            most = min(sequence.reusable, len(other.tokens)) // self._size
            known = max(resumable, other.computed // self._size)
            if most > known and (common := sequence.common_blocks(other, most, self._size)) > known:
                other.snapshot_points.add(common)
                return None
        return shared

    def _admit(self, sequence: Sequence, shared: list[int], batch: Batch) -> bool:
        pool = self.pool
        resumable, snapshot = latest_snapshot(pool, sequence, len(shared))
        fresh = math.ceil(len(sequence.tokens) / self._size) - len(shared)
        revived = sum(not pool.is_held(block) for block in (*shared, *snapshot))
        spare = len(self.running)  # a block for each stream
        if fresh + revived + pool.state_blocks + spare > pool.available:
            return False

        # Shared blocks past the snapshot are written again, with the very bytes that they hold.
        sequence.computed = resumable * self._size
        if len(shared) >= resumable + FEWEST_PARTED:
            sequence.snapshot_points.add(len(shared))
        partial = None if pool.state_blocks else self._find_partial(sequence, len(shared))
        for block in (*shared, *snapshot):
            pool.hold(block)
        for point in sorted(sequence.snapshot_points, reverse=True):  # or they would only age
            if point < resumable:
                pool.refresh(pool.find_snapshot(sequence.prefix_name(point, self._size)) or [])
        sequence.blocks = shared + [pool.allocate() for _ in range(fresh)]
        self._states[sequence] = States(pool, sequence, sequence.computed, snapshot)
        if partial:  # even if its block was just evicted: copies come before any other write
            batch.copies.append((partial[0], sequence.blocks[len(shared)]))
            sequence.computed += partial[1]
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._turns[sequence.scope] = next(self._turn_numbers)
        return True

    def _find_partial(self, sequence: Sequence, index: int) -> tuple[int, int] | None:
        """Among its own scope's blocks and, where the public prefix ends, the public ones."""
        rest = sequence.tokens[
            index * self._size : min((index + 1) * self._size, sequence.reusable)
        ]
        parents = {sequence.parent_name(index, self._size), sequence.prefix_name(index, self._size)}
        matches = filter(None, (self.pool.find_partial(parent, rest) for parent in parents))
        return max(matches, key=lambda match: match[1], default=None)

    def _stop_running(self, sequence: Sequence) -> None:
        if sequence.computed % self._size and not self.pool.state_blocks:
            self._publish_partial(sequence)
        self._drop_draft(sequence)
        self._states.pop(sequence).release()
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0
        self.running.remove(sequence)

    def _publish_partial(self, sequence: Sequence) -> None:
        index = sequence.computed // self._size
        parent = sequence.parent_name(index, self._size)
        tokens = sequence.tokens[index * self._size : sequence.computed]
        self.pool.publish(sequence.blocks[index], Contents.after(parent, tokens))


def _limit_scoring(grants: dict[Sequence, int]) -> dict[Sequence, range]:
    """Cuts the grants down to what can be scored in a step. Returns the positions that will be."""
    scored = {}
    room = SCORED_TOKENS
    for sequence in [each for each in grants if each.unscored]:
        wanted = sequence.unscored
        stop = sequence.computed + grants[sequence]
        if min(stop, wanted.stop) > wanted.start + room:
            stop = wanted.start + room
        if positions := range(wanted.start, min(stop, wanted.stop)):
            scored[sequence] = positions
            room -= len(positions)
        grants[sequence] = stop - sequence.computed
        if not grants[sequence]:
            del grants[sequence]
    return scored


def _share_out(budget: int, prompts: list[Sequence]) -> dict[Sequence, int]:
    """The oldest prompt is sure of half. The rest goes to the shortest first, so that a one-line
    question does not wait behind a book."""
    grants = dict.fromkeys(prompts, 0)
    if prompts:
        grants[prompts[0]] = min(prompts[0].unread, (budget + 1) // 2)
    for prompt in sorted(prompts, key=lambda prompt: prompt.unread):
        grants[prompt] += min(prompt.unread - grants[prompt], budget - sum(grants.values()))
    return {prompt: count for prompt, count in grants.items() if count}
