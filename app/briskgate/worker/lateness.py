"""Forecasts when a sequence will get its first token, so that a hopeless one is refused early."""

from collections.abc import Callable

from briskgate.engine.forecast import Backlog
from briskgate.engine.scheduler import Scheduler
from briskgate.engine.sequence import Sequence
from briskgate.worker.pace import Pace

OPTIMISM = 0.8  # a wrong refusal is worse than a late one, which the gateway's timer makes anyway


def seconds_to_first_token(
    sequence: Sequence, scheduler: Scheduler, pace: Pace, tokens_left: Callable[[Sequence], int]
) -> float:
    """`tokens_left` guesses how much longer a running sequence will go on."""
    own = scheduler.uncached_tokens(sequence)
    others = [each for each in scheduler.running if each is not sequence and not each.is_spare]
    ahead = sum(min(each.unread, own) for each in others if each.unread > 1)  # shortest go first
    steps = 0
    if sequence in scheduler.waiting and len(others) >= scheduler.max_batch:
        endings = sorted(map(tokens_left, others))
        steps = endings[min(scheduler.waiting.index(sequence), len(endings) - 1)]
    backlog = Backlog(steps, own + ahead)
    return backlog.seconds(pace.seconds_per_step, pace.seconds_per_token or 0) * OPTIMISM
