"""Attention over a paged cache, which transformers calls in place of its own.

A step's tokens pass through the model as one row. Only attention mixes tokens, so only it has to
know where each sequence begins and what came before.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from briskgate.runners.torch.layout import MOST_GATHERED, Group, Layout

NAME = "briskgate"
MASK_ALIGNMENT = 16  # of its rows
MOST_SCORES = 2**25  # held at once, where SDPA does not do the work
# What models hand to attention that does not bear on its result. The mask covers the window.
HARMLESS = {
    "cache_position",
    "dropout",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "sliding_window",
    "use_cache",
}


class CannotPageError(Exception):
    """The model does something that paged attention would get wrong."""


class MaskRule(NamedTuple):
    """Stands in for a mask: the model's own rule for which key a query sees, windows included."""

    allows: Callable[..., Tensor]


class Scoring(NamedTuple):
    scale: float
    cap: float | None

    def scores(self, q: Tensor, k: Tensor) -> Tensor:
        """As float32."""
        scores = (q * self.scale @ k.mT).float()
        return scores if self.cap is None else torch.tanh(scores / self.cap) * self.cap


class Step:
    def __init__(self, layout: Layout, cache: list[tuple[Tensor, Tensor]]) -> None:
        """`cache` is the keys and values [slot, KV head, size] of each call to attention, in
        order. Calls beyond it add to it, with just enough slots for this step."""
        self.layout, self.cache, self.calls = layout, cache, 0
        self._masks: dict[tuple[MaskRule, int], Tensor] = {}

    def remember(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if self.calls == len(self.cache):
            slots = int(self.layout.slots.max()) + 1
            keys, values = (new.new_zeros(slots, *new.shape[1:]) for new in (key, value))
            self.cache.append((keys, values))
        keys, values = self.cache[self.calls]
        self.calls += 1
        return keys.index_copy_(0, self.layout.slots, key), values.index_copy_(
            0, self.layout.slots, value
        )

    def mask(self, rule: MaskRule, group: Group, share: int, dtype: torch.dtype) -> Tensor:
        """To add to the scores: [sequences, 1, share * queries, keys]. It is made once for all
        layers, in the form to which SDPA would otherwise convert it in each."""
        if (rule, id(group)) not in self._masks:
            queries = self.layout.positions[group.rows].repeat(1, share)[:, None, :, None]
            width = group.keys + -group.keys % MASK_ALIGNMENT
            keys = torch.arange(width, device=queries.device)[None, None, None, :]
            first = keys[..., :1]  # index 0, for the batch and the head
            seen = rule.allows(first, first, queries, keys.clamp(max=group.keys - 1))
            allowed = seen & (keys <= queries)
            mask = torch.full_like(allowed, -torch.inf, dtype=dtype).masked_fill_(allowed, 0)
            self._masks[rule, id(group)] = mask[..., : group.keys]
        return self._masks[rule, id(group)]


current_step: ContextVar[Step] = ContextVar("current_step")


def paged_attention(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, tokens, size], as are the key and the value
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if unknown := [name for name in others.keys() - HARMLESS if others[name] is not None]:
        raise CannotPageError(f"its attention takes {unknown[0]}")
    if not isinstance(attention_mask, MaskRule) or is_causal is False:
        raise CannotPageError("it builds its own attention mask")
    step = current_step.get()
    queries = query[0].transpose(0, 1)
    keys, values = step.remember(key[0].transpose(0, 1), value[0].transpose(0, 1))
    kv_heads, share = key.shape[1], query.shape[1] // key.shape[1]
    scale = query.shape[3] ** -0.5 if scaling is None else scaling

    out = query.new_empty(*queries.shape[:2], value.shape[3])
    for group in step.layout.groups:
        # Heads that share a KV head become more queries of it, so that no key is repeated.
        q = queries[group.rows].unflatten(2, (kv_heads, share)).permute(0, 2, 3, 1, 4).flatten(2, 3)
        mask = step.mask(attention_mask, group, share, q.dtype)
        if isinstance(group.slots, Tensor) and group.keys > MOST_GATHERED:
            mixed = _attend_by_segments(q, keys, values, group.slots, mask, Scoring(scale, softcap))
        else:
            k, v = (_read(cached, group.slots) for cached in (keys, values))
            mixed = _attend(q, k, v, mask, Scoring(scale, softcap))
        out[group.rows] = mixed.unflatten(2, (share, -1)).permute(0, 3, 1, 2, 4).flatten(2, 3)
    return out[None], None


def _read(cached: Tensor, slots: slice | Tensor) -> Tensor:
    """[sequences, KV heads, keys, size]."""
    if isinstance(slots, slice):
        return cached[None, slots].transpose(1, 2)
    gathered = cached.index_select(0, slots.flatten())
    return gathered.view(*slots.shape, *cached.shape[1:]).transpose(1, 2)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    if scoring.cap is None:
        return scaled_dot_product_attention(q, k, v, mask, scale=scoring.scale)
    return torch.matmul((scoring.scores(q, k) + mask).softmax(-1).to(v.dtype), v)


def _attend_by_segments(
    q: Tensor, keys: Tensor, values: Tensor, slots: Tensor, mask: Tensor, scoring: Scoring
) -> Tensor:
    """For a long history in scattered blocks. Each segment is gathered and attended to alone, and
    joins the result by its share of the softmax's total."""
    length = max(MASK_ALIGNMENT, min(MOST_GATHERED, MOST_SCORES // q[..., 0].numel()))
    lowest = torch.finfo(torch.float32).min  # a window can hide a whole segment, and -inf gives NaN
    mixed = q.new_zeros(*q.shape[:3], values.shape[2], dtype=torch.float32)
    log_total = torch.full_like(mixed[..., :1], lowest)
    for part, part_mask in zip(slots.split(length, -1), mask.split(length, -1), strict=True):
        scores = (scoring.scores(q, _read(keys, part)) + part_mask).clamp(min=lowest)
        own_total = scores.logsumexp(-1, keepdim=True)
        own = scores.softmax(-1).to(q.dtype) @ _read(values, part)
        log_total = torch.logaddexp(log_total, own_total)
        mixed = mixed.lerp(own.float(), (own_total - log_total).exp())
    return mixed.to(q.dtype)


AttentionInterface.register(NAME, paged_attention)
AttentionMaskInterface.register(NAME, lambda *, mask_function, **_: MaskRule(mask_function))
