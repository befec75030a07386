"""Every Prometheus series. Labels come from settings and fixed sets, never from a request."""

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    disable_created_metrics,
    generate_latest,
)

# From a cache hit to a long generation, each about 1.6 times the last.
LATENCY_BUCKETS = [
    round(step * 10.0**power, 6) for power in range(-4, 3) for step in (1, 1.6, 2.5, 4, 6.3)
]


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()

        def latency(name: str, text: str, *labels: str) -> Histogram:
            return Histogram(
                name, text, labels, "briskgate", registry=registry, buckets=LATENCY_BUCKETS
            )

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, "briskgate", registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(name, text, labels, "briskgate", registry=registry)

        self.time_to_first_token = latency(
            "time_to_first_token_seconds", "From arrival to the first token.", "model", "cache"
        )
        self.inter_token_latency = latency(
            "inter_token_latency_seconds", "Between generated tokens of a choice.", "model", "cache"
        )
        self.request_latency = latency(
            "e2e_request_latency_seconds", "From arrival to a complete reply.", "model", "cache"
        )
        self.requests = counter(
            "requests", "Accepted requests, by how they ended.", "model", "outcome"
        )
        self.errors = counter("request_errors", "Error replies and error events.", "status")
        self.cache_requests = counter(
            "response_cache_requests", "Accepted requests, by X-Cache.", "model", "cache"
        )
        self.store_errors = counter("store_errors", "Failed store calls.", "operation")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens given to workers.", "model")
        self.cached_tokens = counter(
            "prompt_tokens_cached", "Prompt tokens found in the KV cache.", "model"
        )
        self.context_blocks = counter(
            "context_cache_blocks", "KV blocks to and from Redis.", "model", "event"
        )
        self.generation_tokens = counter("generation_tokens", "Tokens generated.", "model")
        self.worker_restarts = counter("worker_restarts", "Workers lost and replaced.", "model")
        self.sequences_moved = counter(
            "sequences_moved", "Sequences that lost their worker.", "model"
        )
        self.fallbacks = counter("fallbacks", "Requests passed on to a fallback.", "model")
        self.upstream_requests = counter(
            "upstream_requests", "Attempts on an upstream.", "model", "upstream", "outcome"
        )
        self.upstream_up = gauge("upstream_up", "1 while it is in use.", "model", "upstream")
        self.running = gauge("num_requests_running", "Sequences in the workers' batches.", "model")
        self.waiting = gauge("num_requests_waiting", "Sequences queued for a batch.", "model")
        self.kv_usage = gauge(
            "kv_cache_usage_ratio", "Share of KV blocks held by running sequences.", "model"
        )

    def render(self) -> bytes:
        return generate_latest(self._registry)
