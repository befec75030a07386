"""Checks an adapter against its base, and writes it once in the form that a runner loads."""

import logging
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from briskgate.errors import StartupError, UnsupportedModelError
from briskgate.hashing import digest, source_digest
from briskgate.model_files import read_json
from briskgate.protocol import Adapter, Load, Plan, Source
from briskgate.runners.adapters.peft import WEIGHTS, Pair, module_of, read_pairs, require_shape
from briskgate.runners.checkpoint import Checkpoint, file_digest
from briskgate.runners.derived import DamagedFileError, check_seal, find_or_make, seal
from briskgate.runners.download import find_model
from briskgate.runners.origins import Origin
from briskgate.runners.source import check_base

log = logging.getLogger(__name__)

ARRAYS = "arrays.safetensors"
CODE = [Path(__file__).parent, Path(__file__).parents[1] / "cpu"]


def prepare_adapter(name: str, load: Load, source: Source, plan: Plan) -> Adapter:
    if plan.task != "generate":
        raise StartupError("Only a model that generates text can have `adapters`.")
    cache_dir = Path(load.cache_dir)
    folder = find_model(name)
    base = Checkpoint(Path(source.folder))
    config = read_json(folder / "adapter_config.json")
    files = sorted(folder.glob(WEIGHTS))

    def write(out: Path) -> None:
        log.info("Packing the adapter %s, once only", name)
        try:
            arrays = _pack(read_pairs(folder, base), base, plan)
        except UnsupportedModelError as error:
            raise StartupError(
                f"{name} has {error}, which cannot be applied beside its base. Serve it as a model "
                "of its own, with the key `adapter`, which merges it."
            ) from None
        out.mkdir()
        save_file({key: np.ascontiguousarray(each) for key, each in arrays.items()}, out / ARRAYS)
        seal(out)

    contents = [config, [file_digest(file, cache_dir) for file in files]]
    key = digest(base.digest(cache_dir), plan.runner, contents, source_digest(*CODE))
    origin = Origin([*files, *base.files], CODE)
    packed = find_or_make(cache_dir, f"derived/{key}", origin, check_seal, write)
    if not base.is_gguf and source.folder == source.base_folder:
        check_base(load, folder, folder / WEIGHTS, base, is_chosen=True)
    text_folder = str(folder) if (folder / "tokenizer.json").exists() else None
    return Adapter(str(packed), plan.runner, (packed / ARRAYS).stat().st_size, text_folder)


def read_arrays(adapter: Adapter, runner: str) -> dict[str, np.ndarray]:
    try:
        if adapter.runner == runner:
            return load_file(check_seal(Path(adapter.folder)) / ARRAYS)
    except (OSError, DamagedFileError):
        pass
    raise StartupError("The adapter's packed file is gone, or no longer fits. Restart the server.")


def _pack(pairs: dict[str, Pair], base: Checkpoint, plan: Plan) -> dict[str, np.ndarray]:
    if plan.runner == "cpu":
        from briskgate.runners.cpu.adapters import pack_adapter  # imports Numba

        return pack_adapter(pairs, base)
    shapes = {module_of(name): shape for name, shape in base.shapes.items()}
    for module, pair in pairs.items():
        if shape := shapes.get(module):  # Conv1D is stored transposed
            is_transposed = shape == (pair.a.shape[1], len(pair.b)) and not pair.is_embedding
            require_shape(module, pair, shape[::-1] if is_transposed else shape)
        elif shapes and module != "lm_head":
            raise UnsupportedModelError(f"the module {module}")
    return {f"{name} {half}": getattr(pair, half) for name, pair in pairs.items() for half in "ab"}
