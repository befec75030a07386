"""A batch as index tensors, built on the host and sent to the device in one copy."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from briskgate.engine.batch import Span

BLOCK_TOKENS = 16
SHORTEST_BUCKET = 512
MOST_GATHERED = 16384  # keys that attention copies out of the cache at once


class Group(NamedTuple):
    """Sequences that attend in one call."""

    rows: Tensor  # [sequences, queries]
    # Where their keys lie: a run of slots to read in place, or [sequences, keys] to gather. There a
    # shorter history repeats its last slot, which is masked.
    slots: slice | Tensor
    keys: int


class Layout(NamedTuple):
    tokens: Tensor
    positions: Tensor
    slots: Tensor  # where each token's key and value go
    output_rows: Tensor
    groups: list[Group]


def lay_out(spans: list[Span], device: torch.device) -> Layout:
    ends = list(itertools.accumulate(len(span.tokens) for span in spans))
    positions = [np.arange(span.start, span.start + len(span.tokens)) for span in spans]
    arrays = [
        np.concatenate([span.tokens for span in spans]),
        np.concatenate(positions),
        np.concatenate([_slots(span, own) for span, own in zip(spans, positions, strict=True)]),
        np.concatenate([np.arange(e - s.outputs, e) for s, e in zip(spans, ends, strict=True)]),
    ]
    extents: list[tuple[slice | None, int]] = []
    for members in _group(spans):
        keys = int(max(positions[n][-1] for n in members)) + 1
        run = _run_of_slots(spans[members[0]], keys) if len(members) == 1 else None
        history = np.arange(0 if run else keys)
        extents.append((run, keys))
        arrays.append(np.array([range(ends[n] - len(positions[n]), ends[n]) for n in members]))
        arrays.append(
            np.array([_slots(spans[n], history.clip(max=positions[n][-1])) for n in members])
        )

    joined = torch.from_numpy(np.concatenate([a.ravel().astype(np.int64) for a in arrays]))
    parts = joined.to(device, non_blocking=device.type == "cuda").split([a.size for a in arrays])
    tokens, all_positions, slots, output_rows, *rest = (
        part.view(array.shape) for part, array in zip(parts, arrays, strict=True)
    )
    groups = [
        Group(rows, run or gathered, keys)
        for rows, gathered, (run, keys) in zip(rest[::2], rest[1::2], extents, strict=True)
    ]
    return Layout(tokens, all_positions, slots, output_rows, groups)


def _group(spans: list[Span]) -> Iterator[list[int]]:
    """Each prompt chunk is a group. Decoding sequences are grouped by the power of two above their
    length, so that one long history does not make all the short ones pay for its padding."""
    buckets: dict[int, list[int]] = {}
    for index, span in enumerate(spans):
        if len(span.tokens) > 1:
            yield [index]
        else:
            longest = 2 ** max(span.start, SHORTEST_BUCKET - 1).bit_length()
            buckets.setdefault(longest, []).append(index)
    for longest, members in buckets.items():
        size = max(1, MOST_GATHERED // longest)
        yield from (members[first : first + size] for first in range(0, len(members), size))


def _run_of_slots(span: Span, keys: int) -> slice | None:
    """If its blocks lie one after another, as those of a long prompt mostly do."""
    blocks = span.blocks[: -(-keys // BLOCK_TOKENS)]
    if blocks != list(range(blocks[0], blocks[0] + len(blocks))):
        return None
    return slice(blocks[0] * BLOCK_TOKENS, blocks[0] * BLOCK_TOKENS + keys)


def _slots(span: Span, positions: np.ndarray) -> np.ndarray:
    blocks = np.array(span.blocks)[positions // BLOCK_TOKENS]
    return np.asarray(blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS)
