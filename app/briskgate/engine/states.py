"""The recurrent state of a sequence, and the snapshots of it from which others resume.

A state cannot be wound back, so a prefix is reused only up to a snapshot. Those are taken at the
ends of blocks, and named by the prefix. Taking one copies nothing: a token writes its state to new
blocks, and the next token reads those and writes elsewhere. Guessed tokens do the same, so to
accept a guess is only to go on from its state.
"""

from collections.abc import Collection

from briskgate.engine.blocks import BlockPool
from briskgate.engine.sequence import Sequence

State = list[int]  # the blocks that hold one

STATES_HELD = 2  # by a sequence between steps, at most: its own, and the one that it reads next
KV_PER_SNAPSHOT = 4  # regular snapshots come after so many times their own size of KV


def return_points(
    prompt: list[int], end_tokens: Collection[int], block_tokens: int, tool_steps: int = 0
) -> set[int]:
    """In blocks, where later prompts are likely to part from this one: after its first message,
    which has the system prompt and the tools; before its last, which may be edited; before the
    reply's opening; and after the question, from where templates drop thoughts once it is answered.

    Each step of a tool loop since the question is two turns: the calls, and their results.
    """
    ends = [index for index, token in enumerate(prompt[:-1], 1) if token in end_tokens]
    if not ends or len(prompt) - ends[-1] > block_tokens:
        ends.append(len(prompt) - 1)
    question = ends[max(0, len(ends) - 1 - 2 * tool_steps)]
    return {end // block_tokens for end in (ends[0], question, *ends[-2:])}


def latest_snapshot(pool: BlockPool, sequence: Sequence, blocks: int) -> tuple[int, State]:
    """How many of its first so many blocks it can resume after, and the state there."""
    if not pool.state_blocks:
        return blocks, []
    for count in range(blocks, 0, -1):
        if state := pool.find_snapshot(sequence.prefix_name(count, pool.block_tokens)):
            return count, state
    return 0, []


class States:
    """Holds one sequence's states in a pool. Snapshots are taken only if there is room."""

    def __init__(self, pool: BlockPool, sequence: Sequence, tokens: int, snapshot: State) -> None:
        """It starts after so many tokens, from a snapshot that the caller has held for it."""
        self._pool = pool
        self._sequence = sequence
        self._own = self._allocate()  # which is updated in place, and never shared
        self._after = {tokens: snapshot} if snapshot else {}  # by tokens; else its own is read
        self._alternatives: dict[int, State] = {}  # likewise
        self._published = tokens  # those of `_after` up to here have been offered to the pool
        self._latest: bytes | None = None  # the snapshot that stands in for the reply's end

    def after(self, tokens: int) -> State:
        return self._after.get(tokens, self._own)

    def plan(self, start: int, settled: int, stop: int, keep_free: int) -> dict[int, State]:
        """Where a span writes, as `Span.later_states`. Its tokens after `settled` may be taken
        back, and the pool must have room for a state for each of those."""
        pool = self._pool
        if not pool.state_blocks:
            return {}
        size = pool.block_tokens
        later = {count: self._allocate() for count in range(max(start, settled) + 1, stop + 1)}
        for blocks in range(start // size + 1, settled // size + 1):
            is_last = (blocks + 1) * size > len(self._sequence.tokens)
            if (is_last or self._is_lasting(blocks)) and self._has_use_and_room(blocks, keep_free):
                later[blocks * size] = self._allocate()
        self._after |= later
        return {settled: self._own} | later if settled > start else later

    def plan_alternative(self, tokens: int) -> State:
        """For a second guess at the last of so many tokens."""
        self._alternatives[tokens] = self._allocate()
        return self._alternatives[tokens]

    def take_alternative(self, tokens: int) -> None:
        state = self._alternatives.pop(tokens)
        self.rewind(tokens - 1)
        if state:
            self._after[tokens] = state

    def advance(self, tokens: int) -> None:
        """So many are computed, and will not be taken back."""
        for count in sorted(count for count in self._after if count <= tokens):
            blocks, rest = divmod(count, self._pool.block_tokens)
            if count > self._published and not rest:
                self._publish(blocks)
            if count < tokens:
                self._pool.release(self._after.pop(count))
        self._published = tokens

    def rewind(self, tokens: int) -> None:
        """Takes back the guesses after so many."""
        for count in [count for count in self._after if count > tokens]:
            self._pool.release(self._after.pop(count))
        while self._alternatives:
            self._pool.release(self._alternatives.popitem()[1])

    def release(self) -> None:
        self.rewind(-1)
        self._pool.release(self._own)

    def _allocate(self) -> State:
        return [self._pool.allocate() for _ in range(self._pool.state_blocks)]

    def _is_lasting(self, blocks: int) -> bool:
        is_regular = blocks % (KV_PER_SNAPSHOT * self._pool.state_blocks) == 0
        return is_regular or blocks in self._sequence.snapshot_points

    def _has_use_and_room(self, blocks: int, keep_free: int) -> bool:
        pool = self._pool
        has_room = pool.available >= pool.state_blocks + keep_free
        name = self._sequence.prefix_name(blocks, pool.block_tokens)
        return has_room and not pool.find_snapshot(name)

    def _publish(self, blocks: int) -> None:
        """A reply's end is not known until it has passed, so each block's end takes the place of
        the one before."""
        pool = self._pool
        name = self._sequence.prefix_name(blocks, pool.block_tokens)
        if pool.find_snapshot(name):
            return
        pool.publish_snapshot(self._after[blocks * pool.block_tokens], name)
        if self._latest:
            pool.discard_snapshot(self._latest)
        self._latest = None if self._is_lasting(blocks) else name
