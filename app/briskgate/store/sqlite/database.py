"""One SQLite file, used from the event loop."""

import asyncio
import contextlib
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from briskgate.store.contracts import StoreDamagedError, StoreError

Result = TypeVar("Result")

WRITE_WAIT_MS = 5000  # for another process's write
SCRUB_WAIT_MS = 10  # for readers. No write can be made meanwhile
SCRUB_RETRY_SECONDS = 1
# The state of the machine causes these. Any other error from our own queries means a damaged file.
PASSING_ERRORS = (
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL, sqlite3.SQLITE_PERM),
    *(sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_NOMEM, sqlite3.SQLITE_CANTOPEN),
)


class Database:
    """Writes go to a thread. Short reads stay on the event loop: under WAL they never wait for a
    writer, and one takes less time than the handover to a thread would."""

    def __init__(self, path: Path, prepare: Callable[[sqlite3.Connection], object]) -> None:
        """`prepare` sets up the writer's connection and the schema. Raises StoreError."""
        with _as_store_errors(), contextlib.ExitStack() as on_failure:

            def connect(wait_ms: int) -> sqlite3.Connection:
                connection = sqlite3.connect(path, wait_ms / 1000, check_same_thread=False)
                return on_failure.enter_context(contextlib.closing(connection))

            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._writer = connect(WRITE_WAIT_MS)
            self._writer.execute("PRAGMA secure_delete = ON")  # overwrites what is deleted
            prepare(self._writer)
            self._reader = connect(50)
            self._long_reader = connect(WRITE_WAIT_MS)
            on_failure.pop_all()
        self._writing = ThreadPoolExecutor(1, "store")
        self._long_reading = ThreadPoolExecutor(1, "store-reader")
        self._scrubbing: asyncio.Task[None] | None = None
        self._is_scrubbed = True

    def read(self, query: str, parameters: Sequence[object]) -> list[Any]:
        with _as_store_errors():
            return self._reader.execute(query, parameters).fetchall()

    async def read_on_thread(self, query: str, parameters: Sequence[object]) -> list[Any]:
        return await self.call_reader(lambda db: db.execute(query, parameters).fetchall())

    async def call_reader(self, read: Callable[[sqlite3.Connection], Result]) -> Result:
        """On a thread."""
        return await _run(self._long_reading, lambda: read(self._long_reader))

    async def write(self, change: Callable[[sqlite3.Connection], Result]) -> Result:
        """In one transaction, which other processes on the same file wait for."""

        def transact() -> Result:
            with self._writer as db:
                db.execute("BEGIN IMMEDIATE")
                return change(db)

        return await _run(self._writing, transact)

    async def scrub(self) -> None:
        """Empties the write-ahead log, where deleted rows would linger.

        That cannot be done while another connection is reading, so it may be left for later.
        """
        await _run(self._writing, self._truncate_log)
        if not self._is_scrubbed and (not self._scrubbing or self._scrubbing.done()):
            self._scrubbing = asyncio.create_task(self._scrub_when_possible())

    async def close(self) -> None:
        if self._scrubbing:
            self._scrubbing.cancel()
            await asyncio.wait([self._scrubbing])
        self._reader.close()
        await _run(self._long_reading, self._long_reader.close)
        await _run(self._writing, self._writer.close)
        self._long_reading.shutdown()
        self._writing.shutdown()

    async def _scrub_when_possible(self) -> None:
        while not self._is_scrubbed:
            await asyncio.sleep(SCRUB_RETRY_SECONDS)
            with contextlib.suppress(StoreError):
                await _run(self._writing, self._truncate_log)

    def _truncate_log(self) -> None:
        self._writer.execute(f"PRAGMA busy_timeout = {SCRUB_WAIT_MS}")
        try:
            ((is_busy, _, _),) = self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            self._is_scrubbed = not is_busy
        finally:
            self._writer.execute(f"PRAGMA busy_timeout = {WRITE_WAIT_MS}")


async def _run(thread: ThreadPoolExecutor, call: Callable[[], Result]) -> Result:
    try:
        future = thread.submit(call)
    except RuntimeError:
        raise StoreError("The file has been closed.") from None
    with _as_store_errors():
        return await asyncio.wrap_future(future)


@contextlib.contextmanager
def _as_store_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(str(error)) from error
    except sqlite3.ProgrammingError as error:  # such as a call that crossed with `close`
        raise StoreError(f"SQLite: {error}") from error
    except (sqlite3.Error, UnicodeDecodeError) as error:  # a message can quote a damaged schema
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        kind = StoreError if primary_code in PASSING_ERRORS else StoreDamagedError
        raise kind(f"SQLite: {error}") from error
