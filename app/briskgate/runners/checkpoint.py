"""A model folder's config and safetensors, read without torch."""

import hashlib
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from briskgate.errors import StartupError
from briskgate.hashing import digest
from briskgate.model_files import read_json, shard_names
from briskgate.runners.derived import DamagedFileError, find_or_make
from briskgate.runners.origins import Origin

log = logging.getLogger(__name__)

Tensor = Callable[[], np.ndarray]  # read on demand: a start that finds packed weights reads none
HEAD = "lm_head.weight"
ROWS_AT_ONCE = 4096
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config: dict[str, Any] = read_json(folder / "config.json")
        self.files = _weight_files(folder)
        self._headers: dict[str, tuple[Path, str, tuple[int, ...]]] = {}
        for file in (file for file in self.files if file.suffix == ".safetensors"):
            try:
                with safe_open(file, "np") as tensors:
                    for name in tensors.keys():  # noqa: SIM118  (not a dict)
                        header = tensors.get_slice(name)
                        self._headers[name] = (file, header.get_dtype(), tuple(header.get_shape()))
            except (OSError, SafetensorError) as error:
                raise StartupError(f"Cannot read {file}: {error}. Download it again.") from None

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Empty for pickled weights, which only torch can read."""
        return {name: shape for name, (_, _, shape) in self._headers.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._headers

    def tensor(self, name: str, *shape: int) -> Tensor:
        if name not in self:
            raise StartupError(f"The weights in {self.folder} lack the tensor {name}.")
        file, dtype, found = self._headers[name]
        if dtype not in FLOAT_TYPES:
            raise StartupError(f"{name} is stored as {dtype}. Use the model's unquantized release.")
        if found != shape:
            raise StartupError(f"{name} has shape {found}, but config.json implies {shape}.")

        def read() -> np.ndarray:
            _allow(dtype)
            with safe_open(file, "np") as tensors:
                return np.asarray(tensors.get_tensor(name))

        return read

    def head(self, embedding: str, *shape: int, is_tied: bool) -> Tensor | None:
        """None if it is the embedding. Like transformers, this keeps a stored head that differs
        from the embedding, whatever the config says."""
        if is_tied and (HEAD not in self or self._are_equal(HEAD, embedding)):
            return None
        return self.tensor(HEAD, *shape)

    def digest(self, cache_dir: Path) -> str:
        """Of the contents, so that it is the same on every machine that has this model."""
        files = [file_digest(file, cache_dir) for file in self.files]
        return digest(json.dumps(self.config, sort_keys=True), files)

    def weights_digest(self, cache_dir: Path) -> str:
        return digest([file_digest(file, cache_dir) for file in self.files])

    def _are_equal(self, one: str, other: str) -> bool:
        one_file, dtype, shape = self._headers[one]
        other_file, other_dtype, other_shape = self._headers[other]
        if (dtype, shape) != (other_dtype, other_shape):
            return False
        _allow(dtype)
        with safe_open(one_file, "np") as first, safe_open(other_file, "np") as second:
            for start in range(0, shape[0], ROWS_AT_ONCE):
                rows = slice(start, min(start + ROWS_AT_ONCE, shape[0]))
                if first.get_slice(one)[rows].tobytes() != second.get_slice(other)[rows].tobytes():
                    return False
        return True


def _allow(dtype: str) -> None:
    """Importing ml_dtypes teaches NumPy bfloat16. It takes longer than the rest of a worker's
    imports together, so it waits until such a tensor is read."""
    if dtype == "BF16":
        import ml_dtypes  # noqa: F401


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
