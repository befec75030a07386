"""The exchange for a chat or a completion."""

import math
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from briskgate.chat.messages import Native
from briskgate.errors import InvalidRequestError, RequestError
from briskgate.gateway.events import PassedOver, Sent
from briskgate.gateway.models.remote.attempt import Attempt, OnOutput, StreamAttempt
from briskgate.gateway.models.remote.errors import MAX_MESSAGE, AttemptError
from briskgate.gateway.models.remote.exchange import Exchange, Sender
from briskgate.gateway.models.remote.provider import Outgoing
from briskgate.gateway.models.remote.relay import Relay
from briskgate.gateway.models.remote.signatures import for_provider
from briskgate.gateway.models.remote.truncation import Fitted, make_room
from briskgate.gateway.models.remote.upstream import Upstream
from briskgate.gateway.models.remote.upstreams import Upstreams
from briskgate.gateway.offload import offload
from briskgate.gateway.overflow import Overflow
from briskgate.gateway.request import Request, guess_tokens

BAD_SIGNATURE = re.compile(
    r"(invalid|corrupted)\W+(thought\W+)?signature|encrypted.content.* could not", re.IGNORECASE
)


class Terms(NamedTuple):
    """How a model's settings, and its place in a route, bear on one request."""

    is_own: Callable[[Native], bool]  # whether a signature is this model's to read
    has_other_issuers: bool  # a signature that it refuses may be another upstream's or model's
    first_token_seconds: float | None  # on each upstream that has another after it
    dropped_fields: list[str]  # before it came here


def outgoing_for(
    upstream: Upstream, request: Request, is_own: Callable[[Native], bool]
) -> Outgoing:
    provider = upstream.provider
    dropped: set[str] = set()
    if request.dialect != provider.dialect:
        request, dropped = _without_options(request, upstream)
    if chat := request.chat:
        keeps_form = request.dialect == provider.dialect
        chat, foreign = for_provider(chat, provider, is_own, keeps_form=keeps_form)
        dropped.update(foreign)
        request = replace(request, prompts=[chat])
    outgoing = provider.build(request, upstream.listing)
    outgoing.dropped_fields.extend(dropped)
    return outgoing._replace(is_translated=request.dialect != provider.dialect)


def _without_options(request: Request, upstream: Upstream) -> tuple[Request, set[str]]:
    """Those that `drop` names, which a translation would put under other names. The names that it
    returns include any that the API lacks, which by now are ones to do without."""
    dropped = {need.param for need in upstream.provider.unmet(request)}
    if names := request.sampling.given().keys() & upstream.drop:
        request = replace(request, sampling=replace(request.sampling, **dict.fromkeys(names)))
    if request.seed is not None and "seed" in upstream.drop:
        request = replace(request, seed=None)
        names.add("seed")
    return request, dropped | names


def headers_for(upstream: Upstream, request: Request) -> Mapping[str, str]:
    is_same_api = request.origin and request.dialect == upstream.provider.dialect
    return request.origin.headers if request.origin and is_same_api else {}


class StreamExchange(Exchange[StreamAttempt]):
    def __init__(
        self,
        upstreams: Upstreams,
        eligible: list[Upstream],
        sender: Sender,
        terms: Terms,
        fitted: Fitted,
        relay: Relay,
    ) -> None:
        super().__init__(upstreams, eligible, sender, "generate")
        self.fitted = fitted  # once an upstream has given output, what it read
        self._terms = terms
        self._relay = relay
        self._cuts: dict[Upstream, Fitted] = {}  # each may have a context of its own
        self._unsigned: set[Upstream] = set()  # those that have refused a signature

    def _request_for(self, upstream: Upstream) -> Outgoing:
        if upstream not in self._cuts:
            self._cuts[upstream] = self._within_limits(upstream)
        is_own = (lambda _: False) if upstream in self._unsigned else self._terms.is_own
        outgoing = outgoing_for(upstream, self._cuts[upstream].sent(), is_own)
        outgoing.dropped_fields.extend(self._terms.dropped_fields)
        return outgoing

    def _headers_for(self, upstream: Upstream) -> Mapping[str, str]:
        return {**self._sender.headers, **headers_for(upstream, self.fitted.request)}

    def _within_limits(self, upstream: Upstream) -> Fitted:
        """A limit on the reply that the upstream is known not to have room for is lowered."""
        fitted = self.fitted
        limit = fitted.request.max_tokens or 0
        context = self._context_of(upstream)
        room = upstream.listing.most_output or limit
        if context and limit >= context:
            room = min(room, max(context // 2, context - _guess_longest_prompt(fitted)))
        return fitted._replace(lower_limit=room) if room < limit else fitted

    def _context_of(self, upstream: Upstream) -> int | None:
        return upstream.listing.context or self._upstreams.max_context

    async def _attempt(self, upstream: Upstream, outgoing: Outgoing, body: bytes) -> None:
        """Ollama cuts a prompt that is too long and does not say so, so it is refused for it."""
        if upstream.listing.server == "ollama" and (context := self._context_of(upstream)):
            tokens = await offload(_guess_longest_prompt, self._cuts[upstream])
            if tokens >= context:
                raise _refusal_for_ollama(context, tokens)
        await super()._attempt(upstream, outgoing, body)

    def _new_attempt(
        self, upstream: Upstream, outgoing: Outgoing, on_output: OnOutput
    ) -> StreamAttempt:
        request = self.fitted.request

        def on_taken(headers: Mapping[str, str]) -> None:
            """Another Briskgate drops turns by itself, and says so."""
            said = headers.get("x-dropped-turns", "")
            if turns := int(said) if said.isdecimal() and len(said) < 10 else 0:
                if not request.truncate:
                    raise _overflow_refusal()
                self._cuts[upstream] = self._cuts[upstream].without(turns)
            if not self._winner:
                self._report(upstream, outgoing)

        def on_winning(attempt: Attempt) -> None:
            on_output(attempt)
            sent = self._relay.generation.sent
            if not sent or sent.upstream != upstream.place:
                self._report(upstream, outgoing)
            self.fitted = self._cuts[upstream]

        reader = upstream.provider.reader(request, upstream.issuer)
        attempt = StreamAttempt(
            reader, self._relay, self._upstreams.silence_seconds, on_winning, on_taken
        )
        seconds = self._terms.first_token_seconds
        if seconds and (self._sender.has_fallback or self._untried()):
            attempt.first_seconds = seconds
        return attempt

    def _report(self, upstream: Upstream, outgoing: Outgoing) -> None:
        generation = self._relay.generation
        fitted = self._cuts[upstream]
        tokens = generation.prompt_tokens
        if generation.dropped_turns != fitted.dropped_turns:
            tokens = fitted.sent().guess_prompt_tokens()
        origin = fitted.request.origin
        is_same_api = fitted.request.dialect == upstream.provider.dialect
        ignored = origin.params("tool") if origin and not is_same_api else ()
        dropped = outgoing.dropped_fields
        generation.emit(
            Sent(upstream.place, upstream.url, tokens, fitted.dropped_turns, dropped, ignored)
        )

    def _pass_over(self, upstream: Upstream, reason: str) -> None:
        super()._pass_over(upstream, reason)
        self._relay.generation.emit(PassedOver(self._upstreams.name, upstream.place, reason))

    def _is_for_another(self, upstream: Upstream, failure: AttemptError) -> bool:
        """No turn is dropped while an upstream that lists a larger context could take them all."""
        if not failure.overflow:
            return False
        context = failure.overflow.context or upstream.listing.context or math.inf
        return any((each.listing.context or 0) > context for each in self._untried())

    def _adapt(
        self, upstream: Upstream, outgoing: Outgoing, failure: AttemptError
    ) -> Outgoing | None:
        if failure.overflow:
            return self._with_room(upstream, outgoing, failure.overflow)
        may_be_foreign = self._terms.has_other_issuers and upstream not in self._unsigned
        if may_be_foreign and BAD_SIGNATURE.search(failure.message[:MAX_MESSAGE]):
            self._unsigned.add(upstream)
            return self._outgoing_for(upstream)
        return super()._adapt(upstream, outgoing, failure)

    def _with_room(
        self, upstream: Upstream, outgoing: Outgoing, overflow: Overflow
    ) -> Outgoing | None:
        before = self._cuts[upstream]
        limit = before.sent().max_tokens or outgoing.body.get("max_tokens")  # some APIs need one
        context = overflow.context or self._context_of(upstream)
        if not (after := make_room(before, limit, overflow._replace(context=context))):
            return None
        if after.dropped_turns > before.dropped_turns and self._relay.generation.is_prompt_final:
            return None
        self._cuts[upstream] = after
        return self._outgoing_for(upstream)

    def _what_it_lacks(self, attempt: StreamAttempt) -> RequestError | None:
        if attempt.reader.is_done and attempt.has_output and self._relay.has_only_one_choice:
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


def _refusal_for_ollama(context: int, tokens: int) -> AttemptError:
    message = f"The prompt has about {tokens} tokens, and Ollama would cut it to {context}."
    failure = AttemptError("too long", status=400, message=message, code="context_length_exceeded")
    failure.overflow = Overflow(context, tokens)
    return failure
