"""One configured model, loaded or not."""

import asyncio
import logging
import time
from typing import Literal

from briskgate.gateway.models.local.model import Model
from briskgate.gateway.models.local.siblings import small_sibling
from briskgate.pool.pool import Pool
from briskgate.protocol import ModelFacts
from briskgate.settings import MEGABYTE, ModelEntry
from briskgate.telemetry.metrics import Metrics

log = logging.getLogger(__name__)


class Served:
    def __init__(self, entry: ModelEntry, pool: Pool, metrics: Metrics) -> None:
        self.entry, self.name, self.pool = entry, entry.served_name, pool
        self.model: Model | None = None  # set exactly while requests can use it
        self.loading: asyncio.Task[None] | None = None
        self.users = 0  # requests that are waiting for it, or running on it
        self.last_used = time.monotonic()
        self.memory_bytes = 0  # its share of the budget
        self._metrics = metrics
        self._has_loaded = False
        metrics.model_memory.labels(self.name).set_function(lambda: self.memory_bytes)
        metrics.model_loads.declare((self.name,), ("ok", "failed"))
        metrics.load_seconds.labels(self.name)

    @property
    def state(self) -> Literal["loaded", "loading", "unloaded"]:
        return "loaded" if self.model else "loading" if self.loading else "unloaded"

    @property
    def is_ready(self) -> bool:
        return self.entry.lazy or self.pool.is_ready

    @property
    def can_unload(self) -> bool:
        return self.entry.lazy and self.model is not None and not self.users

    def note_failed_load(self) -> None:
        self._metrics.model_loads.labels(self.name, "failed").inc()

    def note_loaded(self, facts: ModelFacts, seconds: float) -> None:
        self._metrics.model_loads.labels(self.name, "ok").inc()
        self._metrics.load_seconds.labels(self.name).set(seconds)
        devices = ", ".join(dict.fromkeys(w.facts.device for w in self.pool.workers if w.facts))
        log.info(
            "Loaded %s on %s with the %s runner (%s): %s; %d x %d threads; context %d",
            *(self.name, devices, facts.runner, facts.kernels, _describe_weights(facts)),
            *(len(self.pool.workers), facts.threads, facts.context),
        )
        if facts.draft:
            log.info("%s drafts for it: %s", facts.draft_model, _describe_weights(facts.draft))
        elif not self._has_loaded and facts.runner == "cpu" and self.entry.speculation:
            self._suggest_draft()
        self._has_loaded = True

    def _suggest_draft(self) -> None:
        if sibling := small_sibling(self.entry.model):
            log.info(
                "%s is likely to give the same replies sooner with --draft-model %s",
                *(self.name, sibling),
            )


def _describe_weights(facts: ModelFacts) -> str:
    sizes = (f"{name} {size / MEGABYTE:.1f} MB" for name, size in facts.weight_types.items())
    return ", ".join(sizes) + (f"; {facts.activations} activations" if facts.activations else "")
