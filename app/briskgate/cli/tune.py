"""briskgate tune"""

import argparse
from typing import Any

from briskgate.cli.arguments import add_model_flags, model_output, share, within
from briskgate.extras import require_torch
from briskgate.progress import say


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = "Fine-tunes with LoRA. Repeat an interrupted command to resume it."
    parser.allow_abbrev = False
    add, default = parser.add_argument, " Default: %(default)s"
    add("--data", required=True, metavar="FILE", help="Chats. Only the answers are learnt.")
    judged_by = parser.add_mutually_exclusive_group().add_argument
    judged_by("--held-out", metavar="FILE", help="Chats to judge by.")
    judged_by("--split", type=share, default="10%", help="Or a share of the data. Default: 10%%")
    add("--merge", action="store_true", help="Write a whole model, not an adapter.")
    add("--epochs", type=within(float, 0.001, 1000), default=3.0, help=default)
    add("--batch-size", type=within(int, 1), default=8, metavar="CHATS", help=default)
    add("--learning-rate", type=within(float, 1e-8, 1), default=5e-4, metavar="RATE", help=default)
    add("--rank", type=within(int, 1, 1024), default=16, help=default)
    add("--max-length", type=within(int, 2), default=2048, help="In tokens, of a chat." + default)
    add("--restart", action="store_true", help="Discard an interrupted run.")
    add_model_flags(parser)
    parser.set_defaults(run=run)


def run(flags: dict[str, Any]) -> None:
    require_torch("briskgate tune", "tune")

    from briskgate.bench.presentation import table
    from briskgate.corpus.reader import read_records
    from briskgate.corpus.selection import split
    from briskgate.optimize.candidate import Candidate, favour_huge_pages, machine_settings

    out, settings = model_output(flags), machine_settings(flags)
    records = read_records(flags["data"], need_answers=True, allow_text=False)
    if flags["held_out"]:
        held_out = read_records(flags["held_out"], need_answers=True, allow_text=False)
    else:
        records, held_out = split(records, flags["split"], flags["seed"])

    favour_huge_pages()
    from briskgate.optimize.tune import Recipe, tune  # imports torch

    recipe = Recipe(**{name: flags[name] for name in Recipe.__annotations__})
    base, tuned = (Candidate(each, "auto", settings) for each in (flags["model"], flags["out"]))
    marks = tune(
        base, recipe, records, held_out, out, merge=flags["merge"], restart=flags["restart"]
    )
    say(f"Wrote {out}")
    if marks:
        loss = ["Loss per token", *(f"{each.loss:.3f}" for each in marks)]
        exact = ["Word for word", *(f"{each.exact:.0%}" for each in marks)]
        print(table([["Held-out answers", "Before", "After"], loss, exact]))
        if marks[1].loss >= marks[0].loss:
            say("\nThe held-out loss did not fall. Try more chats, fewer --epochs or a lower rate.")
    print(f"\n  {tuned.serve_line}")
