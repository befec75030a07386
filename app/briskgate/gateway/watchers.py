"""What goes on beside a reply while it runs: it is billed, measured, and kept alive."""

import asyncio
import time

from briskgate.chat.writing import message_json
from briskgate.gateway.accounts.bill import Bill
from briskgate.gateway.folding import merge, to_message
from briskgate.gateway.generation import Outcome
from briskgate.gateway.limits import Charge
from briskgate.gateway.reply import Reply
from briskgate.gateway.request import Request
from briskgate.settings import ModelEntry
from briskgate.telemetry.metrics import Metrics
from briskgate.telemetry.trace import current_trace

TICK_SECONDS = 1
QUIET_TICKS = 5  # between signs of life
PATIENT_TICKS = 10


def bill_when_ended(reply: Reply, bill: Bill, charge: Charge) -> None:
    """One that fails with no token owes nothing, and leaves the charge open for a fallback."""
    generation = reply.generation

    def settle(outcome: Outcome) -> None:
        has_tokens = generation.usage.prompt_tokens + generation.usage.completion_tokens
        if outcome != "failed" or has_tokens or generation.has_expired:
            usage, saved = generation.owed_by(reply, is_last=True)
            charge.settle(usage.prompt_tokens + usage.completion_tokens)
            is_its_own = reply.source.result in ("miss", "bypass")
            if is_its_own and not generation.outcome:  # others go on, who have reserved no money
                generation.on_end = bill.pass_on().__exit__
            bill.settle((usage, saved))

    bill.read = lambda: generation.owed_by(reply)
    reply.end_listeners.append(settle)


class KeepAlive:
    """Wakes a reply's reader while it is silent, to show its client a sign of life.

    The first sign sends the headers, and so gives up the chance of an error status. It comes early
    only if an upstream has taken the request, and no other is about to.
    """

    def __init__(self, reply: Reply, entry: ModelEntry) -> None:
        self._reply = reply
        self._may_be_given_up = bool(entry.first_token_timeout_ms)

    def __enter__(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick, 1, 0)

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()

    def _tick(self, count: int, deltas: int) -> None:
        generation = self._reply.generation
        is_due = count >= PATIENT_TICKS or (generation.sent and not self._may_be_given_up)
        if is_due and deltas == len(generation.deltas):
            self._reply.wake()
        seconds = TICK_SECONDS * (QUIET_TICKS if is_due else 1)
        self._timer = asyncio.get_running_loop().call_later(
            seconds, self._tick, count + 1, len(generation.deltas)
        )


class Meter:
    """Times and counts a reply, for the metrics and for its request's trace."""

    def __init__(self, reply: Reply, request: Request, arrived: float, metrics: Metrics) -> None:
        generation, cache, _, similarity = reply.source
        self._is_replayed = cache in ("hit", "semantic")
        self._model = reply.model
        self._cache = cache
        self._generation = generation
        self._arrived = arrived
        self._metrics = metrics
        self._trace = current_trace()  # tokens come in another task
        self._joined_at = time.perf_counter() if cache == "shared" else generation.submitted_at
        self._first_token_at = 0.0
        self._last_token_at: dict[int, float] = {}  # by choice
        if not self._is_replayed:
            self._inter_token = metrics.inter_token_latency.labels(reply.model, cache)
        metrics.cache_requests.labels(reply.model, cache).inc()
        if similarity is not None:
            self._trace.facts["similarity"] = round(similarity, 4)
        if self._trace.texts is not None:
            chat = request.chat
            last = (chat.system + chat.messages)[-1].text if chat else request.prompts[0]
            self._trace.texts["prompt"] = str(last)
        reply.token_listeners.append(self.on_token)
        reply.end_listeners.append(self.end)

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
        if generation.sent and not self._is_replayed:
            trace.facts["upstream"] = generation.sent.url
        if trace.texts is not None:
            choices = [to_message(choice.pieces) for choice in merge(generation.deltas)]
            trace.texts["reply"] = choices[0].content if choices else ""
            trace.texts["choices"] = list(map(message_json, choices))

    def _note_stages(self, now: float) -> None:
        joined = self._joined_at
        first = self._first_token_at
        note = self._trace.note
        if self._generation.waits_in == "upstream":
            note("upstream", joined, first or now)
        elif (started := self._generation.started_at) or first:
            started = min(max(started or joined, joined), first or now)
            note("queue", joined, started)
            note("prefill", started, first or now)
        else:
            note("queue", joined, now)
        if first:
            note("decode", first, now)
