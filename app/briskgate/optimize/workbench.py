"""A model in torch, to be changed and written out again."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from briskgate import __version__
from briskgate.errors import StartupError
from briskgate.model_files import read_json
from briskgate.progress import say
from briskgate.protocol import Load, Source
from briskgate.runners import hardware
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.download import OLDER_TOKENIZERS
from briskgate.runners.plan import allowed_gpus
from briskgate.runners.survey import survey
from briskgate.runners.torch.pretrained import is_out_of_memory, load_pretrained

RECORD_VERSION = 1  # of briskgate.json
TEXT_FILES = [
    "tokenizer*.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    *OLDER_TOKENIZERS,
]


class Workbench:
    """In float32 where `copies` of the weights fit, and else in bfloat16."""

    def __init__(self, source: Source, load: Load, copies: float) -> None:
        self.source, self._load = source, load
        model = survey(Checkpoint(Path(source.folder)), load)
        if model.quantized_as or model.is_gguf:
            raise StartupError(f"{load.model} is quantized, or GGUF. Name its unquantized release.")
        found = hardware.detect(load.device)
        gpus = allowed_gpus(load.device, found)
        self.device, free = (gpus[0].name, gpus[0].free_bytes) if gpus else ("cpu", found.free_ram)
        self.stored_dtype = getattr(torch, model.dtype)
        self._dtype = "float32" if 4 * copies * model.parameters < free else "bfloat16"
        short = ", since float32 would not fit" * (self._dtype != "float32")
        say(f"Working on {self.device} in {self._dtype}{short}")
        torch.set_num_threads(load.threads)
        transformers.logging.disable_progress_bar()

    def load(self) -> Any:
        return load_pretrained(
            Path(self.source.folder),
            dtype=self._dtype,
            device_map={"": self.device},
            trust_remote_code=self._load.trust_remote_code,
        ).requires_grad_(False)

    @contextlib.contextmanager
    def advising(self, advice: str) -> Iterator[None]:
        """On running out of memory."""
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise StartupError(f"Out of memory on {self.device}. {advice}") from None

    def save(self, model: Any, folder: Path) -> None:
        """An ordinary Hugging Face folder."""
        # Written as it was read: transformers refuses to save some configs that it loads.
        model.generation_config = transformers.GenerationConfig()
        model.save_pretrained(folder)
        (folder / "generation_config.json").unlink()
        self.copy_text_files(folder)
        _copy(Path(self.source.folder), ["generation_config.json", "*.py"], folder)

    def copy_text_files(self, folder: Path) -> None:
        base, own = Path(self.source.base_folder), Path(self.source.tokenizer_folder)
        _copy(own, TEXT_FILES, folder)
        settings = read_json(own / "tokenizer_config.json", optional=True)
        if not (settings.get("chat_template") or (own / "chat_template.jinja").exists()):
            _copy(base, ["chat_template.jinja", "chat_template.json"], folder)
            template = read_json(base / "tokenizer_config.json", optional=True).get("chat_template")
            if isinstance(template, str) and not (folder / "chat_template.jinja").exists():
                (folder / "chat_template.jinja").write_text(template, "utf-8")


def write_record(folder: Path, record: dict[str, Any]) -> None:
    """How the model in this folder was made. Nothing needs it in order to load the model."""
    header = {"version": RECORD_VERSION, "briskgate": __version__}
    (folder / "briskgate.json").write_text(json.dumps(header | record, indent=2) + "\n")


def _copy(source: Path, patterns: list[str], target: Path) -> None:
    for file in (file for pattern in patterns for file in source.glob(pattern)):
        copy = target / file.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)
