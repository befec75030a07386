"""Reads the chunks that an upstream streams, for chat and for text, and loses none of their fields.

Each level's known fields are taken out of its object, and what is left over is passed on.
"""

from typing import Any, NamedTuple, TypeVar, get_args

import msgspec
import pydantic_core

from briskgate.gateway.events import StopReason
from briskgate.gateway.extras import LABELS, Extras, Json
from briskgate.gateway.models.remote.logprobs import Logprobs
from briskgate.gateway.models.remote.refusals import RefusalError, read_error_event

Value = TypeVar("Value")

# The gateway writes these itself. `obfuscation` is padding, which is new in each chunk.
ENVELOPE = ("id", "object", "created", "model", "obfuscation")
REASONS: dict[str, StopReason] = {
    **{reason: reason for reason in get_args(StopReason)},
    **dict.fromkeys(("stop", "eos", "eos_token", "end_turn"), "end_token"),
    "length": "max_tokens",
    "model_length": "context_length",
    "function_call": "tool_calls",
}


class Call(NamedTuple):
    number: int | None  # the upstream's index
    id: str | None
    name: str | None
    arguments: str
    extra: Json


class Piece(NamedTuple):
    """More of one choice."""

    choice: int
    text: str
    reasoning: str
    calls: list[Call]
    logprobs: Logprobs | None
    reason: StopReason | None
    extras: Extras | None
    stop_sequence: str | None = None

    @property
    def has_output(self) -> bool:
        """Labels and empty values are none, since a server that hangs may go on sending them."""
        if self.text or self.reasoning or self.logprobs:
            return True
        message = self.extras.message if self.extras else {}
        has_more = any(_has_content(value) for name, value in message.items() if name not in LABELS)
        return has_more or any(each.name or each.arguments or each.extra for each in self.calls)


class Chunk(NamedTuple):
    pieces: list[Piece]
    usage: Json | None
    extra: Json
    size: int  # in bytes

    @property
    def speaks(self) -> bool:
        """Until a chunk does, another upstream can still take over."""
        return any(piece.has_output or piece.reason for piece in self.pieces)


def read_chunk(data: bytes) -> Chunk:
    """Raises RefusalError, also for a chunk that reports an error."""
    try:
        fields = pydantic_core.from_json(data, allow_inf_nan=False)  # which limits nesting
    except ValueError:
        raise RefusalError("it sent a chunk that is not JSON") from None
    fields = _as(dict, fields, "a chunk") or {}
    if fields.get("error") or fields.get("object") == "error":
        raise read_error_event(fields)
    choices = _take(list, fields, "choices") or ()
    usage = _take(dict, fields, "usage")
    for name in ENVELOPE:
        fields.pop(name, None)
    extra = _left_over(fields)
    return Chunk([_read_choice(each, extra) for each in choices], usage, extra, len(data))


def _read_choice(given: object, of_chunk: Json) -> Piece:
    fields = _as(dict, given, "a choice") or {}
    if fields.get("error"):
        raise read_error_event(fields)
    index = _take(int, fields, "index") or 0
    message = _take(dict, fields, "delta") or {}
    text = _take(str, fields, "text") or ""
    logprobs = _read_logprobs(fields.pop("logprobs", None))
    matched = fields.get("stop_reason") or fields.get("matched_stop")  # as vLLM and SGLang say it
    reason = _read_reason(fields)
    is_sequence = (
        isinstance(matched, str) and matched != reason and reason in ("end_token", "stop_sequence")
    )

    message.pop("role", None)
    reasoning = _take(str, message, "reasoning_content") or ""
    if isinstance(other := message.get("reasoning"), str):  # which is passed on as well
        reasoning = reasoning or other
    if isinstance(content := message.pop("content", None), list):
        content, thought = _read_parts(content, message)
        reasoning += thought
    text = text or _as(str, content, "content") or ""
    calls = list(map(_read_call, _take(list, message, "tool_calls") or ()))

    of_choice = _left_over(fields)
    of_message = {name: value for name, value in message.items() if value not in (None, "", [])}
    extras = (
        Extras(of_chunk, of_choice, of_message) if of_chunk or of_choice or of_message else None
    )
    return Piece(
        index, text, reasoning, calls, logprobs, reason, extras, matched if is_sequence else None
    )


def _read_reason(choice: Json) -> StopReason | None:
    """One that has no name of ours is left in the choice, for the client to see."""
    own = choice.pop("stop_reason", None)  # Briskgate's, or vLLM's: the stop sequence or token
    if not (given := _take(str, choice, "finish_reason")):
        return None
    if given in ("abort", "error"):
        raise RefusalError(f"it ended the reply with {given}")
    reason = REASONS.get(given.lower(), "interrupted")
    if reason == "interrupted" or given == "function_call":
        choice["finish_reason"] = given
    elif isinstance(own, str) and own in get_args(StopReason):
        return REASONS[own]
    return "stop_sequence" if reason == "end_token" and isinstance(own, str) else reason


def _read_parts(parts: list[Any], message: Json) -> tuple[str, str]:
    """Returns their text and their thought. Other kinds are left in the message, as `parts`."""
    texts = []
    thoughts = []
    for given in parts:
        part = {"type": "text", "text": given} if isinstance(given, str) else given
        part = _as(dict, part, "a part") or {}
        if part.get("type") in ("text", "output_text"):
            texts.append(_take(str, part, "text") or "")
        elif part.get("type") == "thinking":  # Mistral's holds parts in turn
            thinking = part.get("thinking")
            thoughts.append(
                _read_parts(thinking if isinstance(thinking, list) else [thinking], {})[0]
            )
        elif part.get("type") == "refusal":
            message["refusal"] = part.get("refusal")
        elif part:
            message["parts"] = [*(_as(list, message.get("parts"), "parts") or ()), part]
    return "".join(texts), "".join(thoughts)


def _read_call(given: object) -> Call:
    fields = _as(dict, given, "a tool call") or {}
    number = _take(int, fields, "index")
    id_ = _take(str, fields, "id")
    function = _take(dict, fields, "function") or {}
    name = _take(str, function, "name")
    arguments = function.pop("arguments", None)
    if isinstance(arguments, dict):
        arguments = msgspec.json.encode(arguments).decode()
    if fields.get("type") == "function":
        del fields["type"]
    if custom := _as(dict, fields.get("custom"), "custom"):
        name = _as(str, custom.get("name"), "name")
    extra = _left_over(fields | {"function": _left_over(function) or None})
    return Call(number, id_, name, _as(str, arguments, "arguments") or "", extra)


def _read_logprobs(given: object) -> Logprobs | None:
    try:
        logprobs = msgspec.convert(given, Logprobs) if given else None
    except (ValueError, OverflowError):
        raise RefusalError("it sent logprobs that cannot be read") from None
    return logprobs if logprobs and (logprobs.content or logprobs.tokens) else None


def _take(kind: type[Value], fields: Json, name: str) -> Value | None:
    return _as(kind, fields.pop(name, None), name)


def _as(kind: type[Value], value: object, what: str) -> Value | None:
    if value is None or isinstance(value, kind):
        return value
    raise RefusalError(f"it sent {what} of the wrong type")


def _has_content(value: object) -> bool:
    return any(map(_has_content, value.values())) if isinstance(value, dict) else bool(value)


def _left_over(fields: Json) -> Json:
    return (
        {name: value for name, value in fields.items() if value is not None} if fields else fields
    )
