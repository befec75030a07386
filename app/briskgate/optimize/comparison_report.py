"""What `briskgate compare` found, as a table, JSON and a picture."""

from collections import Counter
from dataclasses import asdict
from pathlib import PurePath
from typing import Any

from briskgate.bench.charts import Point, scatter_chart
from briskgate.bench.presentation import (
    number,
    table,
    to_json,
)
from briskgate.optimize.compare import Result, recommend

SPEED_COLUMNS = {
    "First token, ms": "first_token_p50_ms",
    "Reply, ms": "reply_mean_ms",
    "Tokens/s": "tokens_per_second",
    "Weights, MB": "weights_mb",
    "Memory, MB": "memory_mb",
}


class ComparisonReport:
    def __init__(self, results: list[Result], max_loss: float) -> None:
        self._results, self._max_loss = results, max_loss
        self._best, self._names = recommend(results, max_loss), _short_names(results)

    def text(self) -> str:
        rows = [["Candidate", *SPEED_COLUMNS, "Bits/byte", "Loss", "KL", "Same top token"]]
        rows += [
            [
                name,
                *(number(result.speed[key]) for key in SPEED_COLUMNS.values()),
                f"{result.quality.bits_per_byte:.3f}",
                f"{result.extra_loss:+.1%}",
                number(result.quality.kl, ".4f"),
                number(result.quality.same_top_token, ".1%"),
            ]
            for name, result in zip(self._names, self._results, strict=True)
        ]
        reference, best = self._results[0], self._best
        verdict = (
            f"No candidate within {self._max_loss:.1%} of the loss of {self._names[0]} beats it"
        )
        if best is not reference:
            verdict = (
                f"The fastest within {self._max_loss:.1%} of the loss of {self._names[0]} is "
                f"{self._names[self._results.index(best)]}, "
                f"at {reference.reply_ms / best.reply_ms:.1f}x its speed"
            )
        if any(each.quality.kl is None for each in self._results):
            verdict = f"KL needs the reference's tokenizer and chat template.\n{verdict}"
        return f"{table(rows)}\n\n{verdict}:\n\n  {best.candidate.serve_line}"

    def json(self, method: dict[str, Any]) -> bytes:
        candidates = [
            {
                "candidate": str(each.candidate),
                "serve": each.candidate.serve_line,
                **{
                    k: getattr(each.facts, k) for k in ("runner", "device", "dtype", "quantization")
                },
                **each.speed,
                **asdict(each.quality),
                "extra_loss": each.extra_loss,
            }
            for each in self._results
        ]
        choice = {"max_loss": self._max_loss, "recommended": str(self._best.candidate)}
        return to_json({"method": method, **choice, "candidates": candidates})

    def picture(self) -> bytes:
        points = [
            Point(each.reply_ms, 100 * each.extra_loss, str(index), each is self._best)
            for index, each in enumerate(self._results, 1)
        ]
        return scatter_chart(
            title="Latency against quality: the lower left is best",
            x_title="Mean time for a reply, ms",
            y_title="Loss on the answers, % over the reference",
            points=points,
            y_limit=100 * self._max_loss,
            legend=[
                f"{point.label}: {name}{' (recommended)' * point.is_accented}"
                for point, name in zip(points, self._names, strict=True)
            ],
        )


def _short_names(results: list[Result]) -> list[str]:
    """With the precision that was loaded, and without the path unless that tells two apart."""

    def precision(result: Result) -> str:
        facts = result.facts
        return facts.dtype if facts.quantization == "none" else facts.quantization

    ends = Counter(PurePath(model).name for model in {each.candidate.model for each in results})
    models = [each.candidate.model for each in results]
    short = [name if ends[name := PurePath(m).name] == 1 and name else m for m in models]
    return [f"{name} {precision(each)}" for name, each in zip(short, results, strict=True)]
