"""How well a candidate predicts the user's answers, on the very runner that would serve it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from briskgate.engine.batch import Batch, Span
from briskgate.errors import StartupError
from briskgate.optimize.candidate import SCORED_AT_ONCE
from briskgate.optimize.examples import Example
from briskgate.runners.runner import Runner

# Whole distributions would take gigabytes. The rest count as one token, which can only lower the
# KL, and by little.
LIKELIEST = 2048


class Expectation(NamedTuple):
    """The reference's prediction of one token."""

    tokens: np.ndarray  # the likeliest
    logprobs: np.ndarray


@dataclass(frozen=True)
class Quality:
    bits_per_byte: float
    kl: float | None  # from the reference; None if its tokens differ
    same_top_token: float | None


class Scorer:
    """The first candidate that it scores is the reference."""

    def __init__(self) -> None:
        self._reference: tuple[list[Example], list[Expectation]] | None = None

    def score(
        self, runner: Runner, examples: list[Example], size: int, advance: Callable[[int], object]
    ) -> Quality:
        """`size` is the bytes of the scored text."""
        if is_reference := self._reference is None:
            self._reference = examples, []
        expected = self._reference[1] if self._reference[0] == examples else None
        loss, divergences, agreements = 0.0, list[float](), list[bool]()
        for token, logprobs in _predictions(runner, examples, advance):
            loss -= logprobs[token]
            if expected is None:
                continue
            if is_reference:
                expected.append(_expect(logprobs))
            tokens, theirs = expected[len(agreements)]
            divergences.append(_divergence(theirs, logprobs.take(tokens, mode="clip")))
            agreements.append(bool(logprobs.argmax() == tokens[0]))
        if not math.isfinite(loss):
            raise StartupError("It gives NaN or infinite logits. Leave it out, or widen its dtype.")
        kl, same = (float(np.mean(each)) if each else None for each in (divergences, agreements))
        return Quality(float(loss) / math.log(2) / size, kl, same)


def _predictions(
    runner: Runner, examples: list[Example], advance: Callable[[int], object]
) -> Iterator[tuple[int, np.ndarray]]:
    """Each scored token, and the log-probabilities that the model gave for its place."""
    for tokens, scored in examples:
        kv_blocks = math.ceil(len(tokens) / runner.facts.block_tokens)
        blocks = list(range(kv_blocks))
        state = list(range(kv_blocks, kv_blocks + runner.facts.state_blocks))
        wanted = set(scored)
        for start in range(0, len(tokens) - 1, SCORED_AT_ONCE):
            stop = min(start + SCORED_AT_ONCE, len(tokens) - 1)
            first = min(wanted.intersection(range(start + 1, stop + 1)), default=stop + 1)
            logits = runner.forward(
                Batch([Span(tokens[start:stop], start, blocks, stop + 1 - first, state)])
            )
            for at, row in enumerate(logits, first):
                if at in wanted:
                    shifted = row.astype(np.float64) - row.max()
                    yield tokens[at], shifted - np.log(np.exp(shifted).sum())
        advance(1)


def _expect(logprobs: np.ndarray) -> Expectation:
    count = min(LIKELIEST, len(logprobs))
    tokens = np.sort(np.argpartition(logprobs, -count)[-count:]).astype(np.int32)
    tokens = tokens[np.argsort(-logprobs[tokens], kind="stable")]
    return Expectation(tokens, logprobs[tokens].astype(np.float32))


def _divergence(expected: np.ndarray, found: np.ndarray) -> float:
    p, q = np.exp(expected.astype(np.float64)), np.exp(found)
    p_rest, q_rest = (max(1 - each.sum(), 1e-9) for each in (p, q))
    return max(0.0, float(p @ (expected - found) + p_rest * np.log(p_rest / q_rest)))
