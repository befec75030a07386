"""The exchange for a chat or a completion."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

from briskgate.chat.writing import Json
from briskgate.errors import InvalidRequestError, RequestError
from briskgate.gateway.models.remote.attempt import OnSpeaking, StreamAttempt
from briskgate.gateway.models.remote.exchange import Exchange
from briskgate.gateway.models.remote.refusals import RefusalError
from briskgate.gateway.models.remote.relay import Relay
from briskgate.gateway.models.remote.request_body import request_body
from briskgate.gateway.models.remote.retreat import drop_within, retreat, wants_new_limit_name
from briskgate.gateway.models.remote.upstream import Upstream
from briskgate.gateway.models.remote.upstreams import Upstreams
from briskgate.gateway.request import Request
from briskgate.settings.schema import REDIRECTING_FIELDS

log = logging.getLogger(__name__)


class Outgoing(NamedTuple):
    request: Request
    scope: str
    affinity: str
    headers: Mapping[str, str]


class StreamExchange(Exchange[StreamAttempt]):
    def __init__(self, upstreams: Upstreams, outgoing: Outgoing, relay: Relay) -> None:
        super().__init__(upstreams, outgoing.affinity, outgoing.headers)
        self._outgoing = outgoing
        self._relay = relay

    def _request_for(self, upstream: Upstream) -> tuple[str, Json]:
        path, body = request_body(self._outgoing.request)
        if own := upstream.drop.difference(REDIRECTING_FIELDS):
            drop_within(body, own)
        if self._outgoing.scope in upstream.scopes_on_new_limit_name:
            _rename_limit(body)
        return path, body

    def _new_attempt(self, on_speaking: OnSpeaking, dropped: list[str]) -> StreamAttempt:
        def on_taken() -> None:
            self._relay.generation.is_admitted = True
            self._relay.generation.dropped_fields = dropped

        return StreamAttempt(self._relay, self._upstreams.silence_seconds, on_speaking, on_taken)

    def _adapt(
        self, upstream: Upstream, body: Json, refusal: RefusalError, dropped: list[str]
    ) -> bool:
        """Returns whether the body has changed. What is learnt holds for this tenant alone."""
        if "messages" in body and wants_new_limit_name(body, refusal):
            upstream.scopes_on_new_limit_name.add(self._outgoing.scope)
            _rename_limit(body)
            return True
        if names := retreat(self._outgoing.request, body, refusal):
            listed = ", ".join(names)[:200]
            log.warning("%s refused %s, so the request goes again without it", upstream.url, listed)
            dropped += names[:16]
        return bool(names)

    def _what_it_lacks(self, attempt: StreamAttempt) -> RequestError | None:
        if attempt.is_done and attempt.has_spoken and self._relay.has_only_one_choice:
            message = "The upstream ignores n, and sent only one choice."
            return InvalidRequestError(message, param="n")
        return None


def _rename_limit(body: Json) -> None:
    if "messages" in body and "max_tokens" in body:
        body["max_completion_tokens"] = body.pop("max_tokens")
