"""Calls between two processes of one server, over a pair of sockets that only they hold."""

import asyncio
import contextlib
import inspect
import itertools
import logging
import pickle
import socket
import struct
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, Literal

from briskgate.errors import GenerationError, RequestError, StartupError, shutting_down
from briskgate.tasks import cancel_all

log = logging.getLogger(__name__)

LENGTH = struct.Struct("<I")
Answer = Literal["item", "end", "error"]


class Link:
    """Each side calls the methods of the object that the other serves. Calls start in the order in
    which they were made. One that is given up is cancelled on the other side."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Queue[tuple[Answer, Any]]] = {}
        self._serving: dict[int, asyncio.Task[None]] = {}

    @classmethod
    async def open(cls, end: socket.socket) -> "Link":
        return cls(*await asyncio.open_unix_connection(sock=end))

    async def serve(self, served: object) -> None:
        """Returns once the other process has gone. Calls then fail, as at a shutdown."""
        try:
            with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
                    self._take(served, *pickle.loads(await self._reader.readexactly(length)))
        finally:
            self._writer.close()
            for answers in self._waiting.values():
                answers.put_nowait(("error", shutting_down()))
            await cancel_all(list(self._serving.values()))

    def tell(self, name: str, *arguments: object) -> None:
        """A call whose answer nobody waits for."""
        self._send("call", next(self._ids), (name, arguments))

    async def call(self, name: str, *arguments: object) -> Any:
        async with self.stream(name, *arguments) as answers:
            return await anext(answers)

    @contextlib.asynccontextmanager
    async def stream(self, name: str, *arguments: object) -> AsyncIterator[AsyncIterator[Any]]:
        """Of a method that yields. It runs for as long as the block does."""
        if self._writer.is_closing():
            raise shutting_down()
        id_ = next(self._ids)
        answers = self._waiting[id_] = asyncio.Queue[tuple[Answer, Any]]()
        self._send("call", id_, (name, arguments))
        try:
            async with contextlib.aclosing(_read(answers)) as items:
                yield items
        finally:
            del self._waiting[id_]
            self._send("cancel", id_, None)

    def _take(self, served: object, kind: Any, id_: int, content: Any) -> None:
        if kind == "call":
            self._serving[id_] = task = asyncio.create_task(self._answer(served, id_, *content))
            task.add_done_callback(lambda _: self._serving.pop(id_))
        elif kind == "cancel":
            if running := self._serving.get(id_):
                running.cancel()
        elif answers := self._waiting.get(id_):
            answers.put_nowait((kind, content))

    async def _answer(
        self, served: object, id_: int, name: str, arguments: tuple[Any, ...]
    ) -> None:
        try:
            result = getattr(served, name)(*arguments)
            if not inspect.isasyncgen(result):
                return self._send(
                    "item", id_, await result if inspect.isawaitable(result) else result
                )
            async with contextlib.aclosing(result):
                async for item in result:
                    self._send("item", id_, item)
            self._send("end", id_, None)
        except (RequestError, StartupError) as error:
            self._send("error", id_, error)
        except Exception:
            log.exception("A call of %s from another process failed", name)
            self._send(
                "error", id_, GenerationError("Internal error. The server's log has the cause.")
            )

    def _send(self, kind: str, id_: int, content: object) -> None:
        if not self._writer.is_closing():
            frame = pickle.dumps((kind, id_, content), pickle.HIGHEST_PROTOCOL)
            self._writer.writelines((LENGTH.pack(len(frame)), frame))


async def _read(answers: asyncio.Queue[tuple[Answer, Any]]) -> AsyncGenerator[Any, None]:
    while (answer := await answers.get())[0] == "item":
        yield answer[1]
    if answer[0] == "error":
        raise answer[1]
