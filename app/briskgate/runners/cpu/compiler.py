"""Compiles the kernels once per machine, and loads them after that."""

import inspect
import logging
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import cast

import numba

from briskgate.hashing import digest, source_digest
from briskgate.runners.cpu.kernels import jit
from briskgate.runners.cpu.kernels.execute import execute
from briskgate.runners.derived import check_seal, find_or_make, is_writable, seal
from briskgate.runners.origins import Origin

log = logging.getLogger(__name__)

Execute = Callable[[int, int, int, int, bool], None]


def kernel_version() -> str:
    """Numba checks only the entry point's own file, so this names the cache by all of them."""
    return digest(source_digest(Path(jit.__file__).parent), numba.__version__)


def load_kernels(cache_dir: Path) -> Execute:
    # Numba would not use what it compiled for another Python, or another copy of the source.
    source = Path(inspect.getfile(execute))
    installation = (sys.version, str(source), source.stat().st_mtime_ns)
    name = f"kernels/{digest(kernel_version(), jit.target(), installation)}"
    return find_or_make(
        cache_dir, name, Origin([source, Path(numba.__file__)], [source.parent]), _load, _compile
    )


def _compile(folder: Path) -> None:
    log.info("Compiling %s kernels for this processor, once only", jit.instruction_set())
    _with_numba_cache(folder)
    seal(folder)


def _load(folder: Path) -> Execute:
    """From a copy, since Numba reads only from a folder that it can write to."""
    check_seal(folder)
    beside = folder.parent if is_writable(folder.parent) else None
    with tempfile.TemporaryDirectory(dir=beside) as scratch:
        for file in folder.rglob("*.nb[ic]"):  # not copytree, which copies modes
            copy = scratch / file.relative_to(folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        return _with_numba_cache(Path(scratch))


def _with_numba_cache(folder: Path) -> Execute:
    numba.config.CACHE_DIR = str(folder)
    signature = "void(int64, int64, int64, int64, boolean)"
    return cast(Execute, numba.njit(signature, cache=True, **jit.OPTIONS)(execute))
