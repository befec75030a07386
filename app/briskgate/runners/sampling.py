"""Chooses a token from logits. The only randomness is a hash of the seed and the position."""

import copy
import hashlib
import math
import struct
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from briskgate.protocol import Generate, Logprobs, Sampling
from briskgate.runners.constraint import Constraint
from briskgate.runners.sections import SectionGuard
from briskgate.runners.thinking import ThoughtGuard

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class NonFiniteLogitsError(Exception):
    pass


class Adjustments(NamedTuple):
    """What turns a row of logits into scores, in this order."""

    repeated: np.ndarray = np.empty(0, np.int64)  # the ids that take the repetition penalty
    additions: Sequence[tuple[np.ndarray, np.ndarray]] = ()  # ids, and a float32 for each
    allowed: np.ndarray | None = None  # by the grammar, as bool [vocabulary]

    @property
    def is_empty(self) -> bool:
        return not (len(self.repeated) or self.additions or self.allowed is not None)


class Drawn(NamedTuple):
    """A token that was chosen on the device where the logits are."""

    token: int | None  # None if something is wrong, which the host is to find out
    logprobs: Logprobs | None
    fetch_logits: Callable[[], np.ndarray]


class Sampler:
    """For one sequence: it remembers what was chosen, for the penalties."""

    def __init__(self, request: Generate) -> None:
        self._request = request
        self.sampling = request.sampling
        self._bias_ids = np.fromiter(request.sampling.logit_bias, np.int64)
        self._biases = np.fromiter(request.sampling.logit_bias.values(), np.float32)
        self._seen = set(request.prompt) if request.sampling.repetition_penalty != 1 else set()
        self._seen.update(request.resumed)
        self._counts: Counter[int] = Counter(request.resumed)
        self.generated = len(request.resumed)
        self.constraint: Constraint | ThoughtGuard | SectionGuard | None = None

    def constrain(self, constraint: Constraint | ThoughtGuard | SectionGuard) -> None:
        for token in self._request.resumed:
            constraint.take(token)
        self.constraint = constraint

    def choose(self, logits: np.ndarray | Drawn) -> tuple[int, Logprobs | None]:
        """Logprobs are the model's own, before penalties, bias and temperature."""
        if isinstance(logits, Drawn):
            return self._confirm(logits)
        best = int(logits.argmax())  # or the first NaN
        _require_finite(logits[best])
        scores = self.scores(logits)
        token = best if scores is logits and self.sampling.is_greedy else self._pick(scores)
        while self.constraint and not self.constraint.take(token):
            scores[token] = -np.inf
            token = self._pick(scores)
        self._count(token)
        wanted = self.sampling.logprobs
        return token, None if wanted is None else _logprobs(logits, token, wanted)

    @property
    def point(self) -> float:
        """Where in the cumulative distribution the next token is drawn."""
        return uniform(self._request.seed, len(self._request.prompt) + self.generated)

    @property
    def top_logits(self) -> int:
        """How many of the largest logits decide its next choices, or 0 if any may."""
        sampling = self.sampling
        if self._adjusts or sampling.logprobs is not None:
            return 0
        return 1 if sampling.is_greedy else max(0, sampling.top_k)

    def scores(self, logits: np.ndarray) -> np.ndarray:
        """With the penalties, the bias and the grammar. `logits` itself if there are none."""
        return self._adjust(logits.copy()) if self._adjusts else logits

    def adjustments(self, vocab_size: int) -> Adjustments:
        sampling = self.sampling
        repeated = np.fromiter(self._seen if sampling.repetition_penalty != 1 else (), np.int64)
        additions = []
        if sampling.presence_penalty or sampling.frequency_penalty:
            counts = np.fromiter(self._counts.values(), np.float32)
            penalties = sampling.presence_penalty + sampling.frequency_penalty * counts
            additions.append((np.fromiter(self._counts, np.int64), -penalties))
        if sampling.logit_bias:
            additions.append((self._bias_ids, self._biases))
        if self.constraint and self.constraint.is_active:
            return Adjustments(repeated, additions, self.constraint.allowed(vocab_size))
        if self.generated < sampling.min_tokens:
            ends = np.array(self._request.end_tokens, np.int64)
            additions.append((ends, np.full(len(ends), -np.inf, np.float32)))
        return Adjustments(repeated, additions)

    def after(self, tokens: list[int]) -> "Sampler":
        """A copy that has gone on to choose these. Raises GrammarError if it could not have."""
        other = copy.copy(self)
        if not self._adjusts:
            other.generated += len(tokens)
            return other
        other._seen = self._seen.copy()
        other._counts = self._counts.copy()
        other.constraint = self.constraint and self.constraint.copy()
        for token in tokens:
            if other.constraint:
                other.constraint.take(token)
            other._count(token)
        return other

    def _confirm(self, drawn: Drawn) -> tuple[int, Logprobs | None]:
        if drawn.token is None or (self.constraint and not self.constraint.take(drawn.token)):
            return self.choose(drawn.fetch_logits())
        self._count(drawn.token)
        return drawn.token, drawn.logprobs

    def _count(self, token: int) -> None:
        self._seen.add(token)
        self._counts[token] += 1
        self.generated += 1

    @property
    def _adjusts(self) -> bool:
        sampling = self.sampling
        penalties = sampling.presence_penalty, sampling.frequency_penalty
        is_early = self.generated < sampling.min_tokens
        is_steered = sampling.logit_bias or self.constraint
        return bool(any(penalties) or sampling.repetition_penalty != 1 or is_early or is_steered)

    def _pick(self, scores: np.ndarray) -> int:
        if self.sampling.is_greedy:
            return int(scores.argmax())
        return draw(scores, self.sampling, self.point)

    def _adjust(self, scores: np.ndarray) -> np.ndarray:
        repeated, additions, allowed = self.adjustments(len(scores))
        seen = scores[repeated]
        penalty = self.sampling.repetition_penalty
        scores[repeated] = np.where(seen > 0, seen / penalty, seen * penalty)
        for ids, values in additions:
            scores[ids] += values
        if allowed is not None:
            np.putmask(scores, ~allowed, -np.inf)
        return scores


def score(logits: np.ndarray, token: int, alternatives: int) -> Logprobs:
    """Of a prompt's token, given the logits of the position before it."""
    _require_finite(logits.max())
    return _logprobs(logits, token, alternatives)


def _require_finite(best: float) -> None:
    if not math.isfinite(best):
        raise NonFiniteLogitsError


def uniform(seed: int, position: int) -> float:
    """In [0, 1)."""
    bits = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    return (int.from_bytes(bits) >> 11) / 2**53


class Distribution:
    """The tokens that may be drawn, laid end to end from 0 to 1 in order of id."""

    def __init__(self, scores: np.ndarray, sampling: Sampling) -> None:
        self._ids, weights = _filtered(scores, sampling)
        self._ends = np.cumsum(weights, dtype=np.float64)

    def token_at(self, point: float) -> int:
        index = self._index_at(point)
        return index if self._ids is None else int(self._ids[index])

    def interval_at(self, point: float) -> tuple[float, float]:
        """Where the token at `point` starts and ends."""
        index = self._index_at(point)
        start = self._ends[index - 1] if index else 0.0
        return float(start / self._ends[-1]), float(self._ends[index] / self._ends[-1])

    def _index_at(self, point: float) -> int:
        return int(np.searchsorted(self._ends, point * self._ends[-1], side="right"))


def draw(scores: np.ndarray, sampling: Sampling, point: float) -> int:
    return Distribution(scores, sampling).token_at(point)


def _filtered(scores: np.ndarray, sampling: Sampling) -> tuple[np.ndarray | None, np.ndarray]:
    """The ids that pass top_k, top_p and min_p, in that order as in transformers, and their
    weights. None is all ids."""
    weights = np.exp((scores - scores.max()) / np.float32(sampling.temperature))  # the best is 1
    floor = 0.0
    if 0 < sampling.top_k < len(weights):
        floor = float(np.partition(weights, -sampling.top_k)[-sampling.top_k])
    if sampling.top_p < 1:
        floor = _nucleus_floor(weights[weights >= floor] if floor else weights, sampling.top_p)
    floor = max(floor, sampling.min_p)
    ids = np.flatnonzero(weights >= floor) if floor else None
    return ids, weights if ids is None else weights[ids]


def _nucleus_floor(weights: np.ndarray, top_p: float) -> float:
    """The least weight among the fewest tokens that hold `top_p` of the mass."""
    total = float(weights.sum())
    # Tokens under this bound cannot add up to the mass left out, so they need no sorting.
    bound = min(1.0, (1 - top_p) * total / len(weights))
    heaviest = np.sort(weights[weights >= bound])[::-1]
    last = np.searchsorted(np.cumsum(heaviest, dtype=np.float64), top_p * total)
    return float(heaviest[min(int(last), len(heaviest) - 1)])


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def _logprobs(logits: np.ndarray, token: int, alternatives: int) -> Logprobs:
    logprobs = np.maximum(log_softmax(logits), LOWEST_LOGPROB)
    count = min(alternatives, len(logits))
    best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    top = sorted(((id_, float(logprobs[id_])) for id_ in best), key=lambda x: (-x[1], x[0]))
    return Logprobs(float(logprobs[token]), top)
