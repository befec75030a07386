"""Reads the keys of a GGUF model, and where its tensors are. Nothing that it states is trusted."""

import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFEndian, GGUFReader, GGUFValueType

from briskgate.errors import StartupError, first_line
from briskgate.runners.gguf.index import Entry

PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.IGNORECASE)
ARRAY_HEAD = struct.Struct("<IQ")
LENGTH = struct.Struct("<Q")
MOST_ITEMS = 2**21  # of an array. The largest vocabularies have half a million merges
MOST_KEYS = 2**14  # and as many tensors, in one file
LONGEST_TEXT = 2**26


class _Reader(GGUFReader):
    """The library believes any size, and takes seconds over a vocabulary, an item at a time."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if int(offset) + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise ValueError("it ends before all that it lists")
        return super()._get(offset, dtype, count, override_order)

    def _get_str(self, offset: int) -> Any:
        _require_at_most(self._get(offset, np.uint64)[0], LONGEST_TEXT, "bytes of a text")
        return super()._get_str(offset)

    def _build_fields(self, offs: int, count: int) -> int:
        if self.endianess != GGUFEndian.LITTLE:
            raise ValueError("it is for big-endian processors")
        _require_at_most(count, MOST_KEYS, "keys")
        _require_at_most(self.fields["GGUF.tensor_count"].contents(), MOST_KEYS, "tensors")
        self.arrays: dict[int, list[Any]] = {}  # by the id of the part that stands for each
        return super()._build_fields(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        head = self._get(orig_offs, np.uint8, ARRAY_HEAD.size)
        kind, count = ARRAY_HEAD.unpack(head)
        _require_at_most(count, MOST_ITEMS, "items of an array")
        at = orig_offs + ARRAY_HEAD.size
        items = self.arrays[id(head)] = []
        if kind == GGUFValueType.STRING:
            data = self.data.data
            for _ in range(count):
                start = at + LENGTH.size
                at = start + LENGTH.unpack_from(data, at)[0]
                _require_at_most(at - orig_offs, LONGEST_TEXT, "bytes of a list of texts")
                items.append(str(data[start:at], "utf-8", "replace"))
        else:
            numbers = self._get(at, self.gguf_scalar_to_np[GGUFValueType(kind)], count)
            items += numbers.tolist()
            at += numbers.nbytes
        return at - orig_offs, [head], [0], [GGUFValueType.ARRAY]

    def values(self) -> dict[str, Any]:
        return {
            name: self.arrays[id(field.parts[-1])]
            if field.types == [GGUFValueType.ARRAY]
            else field.contents()
            for name, field in self.fields.items()
        }


def _require_at_most(count: int, most: int, what: str) -> None:
    if count > most:
        raise ValueError(f"it states {count:,} {what}")


@dataclass
class Header:
    values: dict[str, Any]
    tensors: dict[str, Entry]  # by llama.cpp's names

    @property
    def architecture(self) -> str:
        return str(self.values["general.architecture"])

    def __getitem__(self, key: str) -> Any:
        """One of its architecture's own."""
        return self.values[f"{self.architecture}.{key}"]

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(f"{self.architecture}.{key}", default)

    def by_block(self, key: str, default: Any = None) -> list[Any]:
        value = self.get(key, default)
        return value if isinstance(value, list) else [value] * self["block_count"]

    def shape(self, tensor: str) -> tuple[int, ...]:
        """In the first block that has it, or else ()."""
        found = (each for name, each in self.tensors.items() if name.endswith(f".{tensor}"))
        return next((each.shape for each in found), ())

    def floats(self, tensor: str) -> list[float]:
        return list(self.tensors[tensor].stored(tensor).read().tolist())


def all_parts(file: Path) -> list[Path]:
    """Of a model that is split, given any one. Links stay, as the Hub's cache is made of them."""
    if not (match := PART.fullmatch(file.name)):
        return [file]
    numbers = range(1, int(match[3]) + 1)
    parts = [file.with_stem(f"{match[1]}-{number:05}-of-{match[3]}") for number in numbers]
    for part in parts:
        if not part.exists():
            raise StartupError(f"{file} is one part of a model, and {part.name} is not beside it.")
    return parts


def read_header(parts: list[Path]) -> Header:
    header = Header({}, {})
    for part in parts:
        try:
            reader = _Reader(part)
            header.values = reader.values() | header.values
        except (OSError, ValueError, LookupError, OverflowError, struct.error) as error:
            raise StartupError(
                f"{part} is not a whole GGUF file that can be read: {first_line(error)}. "
                "Download it again."
            ) from None
        for each in reader.tensors:
            shape = tuple(reversed(each.shape.tolist()))
            header.tensors[each.name] = Entry(
                str(part), each.data_offset, each.tensor_type.name, shape
            )
    if header.values.get("split.tensors.count", len(header.tensors)) != len(header.tensors):
        raise StartupError(
            f"{parts[0]} is of a split model whose parts are not all here. They must keep their "
            "names, which end like -00001-of-00003.gguf."
        )
    return header
