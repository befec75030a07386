"""Empties what each replica keeps of users' text in memory: indexes of replies, and vectors."""

import logging

from briskgate.gateway.cache import keys
from briskgate.gateway.cache.vectors import VectorCache
from briskgate.gateway.models.catalog import Catalog
from briskgate.store.contracts import StoreError
from briskgate.store.stores import Stores
from briskgate.telemetry.metrics import Metrics

log = logging.getLogger(__name__)


class LocalCopies:
    def __init__(
        self, catalog: Catalog, vectors: VectorCache, stores: Stores, metrics: Metrics
    ) -> None:
        self._catalog = catalog
        self._vectors = vectors
        self._notices = stores.erasures
        self._errors = metrics.store_errors

    def start(self) -> None:
        if self._notices:
            self._notices.listen(self._erase_here)

    async def erase(self, tenant: str | None, model: str | None = None) -> None:
        """On this replica at once, and on the others within a second. None is any."""
        pattern = keys.pattern(tenant, model)
        try:
            if self._notices:
                await self._notices.post(pattern)
        except StoreError as error:
            self._errors.labels("write").inc()
            log.warning("Other replicas were not told to empty their indexes of replies. %s", error)
        finally:  # last, since the notice may have replaced one that this replica had yet to hear
            self._erase_here(pattern)

    def _erase_here(self, pattern: str) -> None:
        self._vectors.forget(pattern)
        for backend in self._catalog.backends:
            for worker in backend.workers:
                worker.forget(pattern)
