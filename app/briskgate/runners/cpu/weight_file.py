"""Packed weights on disk. Workers map the one file, so they share one copy in memory.

The file is the arrays end to end, each on a cache line, then a JSON index, its length, and a
checksum of all that.
"""

import contextlib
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
import xxhash

from briskgate.runners.cpu.compiler import FORMS
from briskgate.runners.cpu.kernels.memory import CACHE_LINE
from briskgate.runners.cpu.packing import NamedArrays
from briskgate.runners.derived import DamagedFileError, find_or_make
from briskgate.runners.origins import Origin

log = logging.getLogger(__name__)

VERSION = 3
LAYOUT_NAMES = FORMS | {np.dtype(np.float32): "float32"}
LAYOUTS = {name: layout for layout, name in LAYOUT_NAMES.items()}
LENGTH_BYTES = 8
CHECKSUM_BYTES = 16


class Entry(msgspec.Struct):
    layout: str
    shape: tuple[int, ...]
    offset: int


class WeightFile(NamedTuple):
    arrays: dict[str, np.ndarray]
    digest: str  # of the contents, since calibration can round differently on another machine


def open_weights(
    cache_dir: Path, name: str, origin: Origin, pack: Callable[[Path], NamedArrays]
) -> WeightFile:
    """Maps the file of this name, first writing it if it is missing or damaged.

    `pack` is given a folder for its scratch files.
    """

    def read(path: Path) -> WeightFile:
        with path.open("rb") as file:
            return _map(file)

    def write(path: Path) -> None:
        log.info("Packing weights, once only")
        with path.open("wb") as file:
            _write(file, pack(path.parent))
            os.fsync(file.fileno())

    return find_or_make(cache_dir, f"weights/{name}-{VERSION}.packed", origin, read, write)


def scratch_weights(folder: Path, arrays: NamedArrays) -> dict[str, np.ndarray]:
    """In a nameless file, which goes when they do. So they need not all fit in memory."""
    with tempfile.TemporaryFile(dir=folder) as file:
        _write(file, arrays)
        return _map(file).arrays


def _write(file: IO[bytes], arrays: NamedArrays) -> None:
    entries = {}
    hasher = xxhash.xxh3_128()

    def append(data: bytes | memoryview) -> None:
        file.write(data)
        hasher.update(data)

    for name, array in arrays:
        append(bytes(-file.tell() % CACHE_LINE))
        entries[name] = Entry(LAYOUT_NAMES[array.dtype], array.shape, file.tell())
        append(array.ravel().view(np.uint8).data)
    index = msgspec.json.encode(entries)
    append(index + len(index).to_bytes(LENGTH_BYTES, "little"))
    file.write(hasher.digest())
    file.flush()


def _map(file: IO[bytes]) -> WeightFile:
    if os.fstat(file.fileno()).st_size < CHECKSUM_BYTES:  # an empty file cannot be mapped
        raise DamagedFileError
    data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with contextlib.suppress(AttributeError, OSError):  # only Linux, and not every build of it
        data.madvise(mmap.MADV_HUGEPAGE)
    checksum = data[-CHECKSUM_BYTES:]
    contents = memoryview(data)[:-CHECKSUM_BYTES]
    if xxhash.xxh3_128_digest(contents) != checksum:
        raise DamagedFileError
    length = int.from_bytes(contents[-LENGTH_BYTES:], "little")
    index = contents[-LENGTH_BYTES - length : -LENGTH_BYTES]
    entries = msgspec.json.decode(index, type=dict[str, Entry])

    def array(entry: Entry) -> np.ndarray:
        flat = np.frombuffer(data, LAYOUTS[entry.layout], math.prod(entry.shape), entry.offset)
        return flat.reshape(entry.shape)

    return WeightFile({name: array(entry) for name, entry in entries.items()}, checksum.hex())
