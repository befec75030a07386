"""Runs the application under uvicorn, with the gateway's start and stop around it."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import uvicorn

from briskgate.api.app import create_app
from briskgate.api.connections import BoundedProtocol, WaitingConnections
from briskgate.api.reload.reloader import Reloader
from briskgate.configuration import Configuration
from briskgate.errors import StartupError
from briskgate.gateway.gateway import Gateway
from briskgate.settings import Settings
from briskgate.tasks import cancel_all
from briskgate.telemetry import logs

log = logging.getLogger(__name__)

UNREAD_SECONDS = 300  # after which the kernel drops a client that takes no more of its reply
SWITCH_SECONDS = 0.001  # that the loop waits for the GIL, each time, while a thread is at work
TICKS_PER_SECOND = 10  # uvicorn's


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise StartupError(
            f"Cannot listen on {host}:{port}: {cause}. Choose another --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    if sys.platform == "linux":
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_SECONDS * 1000)
    return listener


class Server(uvicorn.Server):
    """Answers /health while the models load, and stops if they cannot."""

    def __init__(self, gateway: Gateway, settings: Settings, on_ready: Callable[[], None]) -> None:
        self._app = create_app(gateway, settings)
        self._waiting = WaitingConnections()
        self._protocol = partial(BoundedProtocol, self._waiting)
        config = uvicorn.Config(
            self._app,
            http=cast(type[asyncio.Protocol], self._protocol),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,  # an audit line has the peer's address, which is not forged
            timeout_keep_alive=75,  # longer than clients and proxies keep an idle connection
        )
        super().__init__(config)
        self._gateway = gateway
        self._on_ready = on_ready
        self._grace = settings.grace_seconds

    def reload_from(self, running: Configuration, flags: dict[str, Any], read_at_ns: int) -> None:
        """Follows the files of the settings, and takes SIGHUP. Call it on the main thread."""
        reloader = self._app.state.reloader = Reloader(self._app, running, flags, read_at_ns)
        signal.signal(signal.SIGHUP, lambda *_: reloader.ask())

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._loading = asyncio.create_task(self._load())
        self._watching = [asyncio.create_task(self._gateway.metrics.watch_event_loop())]
        if issuer := self._app.state.keys.issuer:
            self._watching.append(issuer.follow())
        if reloader := self._app.state.reloader:  # a key can be taken away while models load
            self._watching.append(asyncio.create_task(reloader.watch(self._loading)))

    async def on_tick(self, counter: int) -> bool:
        if counter % TICKS_PER_SECOND == 0:
            self._waiting.close_overdue()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await cancel_all(self._watching)
        self._loading.cancel()
        await asyncio.wait([self._loading])
        if running := len(self.server_state.tasks):
            log.info(
                "Finishing %d requests, for up to %d s. Ctrl-C stops them.", running, self._grace
            )
        draining = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=self._grace)
        await self._gateway.catalog.close()  # what is still running ends with an error event
        await asyncio.wait([draining], timeout=0.5)
        for connection in list(self.server_state.connections):  # still uploading, or not reading
            connection.transport.abort()
        await asyncio.gather(draining, *self.server_state.tasks)
        await self._gateway.close()
        if spans := self._app.state.spans:
            spans.close()
        logs.writer.flush()  # uvicorn is about to raise the signal again, which skips atexit
        if not self._loading.cancelled():
            await self._loading  # raises what stopped it

    async def _start_gateway(self) -> None:
        await self._gateway.start()

    async def _load(self) -> None:
        try:
            await self._start_gateway()
        except Exception:
            self.should_exit = True
            raise
        gc.freeze()  # keeps later collections, which pause every stream, short
        gc.set_threshold(20_000)  # and rare: by default a burst of new streams sets off many
        sys.setswitchinterval(SWITCH_SECONDS)
        self._on_ready()
