"""/v1/completions on the wire."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, PlainValidator

from briskgate.api.openai.choices import ChoicesFormat
from briskgate.api.openai.fields import MAX_CHOICES, MAX_TOP_LOGPROBS, GenerationBody, Translated
from briskgate.api.wire import token_text
from briskgate.chat.messages import Json
from briskgate.errors import InvalidRequestError
from briskgate.gateway.events import Delta, TokenLogprobs
from briskgate.gateway.request import Prompt

DEFAULT_MAX_TOKENS = 16  # OpenAI's


def _list_prompts(value: object) -> list[Prompt]:
    is_several = isinstance(value, list) and value and isinstance(value[0], str | list)
    prompts: list[Any] = value if is_several and isinstance(value, list) else [value]
    if len(prompts) > MAX_CHOICES:
        raise ValueError(f"a call may have {MAX_CHOICES} prompts")
    for prompt in prompts:
        if prompt in ("", []):
            raise ValueError("a prompt cannot be empty")
        if not isinstance(prompt, str):
            # Generators, since a built-in would keep the GIL through millions of ids.
            if not isinstance(prompt, list) or any(type(id_) is not int for id_ in prompt):
                raise ValueError("give a string, a list of token ids, or a list of either")
            if not all(0 <= id_ < 2**31 for id_ in prompt):
                raise ValueError("a token id is negative or beyond any vocabulary")
    return prompts


class CompletionBody(GenerationBody):
    unsupported: ClassVar[dict[str, list[Any]]] = {
        "conversation": [],
        "truncation": ["disabled"],
    }
    only_for_upstreams: ClassVar[dict[str, list[Any]]] = {
        "suffix": [""],
        "guided_whitespace_pattern": [],
    }
    may_ask_for_no_tokens: ClassVar[bool] = True

    prompt: Annotated[
        list[Any],
        PlainValidator(
            _list_prompts, json_schema_input_type=str | list[int] | list[str | list[int]]
        ),
    ]
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    best_of: int = 1

    def translate(self) -> Translated:
        if self.best_of not in (1, self.n):
            raise InvalidRequestError(
                "best_of is supported only when it equals n.", param="best_of"
            )
        request = self._request(self.prompt, self.logprobs, DEFAULT_MAX_TOKENS, echo=self.echo)
        return Translated(request)


class CompletionFormat(ChoicesFormat):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def _whole_text(self, delta: Delta) -> Json:
        return {"text": delta.text}

    _chunk_text = _whole_text

    def _logprobs(self, delta: Delta) -> Json:
        entries = delta.logprobs
        return {
            "tokens": [token_text(entry.chosen.piece) for entry in entries],
            "token_logprobs": [entry.chosen.logprob for entry in entries],
            "top_logprobs": list(map(_top_logprobs, entries)),
            "text_offset": [entry.offset for entry in entries],
        }


def _top_logprobs(entry: TokenLogprobs) -> Json | None:
    if entry.chosen.logprob is None:
        return None
    top: Json = {}
    for each in (*entry.top, entry.chosen):  # of tokens with the same text, the likeliest stands
        top.setdefault(token_text(each.piece), each.logprob)
    return top
