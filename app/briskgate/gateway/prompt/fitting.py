"""Fits a chat into its token budget by dropping whole old turns."""

from collections.abc import Callable
from itertools import accumulate, pairwise

from msgspec.structs import replace

from briskgate.errors import InvalidRequestError
from briskgate.gateway.request import Chat, Message

Encode = Callable[[Chat, int], list[int] | None]  # None if far over the limit
REMEMBERED_COUNTS = 100_000
PROBE = [Message("user", "a"), Message("assistant", "a"), Message("user", "a")]


class Fitter:
    def __init__(self, encode: Encode, count: Callable[[str], int], context: int) -> None:
        self._encode, self._count, self._context = encode, count, context
        self._counts: dict[int, int] = {}  # by hash, so that no text is kept

    def fit(self, chat: Chat, budget: int, *, may_drop: bool) -> tuple[list[int] | None, int]:
        """The tokens, and how many turns went. The last turn stays, even if it is too long."""
        if (ids := self._encode(chat, budget)) is not None and len(ids) <= budget:
            return ids, 0
        turns = split(chat.messages)
        least = self._encode(replace(chat, messages=turns[-1]), self._context)
        if len(turns) == 1 or least is None or len(least) >= self._context:
            return least, 0
        if not may_drop:
            raise over_budget(budget)

        if len(least) < budget:
            ledger = self._estimate(chat, turns, budget)
            first = ledger.replay()
            while first < len(turns) - 1:  # the estimates may fall a little short
                kept = [message for turn in turns[first:] for message in turn]
                ids = self._encode(replace(chat, messages=kept), budget)
                if ids is not None and len(ids) <= budget:
                    return ids, first
                first = ledger.shed(first + 1, len(turns) - 1)
        return least, len(turns) - 1

    def _estimate(self, chat: Chat, turns: list[list[Message]], budget: int) -> "Ledger":
        probes = (replace(chat, messages=PROBE[:length]) for length in (1, 3))
        one, three = (len(self._encode(probe, self._context) or ()) for probe in probes)
        per_message = (three - one) / 2
        framing = per_message - self._remembered_count("a")
        sizes = [[framing + self._remembered_count(m.text) for m in turn] for turn in turns]
        return Ledger(sizes, room=budget - (one - per_message))

    def _remembered_count(self, text: str) -> int:
        if (count := self._counts.get(key := hash(text))) is None:
            if len(self._counts) >= REMEMBERED_COUNTS:
                self._counts.clear()
            count = self._counts[key] = self._count(text)
        return count


class Ledger:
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


def split(messages: list[Message]) -> list[list[Message]]:
    """A turn is a user's message, the system messages just before it, and all that follows."""
    starts = [at for at, message in enumerate(messages) if message.role == "user"][1:]
    for index in range(len(starts)):
        while messages[starts[index] - 1].role == "system":
            starts[index] -= 1
    return [messages[start:stop] for start, stop in pairwise([0, *starts, len(messages)])]


def over_budget(budget: int) -> InvalidRequestError:
    return InvalidRequestError(
        f"The conversation is over this model's limit of {budget} prompt tokens. Shorten it, or "
        'send truncation: "auto" to drop its oldest turns.',
        param="truncation",
        code="context_length_exceeded",
    )
