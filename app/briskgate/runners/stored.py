"""Tensors in their files. They are read and not mapped, so only what is in use takes memory."""

import math
import os
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np

FLOAT_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
BYTE_TYPES = {"U8": "uint8"}
FP8_TYPES = {"F8_E4M3": "float8_e4m3fn"}


@dataclass(frozen=True)
class Stored:
    name: str
    file: Path
    offset: int
    stored_as: str
    shape: tuple[int, ...]

    @property
    def is_quantized(self) -> bool:
        """Into blocks, which `decode` turns back into floats."""
        return False

    @property
    def dtype(self) -> np.dtype:
        if self.stored_as in ("BF16", *FP8_TYPES):  # this teaches NumPy them, but is slow to import
            import ml_dtypes  # noqa: F401
        return np.dtype((FLOAT_TYPES | BYTE_TYPES | FP8_TYPES)[self.stored_as])

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Those rows of its first axis."""
        return self.decode(self.read_bytes(start, stop))

    def read_bytes(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """[rows, row_bytes]"""
        rows = len(range(self.shape[0])[start:stop])
        size = self.row_bytes
        data = np.fromfile(self.file, np.uint8, rows * size, offset=self.offset + start * size)
        return data.reshape(rows, size)

    def decode(self, rows: np.ndarray) -> np.ndarray:
        return rows.view(self.dtype).reshape(len(rows), *self.shape[1:])


class Table:
    """A tensor whose rows are read while the model runs. Its file may be removed or replaced."""

    def __init__(self, stored: Stored) -> None:
        self._stored = stored
        self._written_at = stored.file.stat().st_mtime_ns

    def take(self, rows: Iterable[int]) -> np.ndarray:
        stored = self._stored
        file = self._file.fileno()
        if os.fstat(file).st_mtime_ns != self._written_at:
            raise RuntimeError(f"{stored.file} was changed while it was being served.")
        size = stored.row_bytes
        data = b"".join(os.pread(file, size, stored.offset + row * size) for row in rows)
        return stored.decode(np.frombuffer(data, np.uint8).reshape(-1, size))

    @cached_property
    def _file(self) -> IO[bytes]:
        file = self._stored.file.open("rb", buffering=0)
        weakref.finalize(self, file.close)
        return file
