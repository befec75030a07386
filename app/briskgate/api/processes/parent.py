"""The parent: deals out connections, and keeps its fronts running."""

import asyncio
import contextlib
import itertools
import logging
import socket
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Sequence
from types import FrameType

from starlette.types import ASGIApp, Message, Scope

from briskgate.api.fronts import Front, Fronts
from briskgate.api.server import Server
from briskgate.configuration import Configuration
from briskgate.errors import RequestError, StartupError
from briskgate.gateway.assembly import build_gateway
from briskgate.gateway.gateway import Gateway
from briskgate.gateway.limits import Draw
from briskgate.gateway.models.shared.host import ModelHost
from briskgate.gateway.occupancy import Occupancy
from briskgate.link import Link
from briskgate.tasks import cancel_all

log = logging.getLogger(__name__)

COMMAND = [sys.executable, "-P", "-m", "briskgate.api.processes.front"]
BEAT_SECONDS = 5  # between readings of a front's metrics, which is the most that its death loses
HUNG_SECONDS = 30
SHORT_LIFE_SECONDS = 10  # a front that ends sooner is replaced only after a pause
PAUSE_SECONDS = 1
RETRY_SECONDS = 0.005


class ParentServer(Server):
    def __init__(
        self, configuration: Configuration, count: int, on_ready: Callable[[Gateway], None]
    ) -> None:
        self._table = tempfile.TemporaryFile()  # noqa: SIM115  (it lasts as long as the process)
        self._table.truncate(Occupancy.size(count + 1))
        self._occupancy = Occupancy(count + 1, count, self._table.fileno())
        gateway = build_gateway(configuration, occupancy=self._occupancy)
        super().__init__(gateway, configuration.settings, lambda: on_ready(gateway))
        self._at_start = configuration
        self._fronts: Fronts = self._app.state.fronts
        self._fronts.wanted = count
        self._fronts.models = configuration.models
        self._inboxes: dict[Front, socket.socket] = {}  # of those that take connections
        self._turns = itertools.count()
        self._failure: StartupError | None = None
        self._has_started = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        (listener,) = sockets
        listener.setblocking(False)
        self._keeping = [asyncio.create_task(self._keep(row)) for row in range(self._fronts.wanted)]
        self._dealing = asyncio.create_task(self._deal(listener))
        await super().startup([])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        if self.force_exit:
            asyncio.get_running_loop().call_soon_threadsafe(self._stop_fronts)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The fronts' streams need the workers until they end."""
        await cancel_all([self._dealing])
        for listener in sockets or ():
            listener.close()
        self._stop_fronts()
        await asyncio.gather(*self._keeping)
        await super().shutdown([])

    async def _start_gateway(self) -> None:
        await super()._start_gateway()
        while sum(each.has_started for each in self._fronts.members) < self._fronts.wanted:
            if self._failure:
                raise self._failure
            await asyncio.sleep(RETRY_SECONDS)
        self._has_started = True

    def _stop_fronts(self) -> None:
        for front in self._fronts.members:
            front.link.tell("stop", self.force_exit)

    async def _deal(self, listener: socket.socket) -> None:
        """In turn. Left to accept for themselves, some processes would take most of a burst."""
        loop = asyncio.get_running_loop()
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError:  # its client has gone already, or there are too many open files
                await asyncio.sleep(RETRY_SECONDS)
                continue
            with connection:
                while not self._hand_over(connection):  # noqa: ASYNC110
                    await asyncio.sleep(RETRY_SECONDS)

    def _hand_over(self, connection: socket.socket) -> bool:
        inboxes = list(self._inboxes.items())
        for _ in inboxes:
            front, inbox = inboxes[next(self._turns) % len(inboxes)]
            with contextlib.suppress(OSError):  # it is full, or its front is ending
                socket.send_fds(inbox, [b"c"], [connection.fileno()])
                front.connections += 1
                return True
        return False

    async def _keep(self, row: int) -> None:
        while not self.should_exit:
            started = time.monotonic()
            try:
                ending = await self._run_front(row)
            except OSError as error:
                ending = f"A process could not be started: {error}"
            self._occupancy.clear(row)
            if not self._has_started:
                self._failure = StartupError(f"{ending}.")
                return
            if not self.should_exit:
                log.error("%s, so another takes its place", ending)
                await asyncio.sleep(
                    PAUSE_SECONDS * (time.monotonic() < started + SHORT_LIFE_SECONDS)
                )

    async def _run_front(self, row: int) -> str:
        """Returns how it ended."""
        calls, their_calls = socket.socketpair()
        inbox, their_inbox = socket.socketpair()
        inbox.setblocking(False)
        with inbox:
            with their_calls, their_inbox:
                passed = (their_calls.fileno(), their_inbox.fileno(), self._table.fileno())
                arguments = map(str, (*passed, self._fronts.wanted + 1, row))
                process = await asyncio.create_subprocess_exec(
                    *COMMAND, *arguments, pass_fds=passed
                )
            front = Front(process.pid, await Link.open(calls))
            serving = asyncio.create_task(front.link.serve(_Served(self._gateway, self._app)))
            try:
                await self._watch(front, inbox, serving)
            except TimeoutError:
                log.error("The process %d has not answered for %d s", front.pid, HUNG_SECONDS)
                process.kill()
            await serving
        return f"The process {front.pid} ended with status {await process.wait()}"

    async def _watch(self, front: Front, inbox: socket.socket, serving: asyncio.Task[None]) -> None:
        """From its first call to its end. Any reload reaches it after what it is told here."""
        fronts = self._fronts
        fronts.members.append(front)
        front.link.tell("configure", self._at_start._replace(models=fronts.models))
        front.link.tell("set_access", fronts.settings, fronts.is_open)
        if self.should_exit:
            self._stop_fronts()
        starting = asyncio.create_task(self._admit(front, inbox))
        try:
            with contextlib.suppress(RequestError):
                while not (await asyncio.wait([serving], timeout=BEAT_SECONDS))[0]:
                    await asyncio.wait_for(front.read_metrics(), HUNG_SECONDS)
        finally:
            await cancel_all([starting])
            self._inboxes.pop(front, None)
            fronts.remove(front)

    async def _admit(self, front: Front, inbox: socket.socket) -> None:
        """The first fronts answer while the models load. A later one waits until it is ready."""
        with contextlib.suppress(RequestError):
            await front.link.call("wait_until_ready" if self._has_started else "readings")
            self._inboxes[front] = inbox
            await front.link.call("wait_until_ready")
            front.has_started = True


class _Served(ModelHost):
    """All that a front may ask of the parent."""

    def __init__(self, gateway: Gateway, app: ASGIApp) -> None:
        super().__init__(gateway.catalog, gateway.erasures.catch_up)
        self._limiter = gateway.limiter
        self._app = app

    async def draw(
        self, tenant: str, draws: Sequence[Draw], force: bool
    ) -> tuple[bool, list[float]]:
        return await self._limiter.draw(tenant, draws, force=force)

    async def http(self, scope: Scope) -> AsyncIterator[Message]:
        """Answers a request that has no body."""
        received: asyncio.Queue[Message] = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": b""})
        sent: asyncio.Queue[Message | None] = asyncio.Queue()
        answering = asyncio.ensure_future(self._app(scope, received.get, sent.put))
        answering.add_done_callback(lambda _: sent.put_nowait(None))
        try:
            while message := await sent.get():
                yield message
            await answering
        finally:  # as under a server, it goes on unless it is watching for this
            received.put_nowait({"type": "http.disconnect"})
