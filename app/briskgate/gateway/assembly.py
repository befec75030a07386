"""Builds a gateway from the settings."""

import logging

from briskgate.gateway.cache import ResponseCache
from briskgate.gateway.gateway import Gateway
from briskgate.pool import cpus
from briskgate.pool.pool import Pool
from briskgate.protocol import Load
from briskgate.settings import MEGABYTE, Settings
from briskgate.store.sqlite import SqliteStore
from briskgate.store.store import Store
from briskgate.telemetry.metrics import Metrics

log = logging.getLogger(__name__)


def build_gateway(settings: Settings) -> Gateway:
    metrics, threads = Metrics(), _threads(settings)
    pools = [
        Pool(_load(settings, name, threads), settings.workers, settings.max_queue, metrics)
        for name in settings.model
    ]
    cache = None
    if settings.response_cache_mb:
        cache = ResponseCache(_store(settings), settings.response_cache_ttl, metrics)
    return Gateway(pools, cache, metrics)


def _threads(settings: Settings) -> int:
    cores, quota = cpus.allowed_cores(), cpus.cpu_quota()
    threads = settings.threads or cpus.threads_per_worker(settings.workers, cores, quota)
    if (total := threads * settings.workers) > max(1, allowed := min(cores, quota or cores)):
        log.warning("%d worker threads will share %g cores, which slows them all", total, allowed)
    return threads


def _load(settings: Settings, model: str, threads: int) -> Load:
    return Load(
        model=model,
        cache_dir=str(settings.cache_dir),
        threads=threads,
        max_context=settings.max_context,
        kv_bytes=int(settings.kv_cache_mb * MEGABYTE),
        step_tokens=settings.step_tokens,
        max_batch=min(settings.max_batch, settings.step_tokens),
    )


def _store(settings: Settings) -> Store:
    budget = int(settings.response_cache_mb * MEGABYTE)
    if settings.redis_url:
        from briskgate.store.redis import RedisStore  # a slow import that most starts do without

        return RedisStore(settings.redis_url.get_secret_value(), budget)
    return SqliteStore(settings.data_dir, budget)
