"""briskgate compare"""

import argparse
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from briskgate.cli.arguments import (
    add_machine_flags,
    add_report_flags,
    report_outputs,
    share,
    within,
)
from briskgate.errors import StartupError
from briskgate.extras import require_torch
from briskgate.outputs import Output
from briskgate.progress import say
from briskgate.settings.schema import DEFAULT_MODEL

if TYPE_CHECKING:
    from briskgate.optimize.candidate import Candidate
    from briskgate.optimize.comparison_report import ComparisonReport
    from briskgate.optimize.draft_report import DraftReport


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = "Times candidates behind real servers, and scores them on your answers."
    parser.allow_abbrev = False
    add, default = parser.add_argument, " Default: %(default)s"
    add(
        "candidates",
        nargs="*",
        metavar="MODEL[:PRECISION]",
        help="The first is the reference. PRECISION is auto, none, 8bit, 4bit or a dtype. "
        "One model alone is compared unquantized, at 8bit and at 4bit.",
    )
    add(
        "--draft",
        action="append",
        metavar="MODEL[:8bit|:4bit]",
        help="Time one model alone and with this draft. Repeat it for more.",
    )
    add("--data", metavar="FILE", help="Chats with their answers, or text. By default a sample.")
    add("--max-loss", type=share, default="2%", help="Over the reference's. Default: 2%%")
    add("--records", type=within(int, 1), default=200, help="The most that are scored." + default)
    add("--chats", type=within(int, 1), default=6, help="How many are timed." + default)
    add("--users", type=within(int, 1, 256), default=1, help="Chatting at once." + default)
    add("--rounds", type=within(int, 1, 100), default=3, help=default)
    add("--max-tokens", type=within(int, 1), default=64, help="Of a timed reply." + default)
    add_report_flags(parser, "compare")
    add_machine_flags(parser)
    parser.set_defaults(run=run)


def run(flags: dict[str, Any]) -> None:
    require_torch("briskgate compare", "tune")

    from briskgate.bench.load import Workload
    from briskgate.corpus.reader import SAMPLE, read_records
    from briskgate.corpus.selection import spread_over
    from briskgate.optimize.candidate import Candidate, machine_settings
    from briskgate.optimize.compare import compare
    from briskgate.optimize.comparison_report import ComparisonReport

    settings = machine_settings(flags)
    candidates = [
        Candidate.parse(each, settings) for each in flags["candidates"] or [DEFAULT_MODEL]
    ]
    if flags["draft"]:
        return _compare_drafts(candidates, flags)
    if len(candidates) == 1:
        model, precision = candidates[0].model, candidates[0].precision
        precisions = ["none", "8bit", "4bit"] if precision == "auto" else ["none", precision]
        candidates = [Candidate(model, each, settings) for each in dict.fromkeys(precisions)]
    records = read_records(flags["data"] or SAMPLE, need_answers=True)
    outputs = report_outputs(flags, "compare")
    if not flags["data"]:
        say("Using the built-in sample. For a result that holds for your task, pass --data.")
    if len(records) > flags["records"]:
        say(f"Scoring {flags['records']} of the {len(records)} records; --records sets that.")

    workload = Workload(users=flags["users"], max_tokens=flags["max_tokens"], has_set_lengths=True)
    chats, records = max(flags["chats"], flags["users"]), spread_over(records, flags["records"])
    results = compare(candidates, records, workload, chats, flags["rounds"])
    report = ComparisonReport(results, flags["max_loss"])
    return _publish(report, outputs, _method(flags) | {"records": len(records)})


def _compare_drafts(models: "list[Candidate]", flags: dict[str, Any]) -> None:
    from briskgate.bench.load import Workload
    from briskgate.corpus.reader import SAMPLE, read_records
    from briskgate.optimize.compare import compare_drafts
    from briskgate.optimize.draft_report import DraftReport

    if len(flags["candidates"]) != 1:
        raise StartupError("With --draft, name the one model that the drafts are for.")
    candidates = [replace(models[0], draft=each) for each in (None, *flags["draft"])]
    records = read_records(flags["data"] or SAMPLE)
    outputs = report_outputs(flags, "compare")
    workload = Workload(users=flags["users"], max_tokens=flags["max_tokens"])
    chats = max(flags["chats"], flags["users"])
    speeds = compare_drafts(candidates, records, workload, chats, flags["rounds"])
    _publish(DraftReport(candidates, speeds), outputs, _method(flags))


def _method(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: flags[name] for name in ("data", "chats", "users", "rounds", "max_tokens")}


def _publish(
    report: "ComparisonReport | DraftReport", outputs: tuple[Output, Output], method: dict[str, Any]
) -> None:
    json_file, picture = outputs
    print(report.text())
    json_file.write(report.json(method))
    picture.write(report.picture())
    say(f"\nWrote {json_file} and {picture}")
