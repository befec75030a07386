"""Finds a model's folder, downloading it from the Hugging Face Hub if it is not a local one."""

import logging
from pathlib import Path

from briskgate.errors import StartupError

log = logging.getLogger(__name__)

# Repositories often hold the same weights in several formats; fetch only what is read.
FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "model.safetensors",
    "model.safetensors.index.json",
    "model*-of-*.safetensors",
]


def find_model(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise StartupError(f"{name} is a file. Name the folder that holds config.json.")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise StartupError(f"The model folder {name} does not exist.")
    return _download(name)


def _download(name: str) -> Path:
    from huggingface_hub import errors, snapshot_download  # slow, and local folders do without it

    log.info("Fetching %s from the Hugging Face Hub", name)
    try:
        return Path(snapshot_download(name, allow_patterns=FILES))
    except errors.GatedRepoError:
        raise StartupError(
            f"{name} is gated. Accept its terms at huggingface.co/{name}, then set HF_TOKEN."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise StartupError(
            f"{name} is neither a folder nor a model on the Hugging Face Hub. "
            "Check the spelling, and set HF_TOKEN if it is private."
        ) from None
    except Exception as error:  # the hub lets its HTTP client's errors through
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"Cannot download {name}. Check the name and the connection. The cause: {cause}"
        ) from None
