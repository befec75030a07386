"""Anthropic's Messages API."""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any, ClassVar
from urllib.parse import quote

import msgspec
import pydantic_core
from msgspec.structs import replace

from briskgate.chat.blocks import block_json
from briskgate.chat.messages import (
    ANTHROPIC,
    Chat,
    Json,
    Media,
    Message,
    Part,
    Reasoning,
    Text,
    ToolCall,
    fields_in,
)
from briskgate.chat.writing import partial_object, without_blanks
from briskgate.gateway.events import Fragment, PartKind, Piece, StopReason, Usage
from briskgate.gateway.models.remote.adapting import objects_in
from briskgate.gateway.models.remote.errors import NO_CREDIT, AttemptError, read_error_event
from briskgate.gateway.models.remote.listing import Listing, find_entry
from briskgate.gateway.models.remote.provider import (
    Chunk,
    Get,
    Outgoing,
    Provider,
    Step,
    StreamReader,
    callable_tools,
    count,
    parse_event,
    take,
    typed,
    without_nulls,
)
from briskgate.gateway.request import BUDGETS, Need, Request
from briskgate.hashing import digest

VERSION = "2023-06-01"
ANSWER_TOKENS = 8192  # a limit must be sent, and this is it if the model lists none
LEAST_BUDGET = 1024
ID = re.compile(r"[A-Za-z0-9_-]{1,256}")
BREAKPOINT = {"cache_control": {"type": "ephemeral"}}
THINKING_TYPES = ("thinking", "redacted_thinking")
COUNTED_FIELDS = (
    "model",
    "messages",
    "system",
    "tools",
    "tool_choice",
    "thinking",
    "output_config",
)
REASONS: dict[str, StopReason] = {
    "end_turn": "end_token",
    "stop_sequence": "stop_sequence",
    "tool_use": "tool_calls",
    "max_tokens": "max_tokens",
    "model_context_window_exceeded": "context_length",
    "refusal": "content_filter",
}
KINDS: dict[str, PartKind] = {
    "text": "text",
    "tool_use": "call",
    **dict.fromkeys(THINKING_TYPES, "reasoning"),
}
TEXT_FIELDS = {"text_delta": "text", "thinking_delta": "thinking"}


class Anthropic(Provider):
    dialect = ANTHROPIC
    options: ClassVar = {
        "temperature": "temperature",
        "top_p": "top_p",
        "top_k": "top_k",
        "prefill": "",
    }
    borrowed = frozenset({"cache_control", "thinking"})

    def credentials(self, key: str) -> dict[str, str]:
        return without_blanks({"x-api-key": key, "anthropic-version": VERSION})

    def unmet(self, request: Request) -> Iterator[Need]:
        yield from super().unmet(request)
        if request.dialect != ANTHROPIC and request.output.schema == '{"type": "object"}':
            param = request.output.schema_field
            yield Need(param, problem=f"{param}: Anthropic's API takes JSON only by a schema.")

    def build(self, request: Request, listing: Listing) -> Outgoing:
        chat = request.chat or Chat([])
        limit = request.max_tokens or listing.most_output
        limit = limit or ANSWER_TOKENS + (request.reasoning_budget or 0)
        dropped: list[str] = []
        if (body := self.own_fields(request)) is None:
            body = self._translated(request, listing, limit) | self.borrowed_fields(request)
            dropped += self.hints_left_out(request)
            dropped += ["name"] if any(message.name for message in chat.messages) else []
        body |= {"model": self.model, "max_tokens": limit, "stream": True}
        if chat.system and (system := _content(chat.system)):
            body["system"] = system
        body["messages"] = _messages(chat.messages, takes_system=request.dialect == ANTHROPIC)
        _stop_thinking_if_unsigned(body, dropped)
        if self.entry.cache_breakpoints and not _has_breakpoints(body):
            _set_breakpoints(body)
        return Outgoing("messages", body, dropped)

    def reader(self, request: Request, issuer: str) -> StreamReader:
        return EventReader(issuer)

    def read_error(self, status: int, headers: Mapping[str, str], body: bytes) -> AttemptError:
        error = super().read_error(status, headers, body)
        if error.message.startswith("Your credit balance is too low"):  # which comes as a 400
            error.status = NO_CREDIT
            error.is_final = False
        return error

    def adapt(self, outgoing: Outgoing, error: AttemptError) -> list[str] | None:
        """A model that lists nothing may still take only one of the two ways to ask for thought."""
        body = outgoing.body
        config = body.get("output_config", {})
        is_of_effort = re.search("adaptive|effort", error.message) and "support" in error.message
        if is_of_effort and body.get("thinking") == {"type": "adaptive"} and "effort" in config:
            budget = BUDGETS.get(config.pop("effort"), BUDGETS["high"])
            del body["thinking"]
            body |= _within_budget(budget, body["max_tokens"])
            return []
        return super().adapt(outgoing, error)

    async def probe(self, get: Get) -> tuple[int, Listing | None]:
        """Only its own route knows an alias, and some servers have only the list."""
        for path in (f"models/{quote(self.model, safe='')}", "models"):
            status, body = await get(path)
            if model := find_entry(body, "data", "id", self.model):
                adaptive = _at(model, "capabilities", "thinking", "types", "adaptive", "supported")
                return status, Listing(
                    context=count(model, "max_input_tokens") or None,
                    weights=digest(repr(model["id"])),
                    most_output=count(model, "max_tokens") or None,
                    takes_effort=adaptive is not False,
                )
        return status, None

    def counting(self, outgoing: Outgoing) -> tuple[str, Json]:
        return "messages/count_tokens", {
            k: v for k, v in outgoing.body.items() if k in COUNTED_FIELDS
        }

    def pooling(self, path: str, body: Json) -> None:
        return None

    def _translated(self, request: Request, listing: Listing, limit: int) -> Json:
        output = request.output
        user = request.origin and request.origin.user
        body = {k: v for k, v in self.sampling(request).items() if k != "top_k" or v > 0}
        body |= _tools(request) | {"stop_sequences": request.stop.sequences}
        body["metadata"] = user and {"user_id": digest(user)}  # which must not be a name
        body["output_config"] = config = dict[str, Any]()
        if output.schema:
            config["format"] = {"type": "json_schema", "schema": json.loads(output.schema)}
        if (effort := request.reasoning_effort) == "none":
            body["thinking"] = {"type": "disabled"}
        elif effort and listing.takes_effort:
            body["thinking"] = {"type": "adaptive"}
            config["effort"] = "low" if effort == "minimal" else effort
        elif effort:
            body |= _within_budget(BUDGETS.get(effort, BUDGETS["high"]), limit)
        return without_blanks(body)


def _within_budget(budget: int, limit: int) -> Json:
    """It leaves half of the limit for the answer. A limit that is too low gets refused."""
    tokens = max(LEAST_BUDGET, min(budget, limit // 2))
    return {"thinking": {"type": "enabled", "budget_tokens": tokens}}


def _tools(request: Request) -> Json:
    output = request.output
    is_named = output.must_call and len(output.callable) == 1
    tools = [
        without_blanks(
            {"name": tool.name, "description": tool.description, "strict": tool.is_strict or None}
        )
        | {"input_schema": pydantic_core.from_json(tool.parameters)}
        for tool in (request.tools if is_named else callable_tools(request) or request.tools)
    ]
    choice: Json = {"type": "any" if output.must_call else "auto"}
    if is_named and len(tools) > 1:
        choice = {"type": "tool", "name": output.callable[0]}
    if not output.callable:  # they stay, or the prompt would miss the cache from its start
        choice = {"type": "none"}
    elif not output.is_parallel:
        choice["disable_parallel_tool_use"] = True
    return {"tools": tools, "tool_choice": choice} if tools else {}


def _messages(messages: list[Message], *, takes_system: bool) -> list[Json]:
    """Tools' results are blocks of a user's message, and what the user said next follows them."""
    written: list[Json] = []
    follows_result = False
    for message in messages:
        role = "user" if message.role == "system" and not takes_system else message.role
        own = fields_in(ANTHROPIC, message.native)
        content = _content([message])
        if role == "tool":
            content = [_result_block(message, content) | own]
            own = {}
        if follows_result and role in ("tool", "user"):
            written[-1]["content"] += _as_blocks(content)
            written[-1] |= own
        elif content or (role == "system" and own):
            if content and "cache_control" in own:  # as a chat client puts it
                content = _as_blocks(content)
                content[-1]["cache_control"] = own.pop("cache_control")
            written.append(own | {"role": "user" if role == "tool" else role, "content": content})
        follows_result = role == "tool"
    return written


def _result_block(message: Message, content: str | list[Json]) -> Json:
    block = {"type": "tool_result", "tool_use_id": _call_id(message.call_id or "")}
    optional = {"content": content if message.parts else None, "is_error": message.is_error or None}
    return block | without_nulls(optional)


def _content(messages: list[Message]) -> str | list[Json]:
    if len(messages) == 1 and messages[0].is_plain:
        text: str = _at(block_json(messages[0].parts[0]), "text")
        return text
    return [_block(part) for message in messages for part in message.parts if _is_sent(part)]


def _is_sent(part: Part) -> bool:
    """Anthropic refuses empty text, and reasoning that it has not signed."""
    if isinstance(part, Reasoning):
        return bool(part.native and part.native.issuer is not None)
    return not isinstance(part, Text) or bool(part.text)


def _block(part: Part) -> Json:
    if isinstance(part, Media) and (part.kind == "audio" or not part.url):
        name = "input_audio" if part.kind == "audio" else "file_id"
        raise Need(name).refusal("Anthropic's API")
    return block_json(replace(part, id=_call_id(part.id)) if isinstance(part, ToolCall) else part)


def _call_id(id_: str) -> str:
    return id_ if ID.fullmatch(id_) else f"toolu_{digest(id_)}"


def _as_blocks(content: str | list[Json]) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return content


def _stop_thinking_if_unsigned(body: Json, dropped: list[str]) -> None:
    """With a budget, a turn under way must have begun with a signed thought. One that another
    model began has none, and can go on only without thinking."""

    def kinds(message: Json) -> list[object]:
        return [block.get("type") for block in _as_blocks(message["content"])]

    def is_within_turn(message: Json) -> bool:
        return message["role"] == "assistant" or "tool_result" in kinds(message)

    if _at(body, "thinking", "type") == "enabled":
        found = [
            kind
            for each in takewhile(is_within_turn, reversed(body["messages"]))
            for kind in kinds(each)
        ]
        if "tool_use" in found and not any(kind in THINKING_TYPES for kind in found):
            del body["thinking"]
            dropped.append("thinking")


def _has_breakpoints(body: Json) -> bool:
    blocks = [block for message in body["messages"] for block in objects_in(message["content"])]
    inner = [each for block in blocks for each in objects_in(block.get("content"))]
    others = [body, *objects_in(body.get("system")), *objects_in(body.get("tools"))]
    return any("cache_control" in each for each in (*others, *blocks, *inner))


def _set_breakpoints(body: Json) -> None:
    """After what all chats share, at the end, and at the last request's end. Anthropic looks only
    20 blocks back for that by itself, and parallel calls can add more."""
    users = [message for message in body["messages"] if message["role"] == "user"]
    places = [(message, "content") for message in users[-2:]]
    places.append((body, "system" if "system" in body else "tools"))
    for holder, name in places:
        if blocks := _as_blocks(holder.get(name, [])):
            holder[name] = [*blocks[:-1], blocks[-1] | BREAKPOINT]


def _at(value: Any, *names: str) -> Any:
    for name in names:
        value = value.get(name) if isinstance(value, dict) else None
    return value


class EventReader(StreamReader):
    def __init__(self, issuer: str) -> None:
        self._issuer = issuer
        self._usage: Json = {}
        self._kinds: dict[int, PartKind] = {}  # by the block's index
        self._inputs: dict[int, list[str]] = {}  # the JSON of each tool's, so far

    def read(self, data: bytes) -> Chunk:
        event = parse_event(data)
        kind = typed(str, event.get("type"), "a type")
        index = typed(int, event.get("index"), "an index") or 0
        match kind:
            case "content_block_delta":
                piece = self._more(index, event)
            case "content_block_start":
                piece = self._start(index, typed(dict, event.get("content_block"), "a block") or {})
            case "content_block_stop":
                piece = self._stop(index)
            case "message_start" | "message_delta":
                return self._read_message(event)
            case "error":
                raise read_error_event(event)
            case "ping" | "message_stop" | None:
                self.is_done = kind == "message_stop"
                return Chunk()
            case _:
                piece = Piece("reply", native=Fragment(ANTHROPIC, event=event))
        return Chunk([Step([(index, piece)])] if piece else ())

    def _start(self, index: int, block: Json) -> Piece | None:
        type_ = take(str, block, "type") or ""
        self._kinds[index] = kind = KINDS.get(type_, "opaque")
        piece = Piece(kind)
        block = without_nulls(block)
        if kind == "call":
            piece.name = take(str, block, "name") or ""
            piece.id = take(str, block, "id")
            given = take(dict, block, "input")
            piece.text = msgspec.json.encode(given).decode() if given else ""
            self._inputs[index] = [piece.text]
        elif type_ in ("text", "thinking"):
            piece.text = take(str, block, type_) or ""
        else:
            piece.name = type_[:50] if kind == "opaque" else ""
            block["type"] = type_
        is_signed = kind in ("reasoning", "opaque")
        if block or is_signed:
            piece.native = Fragment(ANTHROPIC, block, issuer=self._issuer if is_signed else None)
        return piece if kind != "text" or piece.text or block else None

    def _more(self, index: int, event: Json) -> Piece | None:
        """A delta of any other type adds its fields to those of the block."""
        if not (kind := self._kinds.get(index)):
            raise AttemptError("it sent a delta of a block that it had not started")
        delta = typed(dict, event.get("delta"), "a delta") or {}
        type_ = typed(str, delta.get("type"), "a type") or ""
        fields = {}
        if kind != "opaque" and type_ in TEXT_FIELDS:
            text = typed(str, delta.get(TEXT_FIELDS[type_]), "text")
            return Piece(kind, text) if text else None
        if type_ == "input_json_delta":
            text = typed(str, delta.get("partial_json"), "partial_json") or ""
            self._inputs.setdefault(index, []).append(text)
            if kind == "call":
                return Piece(kind, text) if text else None
        elif type_ == "citations_delta":
            fields = {"citations": [delta.get("citation")]}
        else:
            fields = {name: value for name, value in delta.items() if name != "type"}
        return Piece(kind, native=Fragment(ANTHROPIC, fields, event))

    def _stop(self, index: int) -> Piece | None:
        text = "".join(self._inputs.pop(index, ()))
        kind = self._kinds.pop(index, None)
        if kind == "call" and not text:
            return Piece("call", "{}")
        if kind == "opaque" and text:
            return Piece("opaque", native=Fragment(ANTHROPIC, {"input": partial_object(text)}))
        return None

    def _read_message(self, event: Json) -> Chunk:
        """Its start has fields of its own, and its end has them beside its delta."""
        del event["type"]
        fields = take(dict, event, "message") or event
        self._usage |= without_nulls(take(dict, fields, "usage") or {})
        ending = take(dict, fields, "delta") or {}
        for name in ("id", "type", "role", "model", "content", "stop_reason", "stop_sequence"):
            fields.pop(name, None)
        step = Step(stop_sequence=take(str, ending, "stop_sequence"))
        if given := take(str, ending, "stop_reason"):
            step.reason = REASONS.get(given, "interrupted")
            ending["stop_reason"] = given
        if fields := without_nulls(fields):
            step.pieces.append((None, Piece("reply", native=Fragment(ANTHROPIC, fields))))
        if ending := without_nulls(ending):
            step.pieces.append((None, Piece("choice", native=Fragment(ANTHROPIC, ending))))
        return Chunk([step], self._counts())

    def _counts(self) -> Usage:
        given = self._usage
        cached = count(given, "cache_read_input_tokens")
        written = count(given, "cache_creation_input_tokens")
        return Usage(
            count(given, "input_tokens") + cached + written,
            cached,
            cache_write_tokens=written,
            completion_tokens=count(given, "output_tokens"),
            reasoning_tokens=count(given.get("output_tokens_details"), "thinking_tokens"),
            native=Fragment(ANTHROPIC, dict(given)),
        )


PROVIDER = Anthropic
