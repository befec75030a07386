"""The request fields that several routes share."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from briskgate.api.openai.formats import ResponseFormatOption, TextFormatOption
from briskgate.errors import InvalidRequestError
from briskgate.gateway.request import Output, Prompt, Request
from briskgate.protocol import Sampling
from briskgate.settings.early_stop import EarlyStop
from briskgate.validation import Schema

MAX_CHOICES = 128
MAX_LOGIT_BIASES = 4096
MAX_MESSAGES = 8192
MAX_TOP_LOGPROBS = 20


def _token_id(key: str) -> str:
    if not re.fullmatch(r"-?[0-9]{1,12}", key):
        raise ValueError("a key must be a token id")
    return key


def _fits_a_path(id_: str) -> str:
    """Else the conversation could be neither read nor deleted."""
    if re.search(r"[\x00-\x1f]|/items(/|$)|^\.\.?$", id_):
        raise ValueError("an id cannot be . or .., nor hold control characters or /items")
    return id_


TokenId = Annotated[str, AfterValidator(_token_id)]
Bias = Annotated[float, Field(ge=-100, le=100)]
TokenCount = Annotated[int, Field(ge=1, lt=2**63)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=256)]],
    Field(max_length=32, fail_fast=True),
    BeforeValidator(
        lambda value: [value] if isinstance(value, str) else value,
        json_schema_input_type=str | list[str],
    ),
]
Truncation = Literal["auto", "disabled"]
ConversationId = Annotated[
    str,
    Field(min_length=1, max_length=256),
    AfterValidator(_fits_a_path),
    BeforeValidator(
        lambda value: value.get("id") if isinstance(value, dict) else value,
        json_schema_input_type=str | dict[str, str],
    ),
]
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16, fail_fast=True),
]


class StreamOptions(Schema):
    include_usage: bool = False


class GenerationBody(Schema):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    min_tokens: int = Field(default=0, ge=0, lt=2**63)
    stop: Stops = Field(default=[])
    priority: int = Field(default=0, ge=-(2**31), lt=2**31)
    early_stop: EarlyStop | None = None
    response_format: ResponseFormatOption | None = None
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**63)
    min_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    logit_bias: dict[TokenId, Bias] = Field(default={}, max_length=MAX_LOGIT_BIASES, fail_fast=True)

    def _token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def _format(self) -> ResponseFormatOption | TextFormatOption | None:
        return self.response_format

    def _tool_output(self) -> Output:
        return Output()

    def _output(self) -> Output:
        output, format_ = self._tool_output(), self._format()
        output = format_.to_output(output) if format_ else output
        rules = self.early_stop.rules if self.early_stop and output.is_constrained else {}
        for rule in (name for name in ("sentences", "regex", "repetition") if rules.get(name)):
            raise InvalidRequestError(
                f"early_stop.{rule} is for text, and would break JSON output or a required call.",
                param=f"early_stop.{rule}",
            )
        return output

    def _request(
        self,
        prompts: list[Prompt],
        logprobs: int | None,
        default_max_tokens: int | None = None,
        *,
        echo: bool = False,
        truncate: bool = False,
    ) -> Request:
        max_tokens = self._token_limit()
        if max_tokens and self.min_tokens > max_tokens:
            raise InvalidRequestError(
                f"min_tokens is {self.min_tokens}, above the limit of {max_tokens} tokens.",
                param="min_tokens",
            )
        if not max_tokens and default_max_tokens:
            max_tokens = max(default_max_tokens, self.min_tokens)
        if len(prompts) * self.n > MAX_CHOICES:
            raise InvalidRequestError(f"A call may have {MAX_CHOICES} choices in all.", param="n")
        sampling = {name: getattr(self, name, None) for name in Sampling.__struct_fields__}
        sampling["logit_bias"] = {int(id_): bias for id_, bias in sorted(self.logit_bias.items())}
        sampling["logprobs"] = logprobs
        return Request(
            prompts=prompts,
            n=self.n,
            max_tokens=max_tokens,
            stop=[stop for stop in self.stop if stop],
            seed=self.seed,
            echo=echo,
            truncate=truncate,
            output=self._output(),
            early_stop=self.early_stop.rules if self.early_stop else {},
            sampling={name: value for name, value in sampling.items() if value is not None},
        )
