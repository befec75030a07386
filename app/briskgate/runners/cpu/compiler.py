"""Compiles the kernels once per machine, and loads them after that."""

import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Self, cast

import numba

from briskgate.hashing import digest, source_digest
from briskgate.runners.cpu.kernels import jit
from briskgate.runners.cpu.kernels.execute import execute
from briskgate.runners.derived import check_seal, find_or_make, seal
from briskgate.runners.origins import Origin

log = logging.getLogger(__name__)

Execute = Callable[[int, int, int, int, bool], None]
SIGNATURE = "void(int64, int64, int64, int64, boolean)"


def kernel_version() -> str:
    """Numba checks only the entry point's own file, so this names the cache by all of them."""
    return digest(source_digest(Path(jit.__file__).parent), numba.__version__)


def load_kernels(cache_dir: Path) -> Execute:
    name = f"kernels/{digest(kernel_version(), jit.target(), sys.version)}"
    origin = Origin([Path(numba.__file__)], [Path(jit.__file__).parent])
    return find_or_make(cache_dir, name, origin, _load, _compile)


def _compile(folder: Path) -> None:
    log.info("Compiling %s kernels for this processor, once only", jit.instruction_set())
    folder.mkdir()
    _with_numba_cache(folder)
    seal(folder)


def _load(folder: Path) -> Execute:
    return _with_numba_cache(check_seal(folder))


def _with_numba_cache(folder: Path) -> Execute:
    usual = numba.config.CACHE_LOCATOR_CLASSES
    numba.config.CACHE_LOCATOR_CLASSES = f"{__name__}.{CacheLocator.__name__}"
    CacheLocator.folder = folder
    try:
        dispatcher = numba.njit(SIGNATURE, cache=True, **jit.OPTIONS)(execute)
    finally:
        numba.config.CACHE_LOCATOR_CLASSES = usual
    return cast(Execute, dispatcher)


class CacheLocator:
    """Points Numba at a folder whose name already says what is in it. Numba's own locators need
    a folder that they can write to, and would compile again for each copy of the source."""

    folder: Path

    @classmethod
    def from_function(cls, *_: object) -> Self:
        return cls()

    def get_cache_path(self) -> str:
        return str(self.folder)

    def ensure_cache_path(self) -> None:
        pass

    def get_source_stamp(self) -> None:
        return None

    def get_disambiguator(self) -> str:
        return "0"
