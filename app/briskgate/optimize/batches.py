"""Examples as tensors, and a model's predictions of their scored tokens."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from briskgate.optimize.examples import Example

BATCH_TOKENS = 1024  # padding included; a longer example goes alone
MOST_PADDING = 0.15


class Padded(NamedTuple):
    """Padding comes last, where a causal model cannot see it, so there is no attention mask."""

    tokens: Tensor  # [examples, length]
    is_real: Tensor
    predicts: Tensor  # the places whose next token is scored

    @property
    def labels(self) -> Tensor:
        return self.tokens.roll(-1, 1)[self.predicts]


class Marks(NamedTuple):
    loss: float  # nats per scored token
    exact: float  # the share of examples that greedy decoding would get word for word

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))


def pad(examples: Iterable[Example], device: torch.device) -> list[Padded]:
    groups: list[list[Example]] = []
    for example in sorted(examples, key=lambda each: -len(each.tokens)):
        if groups and _has_room(groups[-1], example):
            groups[-1].append(example)
        else:
            groups.append([example])
    return [_stack(group, device) for group in groups]


def mixed_precision(module: torch.nn.Module) -> torch.autocast:
    """Products in bfloat16 where the device has instructions for it: four times as fast on Zen 5,
    and five times slower without them."""
    weights = next(module.parameters())
    if (kind := weights.device.type) == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = kind == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.autocast(kind, torch.bfloat16, is_native or weights.dtype == torch.bfloat16)


def predict(model: Any, batch: Padded) -> Tensor:
    """float32 logits [scored tokens, vocabulary]. The head, a large part of the work, sees only
    the places that count."""
    head = model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, inputs: inputs[0][batch.predicts][None]):
        # Without a mask, transformers would warn of the padding.
        mask = torch.ones_like(batch.tokens)
        logits: Tensor = model(input_ids=batch.tokens, attention_mask=mask, use_cache=False).logits
    return logits[0].float()


@torch.no_grad()
def judge(model: Any, examples: list[Example]) -> Marks:
    loss, exact = 0.0, 0
    for batch in pad(examples, model.device):
        logits = predict(model, batch)
        loss += cross_entropy(logits, batch.labels, reduction="sum").item()
        hits = (logits.argmax(-1) == batch.labels).split(batch.predicts.sum(1).tolist())
        exact += sum(bool(each.all()) for each in hits)
    return Marks(loss / sum(len(each.scored) for each in examples), exact / len(examples))


def _has_room(group: list[Example], example: Example) -> bool:
    size = len(group[0].tokens) * (len(group) + 1)
    real = sum(len(each.tokens) for each in [*group, example])
    return size <= BATCH_TOKENS and real >= (1 - MOST_PADDING) * size


def _stack(group: list[Example], device: torch.device) -> Padded:
    tokens = torch.zeros(len(group), len(group[0].tokens), dtype=torch.long)
    is_real, predicts = (torch.zeros_like(tokens, dtype=torch.bool) for _ in range(2))
    for row, example in enumerate(group):
        tokens[row, : len(example.tokens)] = torch.tensor(example.tokens)
        is_real[row, : len(example.tokens)] = True
        predicts[row, [at - 1 for at in example.scored]] = True
    return Padded(tokens.to(device), is_real.to(device), predicts.to(device))
