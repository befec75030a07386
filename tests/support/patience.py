"""Longer limits for the waits after which a server goes on without a cache.

A busy machine can stall a process for longer than the real limits, and a test would then find a
miss where it expects a hit. These still pass well before a test's own limit, so a test of a hung
Redis sees the same as in production.
"""

import importlib

SECONDS = 2.5
LIMITS = {
    "briskgate.gateway.cache.erasures": "READ_SECONDS",
    "briskgate.gateway.cache.semantic.cache": "ENCODER_SECONDS",
    "briskgate.store.redis.buckets": "CALL_SECONDS",
    "briskgate.store.redis.cache": "READ_SECONDS",
    "briskgate.worker.background": "DRAIN_SECONDS",
    "briskgate.worker.pace": "LATENCY_SECONDS",
}


def lengthen_limits():
    for module, name in LIMITS.items():
        constants = vars(importlib.import_module(module))
        constants[name] = max(constants[name], SECONDS)
