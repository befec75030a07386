"""briskgate bench"""

import argparse
import json
import os
import secrets
from typing import Any
from urllib.parse import urlsplit

from briskgate.cli.arguments import add_report_flags, base_url, report_outputs, within
from briskgate.errors import StartupError
from briskgate.progress import say


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = "Plays chats against an OpenAI-compatible server, or two in turn."
    parser.allow_abbrev = False
    add, default = parser.add_argument, " Default: %(default)s"
    add("urls", nargs="*", metavar="URL", help="One or two. Default: http://127.0.0.1:8000/v1")
    pace = parser.add_mutually_exclusive_group().add_argument
    pace("--users", type=within(int, 1, 10_000), default=1, help="Chatting at once." + default)
    pace("--rate", type=within(float, 0.001, 10_000), help="Or new chats per second.")
    add("--ramp", type=within(float, 0, 3600), default=0, help="Seconds over which users arrive.")
    add("--chats", type=within(int, 1, 100_000), help="In a round. Default: 2 a user, at least 8.")
    add("--rounds", type=within(int, 1, 1000), default=3, help=default)
    add("--max-tokens", type=within(int, 1), default=64, help="Of a reply." + default)
    add("--data", metavar="FILE", help="Chats to play. By default a built-in sample.")
    add("--system", metavar="TEXT", help="A system prompt, for chats that have none.")
    add("--filler", type=within(int, 0, 10**6), default=0, help="Words to put before each chat.")
    add("--cached", action="store_true", help="Repeat the same chats, and allow cached replies.")
    add("--remember", action="store_true", help="Let the server guess from its earlier replies.")
    add("--seed", type=int, help="Fixes the numbers that open the chats. By default they are new.")
    each = parser.add_argument_group("once for both servers, or once for each").add_argument
    each("--model", action="append", help="By default the first that the server lists.")
    each("--api-key", action="append", metavar="KEY", help="Or BRISKGATE_BENCH_KEY, for the first.")
    each("--body", action="append", type=_json_object, metavar="JSON", help="More request fields.")
    each("--name", action="append", help="For the report.")
    add_report_flags(parser, "bench")
    parser.set_defaults(run=run)


def run(flags: dict[str, Any]) -> None:
    from briskgate.bench.client import Target
    from briskgate.bench.contest import Contest
    from briskgate.bench.load import Workload
    from briskgate.bench.report import Report
    from briskgate.bench.scripts import to_script
    from briskgate.cli.serve import allow_many_connections
    from briskgate.corpus.reader import SAMPLE, read_records

    targets = [Target(*each) for each in _servers(flags)]
    scripts = [to_script(each, flags["system"]) for each in read_records(flags["data"] or SAMPLE)]
    json_file, picture = report_outputs(flags, "bench")
    enough = round(20 * flags["rate"]) if flags["rate"] else 2 * flags["users"]
    if (chats := flags["chats"] or max(8, enough)) < flags["users"]:
        raise StartupError(f"{flags['users']} users need at least as many --chats.")
    workload = Workload(
        users=flags["users"],
        rate=flags["rate"],
        ramp_seconds=flags["ramp"],
        max_tokens=flags["max_tokens"],
        use_cache=flags["cached"],
        may_remember=flags["remember"],
    )
    contest = Contest(
        workload=workload,
        chats=chats,
        rounds=flags["rounds"],
        filler_words=flags["filler"],
        seed=secrets.randbits(32) if flags["seed"] is None else flags["seed"],
    )
    allow_many_connections()
    report = Report(contest, targets, contest.run(targets, scripts))
    print(report.text())
    json_file.write(report.json())
    picture.write(report.picture())
    say(f"\nWrote {json_file} and {picture}")
    if report.has_nothing_but_failures:
        raise StartupError("Every request to a server failed.")


def _servers(flags: dict[str, Any]) -> list[tuple[str, str, str | None, str | None, Any]]:
    """The name, URL, model, key and fields of each."""
    urls = list(map(base_url, flags["urls"] or ["127.0.0.1:8000"]))
    if len(urls) > 2:
        raise StartupError(f"Give one URL or two, not {len(urls)}.")

    def for_each(flag: str, default: list[Any]) -> list[Any]:
        given = flags[flag.replace("-", "_")]
        if given and len(given) > len(urls):
            raise StartupError(f"--{flag} is given {len(given)} times, for {len(urls)} URL.")
        return list((given * 2 if given else default)[: len(urls)])

    names = for_each("name", [urlsplit(url).netloc.rpartition("@")[2] for url in urls])
    if len(set(names)) < len(names):
        names = [f"{name} ({n})" for n, name in enumerate(names, 1)]
    keys = for_each("api-key", [os.environ.get("BRISKGATE_BENCH_KEY"), None])
    if not all(key.isascii() and key.isprintable() and " " not in key for key in keys if key):
        raise StartupError("An API key holds a space, or a character that a header cannot carry.")
    models, bodies = for_each("model", [None, None]), for_each("body", [{}, {}])
    return list(zip(names, urls, models, keys, bodies, strict=True))


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict) and json.dumps(value, allow_nan=False):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f'{text!r} is not a JSON object, such as {{"top_p": 0.9}}')
