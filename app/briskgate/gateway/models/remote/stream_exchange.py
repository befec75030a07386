"""The exchange for a chat or a completion."""

import math
from collections.abc import Mapping

from briskgate.chat.writing import Json
from briskgate.errors import InvalidRequestError, RequestError
from briskgate.gateway.models.remote.attempt import Attempt, OnSpeaking, StreamAttempt
from briskgate.gateway.models.remote.exchange import Exchange, Outgoing, Sender
from briskgate.gateway.models.remote.fields import wants_new_limit_name
from briskgate.gateway.models.remote.overflow import Overflow
from briskgate.gateway.models.remote.refusals import RefusalError
from briskgate.gateway.models.remote.relay import Relay
from briskgate.gateway.models.remote.request_body import request_body
from briskgate.gateway.models.remote.truncation import Fitted, make_room
from briskgate.gateway.models.remote.upstream import Upstream
from briskgate.gateway.models.remote.upstreams import Upstreams
from briskgate.gateway.offload import offload
from briskgate.gateway.request import guess_tokens


class StreamExchange(Exchange[StreamAttempt]):
    def __init__(self, upstreams: Upstreams, sender: Sender, fitted: Fitted, relay: Relay) -> None:
        super().__init__(upstreams, upstreams.members, sender)
        self.fitted = fitted  # once an upstream has spoken, what it read
        self._relay = relay
        self._cuts: dict[Upstream, Fitted] = {}  # each may have a context of its own

    def _request_for(self, upstream: Upstream) -> tuple[str, Json]:
        self._cuts[upstream] = self.fitted
        request = self.fitted.sent()
        path, body = request_body(request)
        if request.chat and not request.truncate and upstream.listing.server == "briskgate":
            body["truncation"] = "disabled"
        if self._sender.scope in upstream.scopes_on_new_limit_name:
            _rename_limit(body)
        return path, body

    async def _attempt(self, outgoing: Outgoing, body: bytes) -> None:
        """Ollama cuts a prompt that is too long and does not say so, so it is refused for it."""
        listing = outgoing.upstream.listing
        context = listing.context or self._upstreams.max_context
        if listing.server == "ollama" and context:
            tokens = await offload(_guess_longest_prompt, self._cuts[outgoing.upstream])
            if tokens >= context:
                raise _refusal_for_ollama(context, tokens)
        await super()._attempt(outgoing, body)

    def _new_attempt(self, outgoing: Outgoing, on_speaking: OnSpeaking) -> StreamAttempt:
        generation = self._relay.generation
        upstream = outgoing.upstream

        def on_taken(headers: Mapping[str, str]) -> None:
            """Another Briskgate drops turns by itself, and says so."""
            said = headers.get("x-dropped-turns", "")
            if turns := int(said) if said.isdecimal() and len(said) < 10 else 0:
                if not self.fitted.request.truncate:
                    raise _overflow_refusal()
                self._cuts[upstream] = self._cuts[upstream].without(turns)
            if not self._speaker:
                generation.is_admitted = True
                self._report(outgoing)

        def on_winning(attempt: Attempt) -> None:
            on_speaking(attempt)
            self._report(outgoing)
            self.fitted = self._cuts[upstream]

        return StreamAttempt(self._relay, self._upstreams.silence_seconds, on_winning, on_taken)

    def _report(self, outgoing: Outgoing) -> None:
        generation = self._relay.generation
        fitted = self._cuts[outgoing.upstream]
        generation.dropped_fields = outgoing.dropped_fields
        if generation.dropped_turns != fitted.dropped_turns:
            generation.dropped_turns = fitted.dropped_turns
            generation.prompt_tokens = fitted.sent().guess_prompt_tokens()

    def _is_for_another(self, upstream: Upstream, refusal: RefusalError) -> bool:
        """No turn is dropped while an upstream that lists a larger context could take them all."""
        if not refusal.overflow:
            return False
        context = refusal.overflow.context or upstream.listing.context or math.inf
        return any((each.listing.context or 0) > context for each in self._untried())

    def _adapt(self, outgoing: Outgoing, refusal: RefusalError) -> bool:
        """What is learnt holds for this tenant alone, since an error can quote its request."""
        if refusal.overflow:
            return self._make_room(outgoing, refusal.overflow)
        if "messages" in outgoing.body and wants_new_limit_name(outgoing.body, refusal):
            outgoing.upstream.scopes_on_new_limit_name.add(self._sender.scope)
            _rename_limit(outgoing.body)
            return True
        return super()._adapt(outgoing, refusal)

    def _make_room(self, outgoing: Outgoing, overflow: Overflow) -> bool:
        upstream = outgoing.upstream
        before = self._cuts[upstream]
        context = overflow.context or upstream.listing.context or self._upstreams.max_context
        is_renamed = self._sender.scope in upstream.scopes_on_new_limit_name
        limit_name = "max_completion_tokens" if is_renamed else "max_tokens"
        after = make_room(before, outgoing.body, limit_name, overflow._replace(context=context))
        if not after or (after is not before and self._relay.generation.has_sent_headers):
            return False  # its client has been told how many turns were dropped
        self._cuts[upstream] = after
        return True

    def _what_it_lacks(self, attempt: StreamAttempt) -> RequestError | None:
        if attempt.is_done and attempt.has_spoken and self._relay.has_only_one_choice:
            message = "The upstream ignores n, and sent only one choice."
            return InvalidRequestError(message, param="n")
        return None


def _overflow_refusal() -> InvalidRequestError:
    return InvalidRequestError(
        'The conversation is over the upstream\'s context. Shorten it, or send truncation: "auto".',
        param="truncation",
        code="context_length_exceeded",
    )


def _guess_longest_prompt(fitted: Fitted) -> int:
    return max(map(guess_tokens, fitted.sent().prompts))


def _refusal_for_ollama(context: int, tokens: int) -> RefusalError:
    message = f"The prompt has about {tokens} tokens, and Ollama would cut it to {context}."
    refusal = RefusalError("too long", status=400, message=message, code="context_length_exceeded")
    refusal.overflow = Overflow(context, tokens)
    return refusal


def _rename_limit(body: Json) -> None:
    if "messages" in body and "max_tokens" in body:
        body["max_completion_tokens"] = body.pop("max_tokens")
