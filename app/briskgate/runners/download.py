"""Finds a model's folder, downloading it from the Hugging Face Hub if it is not a local one."""

import glob
import logging
import re
from collections.abc import Callable
from pathlib import Path

from briskgate.errors import StartupError, first_line
from briskgate.extras import require_torch
from briskgate.model_files import shard_names
from briskgate.telemetry.logs import adopt_logger

log = logging.getLogger(__name__)

# Repositories often hold the same weights in several formats; fetch only what is read.
FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "adapter_config.json",
    "adapter_model.safetensors",
    # Those of sentence-transformers, which keeps each module in a numbered folder.
    "modules.json",
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",
    "[0-9]_*/model.safetensors",
]
WEIGHTS = ["model.safetensors", "model.safetensors.index.json"]
OLDER_WEIGHTS = ["pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin"]
GGUF_PART = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
GGUF_TYPE = re.compile(r"[-_./]((UD-)?(I?Q\d|TQ\d|MXFP4|BF16|F16|F32)\w*)$", re.IGNORECASE)
NOT_A_MODEL = re.compile(r"mmproj|imatrix|(^|/)mtp-", re.IGNORECASE)
CONVERTING = "Converting a tokenizer that has no tokenizer.json"
OLDER_TOKENIZERS = ["vocab.*", "merges.txt", "added_tokens.json", "*.model", "*.tiktoken"]


def find_model(
    name: str,
    revision: str | None = None,
    *,
    with_code: bool = False,
    needs_tokenizer: bool = False,
    screen: Callable[[Path], None] = lambda _: None,
) -> Path:
    """A folder, or a GGUF file. `screen` sees a folder before any weights are downloaded, and may
    raise StartupError."""
    path = Path(name).expanduser()
    if path.exists() and revision:
        raise StartupError(f"{name} is on this disk, where it has no revisions. Remove revision.")
    if path.is_dir():
        if not _has_weights(path) and (files := [each.name for each in path.glob("*.gguf")]):
            return path / _choose_gguf(name, files, None)[0]
        screen(path)
        return path.resolve()
    if path.exists():
        with path.open("rb") as file:
            if file.read(4) == b"GGUF" or path.suffix.lower() == ".gguf":  # Ollama's have no suffix
                return path
        raise StartupError(f"{name} is a file, and not GGUF. Name the folder that has config.json.")
    if path.suffix.lower() == ".gguf":
        raise StartupError(f"The file {name} does not exist. One on the Hub is named REPO:Q4_K_M.")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise StartupError(f"The folder {name} does not exist.")
    log.info("Fetching %s from the Hugging Face Hub", name)
    if ":" in name:
        repository, _, wanted = name.partition(":")
        return _fetch_gguf(repository, wanted, revision)
    folder = _download(name, revision, [*FILES, "*.py"] if with_code else FILES)
    screen(folder)
    if not (folder / "tokenizer.json").exists():
        folder = _download(name, revision, OLDER_TOKENIZERS)
        if needs_tokenizer and _lacks_tokenizer(folder):
            if _list_gguf(name, revision):
                return _fetch_gguf(name, None, revision)
            raise no_tokenizer(name)
        if needs_tokenizer and (folder / "config.json").exists():
            require_torch(CONVERTING)
    folder = _fetch(name, revision, WEIGHTS)
    if not _has_weights(folder):
        if _list_gguf(name, revision):
            return _fetch_gguf(name, None, revision)
        require_torch(f"{name} has no safetensors, so it")
        folder = _fetch(name, revision, OLDER_WEIGHTS)
    return folder


def no_tokenizer(model: str | Path) -> StartupError:
    return StartupError(
        f"{model} has no tokenizer.json, nor an older tokenizer's files. If it has only Mistral's "
        "tekken.json, name a release in transformers' format."
    )


def _lacks_tokenizer(folder: Path) -> bool:
    """An adapter has no config.json, and uses its base's."""
    has_older = any(any(folder.glob(pattern)) for pattern in OLDER_TOKENIZERS)
    return (folder / "config.json").exists() and not has_older


def _has_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in ("*.safetensors*", "*.bin", "*.bin.index*"))


def _fetch(name: str, revision: str | None, patterns: list[str]) -> Path:
    """These files, and then the shards that any index among them lists."""
    folder = _download(name, revision, patterns)
    indexes = [folder / each for each in patterns if each.endswith(".index.json")]
    shards = [shard for index in filter(Path.exists, indexes) for shard in shard_names(index)]
    return _download(name, revision, list(map(glob.escape, shards))) if shards else folder


def _fetch_gguf(name: str, wanted: str | None, revision: str | None) -> Path:
    if not (files := _list_gguf(name, revision)):
        folder = _download(name, revision, ["config.json"])  # the cache's, or the reason for none
        files = [str(each.relative_to(folder)) for each in folder.rglob("*.gguf")]
    parts = _choose_gguf(name, files, wanted)
    return _download(name, revision, list(map(glob.escape, parts))) / parts[0]


def _choose_gguf(name: str, files: list[str], wanted: str | None) -> list[str]:
    """The parts of the one model that is of the wanted type, or of the only one that there is."""
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        if not NOT_A_MODEL.search(file):
            models.setdefault(GGUF_PART.sub("", file), []).append(file)
    types = {stem: match[1] if (match := GGUF_TYPE.search(stem)) else stem for stem in models}
    chosen = [
        stem
        for stem in models
        if not wanted or wanted.lower() in (types[stem].lower(), stem.lower())
    ]
    if len(chosen) == 1:
        return models[chosen[0]]
    if not models:
        raise StartupError(f"{name} has no GGUF model.")
    if Path(name).expanduser().is_dir():
        raise StartupError(f"{name} holds several GGUF models. Name one of their files.")
    listed = ", ".join(chosen if wanted and chosen else sorted(set(types.values())))
    raise StartupError(f"Name one of the GGUF models of {name} as {name}:TYPE. It has {listed}.")


def _list_gguf(name: str, revision: str | None) -> list[str]:
    from huggingface_hub import list_repo_files

    try:
        return [each for each in list_repo_files(name, revision=revision) if GGUF_PART.search(each)]
    except Exception:  # a download follows, which says what is wrong
        return []


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download  # slow, and local folders do without it

    adopt_logger("huggingface_hub")
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except errors.GatedRepoError:
        raise StartupError(
            f"{name} is gated. Accept its terms on the Hugging Face Hub, then set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise StartupError(f"{name} has no revision {revision}. Check the spelling.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise StartupError(
            f"{name} is neither a folder nor a model on the Hugging Face Hub. "
            "Check the spelling, and set HF_TOKEN if it is private."
        ) from None
    except Exception as error:  # the hub lets its HTTP client's errors through
        raise StartupError(
            f"Cannot download {name}. Check the name and the connection. {first_line(error)}"
        ) from None
