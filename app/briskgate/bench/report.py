"""What `briskgate bench` found, as a table, JSON and a picture."""

from dataclasses import asdict
from typing import Any

from briskgate.bench import figures
from briskgate.bench.charts import Bar, bar_chart
from briskgate.bench.client import Target
from briskgate.bench.contest import Contest
from briskgate.bench.figures import GUESSES, PERCENTS, TIMES
from briskgate.bench.load import Run
from briskgate.bench.presentation import number, table, to_json

ROWS = {
    "tokens_per_second": "Tokens/s",
    **{f"{key}_p{p}_ms": f"{name} p{p}, ms" for key, name in TIMES.items() for p in PERCENTS},
    "prompt_tokens_mean": "Tokens in a prompt",
    "reply_tokens_mean": "Tokens in a reply",
    "requests_at_once": "Requests at once",
    "requests": "Requests",
    "failed": "Failed",
}


class Report:
    def __init__(self, contest: Contest, targets: list[Target], runs: list[list[Run]]) -> None:
        self._contest, self._targets, self._runs = contest, targets, runs
        self._rounds = [list(map(figures.summarize, each)) for each in runs]
        self._medians = list(map(figures.medians, self._rounds))
        self._ratios = figures.ratios(*self._rounds) if len(targets) == 2 else None

    @property
    def has_nothing_but_failures(self) -> bool:
        return any(each["failed"] == each["requests"] for each in self._medians)

    def text(self) -> str:
        names = ROWS | self._guess_rows()
        rows = [["", *(target.name for target in self._targets)]]
        rows += [[name, *(number(m[key]) for m in self._medians)] for key, name in names.items()]
        if self._ratios:
            column = ["Ratio", *(number(self._ratios.get(key), ".2f") for key in names)]
            rows = [[*row, cell] for row, cell in zip(rows, column, strict=True)]
        notes = []
        for target, runs in zip(self._targets, self._runs, strict=True):
            causes = list(figures.failures(runs).items())[:5]
            notes += [f"{target.name}: {count} failed with {cause}" for cause, count in causes]
            others = figures.other_models(runs).items()
            notes += [f"{target.name}: {count} were answered by {name}." for name, count in others]
            if any(t.tokens is None and not t.failure for run in runs for t in run.turns):
                notes.append(f"{target.name} reports no usage, so its chunks count as tokens.")
        return "\n\n".join([table(rows), *notes])

    def _guess_rows(self) -> dict[str, str]:
        """For the sources that made any."""
        return {
            f"{source}_{count}": f"Guesses {count}: {source}"
            for source, count in GUESSES
            if any(each[f"{source}_proposed"] for each in self._medians)
        }

    def json(self) -> bytes:
        servers: list[dict[str, Any]] = [
            {
                "name": target.name,
                "model": runs[0].model,
                "fields": target.fields,
                "figures": medians,
                "rounds": rounds,
                "failures": figures.failures(runs),
                "answered_by_others": figures.other_models(runs),
            }
            for target, runs, rounds, medians in zip(
                self._targets, self._runs, self._rounds, self._medians, strict=True
            )
        ]
        return to_json({"load": asdict(self._contest), "servers": servers, "ratios": self._ratios})

    def picture(self) -> bytes:
        def bars(keys: dict[str, str]) -> list[Bar]:
            servers = list(enumerate(zip(self._targets, self._medians, strict=True)))
            return [
                Bar(f"{target.name} {name}", found[key] or 0, number(found[key]), index == 0)
                for name, key in keys.items()
                for index, (target, found) in servers
            ]

        panels = {"Tokens/s": bars({"": "tokens_per_second"})} | {
            f"{TIMES[key]}, ms": bars({f"p{p}": f"{key}_p{p}_ms" for p in PERCENTS})
            for key in ("first_token", "inter_token", "reply")
        }
        workload = self._contest.workload
        users = f"{workload.users} user{'s' * (workload.users > 1)}"
        load = f"{workload.rate:g} chats a second" if workload.rate else users
        return bar_chart(f"{self._runs[0][0].model}, {load}", panels)
