"""Times and counts a reply, for the metrics and for its request's trace."""

import time
from typing import Literal

from briskgate.gateway.generation import Generation, Outcome
from briskgate.gateway.request import Chat, Request
from briskgate.telemetry.metrics import Metrics
from briskgate.telemetry.trace import MAX_TEXT, current_trace

CacheResult = Literal["hit", "shared", "miss", "bypass"]


class Meter:
    def __init__(
        self,
        model: str,
        cache: CacheResult,
        generation: Generation,
        arrived: float,
        metrics: Metrics,
    ) -> None:
        self._model, self._cache, self._generation = model, cache, generation
        self._arrived, self._metrics = arrived, metrics
        self._trace = current_trace()  # tokens come in another task
        self._joined_at = time.perf_counter() if cache == "shared" else generation.submitted_at
        self._first_token_at = 0.0
        self._last_token_at: dict[int, float] = {}  # by choice
        if cache != "hit":
            self._inter_token = metrics.inter_token_latency.labels(model, cache)
        metrics.cache_requests.labels(model, cache).inc()

    def note_prompt(self, request: Request) -> None:
        if self._trace.texts is not None:
            prompt = request.prompts[0]
            last = (
                (prompt.system + prompt.messages)[-1].text if isinstance(prompt, Chat) else prompt
            )
            self._trace.texts["prompt"] = str(last)[:MAX_TEXT]

    def on_token(self, index: int) -> None:
        now = time.perf_counter()
        if previous := self._last_token_at.get(index):
            self._inter_token.observe(now - previous)
        elif not self._first_token_at:
            self._first_token_at, seconds = now, now - self._arrived
            self._metrics.time_to_first_token.labels(self._model, self._cache).observe(seconds)
            self._trace.facts["first_token_ms"] = round(seconds * 1e3, 2)
        self._last_token_at[index] = now

    def end(self, outcome: Outcome) -> None:
        now, trace, generation = time.perf_counter(), self._trace, self._generation
        usage, metrics = generation.usage, self._metrics
        if outcome == "completed":
            metrics.request_latency.labels(self._model, self._cache).observe(now - self._arrived)
        if self._cache in ("hit", "shared"):
            metrics.prompt_tokens.labels(self._model, "response").inc(usage.prompt_tokens)
        if self._cache != "hit":
            self._note_stages(now)
        trace.is_cancelled = outcome == "cancelled"
        trace.facts |= {
            "cache": self._cache,
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "completion_tokens": usage.completion_tokens,
            "stop_reason": ",".join(dict.fromkeys(generation.stop_reasons)),
        }
        if trace.texts is not None:
            reply = "".join(delta.text for delta in generation.deltas if delta.index == 0)
            trace.texts["reply"] = reply[:MAX_TEXT]

    def _note_stages(self, now: float) -> None:
        joined, first, note = self._joined_at, self._first_token_at, self._trace.note
        if self._generation.is_relayed:
            note("upstream", joined, first or now)
        elif first:
            started = min(max(self._generation.started_at or joined, joined), first)
            note("queue", joined, started)
            note("prefill", started, first)
        else:  # without a token, there is no word of how far it got
            note("queue", joined, now)
        if first:
            note("decode", first, now)


def count_generation(model: str, generation: Generation, metrics: Metrics) -> None:
    """Once, however many requests shared it."""
    usage, restored = generation.usage, generation.restored_tokens
    for source, tokens in (
        ("computed", usage.prompt_tokens - usage.cached_tokens),
        ("upstream" if generation.is_relayed else "worker", usage.cached_tokens - restored),
        ("redis", restored),
    ):
        if tokens > 0:  # an upstream can claim anything
            metrics.prompt_tokens.labels(model, source).inc(tokens)
    metrics.generation_tokens.labels(model).inc(max(0, usage.completion_tokens))
    for reason in generation.stop_reasons:
        metrics.stop_reasons.labels(model, reason).inc()
