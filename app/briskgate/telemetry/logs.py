"""Log lines on stderr, alike from the gateway and its workers."""

import contextlib
import fcntl
import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime

import msgspec

from briskgate.telemetry.trace import current_trace

MAX_BACKLOG = 10_000  # lines
MAX_BACKLOG_BYTES = 64 * 2**20  # of users' text, beyond one line's
WRITE_BYTES = 2**16
PAUSE_SECONDS = 0.1  # between bouts of writing: a wake costs several times what a line does
FLUSH_SECONDS = 1.0


def configure_logging(form: str | None = None, level: str | None = None) -> None:
    """Child processes inherit the choices."""
    form = form or os.environ.get("BRISKGATE_LOG_FORMAT", "auto")
    level = level or os.environ.get("BRISKGATE_LOG_LEVEL", "info")
    os.environ.update(BRISKGATE_LOG_FORMAT=form, BRISKGATE_LOG_LEVEL=level)
    is_json = form == "json" or (form == "auto" and not sys.stderr.isatty())
    if is_json:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    writer.setFormatter(_Json() if is_json else _Text())
    writer.start()
    logging.basicConfig(handlers=[writer])
    logging.captureWarnings(True)
    logging.getLogger("briskgate").setLevel(level.upper())


def adopt_logger(name: str) -> None:
    """For a library that gives its logger a handler of its own when it is imported."""
    if writer in logging.root.handlers:
        logger = logging.getLogger(name)
        logger.handlers = []
        logger.propagate = True


class BackgroundWriter(logging.Handler):
    """Formats and writes on a thread, and drops lines sooner than wait for a stderr that nobody
    reads. Under QueueListener, a handler stuck in a write holds a lock that exiting needs."""

    def __init__(self) -> None:
        super().__init__()
        self.dropped = 0
        self._backlog: deque[tuple[Callable[[], logging.LogRecord], int]] = deque()
        self._bytes_taken = 0
        self._bytes_written = 0  # each of the two is changed by one thread
        self._has_work = threading.Event()
        self._is_urgent = threading.Event()
        self._thread = threading.Thread(target=self._write_for_ever, name="logs", daemon=True)

    def emit(self, record: logging.LogRecord) -> None:
        record.request_id = current_trace().id
        self.defer(lambda: record)
        self._is_urgent.set()

    def defer(self, make_record: Callable[[], logging.LogRecord], size: int = 0) -> None:
        """For a frequent line. Even its record is made on the thread, after a short wait."""
        has_too_much = size and self._bytes_taken - self._bytes_written > MAX_BACKLOG_BYTES
        if has_too_much or len(self._backlog) >= MAX_BACKLOG:
            self.dropped += 1
            return
        if size:
            self._bytes_taken += size
        self._backlog.append((make_record, size))
        if not self._has_work.is_set():
            self._has_work.set()

    def start(self) -> None:
        if not self._thread.ident:
            self._thread.start()

    def flush(self) -> None:
        deadline = time.monotonic() + FLUSH_SECONDS
        self._is_urgent.set()
        while self._backlog and time.monotonic() < deadline:
            time.sleep(0.001)

    def _write_for_ever(self) -> None:
        while self._has_work.wait():
            self._is_urgent.wait(PAUSE_SECONDS)
            self._has_work.clear()
            self._is_urgent.clear()
            while self._backlog:
                self._write_some()

    def _write_some(self) -> None:
        """Each call hands the GIL back and forth, so fewer are cheaper."""
        text = bytearray()
        count = 0
        while count < len(self._backlog) and len(text) < WRITE_BYTES:
            text += self._line(self._backlog[count][0])
            count += 1
        _lock_stderr(fcntl.LOCK_EX)
        try:
            while text:
                del text[: os.write(2, text)]
        except OSError:  # a closed stderr
            self.dropped += count
        _lock_stderr(fcntl.LOCK_UN)
        for _ in range(count):
            self._bytes_written += self._backlog.popleft()[1]  # only now, for `flush`

    def _line(self, make_record: Callable[[], logging.LogRecord]) -> bytes:
        try:
            return f"{self.format(make_record())}\n".encode(errors="backslashreplace")
        except Exception:  # a library's malformed record
            self.dropped += 1
            return b""


writer = BackgroundWriter()


def _lock_stderr(operation: int) -> None:
    """A pipe keeps only 4 KB together, so longer lines of several processes would mix."""
    with contextlib.suppress(OSError):  # not every kind of file takes a lock
        fcntl.lockf(2, operation)


def _fields(record: logging.LogRecord) -> dict[str, object]:
    """A caller adds its own with `extra={"fields": ...}`."""
    request_id = getattr(record, "request_id", "")
    return ({"request_id": request_id} if request_id else {}) | getattr(record, "fields", {})


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage().encode(errors="backslashreplace").decode(),
        } | _fields(record)
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return msgspec.json.encode(line).decode()


class _Text(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        fields = (f" {name}={value!r}" for name, value in _fields(record).items())
        return super().formatMessage(record) + "".join(fields)
