"""briskgate compare"""

import argparse
from typing import Any

from briskgate.cli.arguments import (
    add_machine_flags,
    add_report_flags,
    report_outputs,
    share,
    within,
)
from briskgate.progress import say
from briskgate.settings import DEFAULT_MODEL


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
    if len(candidates) == 1:
        model, precision = candidates[0].model, candidates[0].precision
        precisions = ["none", "8bit", "4bit"] if precision == "auto" else ["none", precision]
        candidates = [Candidate(model, each, settings) for each in dict.fromkeys(precisions)]
    records = read_records(flags["data"] or SAMPLE, need_answers=True)
    json_file, picture = report_outputs(flags, "compare")
    if not flags["data"]:
        say("Using the built-in sample. For a result that holds for your task, pass --data.")
    if len(records) > flags["records"]:
        say(f"Scoring {flags['records']} of the {len(records)} records; --records sets that.")

    workload = Workload(users=flags["users"], max_tokens=flags["max_tokens"], has_set_lengths=True)
    chats, records = max(flags["chats"], flags["users"]), spread_over(records, flags["records"])
    results = compare(candidates, records, workload, chats, flags["rounds"])
    report = ComparisonReport(results, flags["max_loss"])
    print(report.text())
    method = {name: flags[name] for name in ("data", "chats", "users", "rounds", "max_tokens")}
    json_file.write(report.json(method | {"records": len(records)}))
    picture.write(report.picture())
    say(f"\nWrote {json_file} and {picture}")
