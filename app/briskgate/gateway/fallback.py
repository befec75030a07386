"""Passes a request on from model to model, until one takes it."""

import logging
from collections.abc import Iterator, Sequence

from briskgate.errors import InvalidRequestError, RequestError, UpstreamError
from briskgate.gateway.events import PassedOver
from briskgate.gateway.generation import Generation
from briskgate.gateway.models.backend import Backend
from briskgate.telemetry.metrics import Metrics
from briskgate.telemetry.trace import current_trace

log = logging.getLogger(__name__)

OVERFLOW = "context_length_exceeded"
REASONS_TO_FALL_BACK = {
    *("no_worker", "load_failed", "model_loading", "no_upstream", "first_token_timeout"),
    *("queue_full", "latency_target", "upstream_busy", OVERFLOW),
}


class Route:
    """Iterate over it for each model in turn, and try that one within `with route`, which swallows
    an error if the next model is to have the request."""

    def __init__(self, backends: Sequence[Backend], metrics: Metrics) -> None:
        self.passed_over: list[PassedOver] = []
        self.requested, *self._left = backends
        self._current = self.requested
        self._generation: Generation | None = None
        self._metrics = metrics
        self._error: RequestError | None = None  # the last that was not a fallback's refusal

    @property
    def has_next(self) -> bool:
        return bool(self._left)

    def follow(self, generation: Generation) -> None:
        """If it fails, the upstreams that it passed over join the route's own."""
        self._generation = generation

    def __iter__(self) -> Iterator[Backend]:
        while True:
            yield self._current

    def __enter__(self) -> None:
        current_trace().model = self._current.name

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if not isinstance(error, RequestError):
            return False
        backend = self._current
        reason = str(error.code)
        # What only a fallback refuses is not the client's fault, so the earlier error stands.
        is_refusal = isinstance(error, InvalidRequestError | UpstreamError)
        if is_refusal and self._error:
            reason = OVERFLOW if reason == OVERFLOW else "refused"
        elif reason not in REASONS_TO_FALL_BACK:
            return False
        elif not (self._error and self._error.code == OVERFLOW):
            self._error = error
        if reason == OVERFLOW:
            self._left = [each for each in self._left if _may_be_larger(each, backend)]
        if not self._left:
            raise self._error or error from None
        self._current = self._left.pop(0)
        self._report(backend, reason, "" if is_refusal else str(error))  # which may quote a user
        return True

    def _report(self, backend: Backend, reason: str, message: str) -> None:
        log.warning("%s falls back on %s. %s", backend.name, self._current.name, message or reason)
        if self._generation:
            self.passed_over += self._generation.passed_over
            self._generation = None
        self.passed_over.append(PassedOver(backend.name, None, reason))
        self._metrics.fallbacks.labels(backend.name).inc()
        self._metrics.passed_over.labels(backend.name, "", reason).inc()
        facts = current_trace().facts
        facts.setdefault("fallback_from", backend.name)
        facts.setdefault("fallback_cause", reason)


def _may_be_larger(fallback: Backend, backend: Backend) -> bool:
    """Two models count tokens differently, but seldom by as much as their contexts differ."""
    theirs = fallback.stated_context
    ours = backend.entry.max_prompt_tokens or backend.stated_context
    return not (theirs and ours) or theirs > ours
