"""What `briskgate compare --draft` found, as a table, JSON and a picture."""

from typing import Any

from briskgate.bench.figures import Figures
from briskgate.bench.presentation import ACCENT, PLAIN, new_figure, number, table, to_json, to_png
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
        figure = new_figure(8, 1.2 + 0.4 * len(self._names))
        axes = figure.subplots()
        places = range(len(self._names))
        rates = [speed["tokens_per_second"] or 0 for speed in self._speeds]
        bars = axes.barh(
            places, rates, color=[ACCENT if n == self._best else PLAIN for n in places]
        )
        axes.bar_label(bars, list(map(number, rates)), padding=2)
        axes.set_yticks(places, self._names)
        axes.invert_yaxis()
        axes.set_title(f"{self._candidates[0]}, tokens/s", fontweight="bold")
        return to_png(figure)
