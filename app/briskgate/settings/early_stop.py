"""The `early_stop` rules, as a request or a model's settings give them."""

from typing import Annotated, Any

import re2
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

MAX_INSTRUCTIONS = 8192  # a search costs at most this times the window
Rules = dict[str, Any]  # None turns a rule off


def compile_regex(pattern: str) -> Any:
    """RE2 runs in linear time, and keeps the patterns last compiled."""
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    options.max_mem = 2**20
    return re2.compile(pattern, options)


def _check_regex(pattern: str) -> str:
    try:
        compiled = compile_regex(pattern)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")[:200]
        raise ValueError(f"RE2 cannot compile it: {cause}") from None
    if compiled.programsize > MAX_INSTRUCTIONS:
        raise ValueError("it is too large; lower its repeat counts")
    if compiled.search(""):
        raise ValueError("it matches empty text")
    return pattern


class EarlyStop(BaseModel):
    """False turns off a rule that the model has by default, and in place of the whole, all."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)

    sentences: int | None = Field(default=None, ge=1, le=10**6)
    regex: Annotated[str, Field(max_length=1024), AfterValidator(_check_regex)] | None = None
    repetition: bool | None = None
    deadline_ms: float | None = Field(default=None, gt=0, le=86_400_000)
    reasoning_tokens: int | None = Field(default=None, ge=0, le=10**7)

    @model_validator(mode="before")
    @classmethod
    def _read_false(cls, given: object) -> object:
        if given is False:
            return dict.fromkeys(cls.model_fields)
        if not isinstance(given, dict):
            return given
        return {k: None if v is False else v for k, v in given.items() if v is not None}

    @property
    def rules(self) -> Rules:
        """Those that were given."""
        return self.model_dump(exclude_unset=True)
