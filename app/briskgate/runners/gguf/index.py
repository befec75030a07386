"""A GGUF file's tensors, each read as transformers would have it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import gguf
import msgspec
import numpy as np

from briskgate.runners.gguf import INDEX
from briskgate.runners.stored import FLOAT_TYPES, Stored

# What undoes the converter's change to the values.
Undo = Literal["", "subtract_one", "log_of_negative", "transpose"]


class Entry(msgspec.Struct, frozen=True, array_like=True):
    file: str
    offset: int
    stored_as: str
    shape: tuple[int, ...]
    undo: Undo = ""
    interleaved_heads: int = 0  # the converter has put each head's two halves in turns

    def stored(self, name: str) -> "GgufTensor":
        shape = self.shape[::-1] if self.undo == "transpose" else self.shape
        return GgufTensor(name, Path(self.file), self.offset, self.stored_as, shape, self)

    def rows(self, start: int, count: int) -> "Entry":
        offset = self.offset + start * _bytes_of(self.stored_as, self.shape[1:])
        return msgspec.structs.replace(self, offset=offset, shape=(count, *self.shape[1:]))

    def at(self, index: int) -> "Entry":
        return self.rows(index, 1).reshaped(*self.shape[1:])

    def reshaped(self, *shape: int) -> "Entry":
        return msgspec.structs.replace(self, shape=shape)


class Index(msgspec.Struct):
    files: list[str]
    tensors: dict[str, Entry]


@dataclass(frozen=True)
class GgufTensor(Stored):
    entry: Entry

    @property
    def is_quantized(self) -> bool:
        return self.stored_as not in FLOAT_TYPES

    @property
    def row_bytes(self) -> int:
        return _bytes_of(self.stored_as, self.shape[1:])

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        match self.entry.undo:
            case "transpose":
                plain = msgspec.structs.replace(self.entry, undo="")
                return plain.stored(self.name).read().T[start:stop]
            case "subtract_one":
                return super().read(start, stop).astype(np.float32) - 1
            case "log_of_negative":
                return np.asarray(np.log(-super().read(start, stop).astype(np.float32)))
        return super().read(start, stop)

    def read_bytes(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        if not (heads := self.entry.interleaved_heads):
            return super().read_bytes(start, stop)
        by_pair = super().read_bytes().reshape(heads, -1, 2, self.row_bytes)
        return by_pair.swapaxes(1, 2).reshape(-1, self.row_bytes)[start:stop]

    def decode(self, rows: np.ndarray) -> np.ndarray:
        if not self.is_quantized:
            return super().decode(rows)
        floats = gguf.dequantize(rows, gguf.GGMLQuantizationType[self.stored_as])
        return floats.reshape(len(rows), *self.shape[1:])


def read_index(folder: Path) -> tuple[list[Path], dict[str, Stored]]:
    index = msgspec.json.decode((folder / INDEX).read_bytes(), type=Index)
    return list(map(Path, index.files)), {n: each.stored(n) for n, each in index.tensors.items()}


def _bytes_of(stored_as: str, shape: tuple[int, ...]) -> int:
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[stored_as]]
    return math.prod(shape) // weights * size
