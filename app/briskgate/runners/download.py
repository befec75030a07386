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
GGUF_NAME = re.compile(r"[-_.]gguf(:|$)", re.IGNORECASE)  # as in NAME-GGUF and NAME-GGUF:Q4_K_M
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
    """`screen` sees the folder before any weights are downloaded, and may raise StartupError."""
    path = Path(name).expanduser()
    if path.is_dir():
        if revision:
            raise StartupError(f"{name} is a folder, which has no revisions. Remove revision.")
        if not _has_weights(path) and any(path.glob("*.gguf")):
            raise _gguf(name)
        screen(path)
        return path.resolve()
    if name.lower().endswith(".gguf"):
        raise _gguf(name)
    if path.exists():
        raise StartupError(f"{name} is a file. Name the folder that holds config.json.")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise StartupError(f"The folder {name} does not exist.")
    log.info("Fetching %s from the Hugging Face Hub", name)
    try:
        folder = _download(name, revision, [*FILES, "*.py"] if with_code else FILES)
        screen(folder)
        if not (folder / "tokenizer.json").exists():
            folder = _download(name, revision, OLDER_TOKENIZERS)
            if needs_tokenizer and _lacks_tokenizer(folder):
                raise _gguf(name) if _lists_gguf(name, revision) else no_tokenizer(name)
            if needs_tokenizer and (folder / "config.json").exists():
                require_torch(CONVERTING)
        folder = _fetch(name, revision, WEIGHTS)
        if not _has_weights(folder):
            require_torch(f"{name} has no safetensors, so it")
            folder = _fetch(name, revision, OLDER_WEIGHTS)
    except StartupError:
        if GGUF_NAME.search(name):
            raise _gguf(name) from None
        raise
    if not _has_weights(folder) and (GGUF_NAME.search(name) or _lists_gguf(name, revision)):
        raise _gguf(name)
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


def _lists_gguf(name: str, revision: str | None) -> bool:
    from huggingface_hub import list_repo_files

    try:
        return any(file.endswith(".gguf") for file in list_repo_files(name, revision=revision))
    except Exception:  # the error for missing weights follows in any case
        return False


def _gguf(name: str) -> StartupError:
    return StartupError(
        f"{name} is in llama.cpp's GGUF format, which Briskgate does not read. Name the model's "
        "original repository, which has safetensors, with --quantization 8bit or 4bit. Or serve "
        "the file with llama.cpp or Ollama, and list that server under `upstreams`."
    )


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
