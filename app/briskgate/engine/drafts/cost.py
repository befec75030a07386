"""What a forward pass costs by its number of rows, learnt from the passes that are run anyway."""

import math

from briskgate.protocol import ExpertFacts

PRIOR_BALANCE = 8  # rows whose arithmetic takes as long as reading the weights
LEARNING_RATE = 0.2
LARGEST_ERROR = 0.25  # in log time, so that a pass that lost its core teaches little
COUNTED_ROWS = 32  # fewer than so many have a departure of their own
FADING = 0.998  # of departures with each pass, or a count that once seemed dear would stay unused


class PassCost:
    """A roofline. A pass reads the weights once while it computes each row, so it takes a little
    more than the longer of the two. The first few rows are therefore nearly free.

    With experts, more rows choose more of them, so there is more to read. It learns what the
    experts take apart from the other weights.

    Kernels work in tiles, which puts steps in that curve. So it also learns how far each small
    number of rows departs from it.
    """

    def __init__(self, experts: ExpertFacts | None = None) -> None:
        share = experts.share_of_reading if experts else 0.0
        self._chance = experts.per_token / experts.count if experts else 1.0  # that a row picks one
        self._reading = PRIOR_BALANCE * (1 - share)
        self._reading_experts = PRIOR_BALANCE * share  # those of one row
        self._per_row = 1.0
        self._departures = [0.0] * COUNTED_ROWS  # in log time
        self.is_known = False

    def trend(self, rows: int) -> float:
        """Seconds, by the smooth curve."""
        return math.hypot(self._reading + self._on_experts(rows), self._per_row * rows)

    def seconds(self, rows: int) -> float:
        return self.trend(rows) * (math.exp(self._departures[rows]) if rows < COUNTED_ROWS else 1)

    def rows_in(self, seconds: float) -> int:
        return int(seconds / self._per_row)

    def note(self, rows: int, seconds: float) -> None:
        """Each of the times takes the blame for an error as far as it decided this pass."""
        if not self.is_known:
            scale = seconds / self.trend(rows)
            self._reading *= scale
            self._reading_experts *= scale
            self._per_row *= scale
            self.is_known = True
            return
        error = math.log(seconds / self.seconds(rows))
        correction = LEARNING_RATE * max(-LARGEST_ERROR, min(error, LARGEST_ERROR))
        reading = self._reading + self._on_experts(rows)
        reading_share = (reading / self.trend(rows)) ** 2
        experts_share = reading_share * self._on_experts(rows) / reading
        self._reading *= math.exp(correction * (reading_share - experts_share))
        self._reading_experts *= math.exp(correction * experts_share)
        self._per_row *= math.exp(correction * (1 - reading_share))
        self._departures = [FADING * each for each in self._departures]
        if rows < COUNTED_ROWS:
            self._departures[rows] += correction / 2

    def _on_experts(self, rows: int) -> float:
        """As if each row chose at random."""
        return self._reading_experts * (1 - (1 - self._chance) ** rows) / self._chance
