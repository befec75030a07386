"""Times and counts a reply, for the metrics and for its request's trace."""

import time

from briskgate.gateway.cache.responses import Source
from briskgate.gateway.generation import Outcome
from briskgate.gateway.request import Request
from briskgate.telemetry.metrics import Metrics
from briskgate.telemetry.trace import MAX_TEXT, current_trace


class Meter:
    def __init__(
        self,
        model: str,
        request: Request,
        source: Source,
        arrived: float,
        metrics: Metrics,
    ) -> None:
        generation = source.generation
        cache = source.result
        self._is_replayed = cache in ("hit", "semantic")
        self._model = model
        self._cache = cache
        self._generation = generation
        self._arrived = arrived
        self._metrics = metrics
        self._trace = current_trace()  # tokens come in another task
        self._joined_at = time.perf_counter() if cache == "shared" else generation.submitted_at
        self._first_token_at = 0.0
        self._last_token_at: dict[int, float] = {}  # by choice
        if not self._is_replayed:
            self._inter_token = metrics.inter_token_latency.labels(model, cache)
        metrics.cache_requests.labels(model, cache).inc()
        if source.similarity is not None:
            self._trace.facts["similarity"] = round(source.similarity, 4)
        if self._trace.texts is not None:
            chat = request.chat
            last = (chat.system + chat.messages)[-1].text if chat else request.prompts[0]
            self._trace.texts["prompt"] = str(last)[:MAX_TEXT]

    def on_token(self, index: int) -> None:
        now = time.perf_counter()
        if previous := self._last_token_at.get(index):
            self._inter_token.observe(now - previous)
        elif not self._first_token_at:
            self._first_token_at = now
            seconds = now - self._arrived
            self._metrics.time_to_first_token.labels(self._model, self._cache).observe(seconds)
            self._trace.facts["first_token_ms"] = round(seconds * 1e3, 2)
        self._last_token_at[index] = now

    def end(self, outcome: Outcome) -> None:
        now = time.perf_counter()
        trace = self._trace
        generation = self._generation
        usage = generation.usage
        metrics = self._metrics
        if outcome == "completed":
            metrics.request_latency.labels(self._model, self._cache).observe(now - self._arrived)
        if self._is_replayed or self._cache == "shared":
            metrics.prompt_tokens.labels(self._model, "response").inc(usage.prompt_tokens)
        if not self._is_replayed:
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
        joined = self._joined_at
        first = self._first_token_at
        note = self._trace.note
        if self._generation.is_relayed:
            note("upstream", joined, first or now)
        elif (started := self._generation.started_at) or first:
            started = min(max(started or joined, joined), first or now)
            note("queue", joined, started)
            note("prefill", started, first or now)
        else:
            note("queue", joined, now)
        if first:
            note("decode", first, now)
