"""From timed turns to percentiles, and from rounds to medians and ratios."""

import itertools
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import get_args

from briskgate.bench.guesses import COUNTS
from briskgate.bench.load import Run
from briskgate.protocol import DraftSource

Figures = dict[str, float | None]  # None where nothing was there to measure
PERCENTS = (50, 95, 99)
GUESSES = list(itertools.product(get_args(DraftSource), COUNTS.values()))
TIMES = {
    "first_token": "First token",
    "inter_token": "Inter-token",
    "longest_stall": "Longest stall",
    "reply": "Reply",
}


def percentile(values: Sequence[float], percent: int) -> float:
    if len(values) == 1:
        return values[0]
    return statistics.quantiles(values, n=100, method="inclusive")[percent - 1]


def summarize(run: Run) -> Figures:
    """Of the turns that succeeded."""
    whole = [turn for turn in run.turns if not turn.failure]
    tokens = sum(len(turn.arrivals) if turn.tokens is None else turn.tokens for turn in whole)
    times = {
        "first_token": [turn.first_token for turn in whole],
        "inter_token": [gap for turn in whole for gap in turn.gaps],
        "longest_stall": [max(turn.gaps) for turn in whole if turn.gaps],
        "reply": [turn.seconds for turn in whole],
    }
    return {
        "tokens_per_second": tokens / run.seconds,
        **{
            f"{name}_p{percent}_ms": percentile(values, percent) * 1e3 if values else None
            for name, values in times.items()
            for percent in PERCENTS
        },
        "reply_mean_ms": statistics.fmean(times["reply"]) * 1e3 if whole else None,
        "prompt_tokens_mean": statistics.fmean(t.prompt_tokens for t in whole) if whole else None,
        "reply_tokens_mean": tokens / len(whole) if whole else None,
        "requests_at_once": sum(turn.seconds for turn in run.turns) / run.seconds,
        **{
            f"{source}_{count}": None if run.guesses is None else run.guesses[source, count]
            for source, count in GUESSES
        },
        "requests": len(run.turns),
        "failed": len(run.turns) - len(whole),
    }


def medians(rounds: Sequence[Figures]) -> Figures:
    """But for the counts of requests, which add up: a median would hide a round that failed."""
    known = {name: [v for each in rounds if (v := each[name]) is not None] for name in rounds[0]}
    return {
        name: sum(values) if name in ("requests", "failed") else _median(values)
        for name, values in known.items()
    }


def ratios(ours: Sequence[Figures], theirs: Sequence[Figures]) -> Figures:
    """The median of the rounds' own ratios, which a slow spell of the machine moves least."""

    def ratio(name: str) -> float | None:
        pairs = ((one[name], other[name]) for one, other in zip(ours, theirs, strict=True))
        return _median([one / other for one, other in pairs if one is not None and other])

    return {name: ratio(name) for name in ours[0] if name not in ("requests", "failed")}


def failures(runs: Sequence[Run]) -> dict[str, int]:
    causes = Counter(turn.failure for run in runs for turn in run.turns if turn.failure)
    return dict(causes.most_common())


def other_models(runs: Sequence[Run]) -> dict[str, int]:
    names = (turn.other_model for run in runs for turn in run.turns)
    return dict(Counter(filter(None, names)).most_common())


def _median(values: list[float]) -> float | None:
    return statistics.median(values) if values else None
