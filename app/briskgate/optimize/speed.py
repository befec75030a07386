"""How fast candidates are: each behind a real server, started afresh for every round."""

import httpx
import uvloop

from briskgate.bench import figures
from briskgate.bench.client import Target
from briskgate.bench.figures import Figures
from briskgate.bench.load import Workload, play
from briskgate.bench.scripts import Script
from briskgate.bench.server import private_server
from briskgate.errors import StartupError
from briskgate.optimize.candidate import Candidate
from briskgate.progress import progress
from briskgate.runners.hardware import release_gpu_memory
from briskgate.settings.schema import MEGABYTE


def measure_speeds(
    candidates: list[Candidate], scripts: list[Script], workload: Workload, rounds: int
) -> list[Figures]:
    """The medians of the rounds, with `memory_mb`, `weights_mb` and the `speedup` over the first.

    The candidates take turns, so that a slow spell of the machine falls on all, and only one is in
    memory at a time. Unless drafts are compared, speculation is off, since it would favour a model
    for repeating itself.
    """
    release_gpu_memory()
    flags = [] if any(each.draft for each in candidates) else ["--no-speculation"]
    found: list[list[Figures]] = [[] for _ in candidates]
    with progress("Timing", sum(map(len, scripts)) * rounds * len(candidates), "req") as bar:
        for _ in range(rounds):
            for candidate, its_rounds in zip(candidates, found, strict=True):
                bar.set_postfix_str(str(candidate), refresh=False)
                try:
                    with private_server(*candidate.serve_flags, *flags) as server:
                        target = Target("its server", server.url)
                        run = uvloop.run(play(target, workload, scripts, bar.update))
                        sizes = {
                            "memory_mb": server.megabytes(),
                            "weights_mb": _weights(server.url),
                        }
                    if causes := list(figures.failures([run])):
                        raise StartupError(f"A request failed with {causes[0]}")
                except StartupError as error:
                    raise StartupError(f"{candidate}: {error}") from None
                its_rounds.append(figures.summarize(run) | sizes)
    return [
        figures.medians(each) | {"speedup": figures.ratios(each, found[0])["tokens_per_second"]}
        for each in found
    ]


def _weights(url: str) -> float:
    status = httpx.get(f"{url.removesuffix('/v1')}/status", trust_env=False).json()
    return float(status["workers"][0]["weight_bytes"] / MEGABYTE)
