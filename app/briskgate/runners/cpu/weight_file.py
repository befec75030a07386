"""Packed weights on disk. Workers map the one file, so they share one copy in memory.

The file is the arrays end to end, each on a cache line, then a JSON index, then its length.
"""

import contextlib
import logging
import math
import mmap
import os
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np
from filelock import FileLock

from briskgate.runners.cpu.kernels.groups import INT4, INT8
from briskgate.runners.cpu.kernels.memory import CACHE_LINE
from briskgate.runners.cpu.packing import NamedArrays

log = logging.getLogger(__name__)

VERSION = 1
LAYOUTS = {"int8": INT8, "int4": INT4, "float32": np.dtype(np.float32)}
LENGTH_BYTES = 8


class Entry(msgspec.Struct):
    layout: str
    shape: tuple[int, ...]
    offset: int


class Index(msgspec.Struct):
    version: int
    arrays: dict[str, Entry]


def open_weights(path: Path, pack: Callable[[], NamedArrays]) -> dict[str, np.ndarray]:
    """Map the file at `path`, first writing it from `pack()` if it is missing or cut short."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if path.exists():
            try:
                return _map(path)
            except (ValueError, msgspec.DecodeError):
                log.warning("%s is damaged and will be packed again", path)
        log.info("Packing weights, once only")
        _write(path, pack())
        return _map(path)


def _write(path: Path, arrays: NamedArrays) -> None:
    partial, index = path.with_suffix(".partial"), Index(VERSION, {})
    try:
        with partial.open("wb") as file:
            for name, array in arrays:
                layout = next(key for key, dtype in LAYOUTS.items() if dtype == array.dtype)
                file.write(bytes(-file.tell() % CACHE_LINE))
                index.arrays[name] = Entry(layout, array.shape, file.tell())
                file.write(array.tobytes())
            encoded = msgspec.json.encode(index)
            file.write(encoded + len(encoded).to_bytes(LENGTH_BYTES, "little"))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _map(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file:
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

    return {name: array(entry) for name, entry in index.arrays.items()}
