"""Chooses a whole batch's tokens on the device that holds the logits, by the rules of Sampler.

A row of logits is up to a megabyte. This way only its token crosses to the host, with any logprobs
that were asked for.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from briskgate.protocol import Logprobs, Sampling
from briskgate.runners.constraint import GrammarError
from briskgate.runners.sampling import LOWEST_LOGPROB, Adjustments, Drawn, Sampler

# Weights are added up as integers. A parallel sum of floats need not rise in step with its terms,
# and could land on a token that has no weight.
WHOLE_WEIGHT = 2.0**40
UNDECIDED = -1


def draw_batch(logits: Tensor, samplers: list[Sampler]) -> list[Drawn]:
    """`logits` is float32 [samplers, vocabulary]."""
    if not samplers:  # a part of a prompt. Its time counts only once the device has finished it
        torch.ones(1, device=logits.device).item()
        return []
    adjustments = [_adjustments(sampler, logits.shape[1]) for sampler in samplers]
    scores = _adjust(logits, samplers, [each or Adjustments() for each in adjustments])
    tokens = scores.argmax(dim=1)
    if sampled := [row for row, each in enumerate(samplers) if not each.sampling.is_greedy]:
        rows = _upload(np.array(sampled), logits)
        tokens[rows] = _draw(scores[rows], [samplers[row] for row in sampled])
    tokens = tokens.where(logits.amax(dim=1).isfinite(), UNDECIDED)
    logprobs = _logprobs(logits, tokens, [sampler.sampling for sampler in samplers])
    return [
        Drawn(
            token if token != UNDECIDED and adjustments[row] is not None else None,
            logprobs.get(row),
            partial(_download, logits, row),
        )
        for row, token in enumerate(tokens.tolist())
    ]


def _adjustments(sampler: Sampler, vocab_size: int) -> Adjustments | None:
    try:
        return sampler.adjustments(vocab_size)
    except GrammarError:  # the host will meet it again, and fail that request alone
        return None


def _adjust(logits: Tensor, samplers: list[Sampler], adjustments: list[Adjustments]) -> Tensor:
    """Each kind is one operation for all rows, on positions in the flattened batch."""
    if all(each.is_empty for each in adjustments):
        return logits
    scores = logits.clone(memory_format=torch.contiguous_format)
    flat = scores.view(-1)
    by_start = dict(zip(range(0, len(flat), logits.shape[1]), adjustments, strict=True))

    repeated = [each.repeated + start for start, each in by_start.items()]
    if any(map(len, repeated)):
        penalties = np.array([each.sampling.repetition_penalty for each in samplers], np.float32)
        where = _upload(np.concatenate(repeated), logits)
        penalty = _upload(penalties.repeat(list(map(len, repeated))), logits)
        seen = flat[where]
        flat[where] = torch.where(seen > 0, seen / penalty, seen * penalty)
    added = [(ids + at, values) for at, each in by_start.items() for ids, values in each.additions]
    if added:
        places, values = (np.concatenate(part) for part in zip(*added, strict=True))
        flat.index_add_(0, _upload(places, logits), _upload(values, logits))
    masks = {row: each.allowed for row, each in enumerate(adjustments) if each.allowed is not None}
    if masks:
        rows = _upload(np.array(list(masks)), logits)
        allowed = _upload(np.stack(list(masks.values())), logits)
        scores[rows] = scores[rows].where(allowed, -torch.inf)
    return scores


def _draw(scores: Tensor, samplers: list[Sampler]) -> Tensor:
    vocab_size = scores.shape[1]
    samplings = [sampler.sampling for sampler in samplers]
    settings = [
        (
            each.temperature,
            each.top_k if 0 < each.top_k < vocab_size else vocab_size,
            each.top_p,
            each.min_p,
            sampler.point,
        )
        for each, sampler in zip(samplings, samplers, strict=True)
    ]
    table = _upload(np.array(settings, np.float32), scores)
    temperature, top_k, top_p, min_p, point = table.split(1, dim=1)  # each is [rows, 1]
    weights = ((scores - scores.amax(dim=1, keepdim=True)) / temperature).exp().nan_to_num(0.0)
    floor = min_p
    if any(each.top_k > 0 or each.top_p < 1 for each in samplings):
        floor = floor.maximum(_floor(weights, top_k.long(), top_p))
    return _first_past(_running_totals(weights, floor), point).squeeze(1)


def _floor(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The least weight that passes top_k and then top_p."""
    heaviest = weights.sort(dim=1, descending=True).values
    floor = heaviest.gather(1, top_k - 1)
    last = _first_past(_running_totals(heaviest, floor), top_p)
    return torch.where(top_p < 1, heaviest.gather(1, last), floor)


def _running_totals(weights: Tensor, floor: Tensor) -> Tensor:
    return (weights.where(weights >= floor, 0) * WHOLE_WEIGHT).long().cumsum(dim=1)


def _first_past(totals: Tensor, share: Tensor) -> Tensor:
    """In each row, where the running total first exceeds this share of the whole."""
    whole = totals[:, -1:]
    target = (whole * share).long().minimum(whole - 1)
    return (totals <= target).sum(dim=1, keepdim=True)


def _logprobs(logits: Tensor, tokens: Tensor, samplings: list[Sampling]) -> dict[int, Logprobs]:
    wanted = {row: each.logprobs for row, each in enumerate(samplings) if each.logprobs is not None}
    if not wanted:
        return {}
    rows = _upload(np.array(list(wanted)), logits)
    logprobs = logits[rows].log_softmax(dim=1).clamp(min=LOWEST_LOGPROB)
    chosen = logprobs.gather(1, tokens[rows, None].clamp(min=0)).squeeze(1).tolist()
    top = logprobs.topk(min(max(wanted.values()), logits.shape[1]), dim=1)
    tops = map(zip, top.indices.tolist(), top.values.tolist())
    return {
        row: Logprobs(own, sorted(pairs, key=lambda pair: (-pair[1], pair[0]))[:count])
        for (row, count), own, pairs in zip(wanted.items(), chosen, tops, strict=True)
    }


def _upload(array: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(array).to(like.device, non_blocking=like.is_cuda)


def _download(logits: Tensor, row: int) -> np.ndarray:
    return logits[row].cpu().numpy()
