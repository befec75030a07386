"""Every Prometheus series. Labels come from settings and fixed sets, never from a request."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Gauge, Metric, ProcessCollector, generate_latest

from briskgate import __version__
from briskgate.telemetry import logs
from briskgate.telemetry.merging import Merged, Readings, read
from briskgate.telemetry.series import Counter, Histogram, Readout
from briskgate.telemetry.trace import SHED_REASONS, Outcome, Stage, Trace


def _buckets(powers: range, steps: tuple[float, ...]) -> list[float]:
    return [round(step * 10.0**power, 6) for power in powers for step in steps]


# From a cache hit to a long generation, each about 1.6 times the last.
LATENCY_BUCKETS = _buckets(range(-4, 3), (1, 1.6, 2.5, 4, 6.3))
STAGE_BUCKETS = _buckets(range(-4, 3), (1, 2, 5))
LAG_BUCKETS = _buckets(range(-3, 1), (1, 2, 5))
BATCH_BUCKETS = [2.0**power for power in range(10)]
LAG_PERIOD_SECONDS = 0.1
CACHE_RESULTS = ("hit", "semantic", "shared", "miss", "bypass")
TENANT_COUNTS = {
    "requests": "Requests that a model took.",
    "cache_hits": "Those that a cache answered whole.",
    "prompt_tokens": "Prompt tokens, as replies give them.",
    "cached_tokens": "Those whose KV was reused.",
    "completion_tokens": "Completion tokens, as replies give them.",
    "saved_tokens": "Tokens of either kind that a cache answered.",
    "cost": "By each model's price.",
    "cache_write_tokens": "Prompt tokens that an upstream billed for caching.",
    "reasoning_tokens": "Completion tokens that were reasoning.",
    "saved_cost": "What the saved tokens would have cost.",
}
PRIVATE_LABELS = {"tenant", "upstream"}
LookupOutcome = Literal["hit", "distant", "guarded", "too_long", "encoder_failed"]


class Metrics:
    def __init__(self) -> None:
        self._public = CollectorRegistry()
        self._private = CollectorRegistry()

        def registry_for(labels: tuple[str, ...]) -> CollectorRegistry:
            return self._public if PRIVATE_LABELS.isdisjoint(labels) else self._private

        def histogram(name: str, text: str, buckets: list[float], *labels: str) -> Histogram:
            family = Histogram(f"briskgate_{name}", text, labels, buckets)
            registry_for(labels).register(family)
            return family

        def latency(name: str, text: str) -> Histogram:
            return histogram(f"{name}_seconds", text, LATENCY_BUCKETS, "model", "cache")

        def counter(name: str, text: str, *labels: str) -> Counter:
            registry_for(labels).register(family := Counter(f"briskgate_{name}", text, labels))
            return family

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(name, text, labels, "briskgate", registry=registry_for(labels))

        self.time_to_first_token = latency("time_to_first_token", "From arrival to a first token.")
        self.inter_token_latency = latency("inter_token_latency", "Between a choice's tokens.")
        self.request_latency = latency("e2e_request_latency", "From arrival to a complete reply.")
        self.target = gauge("p95_target_seconds", "For the time to first token.", "model")
        self._stages = histogram(
            "request_stage_seconds", "A request's time in a stage.", STAGE_BUCKETS, "model", "stage"
        )

        self._requests = counter("requests", "API requests, by how they ended.", "model", "outcome")
        self._errors = counter("request_errors", "Error replies and events.", "model", "status")
        self._sheds = counter("requests_shed", "Requests refused for load.", "model", "reason")
        self.fallbacks = counter("fallbacks", "Requests passed on to a fallback.", "model")
        self.passed_over = counter(
            "passed_over", "Requests that went on to another.", "model", "upstream", "reason"
        )
        self.stop_reasons = counter("stop_reasons", "Generated choices.", "model", "reason")

        self.cache_requests = counter(
            "response_cache_requests", "Accepted requests, by cache result.", "model", "cache"
        )
        self.semantic_lookups = counter(
            "semantic_cache_lookups", "Questions sought by their meaning.", "model", "outcome"
        )
        self.semantic_entries = gauge("semantic_cache_entries", "Questions in the index.")
        self.pooling_latency = histogram(
            "pooling_latency_seconds",
            "From arrival to vectors or scores.",
            LATENCY_BUCKETS,
            "model",
        )
        self.pooled_texts = counter("pooled_texts", "Texts embedded or ranked.", "model", "source")
        self.prompt_tokens = counter(
            "prompt_tokens", "Prompt tokens, by what spared or did the work.", "model", "source"
        )
        self.generation_tokens = counter("generation_tokens", "Tokens generated.", "model")
        self.context_blocks = counter(
            "context_cache_blocks", "KV blocks to and from Redis or the disk.", "model", "event"
        )

        self.running = gauge("num_requests_running", "Sequences being generated.", "model")
        self.waiting = gauge("num_requests_waiting", "Sequences queued for a batch.", "model")
        self.batch_size = histogram("batch_size", "Sequences in a step.", BATCH_BUCKETS, "model")
        self.kv_usage = gauge("kv_cache_usage_perc", "Share of KV blocks held, 0 to 1.", "model")
        self.drafts_proposed = counter(
            "drafts_proposed", "Tokens guessed, by their source.", "model", "source"
        )
        self.drafts_accepted = counter(
            "drafts_accepted", "Right guesses, by their source.", "model", "source"
        )
        self.preemptions = counter("num_preemptions", "Sequences paused for want of KV.", "model")
        self.workers_ready = gauge("workers_ready", "Workers that can answer.", "model")
        self.worker_memory = gauge(
            "worker_resident_memory_bytes", "A worker's memory on the host.", "model", "worker"
        )
        self.model_memory = gauge(
            "model_memory_bytes", "Loaded weights and KV budget, on any device.", "model"
        )
        self.model_loads = counter("model_loads", "Loads of a model.", "model", "outcome")
        self.load_seconds = gauge("model_load_seconds", "How long the last load took.", "model")
        self.worker_restarts = counter("worker_restarts", "Workers lost and replaced.", "model")
        self.sequences_moved = counter(
            "sequences_moved", "Sequences that lost their worker.", "model"
        )

        self.upstream_requests = counter(
            "upstream_requests", "Attempts on an upstream.", "model", "upstream", "outcome"
        )
        self.hedges_sent = counter(
            "hedges_sent", "Requests also sent to a second upstream.", "model"
        )
        self.hedges_won = counter("hedges_won", "Hedges that spoke first.", "model")
        self.upstream_up = gauge("upstream_up", "1 while it is in use.", "model", "upstream")
        self.redis_up = gauge("redis_up", "1 if it answered its last ping.", "role")
        self.store_errors = counter("store_errors", "Failed store calls.", "operation")

        self.by_tenant = {
            name: counter(f"tenant_{name}", text, "tenant", "model")
            for name, text in TENANT_COUNTS.items()
        }
        self.budget_used = Readout(
            "briskgate_budget_used_ratio", "Share of a budget that is spent.", ("tenant", "budget")
        )
        self._private.register(self.budget_used)
        self.reloads = counter("config_reloads", "Reloads of the settings.", "outcome")
        self.is_reloaded = gauge("config_last_reload_successful", "0 if the last reload failed.")
        self.needing_restart = gauge("config_needs_restart", "Changed settings that wait for one.")

        self._lag = histogram(
            "event_loop_lag_seconds", "How late a timer fires.", LAG_BUCKETS
        ).labels()
        self._lost_lines = counter("log_lines_dropped", "Lines that stderr did not take.").labels()
        gauge("build_info", "Always 1.", "version").labels(__version__).set(1)
        ProcessCollector("briskgate", registry=self._public)

        self._declare_outcomes("")
        self.reloads.declare(("ok", "failed"))
        self.is_reloaded.set(1)
        self.store_errors.declare(("history", "read", "write", "decode", "backlog", "usage"))

    def add_model(self, name: str, stop_reasons: tuple[str, ...]) -> None:
        model = (name,)
        self._declare_outcomes(name)
        for each in (self.time_to_first_token, self.request_latency, self.cache_requests):
            each.declare(model, CACHE_RESULTS)
        self.inter_token_latency.declare(model, CACHE_RESULTS[2:])
        self.semantic_lookups.declare(model, get_args(LookupOutcome))
        self.pooled_texts.declare(model, ("computed", "cache"))
        self.pooling_latency.declare(model)
        self._stages.declare(model, get_args(Stage))
        self._sheds.declare(model, SHED_REASONS)
        self.stop_reasons.declare(model, stop_reasons)
        sources = ("computed", "worker", "redis", "disk", "upstream", "response")
        self.prompt_tokens.declare(model, sources)
        counters = (self.fallbacks, self.generation_tokens, self.hedges_sent, self.hedges_won)
        for single in counters:
            single.labels(name)

    def set_accounts(self, list_accounts: Callable[[], Iterable[tuple[str, str]]]) -> None:
        """Each tenant, with each model that it may use. They can be many, so a scrape's thread
        lists them."""
        for family in self.by_tenant.values():
            family.list_zeros = list_accounts

    def count_request(self, trace: Trace, *, is_api: bool) -> None:
        if is_api:
            self._requests.labels(trace.model, trace.outcome).inc()
        if fault := trace.fault:
            self._errors.labels(trace.model, str(fault.status)).inc()
            if fault.code in SHED_REASONS:
                self._sheds.labels(trace.model, fault.code).inc()
        if trace.model:
            for stage, seconds in trace.seconds_by_stage().items():
                self._stages.labels(trace.model, stage).observe(seconds)

    async def watch_event_loop(self) -> None:
        while True:
            due = time.perf_counter() + LAG_PERIOD_SECONDS
            await asyncio.sleep(LAG_PERIOD_SECONDS)
            self._lag.observe(max(0.0, time.perf_counter() - due))

    async def render(self, others: Sequence[Readings] = (), *, is_whole: bool = True) -> bytes:
        """With those of other processes. On a thread, since each model adds some milliseconds."""
        return await asyncio.to_thread(generate_latest, Merged(self._collect(is_whole), others))

    async def readings(self) -> Readings:
        return await asyncio.to_thread(read, self._collect(is_whole=True))

    def _collect(self, is_whole: bool) -> Iterator[Metric]:
        self._lost_lines.value = logs.writer.dropped
        yield from self._public.collect()
        yield from self._private.collect() if is_whole else ()

    def _declare_outcomes(self, model: str) -> None:
        self._requests.declare((model,), get_args(Outcome))
        self._errors.declare((model,), ("400", "429", "500", "503"))
