"""Rounds of one workload against one server, or several in turn."""

import random
from dataclasses import dataclass
from itertools import cycle, islice

import uvloop

from briskgate.bench.client import Target
from briskgate.bench.load import Run, Workload, play
from briskgate.bench.scripts import Filler, Script, with_opening
from briskgate.corpus.selection import spread_over
from briskgate.progress import progress


@dataclass(frozen=True, kw_only=True)
class Contest:
    workload: Workload
    chats: int  # in a round
    rounds: int
    filler_words: int = 0
    seed: int

    def run(self, targets: list[Target], scripts: list[Script]) -> list[list[Run]]:
        """For each target, its rounds."""
        chosen = list(islice(cycle(spread_over(scripts, self.chats)), self.chats))
        runs: list[list[Run]] = [[] for _ in targets]
        turns = sum(map(len, chosen)) * self.rounds * len(targets)
        with progress("Requests", turns, "req") as bar:
            for round_ in range(self.rounds):
                order = list(enumerate(targets))
                for index, target in reversed(order) if round_ % 2 else order:
                    visit = [each.url for each in targets[:index]].count(target.url)
                    chance = random.Random(f"{self.seed} {round_} {visit}")
                    fresh = self._make_new(chosen, chance)
                    runs[index].append(uvloop.run(play(target, self.workload, fresh, bar.update)))
        return runs

    def _make_new(self, scripts: list[Script], chance: random.Random) -> list[Script]:
        """A number opens each chat, or the server would find it in its prefix cache next round."""
        if self.workload.use_cache:
            chance = random.Random(0)
        filler = Filler() if self.filler_words else None
        return [
            with_opening(
                script,
                f"#{chance.randrange(1000, 10000)} "
                + (filler.notes(self.filler_words, chance) if filler else ""),
            )
            for script in scripts
        ]
