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

from briskgate.chat.messages import Json
from briskgate.errors import (
    GenerationError,
    InvalidRequestError,
    RequestError,
    UpstreamError,
    no_first_token,
)
from briskgate.gateway.models.remote.adapting import drop_named, unknown_names
from briskgate.gateway.models.remote.attempt import Attempt, OnOutput
from briskgate.gateway.models.remote.errors import MAX_MESSAGE, AttemptError
from briskgate.gateway.models.remote.provider import Outgoing
from briskgate.gateway.models.remote.upstream import Upstream, choose
from briskgate.gateway.models.remote.upstreams import Upstreams
from briskgate.gateway.offload import offload
from briskgate.hashing import digest
from briskgate.protocol import Task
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
# After so long a silence to a health check, an upstream's requests also go to another.
RESCUE_SECONDS = 2
HUNG_SECONDS = 25  # of the same, after which they go to a fallback
Kind = TypeVar("Kind", bound=Attempt)


class Sender(NamedTuple):
    scope: str
    affinity: str
    headers: Mapping[str, str]
    epoch: int = 0  # of the tenant's KV, which changes when one of its users is erased
    has_fallback: bool = False

    @property
    def tenant(self) -> str:
        return self.scope.partition(":")[0]


class Exchange(ABC, Generic[Kind]):
    def __init__(
        self, upstreams: Upstreams, eligible: list[Upstream], sender: Sender, task: Task
    ) -> None:
        self._task = task
        self._upstreams = upstreams
        self._eligible = eligible
        self._sender = sender
        self._started = time.monotonic()
        self._tried: list[Upstream] = []
        self._failures: dict[Upstream, AttemptError] = {}  # the last of each
        self._salted: set[Upstream] = set()  # those that get our salt, where the client sent none
        self._refusals = {each: each.known_refusals.get(sender.tenant, ()) for each in eligible}
        self._racing: dict[asyncio.Task[bool], Upstream] = {}
        self._winner: Upstream | None = None

    async def run(self) -> None:
        """Returns once it has a whole reply, or raises RequestError.

        Once an upstream has given output, nothing is tried again.
        """
        upstreams = self._upstreams
        hedge_after = upstreams.hedging.admit() if upstreams.hedging else None
        while len(self._tried) < len(self._eligible) + EXTRA_ATTEMPTS:
            await upstreams.wait_out_cooldown()
            if not (upstream := self._next(may_repeat=True)):
                break
            if self._eligible[1:] or self._sender.has_fallback:
                if await self._race(upstream, hedge_after):
                    return
            elif await self._ask(upstream):
                return
        raise await self._final_error()

    def preview(self) -> Outgoing:
        """What the first upstream would be sent."""
        return self._outgoing_for(choose(self._untried() or self._eligible, self._sender.affinity))

    @abstractmethod
    def _request_for(self, upstream: Upstream) -> Outgoing:
        """Raises InvalidRequestError if its API cannot say this."""

    @abstractmethod
    def _new_attempt(self, upstream: Upstream, outgoing: Outgoing, on_output: OnOutput) -> Kind: ...

    def _headers_for(self, upstream: Upstream) -> Mapping[str, str]:
        return self._sender.headers

    def _adapt(
        self, upstream: Upstream, outgoing: Outgoing, failure: AttemptError
    ) -> Outgoing | None:
        """What to send in place of a request that was refused, if anything may help."""
        body = outgoing.body
        if upstream in self._salted and "cache_salt" in body.keys() & unknown_names(failure):
            del body["cache_salt"]
            names: list[str] | None = ["cache_salt"]
        elif (names := upstream.provider.adapt(outgoing, failure)) is not None:
            outgoing.dropped_fields.extend(names)
            self._refusals[upstream] = (*self._refusals[upstream], failure.bare())[-MAX_SENDS:]
        if names:
            log.warning(
                "%s refused %s, so the request goes again without it",
                upstream.url,
                ", ".join(names),
            )
        return None if names is None else outgoing

    def _pass_over(self, upstream: Upstream, reason: str) -> None:
        self._upstreams.passed_over.labels(self._upstreams.name, upstream.url, reason).inc()

    def _is_for_another(self, upstream: Upstream, failure: AttemptError) -> bool:
        """Whether an upstream that has not been tried could take the request as it is."""
        return False

    def _what_it_lacks(self, attempt: Kind) -> RequestError | None:
        """For an attempt that failed only because the upstream cannot do what was asked."""
        return None

    def _untried(self) -> list[Upstream]:
        available = self._upstreams.available()
        return [each for each in self._eligible if each in available and each not in self._tried]

    def _next(self, *, may_repeat: bool) -> Upstream | None:
        candidates = self._untried()
        if may_repeat and not candidates:
            again = (each for each in self._upstreams.available() if each in self._eligible)
            candidates = [each for each in again if _is_worth_retrying(self._failures.get(each))]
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
        """Like `_ask`, but a second upstream joins in if the first is slow to answer."""
        self._racing = {asyncio.create_task(self._ask(first)): first}
        try:
            is_wanted = await self._wants_second(first, hedge_after)
            if is_wanted and (second := self._next(may_repeat=False)):
                self._upstreams.hedges_sent.inc()
                self._racing[asyncio.create_task(self._ask(second))] = second
            await asyncio.wait(self._racing)  # one that refuses leaves the other its chance
            ended = [task for task in self._racing if not task.cancelled()]
            deciding = [task for task in ended if self._winner in (None, self._racing[task])]
            return any(task.result() for task in deciding)
        finally:
            await cancel_all(self._racing)
            self._racing = {}

    async def _wants_second(self, first: Upstream, hedge_after: float | None) -> bool:
        """Waits until the first has output, is due a hedge, or is silent to a health check too."""
        upstreams = self._upstreams
        started = time.monotonic()
        hedge_at = math.inf if hedge_after is None else started + hedge_after
        while True:
            pause = min(WATCH_SECONDS, hedge_at - time.monotonic())
            done, _ = await asyncio.wait(self._racing, timeout=pause)
            if done or self._winner:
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
            if self._sender.has_fallback and first.health.silent_seconds > HUNG_SECONDS:
                raise no_first_token(now - started)

    async def _ask(self, upstream: Upstream) -> bool:
        """False if it is worth asking another."""
        try:
            outgoing = await offload(self._outgoing_for, upstream)
        except InvalidRequestError:
            if all(each.provider.dialect == upstream.provider.dialect for each in self._untried()):
                raise
            self._pass_over(upstream, "refused")
            return False
        known = self._refusals[upstream]
        for _ in range(MAX_SENDS):
            try:
                body = await offload(msgspec.json.encode, outgoing.body)
                await self._attempt(upstream, outgoing, body)
                if self._refusals[upstream] is not known:
                    upstream.known_refusals[self._sender.tenant] = self._refusals[upstream]
                return True
            except AttemptError as error:
                failure = error
            if self._winner is upstream or not failure.is_requests_fault:
                break
            if self._is_for_another(upstream, failure):
                self._pass_over(upstream, failure.reason)
                return False
            if not (adapted := await offload(self._adapt, upstream, outgoing, failure)):
                break
            outgoing = adapted
        self._judge(upstream, failure)
        return False

    async def _attempt(self, upstream: Upstream, outgoing: Outgoing, body: bytes) -> None:
        upstreams = self._upstreams
        attempt = self._new_attempt(upstream, outgoing, partial(self._claim, upstream))
        outcome = "ok"  # also if its client leaves after it has given output
        upstream.streams += 1
        try:
            headers = self._headers_for(upstream)
            await attempt.run(upstream.provider, upstream.connection, outgoing.path, body, headers)
        except AttemptError as failure:
            outcome = "refused" if failure.status and failure.status < 500 else "failed"
            if failure.is_silence and not attempt.has_output:
                upstream.note_first_token(time.monotonic() - attempt.started)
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
            if self._winner not in (None, upstream):
                outcome = "lost"
                upstream.note_first_token(max(waited, upstream.latency))
            elif outcome == "ok" and attempt.has_output:
                upstream.health.note_success(self._task)
            elif outcome == "ok":
                outcome = "abandoned"
                if waited > 2 * upstreams.usual_wait + ABANDONED_SECONDS:
                    upstream.note_first_token(max(waited, upstream.latency))
                    upstream.health.note_wait(attempt.started)
            upstreams.count(upstream, outcome)

    def _claim(self, upstream: Upstream, attempt: Attempt) -> None:
        """The first with output wins, and its rival is closed before it can run again."""
        now = time.monotonic()
        self._winner = upstream
        upstream.note_first_token(now - attempt.started)
        if hedging := self._upstreams.hedging:
            hedging.note_first_token(now - self._started)
        for place, (task, racer) in enumerate(self._racing.items()):
            if racer is not upstream:
                if task.cancel() and not place:
                    self._pass_over(racer, "slow")
            elif place:
                self._upstreams.hedges_won.inc()

    def _outgoing_for(self, upstream: Upstream) -> Outgoing:
        """It is changed at once for the refusals that are known, which spares it their trips."""
        outgoing = self._request_for(upstream)
        dropped = drop_named(outgoing.body, upstream.drop).union(outgoing.dropped_fields)
        for refusal in self._refusals[upstream]:
            dropped.update(upstream.provider.adapt(outgoing, refusal) or ())
        self._salt(upstream, outgoing.body)
        return outgoing._replace(dropped_fields=sorted(dropped))

    def _salt(self, upstream: Upstream, body: Json) -> None:
        """Keeps tenants apart in the upstream's prefix cache.

        A client's own salt is mixed with its tenant, so that it cannot name another's.
        """
        tenant = self._sender.tenant
        epoch = self._sender.epoch
        given = body.get("cache_salt")
        takes_salt = (
            upstream.listing.server in SALTING_SERVERS and "cache_salt" not in upstream.drop
        )
        if given is None and takes_salt and (tenant != DEFAULT_TENANT or epoch > 0):
            self._salted.add(upstream)
        if given is not None or upstream in self._salted:
            body["cache_salt"] = digest(tenant, epoch, repr(given))

    def _judge(self, upstream: Upstream, failure: AttemptError) -> None:
        """Raises if no other attempt would do better."""
        if failure.cooldown_seconds is not None:
            upstream.cooldown_until = time.monotonic() + failure.cooldown_seconds
        if not (failure.is_requests_fault or failure.is_final or failure.status == 429):
            upstream.health.note_failure()
        if self._winner is upstream or failure.is_requests_fault or failure.is_final:
            raise _for_client(upstream, failure)
        self._failures.pop(upstream, None)
        self._failures[upstream] = failure
        self._pass_over(upstream, failure.reason)

    async def _final_error(self) -> RequestError:
        """A failure is the request's own if the upstream answers a plain request."""
        for upstream, failure in self._failures.items():
            if failure.may_be_requests_fault and await upstream.health.is_sound():
                return _for_client(upstream, failure)
        causes = [str(failure) for failure in self._failures.values()]
        return self._upstreams.refusal(causes[-1] if causes else "")


def _is_worth_retrying(failure: AttemptError | None) -> bool:
    """A 4xx other than 429 would only come again, and silence would double the wait."""
    if not failure:
        return True
    is_refusal = failure.status and failure.status < 500 and failure.status != 429
    return not (is_refusal or failure.is_silence)


def _for_client(upstream: Upstream, failure: AttemptError) -> RequestError:
    """A 401 is about our key and not the client's, and may quote part of it."""
    if not failure.status or failure.status in (401, 407) or failure.status < 400:
        return GenerationError(f"The upstream failed: {failure}.", code="upstream_failed")
    hidden = upstream.connection.without_secrets
    return UpstreamError(
        hidden(failure.message)[:MAX_MESSAGE] or f"The upstream answered with {failure}.",
        failure.status,
        param=failure.param and hidden(failure.param),
        code=hidden(failure.code) if failure.code else "upstream_failed",
        forbid_retry=failure.is_final or failure.is_requests_fault,
    )
