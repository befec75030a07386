"""What `briskgate compare --draft` found, as a table, JSON and a picture."""

from typing import Any

from briskgate.bench.charts import Bar, bar_chart
from briskgate.bench.figures import Figures
from briskgate.bench.presentation import number, table, to_json
from briskgate.optimize.candidate import Candidate

COLUMNS = {
    "First token, ms": ("first_token_p50_ms", None),
    "Tokens/s": ("tokens_per_second", None),
    "Speed": ("speedup", ".2f"),
    "Proposed": ("model_proposed", None),
    "Accepted": ("model_accepted", None),
    "Memory, MB": ("memory_mb", None),
}


class DraftReport:
    """The first candidate has no draft. All give the same replies, so only speed is compared."""

    def __init__(self, candidates: list[Candidate], speeds: list[Figures]) -> None:
        self._candidates = candidates
        self._speeds = speeds
        self._names = [each.draft or "No draft" for each in candidates]
        self._best = max(range(len(speeds)), key=lambda index: speeds[index]["speedup"] or 0)

    def text(self) -> str:
        rows = [["Draft", *COLUMNS]]
        rows += [
            [name, *(number(speed[key], form) for key, form in COLUMNS.values())]
            for name, speed in zip(self._names, self._speeds, strict=True)
        ]
        verdict = "The fastest, with the same replies" if self._best else "No draft makes it faster"
        return f"{table(rows)}\n\n{verdict}:\n\n  {self._candidates[self._best].serve_line}"

    def json(self, method: dict[str, Any]) -> bytes:
        drafts = [
            {"draft": each.draft, "serve": each.serve_line, **speed}
            for each, speed in zip(self._candidates, self._speeds, strict=True)
        ]
        best = self._candidates[self._best]
        choice = {"model": str(self._candidates[0]), "recommended": best.draft}
        return to_json({"method": method, **choice, "drafts": drafts})

    def picture(self) -> bytes:
        rates = [speed["tokens_per_second"] for speed in self._speeds]
        bars = [
            Bar(name, rate or 0, number(rate), is_accented=index == self._best)
            for index, (name, rate) in enumerate(zip(self._names, rates, strict=True))
        ]
        return bar_chart(str(self._candidates[0]), {"Tokens/s": bars})
