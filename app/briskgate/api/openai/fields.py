"""The request fields that several routes share."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
)

from briskgate.api.common_fields import Stops, encode_in_order, require_fitting_rules
from briskgate.api.openai.formats import ResponseFormatOption, TextFormatOption
from briskgate.api.openai.guided import GuidedFields
from briskgate.api.users import users_among
from briskgate.chat.messages import OPENAI, Native
from briskgate.errors import InvalidRequestError
from briskgate.gateway.history.turn import Continuation
from briskgate.gateway.request import (
    Need,
    Origin,
    Output,
    Prompt,
    Request,
    SamplingOptions,
    StopRules,
)
from briskgate.settings.early_stop import EarlyStop
from briskgate.settings.sampling import SamplingFields
from briskgate.validation import KeptAsGiven, Options

MAX_CHOICES = 128
MAX_LOGIT_BIASES = 4096
MAX_METADATA = 16
MAX_TOP_LOGPROBS = 20
# These are not for an upstream, or go to it in a form that the gateway decides.
OWN_FIELDS = frozenset(
    {
        *("model", "messages", "stream", "stream_options", "max_tokens", "max_completion_tokens"),
        *("conversation", "truncation", "early_stop", "priority"),
    }
)
# Other servers' ways to constrain a reply. To ignore one would give free text that passes for it.
FOREIGN_CONSTRAINTS: dict[str, list[Any]] = {
    name: ["", []] for name in ("regex", "ebnf", "structural_tag", "bad_words", "allowed_token_ids")
}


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
UNLIMITED = -1
TokenCount = Annotated[int, Field(ge=UNLIMITED, lt=2**63)]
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
    Field(max_length=MAX_METADATA, fail_fast=True),
]


class Translated(NamedTuple):
    """A body, in the gateway's terms."""

    request: Request
    continuation: Continuation | None = None  # what it asks of stored history


class StreamOptions(Options):
    include_usage: bool = False
    include_drafts: bool = False  # apart from usage, since it differs between equal replies


class GenerationBody(GuidedFields, SamplingFields, KeptAsGiven):
    """A field here with the name of one in SamplingOptions goes to the model by itself."""

    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)
    limit_fields: ClassVar[tuple[str, ...]] = ("max_completion_tokens", "max_tokens")
    dialect: ClassVar[str] = OPENAI
    may_ask_for_no_tokens: ClassVar[bool] = False
    only_for_upstreams: ClassVar[dict[str, list[Any]]] = {}  # in the form of `unsupported`

    model: str | None = None
    user: str | None = None
    safety_identifier: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    min_tokens: int = Field(default=0, ge=0, lt=2**63)
    stop: Stops = Field(default_factory=list)
    priority: int = Field(default=0, ge=-(2**31), lt=2**31)
    early_stop: EarlyStop | None = None
    response_format: ResponseFormatOption | None = None
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    logit_bias: dict[TokenId, Bias] = Field(
        default_factory=dict, max_length=MAX_LOGIT_BIASES, fail_fast=True
    )

    @property
    def users(self) -> list[str]:
        return users_among(self.user, self.safety_identifier)

    def _token_limit(self) -> int | None:
        """The first of the fields that is given. It may be UNLIMITED."""
        for field in self.limit_fields:
            limit: int | None = getattr(self, field)
            if limit == 0 and not self.may_ask_for_no_tokens:
                raise InvalidRequestError(
                    f"{field} should be at least 1, or -1 for no limit.", param=field
                )
            if limit is not None:
                return limit
        return None

    def _format(self) -> ResponseFormatOption | TextFormatOption | None:
        return self.response_format

    def _tool_output(self) -> Output:
        return Output()

    def _output(self) -> Output:
        output = self._tool_output()
        format_ = self._format()
        output = self._with_guidance(format_.to_output(output) if format_ else output)
        require_fitting_rules(self.early_stop, output)
        return output

    def _request(
        self,
        prompts: list[Prompt],
        logprobs: int | None,
        default_max_tokens: int | None = None,
        *,
        echo: bool = False,
        truncate: bool = False,
        needs: Sequence[Need] = (),
    ) -> Request:
        max_tokens = self._token_limit()
        if max_tokens is None and default_max_tokens:
            max_tokens = max(default_max_tokens, self.min_tokens)
        if max_tokens == UNLIMITED:
            max_tokens = None
        if max_tokens is not None and self.min_tokens > max_tokens:
            raise InvalidRequestError(
                f"min_tokens is {self.min_tokens}, above the limit of {max_tokens} tokens.",
                param="min_tokens",
            )
        if len(prompts) * self.n > MAX_CHOICES:
            raise InvalidRequestError(f"A call may have {MAX_CHOICES} choices in all.", param="n")
        return Request(
            prompts=prompts,
            n=self.n,
            max_tokens=max_tokens,
            seed=self.seed,
            echo=echo,
            truncate=truncate,
            output=self._output(),
            stop=StopRules.of(self.early_stop, [stop for stop in self.stop if stop]),
            sampling=self._sampling(logprobs),
            origin=self._origin(needs),
        )

    def _sampling(self, logprobs: int | None) -> SamplingOptions:
        """A value that asks for nothing becomes None, so that it does not change the cache key."""
        biases = {int(id_): bias for id_, bias in sorted(self.logit_bias.items())}
        translated: dict[str, Any] = {
            "logit_bias": biases or None,
            "min_tokens": self.min_tokens or None,
            "logprobs": logprobs,
        }
        names = (name for name in SamplingOptions.__struct_fields__ if name not in translated)
        return SamplingOptions(**translated, **{name: getattr(self, name) for name in names})

    def _origin(self, needs: Sequence[Need]) -> Origin:
        fields = {k: v for k, v in self._given.items() if k not in OWN_FIELDS and v is not None}
        needs = list(needs)
        for name, value in (self.model_extra or {}).items():
            harmless = self.only_for_upstreams.get(name, FOREIGN_CONSTRAINTS.get(name))
            if name not in OWN_FIELDS and value not in (harmless or ()):
                need = Need(name, "unknown" if harmless is None else "field")
                needs.append(Need(name, "hint") if name == "verbosity" else need)
        native = Native(self.dialect, encode_in_order(self._for_upstreams(fields)))
        return Origin(native, needs, user=self.safety_identifier or self.user)

    def _for_upstreams(self, fields: dict[str, Any]) -> dict[str, Any]:
        return fields
