"""Fits a chat into its token budget by dropping whole old turns."""

from collections.abc import Callable
from itertools import accumulate, takewhile

from briskgate.errors import InvalidRequestError
from briskgate.gateway.request import Message

Encode = Callable[[list[Message], int], list[int] | None]  # None if far over the limit
REMEMBERED_COUNTS = 100_000
PROBE = [Message("user", "a"), Message("assistant", "a"), Message("user", "a")]


class Fitter:
    def __init__(self, encode: Encode, count: Callable[[str], int], context: int) -> None:
        self._encode, self._count, self._context = encode, count, context
        self._counts: dict[int, int] = {}  # by hash, so that no text is kept

    def fit(
        self, messages: list[Message], budget: int, *, may_drop: bool
    ) -> tuple[list[int] | None, int]:
        """The tokens, and how many turns went. The last turn stays, even if it is too long."""
        if (ids := self._encode(messages, budget)) is not None and len(ids) <= budget:
            return ids, 0
        system, turns = split(messages)
        least = self._encode(system + turns[-1], self._context)
        if len(turns) == 1 or least is None or len(least) >= self._context:
            return least, 0
        if not may_drop:
            raise over_budget(budget)

        if len(least) < budget:
            ledger = self._estimate(system, turns, budget)
            first = ledger.replay()
            while first < len(turns) - 1:  # the estimates may fall a little short
                ids = self._encode(system + [m for turn in turns[first:] for m in turn], budget)
                if ids is not None and len(ids) <= budget:
                    return ids, first
                first = ledger.shed(first + 1, len(turns) - 1)
        return least, len(turns) - 1

    def _estimate(self, system: list[Message], turns: list[list[Message]], budget: int) -> "Ledger":
        one, three = (len(self._encode(system + PROBE[:n], self._context) or ()) for n in (1, 3))
        per_message = (three - one) / 2
        framing = per_message - self._remembered_count("a")
        sizes = [[framing + self._remembered_count(m.content) for m in turn] for turn in turns]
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


def split(messages: list[Message]) -> tuple[list[Message], list[list[Message]]]:
    """The system prompt, and the turns: each a user's message with all that follows it."""
    system = list(takewhile(lambda message: message.role == "system", messages))
    later_starts = [i for i, message in enumerate(messages) if message.role == "user"][1:]
    bounds = zip([len(system), *later_starts], [*later_starts, len(messages)], strict=True)
    return system, [messages[start:stop] for start, stop in bounds]


def over_budget(budget: int) -> InvalidRequestError:
    return InvalidRequestError(
        f"The conversation is over this model's limit of {budget} prompt tokens. Shorten it, or "
        'send truncation: "auto" to drop its oldest turns.',
        param="truncation",
        code="context_length_exceeded",
    )
