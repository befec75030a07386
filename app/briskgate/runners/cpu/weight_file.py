"""Packed weights on disk. Workers map the one file, so they share one copy in memory.

The file is the arrays end to end, each on a cache line, then a JSON index, then its length.
"""

import contextlib
import hashlib
import logging
import math
import mmap
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

import msgspec
import numpy as np
from filelock import FileLock

from briskgate.runners.cpu.kernels.groups import NIBBLES, PAIRS, QUADS
from briskgate.runners.cpu.kernels.memory import CACHE_LINE
from briskgate.runners.cpu.packing import NamedArrays

log = logging.getLogger(__name__)

VERSION = 2
LAYOUTS = {"pairs": PAIRS, "quads": QUADS, "nibbles": NIBBLES, "float32": np.dtype(np.float32)}
LENGTH_BYTES = 8


class Entry(msgspec.Struct):
    layout: str
    shape: tuple[int, ...]
    offset: int


class Index(msgspec.Struct):
    version: int
    arrays: dict[str, Entry]
    digest: str


class WeightFile(NamedTuple):
    arrays: dict[str, np.ndarray]
    digest: str  # of the contents, since calibration can round differently on another machine


def open_weights(path: Path, pack: Callable[[], NamedArrays]) -> WeightFile:
    """Map the file at `path`, first writing it from `pack()` if it is missing or cut short."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if path.exists():
            try:
                with path.open("rb") as file:
                    return _map(file)
            except (ValueError, msgspec.DecodeError):
                log.warning("%s is damaged and will be packed again", path)
        log.info("Packing weights, once only")
        partial = path.with_suffix(".partial")
        try:
            with partial.open("wb") as output:
                _write(output, pack())
                os.fsync(output.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        with path.open("rb") as file:
            return _map(file)


def scratch_weights(folder: Path, arrays: NamedArrays) -> dict[str, np.ndarray]:
    """In a nameless file, which goes when they do. So they need not all fit in memory."""
    with tempfile.TemporaryFile(dir=folder) as file:
        _write(file, arrays)
        return _map(file).arrays


def _write(file: IO[bytes], arrays: NamedArrays) -> None:
    entries = {}
    hasher = hashlib.sha256()
    for name, array in arrays:
        layout = next(key for key, dtype in LAYOUTS.items() if dtype == array.dtype)
        file.write(bytes(-file.tell() % CACHE_LINE))
        entries[name] = Entry(layout, array.shape, file.tell())
        file.write(contents := array.tobytes())
        hasher.update(contents)
    index = msgspec.json.encode(Index(VERSION, entries, hasher.hexdigest()))
    file.write(index + len(index).to_bytes(LENGTH_BYTES, "little"))
    file.flush()


def _map(file: IO[bytes]) -> WeightFile:
    data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with contextlib.suppress(AttributeError, OSError):  # only Linux, and not every build of it
        data.madvise(mmap.MADV_HUGEPAGE)
    length = int.from_bytes(data[-LENGTH_BYTES:], "little")
    index = msgspec.json.decode(data[-LENGTH_BYTES - length : -LENGTH_BYTES], type=Index)
    if index.version != VERSION:
        raise ValueError(f"version {index.version}")

    def array(entry: Entry) -> np.ndarray:
        flat = np.frombuffer(data, LAYOUTS[entry.layout], math.prod(entry.shape), entry.offset)
        return flat.reshape(entry.shape)

    return WeightFile({name: array(entry) for name, entry in index.arrays.items()}, index.digest)
