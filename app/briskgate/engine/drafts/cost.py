"""What a forward pass costs by its number of rows, learnt from the passes that are run anyway."""

import math

SHARPNESS = 2.5  # of the bend between the two regimes
PRIOR_BALANCE = 6  # rows whose arithmetic takes as long as reading the weights
LEARNING_RATE = 0.2
LARGEST_ERROR = 0.25  # in log time, so that a pass that lost its core teaches little


class PassCost:
    """A roofline. A pass reads the weights once while it computes each row, so it takes a little
    more than the longer of the two. The first few rows are therefore nearly free."""

    def __init__(self) -> None:
        self._reading = float(PRIOR_BALANCE)
        self._per_row = 1.0
        self.is_known = False

    def seconds(self, rows: int) -> float:
        total = self._reading**SHARPNESS + (self._per_row * rows) ** SHARPNESS
        return math.pow(total, 1 / SHARPNESS)

    def rows_in(self, seconds: float) -> int:
        return int(seconds / self._per_row)

    def note(self, rows: int, seconds: float) -> None:
        """Each of the two times takes the blame for an error as far as it decided this pass."""
        expected = self.seconds(rows)
        error = math.log(seconds / expected)
        if not self.is_known:
            self._reading *= seconds / expected
            self._per_row *= seconds / expected
            self.is_known = True
            return
        correction = LEARNING_RATE * max(-LARGEST_ERROR, min(error, LARGEST_ERROR))
        reading_share = (self._reading / expected) ** SHARPNESS
        self._reading *= math.exp(correction * reading_share)
        self._per_row *= math.exp(correction * (1 - reading_share))
