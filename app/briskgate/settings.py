"""Every setting. Each is a flag of `briskgate serve` and a BRISKGATE_* variable; flags win."""

from pathlib import Path
from typing import Annotated

import platformdirs
from pydantic import AfterValidator, Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEGABYTE = 2**20

Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="BRISKGATE_",
        env_ignore_empty=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        frozen=True,
    )

    model: Annotated[list[str], NoDecode] = Field(default=[DEFAULT_MODEL], min_length=1)
    """A Hugging Face model name or a folder. Repeat it to serve several."""
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on; 0 takes a free one."""
    workers: int = Field(default=1, ge=1, le=256)
    """Worker processes per model."""
    threads: int | None = Field(default=None, ge=1, le=256)
    """Threads per worker. By default the workers share the allowed cores, up to 8 each."""
    max_context: int | None = Field(default=None, ge=2)
    """Tokens of prompt and reply together. By default the model's own limit."""
    kv_cache_mb: float = Field(default=1024, gt=0, le=2**22)
    """KV cache per worker. Memory is taken only as it fills."""
    step_tokens: int = Field(default=128, ge=1, le=8192)
    """Tokens computed per step. Fewer keep streams smoother while a prompt is read."""
    max_batch: int = Field(default=64, ge=1)
    """Sequences that a worker runs at once; at most --step-tokens are."""
    max_queue: int = Field(default=256, ge=0)
    """Sequences per model that may wait beyond those. More get 429."""
    max_body_mb: float = Field(default=4, gt=0)
    """The largest request body. A larger one gets 413."""
    redis_url: SecretStr | None = None
    """Keep the response cache in this Redis, not in SQLite under --data-dir."""
    response_cache_mb: float = Field(default=256, ge=0)
    """The size of the response cache; 0 turns it off."""
    response_cache_ttl: float = Field(default=3600, gt=0, le=10 * 365 * 86400)
    """Seconds for which a cached reply is served."""
    data_dir: Folder = platformdirs.user_data_path("briskgate")
    """Where the embedded store lives."""
    cache_dir: Folder = platformdirs.user_cache_path("briskgate")
    """Where packed weights and compiled kernels live."""

    @field_validator("model", mode="before")
    @classmethod
    def _split_commas(cls, value: object) -> object:
        return value.split(",") if isinstance(value, str) else value

    @field_validator("model")
    @classmethod
    def _tidy_names(cls, names: list[str]) -> list[str]:
        if not all(name.strip() for name in names):
            raise ValueError("a model's name is empty")
        return list(dict.fromkeys(name.strip() for name in names))
