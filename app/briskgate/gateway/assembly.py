"""Builds a gateway from the settings."""

import logging
from functools import partial
from typing import get_args

from briskgate.cgroups import cpu_quota
from briskgate.configuration import Configuration
from briskgate.gateway.cache.semantic.cache import SemanticCache
from briskgate.gateway.cache.semantic.index import QuestionIndex
from briskgate.gateway.cache.semantic.question import Question
from briskgate.gateway.cache.stored import StoredValues
from briskgate.gateway.events import StopReason
from briskgate.gateway.gateway import Gateway
from briskgate.gateway.history.labels import labels_of
from briskgate.gateway.limits import ParentsBuckets
from briskgate.gateway.models.backend import Backend
from briskgate.gateway.models.catalog import Catalog
from briskgate.gateway.models.local.adapter import AdapterBackend
from briskgate.gateway.models.local.backend import LocalBackend
from briskgate.gateway.models.local.memory import MemoryBudget
from briskgate.gateway.models.shared.backend import SharedBackend
from briskgate.gateway.occupancy import Occupancy
from briskgate.gateway.prompt.structure.checker import SchemaChecker
from briskgate.link import Link
from briskgate.pool import cpus
from briskgate.protocol import ContextStore, Load
from briskgate.settings import ModelEntry, Settings
from briskgate.settings.schema import MEGABYTE
from briskgate.store.stores import Stores
from briskgate.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

DEFAULT_P95_TARGET_MS = 500


def build_gateway(
    configuration: Configuration, *, occupancy: Occupancy | None = None, parent: Link | None = None
) -> Gateway:
    """The other arguments are for a server of several processes. Its fronts have a `parent`."""
    occupancy = occupancy or Occupancy()
    settings = configuration.settings
    metrics = Metrics()
    stores = Stores(settings, labels_of, keeps_questions=configuration.matches_by_meaning)
    for role, checkup in stores.checkups.items():
        metrics.redis_up.labels(role).set_function(partial(getattr, checkup, "is_up"))
    maker = _BackendMaker(configuration, metrics, stores.for_workers, occupancy, parent)
    catalog = Catalog(maker, configuration.models, _semantic_model(configuration))
    semantic = _semantic_cache(settings, catalog, stores, metrics)
    buckets = ParentsBuckets(parent) if parent else None
    return Gateway(settings, catalog, stores, semantic, metrics, occupancy, buckets)


def build_catalog(configuration: Configuration, metrics: Metrics) -> Catalog:
    """For commands that serve nothing."""
    maker = _BackendMaker(configuration, metrics, None, Occupancy(), None)
    return Catalog(maker, configuration.models, _semantic_model(configuration))


class _BackendMaker:
    def __init__(
        self,
        configuration: Configuration,
        metrics: Metrics,
        context_store: ContextStore | None,
        occupancy: Occupancy,
        parent: Link | None,
    ) -> None:
        self._occupancy = occupancy
        self._parent = parent
        settings = configuration.settings
        local = [entry for entry in configuration.models if not (entry.upstreams or entry.lora)]
        self._settings = settings
        self._metrics = metrics
        self._context_store = context_store
        self._budget = MemoryBudget(
            settings.memory_budget_mb and settings.memory_budget_mb * MEGABYTE
        )
        self._checker = SchemaChecker()
        self._gpu_owner = local[0] if len(local) == 1 and not settings.memory_budget_mb else None

    def make(self, entry: ModelEntry, base: Backend | None) -> Backend:
        self._metrics.add_model(entry.served_name, get_args(StopReason))
        backend = self._make_remote(entry) if entry.upstreams else self._make_local(entry, base)
        backend.gauges.add(self._metrics.target, partial(_p95_target, backend), backend.name)
        return backend

    async def close(self) -> None:
        await self._checker.close()

    def _make_local(self, entry: ModelEntry, base: Backend | None) -> Backend:
        if self._parent:
            return SharedBackend(entry, self._parent)
        if isinstance(base, LocalBackend):
            return AdapterBackend(entry, base)
        load = _load(entry, self._settings, self._context_store, owns_gpu=entry is self._gpu_owner)
        return LocalBackend(entry, load, self._budget, self._checker, self._metrics)

    def _make_remote(self, entry: ModelEntry) -> Backend:
        from briskgate.gateway.models.remote.backend import RemoteBackend  # aiohttp slows the start

        return RemoteBackend(entry, self._metrics, self._occupancy)


def _p95_target(backend: Backend) -> float:
    entry = backend.entry
    return (entry.p95_target_ms or entry.latency_target_ms or DEFAULT_P95_TARGET_MS) / 1000


def _semantic_model(configuration: Configuration) -> list[ModelEntry]:
    """The semantic cache's encoder, if it needs one that is not served."""
    settings = configuration.settings
    served = {name for each in configuration.models for name in (each.served_name, *each.aliases)}
    if not configuration.matches_by_meaning or settings.semantic_model in served:
        return []
    return [ModelEntry(model=settings.semantic_model, device="cpu", threads=settings.threads)]


def _semantic_cache(
    settings: Settings, catalog: Catalog, stores: Stores, metrics: Metrics
) -> SemanticCache | None:
    if not stores.questions:
        return None
    return SemanticCache(
        lambda: (
            catalog.unlisted[0] if catalog.unlisted else catalog.by_name[settings.semantic_model]
        ),
        StoredValues(stores.questions, Question, "semantic cache", metrics),
        QuestionIndex(settings.semantic_cache_mb * MEGABYTE, settings.response_cache_ttl),
        metrics,
    )


def _threads(entry: ModelEntry) -> int:
    cores = cpus.allowed_cores()
    quota = cpu_quota()
    threads = entry.threads or cpus.threads_per_worker(entry.workers, cores, quota)
    if (total := threads * entry.workers) > max(1, allowed := min(cores, quota or cores)):
        log.warning("%d worker threads will share %g cores, which slows them all", total, allowed)
    return threads


def _load(
    entry: ModelEntry, settings: Settings, context_store: ContextStore | None, *, owns_gpu: bool
) -> Load:
    return Load(
        model=entry.model,
        cache_dir=str(settings.cache_dir),
        revision=entry.revision,
        adapter=entry.adapter,
        task=entry.task,
        device=entry.device,
        dtype=entry.dtype,
        quantization=entry.quantization,
        activations=entry.activations,
        trust_remote_code=entry.trust_remote_code,
        model_kwargs=entry.model_kwargs,
        workers=entry.workers,
        threads=_threads(entry),
        max_context=entry.max_context,
        kv_bytes=int(entry.kv_cache_mb * MEGABYTE),
        may_grow_kv=owns_gpu and "kv_cache_mb" not in entry.model_fields_set,
        step_tokens=entry.step_tokens,
        may_grow_step="step_tokens" not in entry.model_fields_set,
        max_batch=min(entry.max_batch, entry.step_tokens),
        step_seconds=entry.step_ms / 1000,
        speculation=entry.speculation,
        draft_model=entry.draft_model,
        reply_index_bytes=int(entry.draft_index_mb * MEGABYTE / len(settings.tenants)),
        all_index_bytes=int(entry.draft_index_mb * MEGABYTE),
        context_store=context_store,
    )
