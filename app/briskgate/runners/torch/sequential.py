"""Runs a transformers model through its own cache, one sequence at a time."""

import inspect
import logging
import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from briskgate.engine.batch import Batch, Span
from briskgate.errors import first_line
from briskgate.runners.torch.probe import Probe

log = logging.getLogger(__name__)

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
# Of the probe's text. Chunks of two are so short that each depends most on what the cache holds.
TOKEN_ENDS = tuple(range(5, 15))
CHUNK_ENDS = (6, 8, 10, 12, 14)
ROUNDING = 1e-4


class SequentialModel:
    def __init__(self, model: Any, probe: Probe, exact_until: int | None) -> None:
        self._model, self._exact_until = model, exact_until
        self._parameters = inspect.signature(model.forward).parameters
        self._nothing = probe.logits[:0]
        self._tokens: list[int] = []
        self._cache: Any = None
        self._cache_name = next((name for name in CACHE_NAMES if name in self._parameters), None)
        self._token_error = 0.0
        self._takes_chunks = False  # some caches cannot take several tokens once begun
        if problem := self._check(probe):
            log.warning("The whole text will be recomputed for every token, because %s", problem)
            self._cache_name = None
        else:
            self._check_chunks(probe)

    def forward(self, batch: Batch) -> Tensor:
        (span,) = batch.spans
        self._tokens[span.start :] = span.tokens
        # Where RoPE changes with the length, what is cached goes stale at that length.
        is_stale = span.start <= (self._exact_until or 0) < len(self._tokens)
        if not span.start or is_stale or (len(span.tokens) > 1 and not self._takes_chunks):
            self._cache = None
        if not (span.outputs or self._takes_chunks):
            self._cache = None
            return self._nothing  # the prompt runs in one piece, with its last chunk

        options: dict[str, Any] = {"use_cache": self._cache_name is not None}
        if "logits_to_keep" in self._parameters:
            options["logits_to_keep"] = span.outputs or 1
        if self._cache_name and self._cache is not None:
            options[self._cache_name] = self._cache
        tokens = self._tokens if self._cache is None else span.tokens
        output = self._model(input_ids=torch.tensor([tokens], device=self._model.device), **options)
        if self._cache_name:
            self._cache = next((output[name] for name in CACHE_NAMES if name in output), None)
        logits: Tensor = output.logits[0, -span.outputs :] if span.outputs else self._nothing
        return logits

    def _check(self, probe: Probe) -> str | None:
        try:
            found = self._run_probe(probe, TOKEN_ENDS)
        except Exception as error:
            return f"the model's cache fails: {first_line(error)}"
        if self._cache is None:
            return "the model has no cache"
        self._token_error = probe.error(found, TOKEN_ENDS)
        return None if probe.matches(found, TOKEN_ENDS) else "the model's cache changes its logits"

    def _check_chunks(self, probe: Probe) -> None:
        """Chunks are used only if they round no worse than single tokens do."""
        self._takes_chunks = True
        try:
            error = probe.error(self._run_probe(probe, CHUNK_ENDS), CHUNK_ENDS)
        except Exception:  # any model code may trip over them
            error = math.inf
        self._takes_chunks = error <= 2 * self._token_error + ROUNDING

    def _run_probe(self, probe: Probe, ends: tuple[int, ...]) -> Tensor:
        spans = (Span(probe.tokens[a:b], a, [], 1) for a, b in pairwise((0, *ends)))
        return torch.cat([self.forward(Batch([span])) for span in spans])
