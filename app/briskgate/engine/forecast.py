"""How long a prompt will wait for its first token.

The gateway asks this to shed load, from what it has sent to a worker. The worker asks it to refuse
a hopeless deadline, from what is in its scheduler.
"""

from typing import NamedTuple


class Backlog(NamedTuple):
    """The work that a worker must do before a prompt has its first token."""

    steps: float  # that pass before the prompt has a place in the batch
    tokens: float  # to compute: the prompt's own, and those that go before or beside it

    def seconds(self, seconds_per_step: float, seconds_per_token: float) -> float:
        return self.steps * seconds_per_step + self.tokens * seconds_per_token
