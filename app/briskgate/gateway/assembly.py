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
from briskgate.gateway.cache.vectors import VectorCache
from briskgate.gateway.events import StopReason
from briskgate.gateway.gateway import Gateway
from briskgate.gateway.limits import Limiter
from briskgate.gateway.models.backend import Backend
from briskgate.gateway.models.catalog import Catalog
from briskgate.gateway.models.local.backend import LocalBackend
from briskgate.gateway.models.local.memory import MemoryBudget
from briskgate.gateway.prompt.structure.checker import SchemaChecker
from briskgate.pool import cpus
from briskgate.pool.pool import Pool
from briskgate.protocol import Load
from briskgate.settings import MEGABYTE, ModelEntry, Settings
from briskgate.settings.types import by_tenant
from briskgate.store.stores import Stores
from briskgate.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

DEFAULT_P95_TARGET_MS = 500


def build_gateway(configuration: Configuration) -> Gateway:
    settings = configuration.settings
    metrics = Metrics()
    unlisted = _semantic_model(configuration)
    for entry in [*configuration.models, *unlisted]:
        target_ms = entry.p95_target_ms or entry.latency_target_ms or DEFAULT_P95_TARGET_MS
        metrics.add_model(entry.served_name, target_ms / 1000, get_args(StopReason))
    stores = Stores(settings, keeps_questions=configuration.matches_by_meaning)
    for role, checkup in stores.checkups.items():
        metrics.redis_up.labels(role).set_function(partial(getattr, checkup, "is_up"))

    budget = MemoryBudget(settings.memory_budget_mb and settings.memory_budget_mb * MEGABYTE)
    local = [entry for entry in configuration.models if not entry.upstreams]
    remote = [entry for entry in configuration.models if entry.upstreams]
    catalog = Catalog(
        _local_backends(local, settings, budget, stores, metrics)
        + _remote_backends(remote, metrics),
        _local_backends(unlisted, settings, budget, stores, metrics),
    )
    rates = {"requests": settings.requests_per_minute, "tokens": settings.tokens_per_minute}
    return Gateway(
        catalog,
        stores,
        Limiter({kind: by_tenant(each) for kind, each in rates.items()}, stores.buckets),
        metrics,
        by_tenant(settings.history_quota_mb),
        VectorCache(int(settings.vector_cache_mb * MEGABYTE), settings.response_cache_ttl),
        _semantic_cache(settings, catalog, stores, metrics),
    )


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
        catalog.by_name.get(settings.semantic_model) or catalog.backends[-1],
        StoredValues(stores.questions, Question, "semantic cache", metrics),
        QuestionIndex(settings.semantic_cache_mb * MEGABYTE, settings.response_cache_ttl),
        metrics,
    )


def _local_backends(
    entries: list[ModelEntry],
    settings: Settings,
    budget: MemoryBudget,
    stores: Stores,
    metrics: Metrics,
) -> list[Backend]:
    checker = SchemaChecker()
    owns_gpu = len(entries) == 1 and not settings.memory_budget_mb
    backends: list[Backend] = []
    for entry in entries:
        pool = Pool(entry, _load(entry, settings, stores, owns_gpu), metrics)
        backends.append(LocalBackend(entry, pool, budget, checker, metrics))
    return backends


def _remote_backends(entries: list[ModelEntry], metrics: Metrics) -> list[Backend]:
    if not entries:
        return []
    from briskgate.gateway.models.remote.backend import RemoteBackend  # aiohttp slows the start

    return [RemoteBackend(entry, metrics) for entry in entries]


def _threads(entry: ModelEntry) -> int:
    cores = cpus.allowed_cores()
    quota = cpu_quota()
    threads = entry.threads or cpus.threads_per_worker(entry.workers, cores, quota)
    if (total := threads * entry.workers) > max(1, allowed := min(cores, quota or cores)):
        log.warning("%d worker threads will share %g cores, which slows them all", total, allowed)
    return threads


def _load(entry: ModelEntry, settings: Settings, stores: Stores, owns_gpu: bool) -> Load:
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
        context_store=stores.for_workers,
    )
