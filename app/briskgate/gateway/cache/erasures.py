"""Tells every gateway that shares the store what has been erased.

An erasure is a notice in the store, with a mark that orders it. A request first catches up on the
notices, so it can use nothing that was erased before it came: not this replica's vectors or drafts,
nor a cached reply, nor KV. What it then writes carries the mark that it started at.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Mapping

from briskgate.gateway.cache import keys
from briskgate.gateway.cache.vectors import VectorCache
from briskgate.gateway.models.catalog import Catalog
from briskgate.store.breaker import Breaker
from briskgate.store.contracts import BRIEF, Notices, StoreDownError, StoreError
from briskgate.tasks import cancel_all
from briskgate.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

READ_SECONDS = 0.25  # a request waits for this
POLL_SECONDS = 1.0  # so that an idle replica also drops its copies
LONGEST_REQUEST_SECONDS = 86400
COPIES = f"{BRIEF}copies"  # of a pattern of scopes: vectors, and indexes of replies
USER = f"{BRIEF}user"  # by tag
KV = "kv"  # of a tenant. It lasts, since a worker can keep KV for any length of time

# The people whom something belongs to, each by tag, with the mark at which their request started.
Owners = Mapping[str, int]


class Erasures:
    def __init__(
        self,
        notices: Notices,
        catalog: Catalog,
        vectors: VectorCache,
        reply_ttl_seconds: float,
        metrics: Metrics,
    ) -> None:
        self.mark = 0  # of the last notice that has been read
        self.on_user: Callable[[str], None] = lambda _: None  # whom another gateway has erased
        self._notices = notices
        self._catalog = catalog
        self._vectors = vectors
        self._errors = metrics.store_errors
        # A notice outlasts every cached reply that it rules out.
        self._brief_seconds = reply_ttl_seconds + LONGEST_REQUEST_SECONDS
        self._users: dict[str, int] = {}  # marks by tag, oldest first
        self._epochs: dict[str, int] = {}  # marks by tenant
        self._breaker = Breaker(self.confirm, "notices of erasures")
        self._posting: list[str] = []  # subjects
        self._reading = asyncio.Lock()
        self._read_at = 0.0  # when the last read that succeeded began
        self._polling: asyncio.Task[None] | None = None

    async def catch_up(self) -> None:
        """If the store is out of reach, the request goes on with what this replica knows."""
        with contextlib.suppress(StoreError), self._breaker.guard():
            if self._notices.never_waits:  # a timer would cost more than the read
                return await self.confirm()
            try:
                async with asyncio.timeout(READ_SECONDS):
                    await self.confirm()
            except TimeoutError:
                raise StoreDownError(f"No answer came within {READ_SECONDS} s.") from None

    async def confirm(self) -> None:
        """Like `catch_up`, but it waits, and raises StoreError. Calls that wait share one read."""
        asked_at = time.perf_counter()
        async with self._reading:
            if self._read_at > asked_at:
                return
            began = time.perf_counter()
            for subject, mark in await self._notices.after(self.mark):
                self._apply(
                    subject, mark, is_news=self._read_at > 0 and subject not in self._posting
                )
                self.mark = mark
            self._read_at = began

    def owners(self, tenant: str, users: Iterable[str], mark: int) -> Owners:
        return {keys.user_tag(tenant, user): mark for user in users}

    def is_erased(self, owners: Owners) -> bool:
        """Whether any of them has been, since their request started."""
        return any(self._users.get(tag, 0) > mark for tag, mark in owners.items())

    def may_serve(self, owners: Owners) -> bool:
        return not owners or (self._breaker.is_healthy and not self.is_erased(owners))

    def epoch(self, tenant: str, mark: int) -> int:
        """For a request that started at the mark. It salts the tenant's KV, which is shared by
        prefix, and so belongs to no one person."""
        return min(mark, self._epochs.get(tenant, 0))

    async def post_user(self, tenant: str, user: str) -> None:
        """Raises StoreError."""
        tag = keys.user_tag(tenant, user)
        await self._post(
            [f"{USER} {tag}", f"{KV} {tenant}", f"{COPIES} {keys.pattern(tenant, None)}"]
        )

    async def post_copies(self, tenant: str | None, model: str | None = None) -> None:
        """Empties what replicas keep of users' text in memory. None is any."""
        try:
            await self._post([f"{COPIES} {keys.pattern(tenant, model)}"])
        except StoreError as error:
            self._errors.labels("write").inc()
            log.warning("Other replicas were not told to empty their indexes of replies. %s", error)

    async def start(self) -> None:
        await self.catch_up()
        self._polling = asyncio.create_task(self._poll())

    async def close(self) -> None:
        await cancel_all([self._polling])
        await self._breaker.close()

    async def _post(self, subjects: list[str]) -> None:
        """They hold on this replica even if the store refuses them."""
        self._posting += subjects
        try:
            await self._notices.post(subjects, self._brief_seconds)
            await self.confirm()
        except StoreError:
            self.mark += 1  # no notice has this mark, unless it is of the same microsecond
            for subject in subjects:
                self._apply(subject, self.mark, is_news=False)
            raise
        finally:
            for subject in subjects:
                self._posting.remove(subject)

    def _apply(self, subject: str, mark: int, *, is_news: bool) -> None:
        kind, _, name = subject.partition(" ")
        if kind == KV:
            self._epochs[name] = mark
        elif kind == COPIES:
            self._vectors.forget(name)
            for backend in self._catalog.backends:
                for worker in backend.workers:
                    worker.forget(name)
        elif kind == USER:
            self._users.pop(name, None)
            self._users[name] = mark
            while self._users[oldest := next(iter(self._users))] < mark - self._brief_seconds * 1e6:
                del self._users[oldest]
            if is_news:
                self.on_user(name)

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await self.catch_up()
