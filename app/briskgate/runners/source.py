"""Brings a model to the local disk in the form that the runners and the gateway read."""

import logging
from functools import partial
from pathlib import Path

from briskgate.errors import StartupError
from briskgate.extras import require_torch
from briskgate.hashing import digest
from briskgate.model_files import read_json
from briskgate.protocol import Load, Source
from briskgate.runners.checkpoint import Checkpoint, file_digest
from briskgate.runners.derived import check_seal, find_or_make, seal
from briskgate.runners.download import CONVERTING, OLDER_TOKENIZERS, find_model, no_tokenizer
from briskgate.runners.origins import Origin
from briskgate.runners.pooling.recipe import find_task, unmerged_adapter
from briskgate.runners.screening import screen, screen_settings
from briskgate.runners.subprocess_task import run_task

log = logging.getLogger(__name__)

VERSION = 1  # of the derived folders


def prepare(load: Load) -> Source:
    screen_settings(load)
    adapter = find_model(load.adapter) if load.adapter else None
    base = folder = text_folder = _find(load, load.model, load.revision, adapter)
    if _is_adapter(folder):
        if adapter:
            raise StartupError(f"{load.model} is an adapter itself. Name its base as the model.")
        adapter, base = folder, _find_base(folder, load)
        text_folder = base
    checkpoint = Checkpoint(base)
    if checkpoint.is_gguf and (adapter or load.task not in (None, "generate")):
        what = "merge an adapter. List it under `adapters`" if adapter else load.task
        raise StartupError(f"{load.model} is GGUF, with which Briskgate cannot {what}.")
    if adapter:
        task = load.task or find_task(base, checkpoint.config)
        if task != "generate" or (adapter / "modules.json").exists():
            raise unmerged_adapter(adapter)
        folder = _merge(load, checkpoint, adapter)
        if (adapter / "tokenizer.json").exists():  # it may have been tuned with its own template
            text_folder = adapter
    if not (text_folder / "tokenizer.json").exists():
        text_folder = _convert_tokenizer(load, text_folder)
    return Source(str(folder), str(text_folder), str(base))


def _find(load: Load, name: str, revision: str | None, adapter: Path | None) -> Path:
    found = find_model(
        name,
        revision,
        with_code=load.trust_remote_code,
        needs_tokenizer=not (adapter and (adapter / "tokenizer.json").exists()),
        screen=partial(screen, load),
    )
    if found.is_dir():
        return found

    from briskgate.runners.gguf.folder import describe_gguf  # other models do without gguf

    return describe_gguf(found, Path(load.cache_dir))


def _is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").exists() and not (folder / "config.json").exists()


def _find_base(adapter: Path, load: Load) -> Path:
    config = read_json(adapter / "adapter_config.json")
    advice = "Name the base as `model` in a config file, and this as its `adapter`."
    if not (name := config.get("base_model_name_or_path")):
        raise StartupError(f"{load.model} is an adapter that names no base model. {advice}")
    try:
        return _find(load, name, config.get("revision"), adapter)
    except StartupError as error:
        raise StartupError(f"{load.model} is an adapter for {name}. {error} {advice}") from None


def _merge(load: Load, base: Checkpoint, adapter: Path) -> Path:
    config, cache_dir = read_json(adapter / "adapter_config.json"), Path(load.cache_dir)
    if not (weights := sorted(adapter.glob("adapter_model.*"))):
        raise StartupError(f"{adapter} has no adapter_model.safetensors.")
    generation = read_json(base.folder / "generation_config.json", optional=True)
    inputs = [base.digest(cache_dir), generation, config, file_digest(weights[-1], cache_dir)]
    check_base(load, adapter, weights[-1], base, is_chosen=bool(load.adapter))
    files = [*base.files, weights[-1]]
    return _derive(
        load, "merge_adapter", inputs, files, base=str(base.folder), adapter=str(adapter)
    )


def check_base(
    load: Load, adapter: Path, weights: Path, base: Checkpoint, *, is_chosen: bool
) -> None:
    """`briskgate tune` records the base. For any other adapter, the first that it met stands.

    Another base is refused if it is known to be the wrong one, and nobody chose it.
    """
    cache_dir = Path(load.cache_dir)
    found = base.weights_digest(cache_dir)
    first = find_or_make(
        cache_dir,
        f"digests/{digest(file_digest(weights, cache_dir))}.base",
        Origin([weights]),
        lambda note: note.read_text(errors="replace"),
        lambda note: note.write_text(found),
    )
    recorded = read_json(adapter / "briskgate.json", optional=True).get("base_digest")
    if recorded and found != recorded and not is_chosen:
        raise StartupError(
            f"The weights in {base.folder} are not those that {load.model} was tuned on. Tune it "
            "again, or name a base as `model` in a config file, with its `revision` if need be, "
            "and this as its `adapter`."
        )
    if found != (recorded or first):
        log.warning(
            "The base of the adapter %s has changed: the weights in %s are not those that it was "
            "%s. Its answers may be worse. Tune it again, or pin the base's revision",
            *(adapter, base.folder, "tuned on" if recorded else "first served with"),
        )


def _convert_tokenizer(load: Load, folder: Path) -> Path:
    if not (files := sorted(file for pattern in OLDER_TOKENIZERS for file in folder.glob(pattern))):
        raise no_tokenizer(folder)
    require_torch(CONVERTING)
    settings = (
        "config.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "chat_template.jinja",
    )
    files += [folder / name for name in settings if (folder / name).exists()]
    contents = [file.read_bytes() for file in files]
    return _derive(load, "convert_tokenizer", contents, files, folder=str(folder))


def _derive(load: Load, task: str, inputs: object, files: list[Path], **arguments: str) -> Path:
    """The folder that `task` writes for these inputs."""

    def write(folder: Path) -> None:
        log.info("%s for %s, once only", task.replace("_", " ").capitalize(), load.model)
        run_task(task, out=str(folder), trust=load.trust_remote_code, **arguments)
        seal(folder)

    name = f"derived/{digest(VERSION, task, inputs)}"
    return find_or_make(Path(load.cache_dir), name, Origin(files), check_seal, write)
