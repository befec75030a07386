"""One request's dealings with a model's upstreams: its attempts, its hedge and its failovers."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Generic, TypeVar

import msgspec

from briskgate.chat.writing import Json
from briskgate.errors import GenerationError, RequestError, UpstreamError
from briskgate.gateway.models.remote.attempt import Attempt, OnSpeaking
from briskgate.gateway.models.remote.hedging import Hedging
from briskgate.gateway.models.remote.refusals import RefusalError
from briskgate.gateway.models.remote.upstream import Upstream, choose
from briskgate.gateway.models.remote.upstreams import Upstreams
from briskgate.gateway.offload import offload
from briskgate.tasks import cancel_all
from briskgate.telemetry.trace import current_trace

log = logging.getLogger(__name__)

EXTRA_ATTEMPTS = 1  # beyond one for each upstream
MAX_RETREATS = 8  # an upstream may name only one unknown field at a time
MAX_MESSAGE = 1000
Kind = TypeVar("Kind", bound=Attempt)


class Exchange(ABC, Generic[Kind]):
    def __init__(self, upstreams: Upstreams, affinity: str, headers: Mapping[str, str]) -> None:
        self._upstreams = upstreams
        self._affinity = affinity
        self._headers = headers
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
        while len(self._tried) < len(upstreams.members) + EXTRA_ATTEMPTS:
            await upstreams.wait_for_one_to_wake()
            if not (upstream := self._next(may_repeat=True)):
                break
            if upstreams.hedging and hedge_after is not None:
                if await self._race(upstream, upstreams.hedging, hedge_after):
                    return
            elif await self._ask(upstream):
                return
        raise await self._final_error()

    @abstractmethod
    def _request_for(self, upstream: Upstream) -> tuple[str, Json]:
        """Its path, and its body less the model."""

    @abstractmethod
    def _new_attempt(self, on_speaking: OnSpeaking, dropped: list[str]) -> Kind:
        """`dropped` names the fields that its body has lost to `_adapt`."""

    def _adapt(
        self, upstream: Upstream, body: Json, refusal: RefusalError, dropped: list[str]
    ) -> bool:
        """Changes a body that was refused, if that may help. Returns whether it has."""
        return False

    def _what_it_lacks(self, attempt: Kind) -> RequestError | None:
        """For an attempt that failed only because the upstream cannot do what was asked."""
        return None

    def _next(self, *, may_repeat: bool) -> Upstream | None:
        awake = self._upstreams.awake()
        candidates = [each for each in awake if each not in self._tried]
        if may_repeat and not candidates:  # a refusal in words would only come again
            candidates = [each for each in awake if _may_pass(self._failures.get(each))]
        if not candidates:
            return None
        chosen = choose(candidates, self._affinity)
        if may_repeat and self._failures:
            failed, cause = list(self._failures.items())[-1]
            log.warning("A request fails over from %s to %s: %s", failed.url, chosen.url, cause)
            current_trace().facts["failover_cause"] = str(cause)
        self._tried.append(chosen)
        return chosen

    async def _race(self, first: Upstream, hedging: Hedging, hedge_after: float) -> bool:
        """Like `_ask`, but a second upstream joins in if the first is slow to speak."""
        self._racing = {asyncio.create_task(self._ask(first)): first}
        try:
            done, _ = await asyncio.wait(self._racing, timeout=hedge_after)
            has_other = any(each not in self._tried for each in self._upstreams.awake())
            is_wanted = not (done or self._speaker) and has_other and hedging.take()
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

    async def _ask(self, upstream: Upstream) -> bool:
        """False if it is worth asking another."""
        path, body, content = await offload(self._body_for, upstream)
        dropped: list[str] = []
        for _ in range(MAX_RETREATS):
            try:
                await self._attempt(upstream, path, content, dropped)
                return True
            except RefusalError as error:
                refusal = error
            if self._speaker is upstream or not refusal.is_requests_fault:
                break
            if not await offload(self._adapt, upstream, body, refusal, dropped):
                break
            content = await offload(msgspec.json.encode, body)
        self._judge(upstream, refusal)
        return False

    async def _attempt(
        self, upstream: Upstream, path: str, body: bytes, dropped: list[str]
    ) -> None:
        upstreams = self._upstreams
        attempt = self._new_attempt(partial(self._claim, upstream), dropped)
        outcome = "ok"  # also if it is closed because its client has left
        upstream.streams += 1
        try:
            await attempt.run(upstream.connection, path, body, self._headers)
        except RefusalError as refusal:
            outcome = "refused" if refusal.status and refusal.status < 500 else "failed"
            if error := self._what_it_lacks(attempt):
                outcome = "refused"
                raise error from None
            raise
        finally:
            upstream.streams -= 1
            if self._speaker not in (None, upstream):
                outcome = "lost"
                upstream.note_first_token(max(time.monotonic() - attempt.started, upstream.latency))
            elif outcome == "ok" and attempt.has_spoken:
                upstream.health.note_success(path)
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

    def _body_for(self, upstream: Upstream) -> tuple[str, Json, bytes]:
        """Names are compared in any case, as a server written in Go would read them."""
        path, body = self._request_for(upstream)
        for fields in (body, body.get("extra_body")):
            for name in list(fields) if isinstance(fields, dict) else ():
                if fields and (name.casefold() in upstream.drop or name.casefold() == "model"):
                    del fields[name]
        body["model"] = upstream.model
        return path, body, msgspec.json.encode(body)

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
        return self._upstreams.refusal(f" The last said: {causes[-1]}." if causes else "")


def _may_pass(refusal: RefusalError | None) -> bool:
    return not (refusal and refusal.status and refusal.status < 500 and refusal.status != 429)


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
