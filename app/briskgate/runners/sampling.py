"""Chooses a token from logits. The only randomness is a hash of the seed and the position."""

import hashlib
import math
import struct
from collections import Counter

import numpy as np

from briskgate.protocol import Generate, Logprobs, Sampling
from briskgate.runners.constraint import Constraint

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class NonFiniteLogitsError(Exception):
    pass


class Sampler:
    """For one sequence: it remembers what was chosen, for the penalties."""

    def __init__(self, request: Generate) -> None:
        self._request, self._sampling = request, request.sampling
        self._bias_ids = np.fromiter(request.sampling.logit_bias, np.int64)
        self._biases = np.fromiter(request.sampling.logit_bias.values(), np.float32)
        self._seen = set(request.prompt) if request.sampling.repetition_penalty != 1 else set()
        self._seen.update(request.resumed)
        self._counts: Counter[int] = Counter(request.resumed)
        self.generated = len(request.resumed)
        self.constraint: Constraint | None = None

    def choose(self, logits: np.ndarray) -> tuple[int, Logprobs | None]:
        """Logprobs are the model's own, before penalties, bias and temperature."""
        best = int(logits.argmax())  # or the first NaN
        if not math.isfinite(logits[best]):
            raise NonFiniteLogitsError
        scores = self._adjust(logits.copy()) if self._adjusts else logits
        token = best if scores is logits and self._sampling.is_greedy else self._pick(scores)
        while self.constraint and not self.constraint.take(token):
            scores[token] = -np.inf
            token = self._pick(scores)
        self._seen.add(token)
        self._counts[token] += 1
        self.generated += 1
        wanted = self._sampling.logprobs
        return token, None if wanted is None else _logprobs(logits, token, wanted)

    @property
    def _adjusts(self) -> bool:
        sampling = self._sampling
        penalties = sampling.presence_penalty, sampling.frequency_penalty
        is_early = self.generated < sampling.min_tokens
        is_steered = sampling.logit_bias or self.constraint
        return bool(any(penalties) or sampling.repetition_penalty != 1 or is_early or is_steered)

    def _pick(self, scores: np.ndarray) -> int:
        if self._sampling.is_greedy:
            return int(scores.argmax())
        position = len(self._request.prompt) + self.generated
        return draw(scores, self._sampling, uniform(self._request.seed, position))

    def _adjust(self, scores: np.ndarray) -> np.ndarray:
        sampling = self._sampling
        if (penalty := sampling.repetition_penalty) != 1:
            ids = np.fromiter(self._seen, np.int64)
            scores[ids] = np.where(scores[ids] > 0, scores[ids] / penalty, scores[ids] * penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            ids = np.fromiter(self._counts, np.int64)
            counts = np.fromiter(self._counts.values(), np.float32)
            scores[ids] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if sampling.logit_bias:
            scores[self._bias_ids] += self._biases
        if self.constraint and self.constraint.is_active:
            self.constraint.restrict(scores)
        elif self.generated < sampling.min_tokens:
            scores[self._request.end_tokens] = -np.inf
        return scores


def uniform(seed: int, position: int) -> float:
    """In [0, 1)."""
    bits = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    return (int.from_bytes(bits) >> 11) / 2**53


def draw(scores: np.ndarray, sampling: Sampling, point: float) -> int:
    """Filter in transformers' order (top_k, top_p, min_p), and take the token at `point`."""
    weights = np.exp((scores - scores.max()) / np.float32(sampling.temperature))  # the best is 1
    floor = 0.0
    if 0 < sampling.top_k < len(weights):
        floor = float(np.partition(weights, -sampling.top_k)[-sampling.top_k])
    if sampling.top_p < 1:
        floor = _nucleus_floor(weights[weights >= floor] if floor else weights, sampling.top_p)
    floor = max(floor, sampling.min_p)
    ids = np.flatnonzero(weights >= floor) if floor else None
    ends = np.cumsum(weights if ids is None else weights[ids], dtype=np.float64)
    index = int(np.searchsorted(ends, point * ends[-1], side="right"))
    return index if ids is None else int(ids[index])


def _nucleus_floor(weights: np.ndarray, top_p: float) -> float:
    """The least weight among the fewest tokens that hold `top_p` of the mass."""
    total = float(weights.sum())
    # Tokens under this bound cannot add up to the mass left out, so they need no sorting.
    bound = min(1.0, (1 - top_p) * total / len(weights))
    heaviest = np.sort(weights[weights >= bound])[::-1]
    last = np.searchsorted(np.cumsum(heaviest, dtype=np.float64), top_p * total)
    return float(heaviest[min(int(last), len(heaviest) - 1)])


def _logprobs(logits: np.ndarray, token: int, alternatives: int) -> Logprobs:
    shifted = logits - logits.max()
    logprobs = np.maximum(shifted - np.log(np.exp(shifted).sum()), LOWEST_LOGPROB)
    count = min(alternatives, len(logits))
    best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    top = sorted(((id_, float(logprobs[id_])) for id_ in best), key=lambda x: (-x[1], x[0]))
    return Logprobs(float(logprobs[token]), top)
