"""Turns a draft model's logits into guesses, with chances learnt from its record."""

import numpy as np

from briskgate.engine.drafts.proposer import Guess, HitRate
from briskgate.runners.sampling import Distribution, Sampler

LEVELS = 10  # of confidence
LEARNING_RATE = 0.03
PRIOR_HIT_RATE = 0.7
RECOVERY = 0.001  # towards the prior with each token not guessed, or a bad spell would be final
NEIGHBOUR_DISTANCE = 0.05  # past the edge of the drawn token, so that slivers are stepped over
BAND = 8192  # token ids
BAND_PRICE = 0.01  # the share of a reply's tokens that a band must hold, to be worth its time
BAND_MEMORY = 1000  # tokens


class Record:
    """For one scope, and either its greedy requests or its sampled ones.

    Tokenizers number the commonest tokens first, so a draft's head can stop early. How early
    depends on the language, and is learnt from the replies.
    """

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size  # the served model's. A draft's may be padded otherwise
        self._bands = np.ones(-(-vocab_size // BAND))  # how many recent tokens lay in each
        self.overall = HitRate(PRIOR_HIT_RATE, LEARNING_RATE)
        middles = [(level + 0.5) / LEVELS for level in range(LEVELS)]
        self._firsts = [HitRate(0.25 + 0.75 * middle, LEARNING_RATE) for middle in middles]
        self._seconds = [HitRate(0.03 + 0.3 * middle, LEARNING_RATE) for middle in middles]

    @property
    def likely_tokens(self) -> int:
        """How many ids, from 0 on, are worth their logits."""
        worths = np.cumsum(self._bands / self._bands.sum() - BAND_PRICE)
        return min(self._vocab_size, BAND * (1 + int(worths.argmax())))

    def guesses(self, sampler: Sampler, logits: np.ndarray) -> list[Guess]:
        likely = logits[: self.likely_tokens]
        padded = np.full(self._vocab_size, -np.inf, np.float32)
        padded[: len(likely)] = likely
        scores = sampler.scores(padded)[: len(likely)]
        if not np.isfinite(scores.max()):  # a damaged draft, or a grammar that allows none of them
            return []
        candidates = _likeliest(scores) if sampler.sampling.is_greedy else _drawn(scores, sampler)
        return [
            Guess(token, rates[min(int(confidence * LEVELS), LEVELS - 1)])
            for (token, confidence), rates in zip(
                candidates, (self._firsts, self._seconds), strict=False
            )
        ]

    def note(self, guesses: list[Guess] | None, token: int) -> None:
        self._bands *= 1 - 1 / BAND_MEMORY
        self._bands[token // BAND] += 1
        if guesses:
            self.overall.note(guesses[0].token == token)
        elif self.overall.chance < PRIOR_HIT_RATE:
            self.overall.chance += RECOVERY * (PRIOR_HIT_RATE - self.overall.chance)


def _likeliest(scores: np.ndarray) -> list[tuple[int, float]]:
    """The top two, each with its share of the most probability that it could have."""
    first = int(scores.argmax())
    weights = np.exp(scores - scores[first])
    total = float(weights.sum())
    weights[first] = 0
    second = int(weights.argmax())
    return [
        (first, 1 / total),
        *([(second, 2 * weights[second] / total)] if weights[second] else []),
    ]


def _drawn(scores: np.ndarray, sampler: Sampler) -> list[tuple[int, float]]:
    """Both models draw at the same point. The served model's intervals lie a little to one side of
    the draft's, so a point deep inside one is safe, and one near an edge may fall beside it."""
    distribution = Distribution(scores, sampler.sampling)
    point = sampler.point
    start, end = distribution.interval_at(point)
    # The ends of the whole range are the same for both models, so they are no edges.
    below = point - start if start > NEIGHBOUR_DISTANCE else 1.0
    above = end - point if end < 1 - NEIGHBOUR_DISTANCE else 1.0
    margin = min(below, above)
    candidates = [(distribution.token_at(point), min(end - start, (2 * margin) ** 0.5))]
    if margin < 1:
        beyond = start - NEIGHBOUR_DISTANCE if below < above else end + NEIGHBOUR_DISTANCE
        start, end = distribution.interval_at(beyond)
        candidates.append(
            (distribution.token_at(beyond), (end - start) / (end - start + 2 * margin))
        )
    return candidates
