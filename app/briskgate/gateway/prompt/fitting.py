"""Fits a chat into its token budget by dropping whole old turns."""

import threading
from collections.abc import Callable, Hashable
from itertools import accumulate

from cachetools import LRUCache, cached
from msgspec.structs import replace

from briskgate.chat.messages import Chat, Message
from briskgate.chat.turns import split_turns
from briskgate.errors import InvalidRequestError
from briskgate.telemetry.trace import current_trace

Encode = Callable[[Chat, int], list[int] | None]  # None if far over the limit
REMEMBERED_COUNTS = 100_000
PROBE = [Message.of("user", "a"), Message.of("assistant", "a"), Message.of("user", "a")]


class Fitter:
    def __init__(self, encode: Encode, count: Callable[[str], int], context: int) -> None:
        self._encode = encode
        self._context = context
        # Long chats are fitted on threads.
        counts: LRUCache[Hashable, int] = LRUCache(REMEMBERED_COUNTS)
        self._count = cached(counts, key=_count_key, lock=threading.Lock())(count)

    def fit(self, chat: Chat, budget: int, *, may_drop: bool) -> tuple[list[int] | None, int]:
        """The tokens, and how many turns went. The last turn stays, even if it is too long."""
        if (ids := self._encode(chat, budget)) is not None and len(ids) <= budget:
            return ids, 0
        turns = split_turns(chat.messages)
        least = self._encode(replace(chat, messages=turns[-1]), self._context)
        if len(turns) == 1 or least is None or len(least) >= self._context:
            return least, 0
        if not may_drop:
            raise over_budget(budget)

        if len(least) < budget:
            window = self._estimate(chat, turns, budget)
            first = window.replay()
            while first < len(turns) - 1:  # the estimates may fall a little short
                kept = [message for turn in turns[first:] for message in turn]
                ids = self._encode(replace(chat, messages=kept), budget)
                if ids is not None and len(ids) <= budget:
                    return ids, first
                first = window.shed(first + 1, len(turns) - 1)
        return least, len(turns) - 1

    def _estimate(self, chat: Chat, turns: list[list[Message]], budget: int) -> "Window":
        probes = (replace(chat, messages=PROBE[:length]) for length in (1, 3))
        one, three = (len(self._encode(probe, self._context) or ()) for probe in probes)
        per_message = (three - one) / 2
        framing = per_message - self._count("a")
        sizes = [[framing + self._count(m.text) for m in turn] for turn in turns]
        return Window(sizes, room=budget - (one - per_message))


class Window:
    """Finds where a chat's window starts from the sizes of its turns alone.

    Moving the start costs the whole prefix cache, so it moves seldom and far: when the window
    overflows, it is halved. Replaying that from the first turn gives the same start on every
    replica and at each of the following turns, with nothing stored.
    """

    def __init__(self, sizes: list[list[float]], room: float) -> None:
        self._room = room
        self._before = list(accumulate(map(sum, sizes), initial=0.0))
        # An earlier turn was asked with its first message, and the last is asked whole.
        self._asked = [turn[0] for turn in sizes[:-1]] + [sum(sizes[-1])]

    def replay(self) -> int:
        first = 0
        for turn in range(len(self._asked)):
            if self._size(first, turn) > self._room:
                first = self.shed(first, turn)
        return first

    def shed(self, first: int, turn: int) -> int:
        """The turn before this one is dropped only if it cannot fit at all."""
        while first < turn - 1 and self._size(first, turn) > self._room / 2:
            first += 1
        return turn if self._size(first, turn) > self._room else first

    def _size(self, first: int, turn: int) -> float:
        return self._before[turn] - self._before[first] + self._asked[turn]


def _count_key(text: str) -> int:
    """A hash, so that no text is kept. With the tenant, so that speed tells nothing of another."""
    return hash((current_trace().tenant, text))


def over_budget(budget: int) -> InvalidRequestError:
    return InvalidRequestError(
        f"The conversation is over this model's limit of {budget} prompt tokens. Shorten it, or "
        'send truncation: "auto" to drop its oldest turns.',
        param="truncation",
        code="context_length_exceeded",
    )
