"""Finds a model's folder, downloading it from the Hugging Face Hub if it is not a local one."""

import logging
from pathlib import Path

from briskgate.errors import StartupError, first_line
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
    "additional_chat_templates/tool_use.jinja",
    "model.safetensors",
    "model.safetensors.index.json",
    "model*-of-*.safetensors",
    "adapter_config.json",
    "adapter_model.safetensors",
]
OLDER_WEIGHTS = ["pytorch_model*.bin", "pytorch_model.bin.index.json", "adapter_model.bin"]
OLDER_TOKENIZERS = ["vocab.*", "merges.txt", "added_tokens.json", "*.model", "*.tiktoken"]


def find_model(name: str, revision: str | None = None, *, with_code: bool = False) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        if revision:
            raise StartupError(f"{name} is a folder, which has no revisions. Remove revision.")
        return path.resolve()
    if path.exists():
        raise StartupError(f"{name} is a file. Name the folder that holds config.json.")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise StartupError(f"The folder {name} does not exist.")
    log.info("Fetching %s from the Hugging Face Hub", name)
    folder = _download(name, revision, [*FILES, "*.py"] if with_code else FILES)
    older = [] if any(folder.glob("*.safetensors")) else OLDER_WEIGHTS
    older = older if (folder / "tokenizer.json").exists() else older + OLDER_TOKENIZERS
    return _download(name, revision, older) if older else folder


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
