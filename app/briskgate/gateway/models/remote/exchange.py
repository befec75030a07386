"""One request's dealings with a model's upstreams: its attempts, its hedge and its failovers."""

import asyncio
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import msgspec

from briskgate.chat.writing import Json
from briskgate.errors import GenerationError, RequestError, UpstreamError
from briskgate.gateway.models.remote.attempt import Attempt, OnSpeaking
from briskgate.gateway.models.remote.fields import drop_harmless, drop_within, unknown_names
from briskgate.gateway.models.remote.refusals import MAX_MESSAGE, RefusalError
from briskgate.gateway.models.remote.upstream import Upstream, choose
from briskgate.gateway.models.remote.upstreams import Upstreams
from briskgate.gateway.offload import offload
from briskgate.hashing import digest
from briskgate.settings.schema import REDIRECTING_FIELDS
from briskgate.settings.types import DEFAULT_TENANT
from briskgate.tasks import cancel_all
from briskgate.telemetry.trace import current_trace

log = logging.getLogger(__name__)

EXTRA_ATTEMPTS = 1  # beyond one for each upstream
MAX_SENDS = 16  # to one upstream, which may name one unknown field at a time, or give no count
SALTING_SERVERS = ("vllm", "sglang")
WATCH_SECONDS = 0.25
# A wait is long at twice the usual one and this much more: less once its client has given up.
LONG_SECONDS = 1
ABANDONED_SECONDS = 0.2
RESCUE_SECONDS = 2  # of an upstream's silence to a trial, after which its requests also go on
Kind = TypeVar("Kind", bound=Attempt)


class Sender(NamedTuple):
    scope: str
    affinity: str
    headers: Mapping[str, str]
    epoch: int = 0  # of the tenant's KV, which changes when one of its users is erased

    @property
    def tenant(self) -> str:
        return self.scope.partition(":")[0]


class Outgoing(NamedTuple):
    """The request as one upstream gets it. Its body changes if that one refuses it."""

    upstream: Upstream
    path: str
    body: Json
    dropped_fields: list[str]
    has_own_salt: bool  # the gateway's, where the client sent none


class Exchange(ABC, Generic[Kind]):
    def __init__(self, upstreams: Upstreams, eligible: list[Upstream], sender: Sender) -> None:
        self._upstreams = upstreams
        self._eligible = eligible
        self._sender = sender
        self._started = time.monotonic()
        self._tried: list[Upstream] = []
        self._failures: dict[Upstream, RefusalError] = {}  # the last of each
        self._racing: dict[asyncio.Task[bool], Upstream] = {}
        self._speaker: Upstream | None = None

    async def run(self) -> None:
        """Returns once it has a whole reply, or raises RequestError.

        Once an upstream has spoken, nothing is tried again.
        """
        upstreams = self._upstreams
        hedge_after = upstreams.hedging.admit() if upstreams.hedging else None
        while len(self._tried) < len(self._eligible) + EXTRA_ATTEMPTS:
            await upstreams.wait_for_one_to_wake()
            if not (upstream := self._next(may_repeat=True)):
                break
            if self._eligible[1:]:
                if await self._race(upstream, hedge_after):
                    return
            elif await self._ask(upstream):
                return
        raise await self._final_error()

    @abstractmethod
    def _request_for(self, upstream: Upstream) -> tuple[str, Json]:
        """Its path, and its body less the model."""

    @abstractmethod
    def _new_attempt(self, outgoing: Outgoing, on_speaking: OnSpeaking) -> Kind: ...

    def _adapt(self, outgoing: Outgoing, refusal: RefusalError) -> bool:
        """Changes a body that was refused, if that may help. Returns whether it has."""
        body = outgoing.body
        if outgoing.has_own_salt and "cache_salt" in body.keys() & unknown_names(refusal):
            del body["cache_salt"]
            names = ["cache_salt"]
        else:
            names = drop_harmless(body, refusal)
            outgoing.dropped_fields.extend(names)
        if names:
            url = outgoing.upstream.url
            log.warning(
                "%s refused %s, so the request goes again without it", url, ", ".join(names)
            )
        return bool(names)

    def _is_for_another(self, upstream: Upstream, refusal: RefusalError) -> bool:
        """Whether an upstream that has not been tried could take the request as it is."""
        return False

    def _what_it_lacks(self, attempt: Kind) -> RequestError | None:
        """For an attempt that failed only because the upstream cannot do what was asked."""
        return None

    def _untried(self) -> list[Upstream]:
        awake = self._upstreams.awake()
        return [each for each in self._eligible if each in awake and each not in self._tried]

    def _next(self, *, may_repeat: bool) -> Upstream | None:
        candidates = self._untried()
        if may_repeat and not candidates:
            again = (each for each in self._upstreams.awake() if each in self._eligible)
            candidates = [each for each in again if _may_pass(self._failures.get(each))]
        if not candidates:
            return None
        chosen = choose(candidates, self._sender.affinity)
        if may_repeat and self._failures:
            failed, cause = list(self._failures.items())[-1]
            log.warning("A request fails over from %s to %s: %s", failed.url, chosen.url, cause)
            current_trace().facts["failover_cause"] = str(cause)
        self._tried.append(chosen)
        return chosen

    async def _race(self, first: Upstream, hedge_after: float | None) -> bool:
        """Like `_ask`, but a second upstream joins in if the first is slow to speak."""
        self._racing = {asyncio.create_task(self._ask(first)): first}
        try:
            is_wanted = await self._wants_second(first, hedge_after)
            if is_wanted and (second := self._next(may_repeat=False)):
                self._upstreams.hedges_sent.inc()
                self._racing[asyncio.create_task(self._ask(second))] = second
            await asyncio.wait(self._racing)  # one that refuses leaves the other its chance
            ended = [task for task in self._racing if not task.cancelled()]
            deciding = [task for task in ended if self._speaker in (None, self._racing[task])]
            return any(task.result() for task in deciding)
        finally:
            await cancel_all(self._racing)
            self._racing = {}

    async def _wants_second(self, first: Upstream, hedge_after: float | None) -> bool:
        """Waits until the first has spoken, is due a hedge, or is silent to a trial as well."""
        upstreams = self._upstreams
        started = time.monotonic()
        hedge_at = math.inf if hedge_after is None else started + hedge_after
        while True:
            pause = min(WATCH_SECONDS, hedge_at - time.monotonic())
            done, _ = await asyncio.wait(self._racing, timeout=pause)
            if done or self._speaker:
                return False
            now = time.monotonic()
            others = [each for each in self._untried() if not each.health.silent_seconds]
            if now >= hedge_at:
                hedge_at = math.inf
                if others and upstreams.hedging and upstreams.hedging.take():
                    return True
            if now - started > 2 * upstreams.usual_wait + LONG_SECONDS:
                first.health.note_wait(started)
            if others and first.health.silent_seconds > RESCUE_SECONDS:
                return True

    async def _ask(self, upstream: Upstream) -> bool:
        """False if it is worth asking another."""
        outgoing = await offload(self._outgoing_for, upstream)
        for _ in range(MAX_SENDS):
            try:
                await self._attempt(outgoing, await offload(msgspec.json.encode, outgoing.body))
                return True
            except RefusalError as error:
                refusal = error
            if self._speaker is upstream or not refusal.is_requests_fault:
                break
            if self._is_for_another(upstream, refusal):
                return False
            if not await offload(self._adapt, outgoing, refusal):
                break
        self._judge(upstream, refusal)
        return False

    async def _attempt(self, outgoing: Outgoing, body: bytes) -> None:
        upstreams = self._upstreams
        upstream = outgoing.upstream
        attempt = self._new_attempt(outgoing, partial(self._claim, upstream))
        outcome = "ok"  # also if it is closed after it has spoken, because its client has left
        upstream.streams += 1
        try:
            await attempt.run(upstream.connection, outgoing.path, body, self._sender.headers)
        except RefusalError as refusal:
            outcome = "refused" if refusal.status and refusal.status < 500 else "failed"
            if error := self._what_it_lacks(attempt):
                outcome = "refused"
                raise error from None
            raise
        except RequestError:
            outcome = "refused"
            raise
        finally:
            upstream.streams -= 1
            waited = time.monotonic() - attempt.started
            if self._speaker not in (None, upstream):
                outcome = "lost"
                upstream.note_first_token(max(waited, upstream.latency))
            elif outcome == "ok" and attempt.has_spoken:
                upstream.health.note_success(outgoing.path)
            elif outcome == "ok":
                outcome = "abandoned"
                if waited > 2 * upstreams.usual_wait + ABANDONED_SECONDS:
                    upstream.note_first_token(max(waited, upstream.latency))
                    upstream.health.note_wait(attempt.started)
            upstreams.count(upstream, outcome)

    def _claim(self, upstream: Upstream, attempt: Attempt) -> None:
        """The first to speak wins, and its rival is closed before it can run again."""
        now = time.monotonic()
        self._speaker = upstream
        upstream.note_first_token(now - attempt.started)
        if hedging := self._upstreams.hedging:
            hedging.note_first_token(now - self._started)
        for place, (task, racer) in enumerate(self._racing.items()):
            if racer is not upstream:
                task.cancel()
            elif place:
                self._upstreams.hedges_won.inc()

    def _outgoing_for(self, upstream: Upstream) -> Outgoing:
        """Names are compared in any case, as a server written in Go would read them."""
        path, body = self._request_for(upstream)
        dropped = drop_within(body, upstream.drop.difference(REDIRECTING_FIELDS))
        for fields in (body, body.get("extra_body")):
            for name in list(fields) if isinstance(fields, dict) else ():
                if fields and (name.casefold() in upstream.drop or name.casefold() == "model"):
                    del fields[name]
                    dropped.add(name.casefold())
        body["model"] = upstream.model
        has_own_salt = self._salt(upstream, body)
        return Outgoing(upstream, path, body, sorted(dropped - {"model"}), has_own_salt)

    def _salt(self, upstream: Upstream, body: Json) -> bool:
        """Keeps tenants apart in the upstream's prefix cache. Returns whether it added the field.

        A client's own salt is mixed with its tenant, so that it cannot name another's.
        """
        tenant = self._sender.tenant
        epoch = self._sender.epoch
        given = body.get("cache_salt")
        takes_salt = (
            upstream.listing.server in SALTING_SERVERS and "cache_salt" not in upstream.drop
        )
        adds_salt = given is None and takes_salt and (tenant != DEFAULT_TENANT or epoch > 0)
        if given is not None or adds_salt:
            body["cache_salt"] = digest(tenant, epoch, repr(given))
        return adds_salt

    def _judge(self, upstream: Upstream, refusal: RefusalError) -> None:
        """Raises if no other attempt would do better."""
        if refusal.rest_seconds is not None:
            upstream.rests_until = time.monotonic() + refusal.rest_seconds
        if not (refusal.is_requests_fault or refusal.is_final or refusal.status == 429):
            upstream.health.note_failure()
        if self._speaker is upstream or refusal.is_requests_fault or refusal.is_final:
            raise _for_client(upstream, refusal)
        self._failures.pop(upstream, None)
        self._failures[upstream] = refusal

    async def _final_error(self) -> RequestError:
        """A failure is the request's own if the upstream answers a plain request."""
        for upstream, refusal in self._failures.items():
            if refusal.may_be_requests_fault and await upstream.health.is_sound():
                return _for_client(upstream, refusal)
        causes = [str(refusal) for refusal in self._failures.values()]
        return self._upstreams.refusal(causes[-1] if causes else "")


def _may_pass(refusal: RefusalError | None) -> bool:
    """A refusal in words would only come again, and silence would double the wait."""
    if not refusal:
        return True
    is_in_words = refusal.status and refusal.status < 500 and refusal.status != 429
    return not (is_in_words or refusal.is_silence)


def _for_client(upstream: Upstream, refusal: RefusalError) -> RequestError:
    """A 401 is about our key and not the client's, and may quote part of it."""
    if not refusal.status or refusal.status in (401, 407) or refusal.status < 400:
        return GenerationError(f"The upstream failed: {refusal}.", code="upstream_failed")
    hidden = upstream.connection.without_secrets
    return UpstreamError(
        hidden(refusal.message)[:MAX_MESSAGE] or f"The upstream answered with {refusal}.",
        refusal.status,
        param=refusal.param and hidden(refusal.param),
        code=hidden(refusal.code) if refusal.code else "upstream_failed",
        forbid_retry=refusal.is_final or refusal.is_requests_fault,
    )
