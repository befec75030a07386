"""The one request type that every API is translated to."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import msgspec
from msgspec.structs import asdict, replace

from briskgate.chat.messages import Chat, Message, Native, Text, Tool
from briskgate.errors import InvalidRequestError
from briskgate.protocol import Sampling
from briskgate.settings.early_stop import EarlyStop

Prompt = Chat | str | list[int]
MEDIA_TOKENS = 500  # a guess, for an image or a file
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# In tokens, for a model that has no levels of effort.
BUDGETS: dict[Effort, int] = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096, "high": 16384}


class SamplingOptions(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How tokens are chosen. A field that is None is left to the model, or to its upstream."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    min_tokens: int | None = None
    logprobs: int | None = None  # how many alternatives to report beside the chosen token

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def over(self, defaults: Sampling) -> Sampling:
        return replace(defaults, **self.given())


class StopRules(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What ends a reply early. None takes the model's default, and False is off."""

    sequences: list[str] = []
    sentences: int | None = None
    regex: str | None = None
    repetition: bool | None = None
    deadline_ms: float | None = None
    reasoning_tokens: int | None = None

    @classmethod
    def of(cls, early_stop: EarlyStop | None, sequences: Sequence[str] = ()) -> Self:
        given = early_stop.rules if early_stop else {}
        rules: dict[str, Any] = {
            name: False if value is None else value for name, value in given.items()
        }
        return cls(sequences=list(sequences), **rules)

    def over(self, defaults: "StopRules") -> "StopRules":
        """Each rule that is off becomes None, so that equal rules have one cache key."""
        rules = {}
        for name in _RULES:
            own = getattr(self, name)
            value = getattr(defaults, name) if own is None else own
            rules[name] = None if value is False else value
        return StopRules(sequences=self.sequences, **rules)


_RULES = tuple(EarlyStop.model_fields)
# Every rule that reads the text would break JSON or a tool call.
PROSE_RULES = tuple(name for name in _RULES if name not in ("deadline_ms", "reasoning_tokens"))


class GivenGrammar(msgspec.Struct, frozen=True):
    kind: Literal["regex", "choice", "grammar"]
    source: str  # the value of the request's field, as JSON


class Output(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a reply may be. By default, any text."""

    schema: str | None = None  # a JSON Schema, as JSON
    is_strict: bool | None = None  # for upstreams, as are the next two; workers always are
    schema_name: str = "response"
    schema_description: str | None = None
    grammar: GivenGrammar | None = None  # in place of a schema
    schema_field: str = ""  # where the request had either
    callable: list[str] = []  # the names of tools
    must_call: bool = False
    is_call_chosen: bool = False  # under `auto`, the model has already chosen to call
    is_parallel: bool = True

    @property
    def has_format(self) -> bool:
        return bool(self.schema or self.grammar)

    @property
    def is_constrained(self) -> bool:
        """Whether the reply must have a format or be a tool call, and so cannot be free text."""
        return self.has_format or self.must_call or self.is_call_chosen


class Need(msgspec.Struct, frozen=True):
    """Something that a client sent, and that the neutral request does not say."""

    param: str
    # A field of its API, one that is not known, one that a model can do without, a tool that only
    # its provider runs, or content that is not text.
    kind: Literal["field", "unknown", "hint", "tool", "content"] = "field"
    problem: str = ""  # for a model that cannot meet it, if there is more to say than that

    def refusal(self, model: str) -> InvalidRequestError:
        problem = self.problem or f"{self.param[:100]} is not supported by {model}."
        return InvalidRequestError(problem, param=self.param[:100], code="unsupported_parameter")


class Origin(msgspec.Struct, frozen=True):
    """A request as its client put it. An upstream of the same API gets that, and no translation."""

    native: Native  # the client's fields in key order, less its messages and Briskgate's own
    needs: list[Need] = []
    headers: dict[str, str] = {}  # that choose a version or a beta of the API
    user: str | None = None

    @property
    def other_fields(self) -> list[str]:
        return self.params("field", "unknown", "hint")

    def params(self, *kinds: str) -> list[str]:
        return [need.param for need in self.needs if need.kind in kinds]


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """All that decides a reply, and nothing else: the whole of it is the response cache's key."""

    prompts: list[Prompt]
    n: int = 1  # choices per prompt
    max_tokens: int | None = None  # 0 is for a prompt's own logprobs
    reasoning_effort: Effort | None = None
    reasoning_budget: int | None = None  # asks for a thought of up to so many tokens
    wants_reasoning: bool = False  # asks to be shown it, and leaves how much to the model
    seed: int | None = None
    echo: bool = False
    truncate: bool = False  # a chat over its budget loses old turns, and is not refused
    output: Output = Output()
    stop: StopRules = StopRules()
    sampling: SamplingOptions = SamplingOptions()
    prediction: str | None = None  # of the reply. It decides only the counts in the usage
    origin: Origin | None = None

    @property
    def chat(self) -> Chat | None:
        """A request has one chat, or else text prompts."""
        first = self.prompts[0]
        return first if isinstance(first, Chat) else None

    @property
    def tools(self) -> list[Tool]:
        return chat.tools if (chat := self.chat) else []

    @property
    def dialect(self) -> str | None:
        return self.origin.native.dialect if self.origin else None

    @property
    def nearest_effort(self) -> Effort | None:
        """For a model that takes no budget. Not all take an effort above high."""
        if self.reasoning_effort or not (budget := self.reasoning_budget):
            return self.reasoning_effort
        return effort_covering(min(budget, BUDGETS["high"]))

    @property
    def asks_to_reason(self) -> bool:
        is_asked = self.wants_reasoning or bool(self.reasoning_budget)
        return is_asked or self.reasoning_effort not in (None, "none")

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.sampling.logprobs is not None

    @property
    def has_token_ids(self) -> bool:
        """Such a request would mean something else to another model."""
        return bool(self.sampling.logit_bias) or any(isinstance(p, list) for p in self.prompts)

    def guess_prompt_tokens(self) -> int:
        return sum(map(guess_tokens, self.prompts)) + len(self.output.schema or "") // 4


class CachePolicy(msgspec.Struct, frozen=True):
    read: bool = True
    write: bool = True


def effort_covering(budget: int) -> Effort:
    levels: tuple[Effort, ...] = ("low", "medium", "high")
    return next((level for level in levels if BUDGETS[level] >= budget), "max")


def guess_tokens(prompt: Prompt) -> int:
    """Without a tokenizer: four bytes each, which is near for English and low for code."""
    if isinstance(prompt, Chat):
        tools = sum(guess_tokens(tool.description + tool.parameters) for tool in prompt.tools)
        return tools + sum(map(_guess_message_tokens, prompt.system + prompt.messages))
    return -(-len(prompt.encode()) // 4) if isinstance(prompt, str) else len(prompt)


def _guess_message_tokens(message: Message) -> int:
    match message.parts:
        case [Text(text)]:
            return guess_tokens(text) + 5
    return guess_tokens(message.text) + 5 + MEDIA_TOKENS * len(message.media)
