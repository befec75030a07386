"""A front: a gateway that serves the connections which its parent deals it."""

import asyncio
import contextlib
import functools
import signal
import socket
import sys
from types import FrameType
from typing import Any

import uvloop
from starlette.types import ASGIApp, Receive, Scope, Send

from briskgate.api.server import Server
from briskgate.chat.messages import Json
from briskgate.configuration import Configuration
from briskgate.gateway.assembly import build_gateway
from briskgate.gateway.occupancy import Occupancy
from briskgate.link import Link
from briskgate.settings import ModelEntry, Settings
from briskgate.store.contracts import StoreError
from briskgate.telemetry.logs import configure_logging
from briskgate.telemetry.merging import Readings

PARENTS_PATHS = ("/ready", "/status", "/metrics", "/v1/usage", "/v1/cache", "/v1/users/")
PASSED_ON = (
    "type",
    "method",
    "scheme",
    "path",
    "raw_path",
    "query_string",
    "headers",
    "server",
    "client",
    "http_version",
)


class _Forwarder:
    """Has the parent answer what concerns the whole server."""

    def __init__(self, app: ASGIApp, parent: Link) -> None:
        self._app = app
        self._parent = parent

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        is_of_worker = path == "/debug/profile" and b"worker=" in scope["query_string"]
        if not (path.startswith(PARENTS_PATHS) or is_of_worker):
            return await self._app(scope, receive, send)
        async with self._parent.stream(
            "http", {name: scope[name] for name in PASSED_ON}
        ) as messages:
            async for message in messages:
                await send(message)
        return None


class FrontServer(Server):
    """Its public methods, but for uvicorn's own, are the parent's to call."""

    def __init__(
        self, configuration: Configuration, parent: Link, inbox: socket.socket, occupancy: Occupancy
    ) -> None:
        self._is_started = asyncio.Event()
        gateway = build_gateway(configuration, occupancy=occupancy, parent=parent)
        super().__init__(gateway, configuration.settings, self._is_started.set)
        self.config.app = _Forwarder(self._app, parent)
        self._inbox = inbox
        self._updating = asyncio.Lock()
        self._connecting: set[asyncio.Task[object]] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._inbox.setblocking(False)
        asyncio.get_running_loop().add_reader(self._inbox, self._take_connections)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Ctrl-C reaches all of a terminal's processes, and it is for the parent to act on."""
        if sig != signal.SIGINT:
            super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().remove_reader(self._inbox)
        self._inbox.close()
        await super().shutdown(sockets)

    def stop(self, is_forced: bool) -> None:
        self.should_exit = True
        self.force_exit = is_forced

    async def wait_until_ready(self) -> None:
        await self._is_started.wait()

    def is_ready(self) -> bool | None:
        """None until it has started, and once it is stopping."""
        is_serving = self._is_started.is_set() and not self.should_exit
        return self._gateway.catalog.is_ready if is_serving else None

    def set_access(self, settings: Settings, is_open: bool) -> None:
        keys = self._app.state.keys
        keys.replace(settings)
        keys.is_open &= is_open
        self._gateway.set_limits(settings)

    async def set_models(self, models: list[ModelEntry]) -> None:
        async with self._updating:
            await self._is_started.wait()
            await self._gateway.catalog.update(models)

    async def readings(self) -> Readings:
        return await self._gateway.metrics.readings()

    def upstreams(self) -> list[Json]:
        return [row for each in self._gateway.catalog.served for row in each.status().upstreams]

    async def flush_usage(self) -> None:
        with contextlib.suppress(StoreError):  # the parent's own call will say so
            await self._gateway.accounts.flush()

    async def withdraw(self, pattern: str) -> None:
        await self._gateway.cache.withdraw(pattern)

    def _take_connections(self) -> None:
        loop = asyncio.get_running_loop()
        mark, descriptors, _, _ = socket.recv_fds(self._inbox, 1, 1)
        if not mark:
            loop.remove_reader(self._inbox)
        for descriptor in descriptors:
            connection = socket.socket(fileno=descriptor)
            connection.set_inheritable(False)
            task = loop.create_task(self._connect(connection))
            self._connecting.add(task)
            task.add_done_callback(self._connecting.discard)

    async def _connect(self, connection: socket.socket) -> None:
        make_protocol = functools.partial(
            self._protocol, config=self.config, server_state=self.server_state, app_state={}
        )
        with contextlib.suppress(OSError):  # its client has gone already
            await asyncio.get_running_loop().connect_accepted_socket(make_protocol, connection)


class _Served:
    """The parent's first call is `configure`, which makes the server that answers the others."""

    def __init__(self, parent: Link, inbox: socket.socket, occupancy: Occupancy) -> None:
        self.made: asyncio.Future[FrontServer] = asyncio.Future()
        self._parts = (parent, inbox, occupancy)

    def configure(self, configuration: Configuration) -> None:
        try:
            self.made.set_result(FrontServer(configuration, *self._parts))
        except Exception as error:
            self.made.set_exception(error)

    def __getattr__(self, name: str) -> object:
        return getattr(self.made.result(), name)


async def _serve(calls: int, inbox: int, table: int, rows: int, row: int) -> None:
    parent = await Link.open(socket.socket(fileno=calls))
    served = _Served(parent, socket.socket(fileno=inbox), Occupancy(rows, row, table))
    answering = asyncio.create_task(parent.serve(served))
    either: list[asyncio.Future[Any]] = [served.made, answering]
    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    if served.made.done():
        server = served.made.result()
        answering.add_done_callback(lambda _: server.stop(is_forced=True))
        await server.serve([])


def main() -> None:
    for ignored in (signal.SIGINT, signal.SIGHUP):
        signal.signal(ignored, signal.SIG_IGN)
    configure_logging()
    uvloop.run(_serve(*map(int, sys.argv[1:])))


if __name__ == "__main__":
    main()
