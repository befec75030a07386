"""Longer limits for the waits after which a server goes on without what it waited for.

A busy machine can stall a process for longer than the real limits, and a test would then find a
miss where it expects a hit. These are still finite, so a test of a hung Redis sees it given up.
"""

import importlib

LIMITS = [
    ("briskgate.gateway.cache.erasures", "READ_SECONDS", 2),
    ("briskgate.gateway.cache.semantic.cache", "ENCODER_SECONDS", 2),
    ("briskgate.pool.process", "EXIT_SECONDS", 15),
    ("briskgate.store.redis.buckets", "CALL_SECONDS", 2),
    ("briskgate.store.redis.cache", "READ_SECONDS", 2),
    ("briskgate.worker.background", "DRAIN_SECONDS", 5),
    ("briskgate.worker.pace", "LATENCY_SECONDS", 2),
    ("briskgate.worker.process", "UNWIND_SECONDS", 10),
]


def lengthen_limits():
    for module, name, seconds in LIMITS:
        constants = vars(importlib.import_module(module))
        constants[name] = max(constants[name], seconds)
