"""What a worker needs from a pooling model, on the kernels or on torch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from briskgate.errors import StartupError
from briskgate.hashing import digest
from briskgate.protocol import ModelFacts, PoolingFacts
from briskgate.runners.pooling.recipe import Recipe


class Text(NamedTuple):
    tokens: list[int]
    types: list[int]  # empty if all are 0


class PoolingRunner:
    def __init__(
        self,
        forward: Callable[[list[Text]], np.ndarray],
        recipe: Recipe,
        facts: ModelFacts,
        step_tokens: int,
    ) -> None:
        """`forward` gives float32 [texts, dimensions]: vectors, or a classifier's logits."""
        self.forward = forward
        (sample,) = forward([Text([0, 1], [])])  # also pages the weights in before any request
        if not np.isfinite(sample).all():
            raise StartupError(f"This model gives NaN or infinite values as {facts.dtype}.")
        pooling = PoolingFacts(
            dimensions=len(sample),
            is_normalized=recipe.is_normalized,
            text_format=recipe.text_format,
            step_tokens=step_tokens,
        )
        head = recipe.head.fingerprint if recipe.head else recipe.score_tokens
        fingerprint = digest(facts.fingerprint, head)
        self.facts = replace(facts, fingerprint=fingerprint, pooling=pooling)
