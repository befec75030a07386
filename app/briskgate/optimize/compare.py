"""Measures candidates on the user's chats, and picks the fastest that is good enough."""

from dataclasses import dataclass

from msgspec.structs import replace

from briskgate.bench.figures import Figures
from briskgate.bench.load import Workload
from briskgate.bench.scripts import to_script
from briskgate.corpus.record import Record
from briskgate.corpus.selection import spread_over
from briskgate.errors import StartupError
from briskgate.optimize.candidate import Candidate
from briskgate.optimize.examples import Encoder, tell_of_the_too_long
from briskgate.optimize.quality import Quality, Scorer
from briskgate.optimize.speed import measure_speeds
from briskgate.progress import progress
from briskgate.protocol import ModelFacts, Source
from briskgate.runners.hardware import release_gpu_memory
from briskgate.runners.loader import load_runner, plan_model
from briskgate.runners.source import prepare


@dataclass(frozen=True)
class Result:
    candidate: Candidate
    facts: ModelFacts
    speed: Figures
    quality: Quality
    extra_loss: float  # as a share of the reference's

    @property
    def reply_ms(self) -> float:
        return self.speed["reply_mean_ms"] or 0.0


def compare(
    candidates: list[Candidate], records: list[Record], workload: Workload, chats: int, rounds: int
) -> list[Result]:
    """The first candidate is the reference. All records are scored, and `chats` of them timed."""
    sources = [prepare(candidate.load) for candidate in candidates]
    encoders = list(map(Encoder, sources))
    records = _that_fit_all(records, encoders)
    scripts = list(map(to_script, spread_over(records, chats)))
    speeds = measure_speeds(candidates, scripts, workload, rounds)  # while no runner is loaded here

    scorer, results = Scorer(), list[Result]()
    for candidate, source, encoder, speed in zip(
        candidates, sources, encoders, speeds, strict=True
    ):
        try:
            facts, quality = _score(scorer, candidate, source, encoder, records)
        except (StartupError, MemoryError) as error:
            raise StartupError(f"{candidate}: {error}") from None
        release_gpu_memory()
        reference = results[0].quality if results else quality
        extra_loss = quality.bits_per_byte / reference.bits_per_byte - 1
        results.append(Result(candidate, facts, speed, quality, extra_loss))
    return results


def compare_drafts(
    candidates: list[Candidate], records: list[Record], workload: Workload, chats: int, rounds: int
) -> list[Figures]:
    for candidate in candidates:  # so that a bad one is refused before any is timed
        plan_model(candidate.load)
    scripts = list(map(to_script, spread_over(records, chats)))
    return measure_speeds(candidates, scripts, workload, rounds)


def recommend(results: list[Result], max_loss: float) -> Result:
    return min((each for each in results if each.extra_loss <= max_loss), key=lambda r: r.reply_ms)


def _that_fit_all(records: list[Record], encoders: list[Encoder]) -> list[Record]:
    """Losses compare only over the same text."""
    fits = [all(each.encode(record) is not None for each in encoders) for record in records]
    too_long = [record for record, does in zip(records, fits, strict=True) if not does]
    tell_of_the_too_long(too_long, len(records), "the data", min(e.longest for e in encoders))
    return [record for record, does in zip(records, fits, strict=True) if does]


def _score(
    scorer: Scorer, candidate: Candidate, source: Source, encoder: Encoder, records: list[Record]
) -> tuple[ModelFacts, Quality]:
    # Without end tokens, which hold no bytes, and which a base model has no reason to expect.
    examples = [each for r in records for each in encoder.encode(r, with_ends=False) or ()]
    if not (size := sum(map(encoder.scored_bytes, examples))):
        raise StartupError("The data holds no text to score.")
    load = replace(candidate.load, source=source)
    runner, _ = load_runner(load, source, plan_model(load).plan)
    if (longest := max(len(each.tokens) for each in examples)) > runner.facts.context:
        context = runner.facts.context
        raise StartupError(f"Its context is {context} tokens here, and a record has {longest}.")
    with progress(f"Scoring {candidate}", len(examples), "chat") as bar:
        return runner.facts, scorer.score(runner, examples, size, bar.update)
