"""briskgate prune"""

import argparse
from typing import TYPE_CHECKING, Any

from briskgate.cli.arguments import add_model_flags, model_output, share, within
from briskgate.errors import StartupError
from briskgate.extras import require_torch
from briskgate.progress import say

if TYPE_CHECKING:
    from briskgate.bench.figures import Figures
    from briskgate.optimize.prune import Stage

TIMED_CHATS, TIMED_ROUNDS = 4, 3
SPEED_ROWS = {
    "weights_mb": "Weights as served, MB",
    "first_token_p50_ms": "First token, ms",
    "tokens_per_second": "Tokens/s",
}


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = "Removes MLP channels, and whole layers if asked, and refits what is left."
    parser.allow_abbrev = False
    add, default = parser.add_argument, " Default: %(default)s"
    add("--ratio", type=share, required=True, help="The share of weights to remove, such as 0.15.")
    add("--layers", type=within(int, 0), default=0, help="Whole layers among them." + default)
    add("--data", metavar="FILE", help="Chats or text to calibrate on. By default the model's own.")
    add("--held-out", metavar="FILE", help="To judge by. By default a tenth of the above.")
    add("--calibration-tokens", type=within(int, 256), default=64_000, metavar="N", help=default)
    add(
        "--distill",
        type=within(int, 0),
        nargs="?",
        const=100_000,
        default=0,
        metavar="TOKENS",
        help="Then learn from the original, on %(const)s tokens unless another number is given.",
    )
    add("--learning-rate", type=within(float, 1e-8, 1), default=1e-4, metavar="RATE", help=default)
    add("--no-timing", action="store_true", help="Do not serve both models to time them.")
    add_model_flags(parser)
    parser.set_defaults(run=run)


def run(flags: dict[str, Any]) -> None:
    require_torch("briskgate prune", "tune")

    from briskgate.bench.load import Workload
    from briskgate.bench.scripts import to_script
    from briskgate.corpus.reader import SAMPLE, read_records
    from briskgate.optimize.candidate import Candidate, favour_huge_pages, machine_settings
    from briskgate.optimize.speed import measure_speeds

    if not (flags["ratio"] or flags["layers"]):
        raise StartupError("--ratio 0 removes nothing. Try 0.15, or add --layers.")
    out, settings = model_output(flags), machine_settings(flags)
    records, held_out = (flags[name] and read_records(flags[name]) for name in ("data", "held_out"))
    before, after = (Candidate(each, "auto", settings) for each in (flags["model"], flags["out"]))

    favour_huge_pages()
    from briskgate.optimize.prune import Recipe, prune  # imports torch

    names = ("ratio", "layers", "calibration_tokens", "learning_rate", "seed")
    recipe = Recipe(distill_tokens=flags["distill"], **{name: flags[name] for name in names})
    stages = prune(before, recipe, records or None, held_out or None, out)
    say(f"Wrote {out}")
    speeds = []
    try:
        if not flags["no_timing"]:
            scripts = list(map(to_script, read_records(SAMPLE)[:TIMED_CHATS]))
            workload = Workload(has_set_lengths=True)
            speeds = measure_speeds([before, after], scripts, workload, TIMED_ROUNDS)
    finally:
        print(f"{_table(stages, speeds)}\n\n  {after.serve_line}")


def _table(stages: "list[Stage]", speeds: "list[Figures]") -> str:
    from briskgate.bench.presentation import number, table

    def row(name: str, values: list[Any], form: str | None = None) -> list[str]:
        return [name, *(number(each, form) for each in values), f"{values[-1] / values[0]:.3f}"]

    between = [None] * (len(stages) - 2)
    return table(
        [
            ["", *(stage.name for stage in stages), "Ratio"],
            row("Weights, millions", [stage.weights / 1e6 for stage in stages], ".4g"),
            row("Layers", [stage.layers for stage in stages]),
            row("MLP width", [stage.width for stage in stages]),
            *(
                row(f"Perplexity, {text}", [stage.perplexities[text] for stage in stages], ".2f")
                for text in stages[0].perplexities
            ),
            *(
                row(name, [speeds[0][key], *between, speeds[1][key]])
                for key, name in SPEED_ROWS.items()
                if speeds
            ),
        ]
    )
