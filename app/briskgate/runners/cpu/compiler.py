"""Compiles the kernels once per machine, and loads them after that."""

import logging
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import cast

import numba
from numba.core import serialize
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target

from briskgate.hashing import digest, source_digest
from briskgate.runners.cpu.kernels import jit
from briskgate.runners.cpu.kernels.execute import execute
from briskgate.runners.derived import check_seal, find_or_make, seal
from briskgate.runners.origins import Origin

log = logging.getLogger(__name__)

Execute = Callable[[int, int, int, int, bool], None]
SIGNATURE = "void(int64, int64, int64, int64, boolean)"
CODE_FILE = "execute.pickle"


def kernel_version() -> str:
    return digest(source_digest(Path(jit.__file__).parent), numba.__version__)


def load_kernels(cache_dir: Path) -> Execute:
    name = f"kernels/{digest(kernel_version(), jit.target(), sys.version, SIGNATURE)}"
    origin = Origin([Path(numba.__file__)], [Path(jit.__file__).parent])
    return find_or_make(cache_dir, name, origin, _load, _compile)


def _compile(folder: Path) -> None:
    log.info("Compiling %s kernels for this processor, once only", jit.instruction_set())
    (compiled,) = numba.njit(SIGNATURE, **jit.OPTIONS)(execute).overloads.values()
    if compiled.library.has_dynamic_globals:
        raise RuntimeError("A kernel holds an address of this process, and so cannot be stored.")
    folder.mkdir()
    (folder / CODE_FILE).write_bytes(serialize.dumps(compiled._reduce()))
    seal(folder)


def _load(folder: Path) -> Execute:
    """Numba's own cache stores the same form. But it needs a folder that it can write to, compiles
    again for each copy of the source, and readies the whole compiler before it loads anything."""
    parts = pickle.loads((check_seal(folder) / CODE_FILE).read_bytes())
    return cast(Execute, CompileResult._rebuild(cpu_target.target_context, *parts).entry_point)
