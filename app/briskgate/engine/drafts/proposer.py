"""What every source of guesses looks like."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from briskgate.protocol import DraftSource


@dataclass(slots=True)
class HitRate:
    """How often one kind of guess has lately been right. It starts from a prior."""

    chance: float
    learning_rate: float

    def note(self, is_hit: bool) -> None:
        self.chance += self.learning_rate * (is_hit - self.chance)


class Guess(NamedTuple):
    token: int
    rate: HitRate  # of its kind. It learns from this guess, whether or not that is computed


class Proposer(Protocol):
    """One source, for one sequence."""

    source: DraftSource

    def propose(self, guessed: list[int]) -> list[Guess]:
        """Different tokens that may follow the sequence and then `guessed`, the likeliest first."""

    def observe(self, token: int) -> None:
        """The model has chosen this token, which the sequence now ends with."""
