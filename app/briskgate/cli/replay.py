"""briskgate replay"""

import argparse
import random
from typing import TYPE_CHECKING, Any

from briskgate.cli.arguments import add_report_flags, report_outputs, share, within
from briskgate.errors import StartupError
from briskgate.progress import progress, say
from briskgate.settings.schema import DEFAULT_SEMANTIC_MODEL, DEFAULT_SEMANTIC_THRESHOLD

if TYPE_CHECKING:
    from briskgate.bench.replay import Labelled

THRESHOLDS = (0.8, 0.83, DEFAULT_SEMANTIC_THRESHOLD, 0.87, 0.9, 0.92, 0.94, 0.96, 0.98)


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = "Counts the semantic cache's hits and wrong hits on your own questions."
    parser.allow_abbrev = False
    add = parser.add_argument
    default = " Default: %(default)s"
    add("data", metavar="FILE", help="Questions, each with a label that its rewordings share.")
    add("--semantic-model", default=DEFAULT_SEMANTIC_MODEL, metavar="MODEL", help=default)
    add("--threshold", type=within(float, 0.01, 1), action="append", help="Repeat it for more.")
    add("--max-wrong", type=share, default="3%", help="Of the hits. Default: 3%%")
    add("--records", type=within(int, 2), default=10_000, help="The most that are used." + default)
    add("--seed", type=within(int, 0, 2**31), default=0, help="Of their order." + default)
    add("--cache-dir", metavar="DIR", help="As in serve.")
    add_report_flags(parser, "replay")
    parser.set_defaults(run=run)


def run(flags: dict[str, Any]) -> None:
    from briskgate.bench.replay import encode, replay
    from briskgate.bench.replay_report import ReplayReport
    from briskgate.bench.server import private_server

    everything = _read_labelled(flags["data"])
    json_file, picture = report_outputs(flags, "replay")
    count = min(len(everything), flags["records"])
    labelled = random.Random(flags["seed"]).sample(everything, count)
    if count < len(everything):
        say(f"Replaying {count:,} of the {len(everything):,} questions; --records sets that.")
    folder = ["--cache-dir", flags["cache_dir"]] if flags["cache_dir"] else []
    with private_server("--model", flags["semantic_model"], "--device", "cpu", *folder) as server:
        questions = encode(server.url, [each.text for each in labelled])

    thresholds = set(flags["threshold"] or THRESHOLDS)
    hits = {}
    with progress("Replaying", len(thresholds), "thresholds") as bar:
        for threshold in thresholds:
            hits[threshold] = list(replay(labelled, questions, threshold))
            bar.update()
    report = ReplayReport(hits, count, flags["max_wrong"])
    print(report.text())
    method = {name: flags[name] for name in ("data", "semantic_model", "seed")}
    json_file.write(report.json(method | {"questions": count}))
    picture.write(report.picture())
    say(f"\nWrote {json_file}, which lists each wrong hit, and {picture}")


def _read_labelled(name: str) -> "list[Labelled]":
    from briskgate.bench.replay import Labelled
    from briskgate.corpus.reader import read_records

    labelled = []
    for record in read_records(name, need_answers=True, allow_text=False, is_labelled=True):
        turns = [message for message in record.messages if message.role != "system"]
        if [message.role for message in turns] != ["user", "assistant"]:
            raise StartupError(
                f"{name}, line {record.line}: it should be one question and its label."
            )
        label = " ".join(turns[1].content.casefold().split())
        labelled.append(Labelled(turns[0].content.strip(), label))
    return labelled
