"""The format of a backup: gzip, of msgpack records that each follow their length.

A Header comes first and an End last. gzip's own checksum covers all between them.
"""

import gzip
import struct
import zlib
from collections.abc import Iterator
from typing import IO

import msgspec

from briskgate.errors import StartupError

VERSION = 2  # 1 had no shares of usage
MAGIC = b"briskgate backup\n"
READ_AT_ONCE = 2**24
_LENGTH = struct.Struct("<Q")


class Header(msgspec.Struct, tag="header"):
    version: int
    briskgate: str
    created_at: int


class History(msgspec.Struct, tag="history"):
    key: str
    expires: float | None
    fields: dict[str, bytes]


class Usage(msgspec.Struct, tag="usage"):
    day: str
    tenant: str
    model: str
    counts: dict[str, int]
    by: str = ""
    who: str = ""


class End(msgspec.Struct, tag="end"):
    records: int


_decoder: msgspec.msgpack.Decoder[Header | History | Usage | End] = msgspec.msgpack.Decoder(
    Header | History | Usage | End
)


class BackupWriter:
    def __init__(self, file: IO[bytes], header: Header) -> None:
        self._stream = gzip.GzipFile("", "wb", compresslevel=3, fileobj=file, mtime=0)
        self._stream.write(MAGIC)
        self._write(header)
        self._records = 0

    def add(self, record: History | Usage) -> None:
        self._write(record)
        self._records += 1

    def finish(self) -> None:
        self._write(End(self._records))

    def close(self) -> None:
        self._stream.close()

    def _write(self, record: Header | History | Usage | End) -> None:
        body = msgspec.msgpack.encode(record)
        self._stream.write(_LENGTH.pack(len(body)) + body)


def read_backup(file: IO[bytes]) -> Iterator[History | Usage]:
    """Raises StartupError, at the latest after the last record, unless the file is whole."""
    damaged = StartupError(f"{file.name} is cut short or damaged.")
    try:
        with gzip.GzipFile(fileobj=file) as stream:
            _read_header(stream, file.name)
            records = 0
            while isinstance(record := _decoder.decode(_read_record(stream)), History | Usage):
                records += 1
                yield record
            if record != End(records) or stream.read(1):  # which also checks the checksum
                raise damaged
    except (EOFError, gzip.BadGzipFile, zlib.error, ValueError, struct.error):
        raise damaged from None


def _read_header(stream: gzip.GzipFile, name: str) -> None:
    try:
        magic = stream.read(len(MAGIC))
    except gzip.BadGzipFile:
        magic = b""
    if magic != MAGIC:
        raise StartupError(f"{name} is not a backup that `briskgate backup` wrote, or is damaged.")
    header = msgspec.msgpack.decode(_read_record(stream), type=Header)
    if header.version > VERSION:
        raise StartupError(
            f"{name} has format {header.version}, and this Briskgate reads {VERSION}. Upgrade it."
        )


def _read_record(stream: gzip.GzipFile) -> bytearray:
    """In parts, since a damaged length can be of any size."""
    (length,) = _LENGTH.unpack(stream.read(_LENGTH.size))
    body = bytearray()
    while part := stream.read(min(length - len(body), READ_AT_ONCE)):
        body += part
    return body
