"""A model folder's config and tensors, read without torch."""

import hashlib
import json
import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from briskgate.errors import StartupError, UnsupportedModelError
from briskgate.hashing import digest
from briskgate.model_files import read_json, shard_names
from briskgate.runners.derived import DamagedFileError, find_or_make
from briskgate.runners.gguf import INDEX
from briskgate.runners.origins import Origin
from briskgate.runners.stored import FLOAT_TYPES, FP8_TYPES, Stored

log = logging.getLogger(__name__)

Tensor = Callable[[], np.ndarray]  # read on demand: a start that finds packed weights reads none
ROWS_AT_ONCE = 4096


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config: dict[str, Any] = read_json(folder / "config.json")
        self.is_gguf = (folder / INDEX).exists()
        if self.is_gguf:
            from briskgate.runners.gguf.index import read_index  # other models do without gguf

            self.files, self._tensors = read_index(folder)
            return
        self.files = _weight_files(folder)
        self._tensors = {}
        for file in self.files:
            if file.suffix == ".safetensors":
                self._tensors |= read_header(file)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Empty for pickled weights, which only torch can read."""
        return {name: stored.shape for name, stored in self._tensors.items()}

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The weights in each tensor. MXFP4 has two in each byte, and its scales apart."""
        sizes = {name: math.prod(shape) for name, shape in self.shapes.items()}
        if self.quantization_method != "mxfp4":
            return sizes
        return {
            name: 2 * size if name.endswith("_blocks") else size
            for name, size in sizes.items()
            if not name.endswith("_scales")
        }

    @property
    def file_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    @property
    def quantization_method(self) -> str | None:
        """Of a checkpoint that is quantized already."""
        config = self.config.get("quantization_config")
        return str(config.get("quant_method", "unknown")) if config else None

    @property
    def gguf_type(self) -> str | None:
        """Such as Q4_K_M, for a GGUF file that is quantized."""
        is_ours = self.is_gguf and self.quantization_method
        return str(self.config["quantization_config"]["file_type"]) if is_ours else None

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> Stored:
        return self._tensors[name]

    def stored(self, name: str, *shape: int, types: Iterable[str] = FLOAT_TYPES) -> Stored:
        stored = self._tensors.get(name)
        is_expected = stored and stored.stored_as in types and stored.shape == shape
        if self.quantization_method == "fp8" and not is_expected:
            # That method's name covers many layouts, and transformers may know this one.
            raise UnsupportedModelError(f"an FP8 checkpoint with this layout of {name}")
        if not stored:
            raise StartupError(f"The weights in {self.folder} lack the tensor {name}.")
        if stored.stored_as not in types and not stored.is_quantized:
            raise StartupError(
                f"{name} is stored as {stored.stored_as}. Use the model's unquantized release."
            )
        if stored.shape != shape:
            raise StartupError(f"{name} has shape {stored.shape}, but config.json implies {shape}.")
        return stored

    def tensor(self, name: str, *shape: int) -> Tensor:
        if self.quantization_method == "fp8" and f"{name}_scale_inv" in self and len(shape) == 2:
            return self._fp8_matrix(name, *shape)
        return self.stored(name, *shape).read

    def ties(self, head: str, embedding: str, *, is_tied: bool) -> bool:
        """Like transformers, this keeps a stored head that differs from the embedding, whatever
        the config says."""
        return is_tied and (head not in self or self._are_equal(head, embedding))

    def digest(self, cache_dir: Path) -> str:
        """Of the contents, so that it is the same on every machine that has this model."""
        files = [file_digest(file, cache_dir) for file in self.files]
        return digest(json.dumps(self.config, sort_keys=True), files)

    def weights_digest(self, cache_dir: Path) -> str:
        return digest([file_digest(file, cache_dir) for file in self.files])

    def _fp8_matrix(self, name: str, rows: int, columns: int) -> Tensor:
        """NAME_scale_inv has a factor for each block of the matrix, or one for all of it."""
        values = self.stored(name, rows, columns, types=FP8_TYPES)
        block = self.config["quantization_config"].get("weight_block_size")
        height, width = block or (rows, columns)
        grid = (math.ceil(rows / height), math.ceil(columns / width))
        is_scalar = grid == (1, 1) and self.shapes[f"{name}_scale_inv"] == ()
        stored = self.stored(f"{name}_scale_inv", *(() if is_scalar else grid))
        scales = replace(stored, shape=grid)

        def read() -> np.ndarray:
            matrix = values.read().astype(np.float32)
            factors = scales.read().astype(np.float32).repeat(width, axis=1)[:, :columns]
            for index, start in enumerate(range(0, rows, height)):
                matrix[start : start + height] *= factors[index]
            return matrix

        return read

    def _are_equal(self, one: str, other: str) -> bool:
        first = self._tensors[one]
        second = self._tensors[other]
        if (first.stored_as, first.shape) != (second.stored_as, second.shape):
            return False
        parts = [(row, row + ROWS_AT_ONCE) for row in range(0, first.shape[0], ROWS_AT_ONCE)]
        return all(first.read(*part).tobytes() == second.read(*part).tobytes() for part in parts)


def read_header(file: Path) -> dict[str, Stored]:
    """The library checks the header against the file, but does not give the tensors' offsets."""
    try:
        with safe_open(file, "np"), file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(length))
    except (OSError, SafetensorError) as error:
        raise StartupError(f"Cannot read {file}: {error}. Download it again.") from None
    header.pop("__metadata__", None)
    start = 8 + length
    return {
        name: Stored(name, file, start + each["data_offsets"][0], each["dtype"], (*each["shape"],))
        for name, each in header.items()
    }


def _weight_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (single := folder / name).exists():
            return [single]
        if (index := folder / f"{name}.index.json").exists():
            files = [folder / name for name in shard_names(index)]
            if missing := [file.name for file in files if not file.exists()]:
                raise StartupError(f"{folder} lacks {missing[0]}, which {index.name} lists.")
            return files
    raise StartupError(f"{folder} has no model.safetensors or pytorch_model.bin.")


def file_digest(file: Path, cache_dir: Path) -> str:
    """Hashing gigabytes takes seconds, so the result is noted until the file is touched."""
    stat = file.stat()
    name = digest(str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    def read(note: Path) -> str:
        found, _, checksum = note.read_text(errors="replace").partition(" ")
        if checksum != digest(found):
            raise DamagedFileError
        return found

    def write(note: Path) -> None:
        log.info("Fingerprinting %s", file.name)
        with file.open("rb") as stream:
            found = hashlib.file_digest(stream, "sha256").hexdigest()
        note.write_text(f"{found} {digest(found)}")

    return find_or_make(cache_dir, f"digests/{name}.sha256", Origin([file]), read, write)
