"""Compiles the kernels once per machine, and loads them after that."""

import functools
import logging
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import cast

import numba
import numpy as np
from numba.core import serialize
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target

from briskgate.hashing import digest, source_digest
from briskgate.runners.cpu.kernels import jit
from briskgate.runners.cpu.kernels.blocks import BLOCK_LAYOUTS, BLOCK_TYPES, block_product
from briskgate.runners.cpu.kernels.execute import execute
from briskgate.runners.cpu.kernels.groups import FP4, NIBBLES, PAIRS, QUADS
from briskgate.runners.cpu.kernels.matmul import OWN_PRODUCTS, matmul_routine
from briskgate.runners.derived import check_seal, find_or_make, seal
from briskgate.runners.origins import Origin

log = logging.getLogger(__name__)

Execute = Callable[[int, int, int, int, bool], None]
SIGNATURE = "void(int64, int64, int64, int64, boolean)"
MATMUL_SIGNATURE = "void(int64, int64, int64, int64)"
CODE_FILE = "execute.pickle"
FORMS = {PAIRS: "pairs", QUADS: "quads", NIBBLES: "nibbles", FP4: "fp4"} | BLOCK_LAYOUTS


def kernel_version() -> str:
    return digest(source_digest(Path(jit.__file__).parent), numba.__version__)


def load_kernels(cache_dir: Path) -> Execute:
    """Numba compiles on one core. So meanwhile a second process compiles the usual products."""
    with ExitStack() as helpers:

        def make() -> Execute:
            command = [sys.executable, "-P", "-m", __name__, str(cache_dir)]
            helpers.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL))
            return execute

        compiled = _find(cache_dir, f"{jit.instruction_set()} kernels", make, SIGNATURE)
    return cast(Execute, compiled.entry_point)


@functools.cache  # which also keeps the code at that address
def _matmul_kernel(cache_dir: Path, form: str) -> CompileResult:
    def make() -> Callable[..., None]:
        return matmul_routine(OWN_PRODUCTS.get(form) or block_product(BLOCK_TYPES[form]), form)

    return _find(cache_dir, f"the product of {form}", make, MATMUL_SIGNATURE)


def load_matmul(cache_dir: Path, layout: np.dtype) -> int:
    """The address of the C function that multiplies by weights in this layout."""
    compiled = _matmul_kernel(cache_dir, FORMS[layout])
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name))


def _find(
    cache_dir: Path, what: str, make: Callable[[], Callable[..., None]], signature: str
) -> CompileResult:
    def write(folder: Path) -> None:
        log.info("Compiling %s for this processor, once only", what)
        options = jit.OPTIONS | {"no_cfunc_wrapper": signature != MATMUL_SIGNATURE}
        (compiled,) = numba.njit(signature, **options)(make()).overloads.values()
        if compiled.library.has_dynamic_globals:
            raise RuntimeError("A kernel holds an address of this process, so it cannot be stored.")
        folder.mkdir()
        (folder / CODE_FILE).write_bytes(serialize.dumps(compiled._reduce()))
        seal(folder)

    name = f"kernels/{digest(kernel_version(), jit.target(), sys.version, what, signature)}"
    origin = Origin([Path(numba.__file__)], [Path(jit.__file__).parent])
    return find_or_make(cache_dir, name, origin, _load, write)


def _load(folder: Path) -> CompileResult:
    """Numba's own cache stores the same form. But it needs a folder that it can write to, compiles
    again for each copy of the source, and readies the whole compiler before it loads anything."""
    parts = pickle.loads((check_seal(folder) / CODE_FILE).read_bytes())
    return CompileResult._rebuild(cpu_target.target_context, *parts)


if __name__ == "__main__":
    for usual in (PAIRS, NIBBLES, *[QUADS] * jit.has_byte_dot()):
        load_matmul(Path(sys.argv[1]), usual)
