"""Compiles the kernels once per machine, and loads them after that."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import cast

import numba
from filelock import FileLock

from briskgate.hashing import digest, source_digest
from briskgate.runners.cpu.kernels import jit
from briskgate.runners.cpu.kernels.execute import execute

log = logging.getLogger(__name__)

Execute = Callable[[int, int, int, int, bool], None]


def kernel_version() -> str:
    """Numba checks only the entry point's own file, so this names the cache by all of them."""
    return digest(source_digest(Path(jit.__file__).parent), numba.__version__)


def load_kernels(cache_dir: Path) -> Execute:
    folder = cache_dir / "kernels" / digest(kernel_version(), jit.target())
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        try:
            return _compile(folder)
        except Exception:  # unpickling a damaged file can raise anything
            if not (files := list(folder.rglob("*.nb[ic]"))):
                raise
            log.warning("The compiled kernels in %s are damaged and will be rebuilt", folder)
            for file in files:
                file.unlink()
            return _compile(folder)


def _compile(folder: Path) -> Execute:
    if not any(folder.rglob("*.nbc")):
        log.info("Compiling %s kernels for this processor, once only", jit.instruction_set())
    numba.config.CACHE_DIR = str(folder)
    signature = "void(int64, int64, int64, int64, boolean)"
    return cast(Execute, numba.njit(signature, cache=True, **jit.OPTIONS)(execute))
