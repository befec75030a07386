"""Runs a transformers model through its own cache, one sequence at a time."""

import inspect
import logging
from typing import Any

import torch
from torch import Tensor

from briskgate.engine.batch import Batch, Span
from briskgate.errors import first_line
from briskgate.runners.torch.probe import Probe

log = logging.getLogger(__name__)

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class SequentialModel:
    def __init__(self, model: Any, probe: Probe, exact_until: int | None) -> None:
        self._model, self._exact_until = model, exact_until
        self._parameters = inspect.signature(model.forward).parameters
        self._nothing = probe.logits[:0]
        self._tokens: list[int] = []
        self._cache: Any = None
        self._cache_name = next((name for name in CACHE_NAMES if name in self._parameters), None)
        if problem := self._check(probe):
            log.warning("The whole text will be recomputed for every token, because %s", problem)
            self._cache_name = None

    def forward(self, batch: Batch) -> Tensor:
        (span,) = batch.spans
        self._tokens[span.start :] = span.tokens
        # Some caches cannot take several tokens once begun, so a prompt runs in one piece. And
        # where RoPE changes with the length, what is cached goes stale at that length.
        if not span.start or len(span.tokens) > 1 or span.start == self._exact_until:
            self._cache = None
        if not span.outputs:
            return self._nothing

        options: dict[str, Any] = {"use_cache": self._cache_name is not None}
        if "logits_to_keep" in self._parameters:
            options["logits_to_keep"] = span.outputs
        if self._cache_name and self._cache is not None:
            options[self._cache_name] = self._cache
        tokens = self._tokens if self._cache is None else span.tokens
        output = self._model(input_ids=torch.tensor([tokens], device=self._model.device), **options)
        if self._cache_name:
            self._cache = next((output[name] for name in CACHE_NAMES if name in output), None)
        logits: Tensor = output.logits[0, -span.outputs :]
        return logits

    def _check(self, probe: Probe) -> str | None:
        ends = tuple(range(5, len(probe.tokens) + 1))
        chunks = zip((0, *ends), ends, strict=False)
        try:
            found = [self.forward(Batch([Span(probe.tokens[a:b], a, [], 1)])) for a, b in chunks]
        except Exception as error:
            return f"the model's cache fails: {first_line(error)}"
        if self._cache is None:
            return "the model has no cache"
        return (
            None
            if probe.matches(torch.cat(found), ends)
            else "the model's cache changes its logits"
        )
