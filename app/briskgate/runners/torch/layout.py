"""A batch as index tensors, built on the host and sent to the device in one copy."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from briskgate.engine.batch import Span

BLOCK_TOKENS = 16
SHORTEST_BUCKET = 512


class Group(NamedTuple):
    """Sequences that attend in one call."""

    rows: Tensor  # [sequences, queries]
    slots: Tensor  # [sequences, keys]; a shorter history repeats its last slot, which is masked


class Layout(NamedTuple):
    tokens: Tensor
    positions: Tensor
    slots: Tensor  # where each token's key and value go
    output_rows: Tensor
    groups: list[Group]


def lay_out(spans: list[Span], device: torch.device) -> Layout:
    """Each prompt chunk is a group. Decoding sequences are grouped by the power of two above their
    length, so that one long history does not make all the short ones pay for its padding."""
    ends = list(itertools.accumulate(len(span.tokens) for span in spans))
    buckets: dict[tuple[str, int], list[int]] = {}
    for n, span in enumerate(spans):
        size = max(span.start, SHORTEST_BUCKET - 1).bit_length()
        buckets.setdefault(("decode", size) if len(span.tokens) == 1 else ("prompt", n), []).append(
            n
        )

    positions = [np.arange(span.start, span.start + len(span.tokens)) for span in spans]
    arrays = [
        np.concatenate([span.tokens for span in spans]),
        np.concatenate(positions),
        np.concatenate([_slots(span, own) for span, own in zip(spans, positions, strict=True)]),
        np.concatenate([np.arange(e - s.outputs, e) for s, e in zip(spans, ends, strict=True)]),
    ]
    for members in buckets.values():
        history = np.arange(max(positions[n][-1] for n in members) + 1)
        arrays.append(np.array([range(ends[n] - len(positions[n]), ends[n]) for n in members]))
        arrays.append(
            np.array([_slots(spans[n], history.clip(max=positions[n][-1])) for n in members])
        )

    joined = torch.from_numpy(np.concatenate([a.ravel().astype(np.int64) for a in arrays]))
    parts = joined.to(device, non_blocking=device.type == "cuda").split([a.size for a in arrays])
    tokens, all_positions, slots, output_rows, *rest = (
        part.view(array.shape) for part, array in zip(parts, arrays, strict=True)
    )
    return Layout(
        tokens, all_positions, slots, output_rows, list(map(Group, rest[::2], rest[1::2]))
    )


def _slots(span: Span, positions: np.ndarray) -> np.ndarray:
    blocks = np.array(span.blocks)[positions // BLOCK_TOKENS]
    return np.asarray(blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS)
