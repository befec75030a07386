"""A model at a precision, on this machine: as flags for a server, and as a Load for a runner."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from briskgate.cgroups import cpu_quota
from briskgate.configuration import configure, flag
from briskgate.errors import StartupError
from briskgate.pool import cpus
from briskgate.protocol import Load
from briskgate.settings import Settings
from briskgate.settings.schema import MEGABYTE

PRECISIONS = {
    "auto": {},
    **{name: {"quantization": name} for name in ("none", "8bit", "4bit")},
    **{name: {"dtype": name} for name in ("float32", "bfloat16", "float16")},
}
MACHINE_SETTINGS = ("device", "threads", "trust_remote_code", "cache_dir")
SCORED_AT_ONCE = 128  # tokens


def machine_settings(flags: dict[str, Any]) -> Settings:
    """Read as `serve` reads them, from flags and variables."""
    given = {name: flags[name] for name in MACHINE_SETTINGS if flags[name] is not None}
    return configure(given).settings


def favour_huge_pages() -> None:
    """Before torch is imported. Faulting in each new tensor is much of a training step on a CPU."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@dataclass(frozen=True)
class Candidate:
    model: str
    precision: str
    settings: Settings
    draft: str | None = None

    @classmethod
    def parse(cls, text: str, settings: Settings) -> Self:
        """MODEL or MODEL:PRECISION."""
        model, _, precision = text.rpartition(":")
        if not model or Path(text).expanduser().exists():
            return cls(text, "auto", settings)
        if precision.lower() not in PRECISIONS:
            raise StartupError(
                f"{text} is not a folder, nor ends in one of {', '.join(PRECISIONS)}."
            )
        return cls(model, precision.lower(), settings)

    def __str__(self) -> str:
        name = self.model if self.precision == "auto" else f"{self.model}:{self.precision}"
        return f"{name} with {self.draft}" if self.draft else name

    @property
    def serve_flags(self) -> list[str]:
        """Those that differ from the defaults."""
        flags = ["--model", self.model]
        for name, value in PRECISIONS[self.precision].items():
            flags += [flag(name), value]
        if self.draft:
            flags += [flag("draft_model"), self.draft]
        for name in MACHINE_SETTINGS:
            if (setting := getattr(self.settings, name)) != Settings.model_fields[name].default:
                flags += [flag(name)] if setting is True else [flag(name), str(setting)]
        return flags

    @property
    def serve_line(self) -> str:
        return shlex.join(["briskgate", "serve", *self.serve_flags])

    @property
    def load(self) -> Load:
        settings, precision = self.settings, PRECISIONS[self.precision]
        cores = cpus.threads_per_worker(1, cpus.allowed_cores(), cpu_quota())
        return Load(
            model=self.model,
            cache_dir=str(settings.cache_dir),
            device=settings.device,
            dtype=precision.get("dtype", "auto"),
            quantization=precision.get("quantization", "auto"),
            trust_remote_code=settings.trust_remote_code,
            threads=settings.threads or cores,
            max_context=None,
            kv_bytes=int(settings.kv_cache_mb * MEGABYTE),
            step_tokens=SCORED_AT_ONCE,
            max_batch=1,
            draft_model=self.draft,
        )
