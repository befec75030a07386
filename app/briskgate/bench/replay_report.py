"""What `briskgate replay` found, as a table, JSON and a picture."""

from typing import Any, NamedTuple

from briskgate.bench.charts import Point, scatter_chart
from briskgate.bench.presentation import number, table, to_json
from briskgate.bench.replay import Hit, interval


class Row(NamedTuple):
    threshold: float
    hits: int
    wrong_hits: int
    hit_share: float  # of the questions
    wrong_share: float | None  # of the hits
    wrong_bound: float | None  # the top of that share's 95% confidence interval


class ReplayReport:
    def __init__(self, hits: dict[float, list[Hit]], questions: int, max_wrong: float) -> None:
        """`hits` is by threshold."""
        self._hits = hits
        self._max_wrong = max_wrong
        self._rows = []
        for threshold, found in sorted(hits.items()):
            wrong = sum(hit.is_wrong for hit in found)
            share = wrong / len(found) if found else None
            bound = interval(wrong, len(found))[1] if found else None
            hit_share = len(found) / questions
            self._rows.append(Row(threshold, len(found), wrong, hit_share, share, bound))
        # The share itself would pick a threshold that was lucky on these questions.
        sound = [row for row in self._rows if row.wrong_bound and row.wrong_bound <= max_wrong]
        self._best = sound[0] if sound else None

    def text(self) -> str:
        rows = [["Threshold", "Hits", "Of questions", "Wrong", "Of hits", "At most"]]
        for threshold, hits, wrong, hit_share, wrong_share, wrong_bound in self._rows:
            counts = [number(hits), f"{hit_share:.1%}", number(wrong), number(wrong_share, ".1%")]
            rows.append([f"{threshold:g}", *counts, number(wrong_bound, ".1%")])
        bound = f"at most {self._max_wrong:.1%} wrong, at 95% confidence"
        verdict = f"No threshold gives {bound}. More questions would narrow the bounds."
        if self._best:
            flags = f"--cache-matching semantic --semantic-threshold {self._best.threshold:g}"
            verdict = f"The most hits with {bound}:\n\n  {flags}"
        return f"{table(rows)}\n\n{verdict}"

    def json(self, method: dict[str, Any]) -> bytes:
        def mistake(hit: Hit) -> dict[str, Any]:
            pair = {"asked": hit.asked._asdict(), "answered": hit.answered._asdict()}
            return pair | {"similarity": round(hit.similarity, 4)}

        thresholds = [
            row._asdict()
            | {"mistakes": [mistake(h) for h in self._hits[row.threshold] if h.is_wrong]}
            for row in self._rows
        ]
        recommended = self._best.threshold if self._best else None
        return to_json({"method": method, "recommended": recommended, "thresholds": thresholds})

    def picture(self) -> bytes:
        points = [
            Point(
                x=100 * row.hit_share,
                y=100 * (row.wrong_share or 0),
                label=f"{row.threshold:g}",
                is_accented=row is self._best,
            )
            for row in self._rows
        ]
        titles = ("The semantic cache, by threshold", "Hits, % of questions", "Wrong, % of hits")
        return scatter_chart(*titles, points, y_limit=100 * self._max_wrong)
