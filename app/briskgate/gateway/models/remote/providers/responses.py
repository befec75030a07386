"""OpenAI's Responses API. The gateway keeps the history, so the upstream is asked to store none."""

import json
from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from typing import ClassVar

from msgspec.structs import replace

from briskgate.chat.items import (
    BUILT_IN,
    CALL_TYPES,
    ITEM,
    call_item_json,
    content_json,
    is_content,
    item_fields,
    qualified,
    result_item_json,
    split_items,
)
from briskgate.chat.messages import (
    RESPONSES,
    Chat,
    Json,
    Media,
    Message,
    Refusal,
    Text,
    ToolCall,
    ToolKind,
    fields_in,
)
from briskgate.chat.writing import tool_json, without_blanks
from briskgate.gateway.events import Fragment, PartKind, Piece, StopReason, Usage
from briskgate.gateway.models.remote.adapting import fit_effort, objects_in
from briskgate.gateway.models.remote.errors import AttemptError, read_error_event
from briskgate.gateway.models.remote.listing import Listing
from briskgate.gateway.models.remote.logprobs import read_logprobs
from briskgate.gateway.models.remote.provider import (
    Chunk,
    Outgoing,
    Provider,
    Step,
    StreamReader,
    count,
    parse_event,
    take,
    typed,
    without_nulls,
)
from briskgate.gateway.request import Need, Request
from briskgate.hashing import digest
from briskgate.sse import DONE

ENCRYPTED_REASONING = "reasoning.encrypted_content"
MAX_ID_CHARACTERS = 64
COUNTED_FIELDS = (
    *("model", "input", "instructions", "tools", "tool_choice", "parallel_tool_calls"),
    *("reasoning", "text"),
)
# Of a response, these are the gateway's to say.
OWN_FIELDS = (
    *("id", "object", "created_at", "completed_at", "model", "status", "error", "output", "usage"),
    *("store", "previous_response_id", "conversation", "instructions", "metadata", "truncation"),
    *("incomplete_details", "max_output_tokens", "tools"),
)
REASONS: dict[object, StopReason] = {
    "max_output_tokens": "max_tokens",
    "content_filter": "content_filter",
}
CONTENT_KINDS: dict[object, PartKind] = {"output_text": "text", "refusal": "refusal"}
# The gateway writes these again, since a stop rule may cut the text that they hold.
REPEATS = ("output_text.done", "refusal.done", "function_call_arguments.done")
Pieces = Iterator[tuple[Hashable, Piece]]


class Responses(Provider):
    dialect = RESPONSES
    options: ClassVar = {"temperature": "temperature", "top_p": "top_p", "logprobs": "top_logprobs"}
    borrowed = frozenset(
        {"prompt_cache_key", "prompt_cache_retention", "service_tier", "verbosity"}
    )
    fewest_tokens = 16
    names_stop_sequence = False

    def build(self, request: Request, listing: Listing) -> Outgoing:
        chat = request.chat or Chat([])
        dropped: list[str] = []
        system = chat.system
        if (body := self.own_fields(request)) is None:
            body = self._translated(request)
            dropped += self.hints_left_out(request)
            dropped += ["name"] if any(message.name for message in chat.messages) else []
            if system and not any(message.media for message in system):
                body["instructions"] = "\n\n".join(message.content for message in system)
                system = []
        elif body.get("instructions"):
            system = system[1:]
        if request.max_tokens:
            body["max_output_tokens"] = request.max_tokens
            if request.dialect not in (RESPONSES, None) and request.max_tokens < self.fewest_tokens:
                body["max_output_tokens"] = self.fewest_tokens
                dropped.append("max_tokens")
        body["include"] = list(dict.fromkeys([*body.get("include", ()), ENCRYPTED_REASONING]))
        is_own = request.dialect == RESPONSES
        items = (item for message in system + chat.messages for item in split_items(message))
        body["input"] = [each for item in items if (each := _item(item, is_own=is_own))]
        body |= {"model": self.model, "store": False, "stream": True}
        return Outgoing("responses", body, dropped)

    def reader(self, request: Request, issuer: str) -> StreamReader:
        return EventReader(issuer, {tool.kind for tool in request.tools})

    def adapt(self, outgoing: Outgoing, error: AttemptError) -> list[str] | None:
        """A model that does not reason has nothing to encrypt, and an account that is not verified
        gets no summaries."""
        body = outgoing.body
        if body.get("stream") is not True or not isinstance(body.get("include"), list):
            return super().adapt(outgoing, error)  # it is for embeddings
        (reasoning,) = objects_in([body.get("reasoning")]) or [{}]
        if error.param == "include" and ENCRYPTED_REASONING in body["include"]:
            body["include"].remove(ENCRYPTED_REASONING)
            return []
        if error.param == "reasoning.summary" and reasoning.pop("summary", None):
            return ["reasoning.summary"]
        if error.code == "unsupported_parameter" and reasoning == {"effort": "none"}:
            del body["reasoning"]
            return ["reasoning"]
        if outgoing.is_translated and fit_effort(reasoning, "effort", error):
            return ["reasoning.effort"]
        if error.param == "text.verbosity" and body.get("text", {}).pop("verbosity", None):
            return ["verbosity"]
        return super().adapt(outgoing, error)

    def counting(self, outgoing: Outgoing) -> tuple[str, Json]:
        return "responses/input_tokens", {
            k: v for k, v in outgoing.body.items() if k in COUNTED_FIELDS
        }

    def _translated(self, request: Request) -> Json:
        output = request.output
        body = self.sampling(request) | self.borrowed_fields(request) | _tools(request)
        text = without_blanks({"verbosity": body.pop("verbosity", None)})
        if output.schema == '{"type": "object"}':
            text["format"] = {"type": "json_object"}
        elif output.schema:
            named = {"name": output.schema_name, "description": output.schema_description}
            schema = {"schema": json.loads(output.schema), "strict": bool(output.is_strict)}
            text["format"] = {"type": "json_schema", **without_nulls(named), **schema}
        if effort := request.nearest_effort:
            body["reasoning"] = {"effort": effort} | (
                {} if effort == "none" else {"summary": "auto"}
            )
        elif request.wants_reasoning:
            body["reasoning"] = {"summary": "auto"}
        if request.sampling.logprobs is not None:
            body["include"] = ["message.output_text.logprobs"]
        user = request.origin and request.origin.user
        return body | without_blanks({"text": text, "safety_identifier": user and digest(user)})


def _tools(request: Request) -> Json:
    """Here a function is strict unless it says otherwise."""
    if not request.tools:
        return {}
    output = request.output
    tools = [
        {"type": "function", **tool_json(tool)["function"], "strict": tool.is_strict}
        for tool in request.tools
    ]
    mode = "required" if output.must_call else "auto"
    named = [{"type": "function", "name": name} for name in output.callable]
    choice: object = {"type": "allowed_tools", "mode": mode, "tools": named}
    if len(named) in (0, len(tools)):
        choice = mode if named else "none"
    elif len(named) == 1 and output.must_call:
        choice = named[0]
    return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": output.is_parallel}


def _item(message: Message, *, is_own: bool) -> Json | None:
    """For a client of another API every tool is a function. None for one with nothing to send."""
    if (
        any(isinstance(part, Media) and part.kind == "audio" for part in message.parts)
        and not is_own
    ):
        raise Need("input_audio").refusal("OpenAI's Responses API")
    if message.call_id:
        kind = message.call_kind if is_own else "function"
        return result_item_json(replace(message, call_id=_call_id(message.call_id), call_kind=kind))
    if not message.parts:
        return None
    first = message.parts[0]
    if isinstance(first, ToolCall):
        call = first if is_own else replace(first, kind="function", namespace=None)
        return call_item_json(replace(call, id=_call_id(call.id), arguments=call.arguments or "{}"))
    if message.role == "tool" or not is_content(first):
        return fields_in(RESPONSES, first.native) or None
    role = "developer" if message.is_developers else message.role
    own = item_fields(first) if role == "assistant" else fields_in(RESPONSES, message.native)
    content: str | list[Json] = [content_json(part, role) for part in message.parts]
    if role == "assistant" and "id" in own:
        own = {"status": "completed"} | own
    elif message.is_plain or (role == "assistant" and not message.is_list):
        content = "\n".join(part.text for part in message.parts if isinstance(part, Text | Refusal))
    if role == "assistant" and not content:
        return None
    return own | {"type": "message", "role": role, "content": content}


def _call_id(id_: str) -> str:
    return id_ if len(id_) <= MAX_ID_CHARACTERS else f"call_{digest(id_)}"


class EventReader(StreamReader):
    """An item's last event has all of it, so that fills in whatever its deltas did not bring."""

    def __init__(self, issuer: str, tool_kinds: Collection[str]) -> None:
        self._issuer = issuer
        self._tool_kinds = {"function", "custom_tool", *tool_kinds}  # any other runs at OpenAI
        self._index = 0  # of the open item
        self._item: Json = {}
        self._kind: PartKind = "text"  # of its open part
        self._content = 0  # the index of that part, in a message
        self._lengths: Counter[Hashable] = Counter()  # of each part's text so far
        self._opened: set[int] = set()  # items

    def read(self, data: bytes) -> Chunk:
        if data == DONE:
            return Chunk()
        event = parse_event(data)
        event.pop("obfuscation", None)  # padding
        type_ = (typed(str, event.get("type"), "a type") or "").removeprefix("response.")
        match type_:
            case "output_text.delta" | "refusal.delta" | "function_call_arguments.delta":
                return Chunk([self._more(type_, event)])
            case "error":
                raise read_error_event(event)
            case "created" | "in_progress" | "queued" | "completed" | "incomplete" | "failed":
                return self._read_response(
                    type_, typed(dict, event.get("response"), "a response") or {}
                )
            case "output_item.added":
                pieces = self._open_item(event)
            case "output_item.done":
                pieces = self._close_item(event)
            case "content_part.added" | "content_part.done" if self._item.get("type") == "message":
                self._turn_to(event)
                pieces = self._whole_content(typed(dict, event.get("part"), "a part") or {})
            case _ if type_ and type_ not in REPEATS:
                pieces = self._pass_on(type_, event)
            case _:
                return Chunk()
        return Chunk([Step(list(pieces))])

    @property
    def _key(self) -> Hashable:
        return self._index, self._content

    def _turn_to(self, event: Json) -> None:
        self._content = typed(int, event.get("content_index"), "an index") or 0

    def _more(self, type_: str, event: Json) -> Step:
        text = typed(str, event.get("delta"), "a delta") or ""
        if type_ == "function_call_arguments.delta":
            key = (typed(int, event.get("output_index"), "an index") or 0, 0)
            self._lengths[key] += len(text)
            return Step([(key, Piece("call", text))] if text else [])
        self._turn_to(event)
        self._kind = "text" if type_ == "output_text.delta" else "refusal"
        self._lengths[self._key] += len(text)
        logprobs = read_logprobs({"content": event["logprobs"]}) if event.get("logprobs") else None
        return Step([(self._key, Piece(self._kind, text))] if text else [], logprobs=logprobs)

    def _open_item(self, event: Json) -> Pieces:
        self._index = typed(int, event.get("output_index"), "an index") or 0
        self._item = item = typed(dict, event.get("item"), "an item") or {}
        self._content = 0
        self._opened.add(self._index)
        type_ = _type_of(item)
        if type_ == "message":
            self._kind = "text"
            return
        self._kind = self._kind_of(type_)
        piece = Piece(self._kind, native=self._fragment(self._kind, item))
        if self._kind == "call":
            piece.id = typed(str, item.get("call_id"), "an id")
            name = typed(str, item.get("name"), "a name") or CALL_TYPES[type_]
            piece.name = qualified(typed(str, item.get("namespace"), "a namespace"), name)
        elif self._kind == "opaque":
            piece.name = type_[:50]
        if type_ != "function_call" and piece.native:
            piece.native = replace(
                piece.native, event=event | {"type": "response.output_item.added"}
            )
        yield self._key, piece

    def _close_item(self, event: Json) -> Pieces:
        index = typed(int, event.get("output_index"), "an index") or 0
        if index not in self._opened:
            yield from self._open_item(event)
        item = typed(dict, event.get("item"), "an item") or {}
        type_ = _type_of(item)
        if type_ == "message":
            self._item = item
            parts = objects_in(item.get("content"))
            for place in range(max(0, self._content), len(parts)):
                self._content = place
                yield from self._whole_content(parts[place])
            return
        kind = self._kind_of(type_)
        text = ""
        if kind == "call":
            text = _arguments(CALL_TYPES[type_], item)[self._lengths[index, 0] :]
        elif kind == "reasoning" and not self._lengths[index, 0]:
            parts = objects_in(item.get("content")) or objects_in(item.get("summary"))
            text = "\n\n".join(str(part.get("text", "")) for part in parts)
        yield (index, 0), Piece(kind, text, native=self._fragment(kind, item))

    def _whole_content(self, part: Json) -> Pieces:
        self._kind = kind = CONTENT_KINDS.get(_type_of(part), "opaque")
        fields = dict(part)
        text = ""
        if kind != "opaque":
            text = (take(str, fields, kind) or "")[self._lengths[self._key] :]
            self._lengths[self._key] += len(text)
            fields = {k: v for k, v in fields.items() if k not in ("type", "logprobs")}
        fields[ITEM] = {
            k: v
            for k, v in self._item.items()
            if k not in ("type", "role", "content") and v is not None
        }
        yield self._key, Piece(kind, text, native=Fragment(RESPONSES, fields, replaces=True))

    def _pass_on(self, type_: str, event: Json) -> Pieces:
        fragment = Fragment(RESPONSES, event=event)
        if "output_index" not in event or not self._opened:
            yield None, Piece("reply", native=fragment)
            return
        text = ""
        if type_ in ("reasoning_summary_text.delta", "reasoning_text.delta"):
            text = typed(str, event.get("delta"), "a delta") or ""
        elif type_ == "reasoning_summary_part.added" and self._lengths[self._key]:
            text = "\n\n"
        self._lengths[self._key] += len(text)
        yield (
            self._key,
            Piece(self._kind, text if self._kind == "reasoning" else "", native=fragment),
        )

    def _kind_of(self, type_: str) -> PartKind:
        if CALL_TYPES.get(type_) in self._tool_kinds:
            return "call"
        return "reasoning" if type_ == "reasoning" else "opaque"

    def _fragment(self, kind: PartKind, item: Json) -> Fragment:
        """Of a call, only what its part does not say."""
        if kind != "call":
            return Fragment(RESPONSES, without_nulls(item), replaces=True, issuer=self._issuer)
        said = ("type", "call_id", "name", "namespace", "arguments", "input", "action", "operation")
        fields = {k: v for k, v in item.items() if k not in said and v is not None}
        return Fragment(RESPONSES, fields, replaces=True)

    def _read_response(self, type_: str, response: Json) -> Chunk:
        if type_ == "failed":
            raise read_error_event({"error": response.get("error") or "The response failed."})
        if type_ not in ("completed", "incomplete"):
            return Chunk()
        self.is_done = True
        step = Step(reason="end_token")
        for index, item in enumerate(objects_in(response.get("output"))):
            if index not in self._opened:
                step.pieces += self._close_item({"output_index": index, "item": item})
        if type_ == "incomplete":
            details = typed(dict, response.get("incomplete_details"), "details") or {}
            step.reason = REASONS.get(str(details.get("reason")), "interrupted")
            own = Fragment(RESPONSES, {"incomplete_details": details})
            step.pieces.append((None, Piece("choice", native=own)))
        fields = {k: v for k, v in response.items() if k not in OWN_FIELDS and v is not None}
        step.pieces.append((None, Piece("reply", native=Fragment(RESPONSES, fields))))
        return Chunk([step], _read_usage(typed(dict, response.get("usage"), "usage") or {}))


def _type_of(item: Json) -> str:
    if not (type_ := typed(str, item.get("type"), "a type")):
        raise AttemptError("it sent an item or a part with no type")
    return type_


def _arguments(kind: ToolKind, item: Json) -> str:
    if kind == "function":
        return typed(str, item.get("arguments"), "arguments") or "{}"
    given = item.get(BUILT_IN[kind].field) if kind in BUILT_IN else {"input": item.get("input")}
    return json.dumps(given, ensure_ascii=False)


def _read_usage(given: Json) -> Usage:
    of_input = given.get("input_tokens_details")
    return Usage(
        count(given, "input_tokens"),
        count(of_input, "cached_tokens"),
        cache_write_tokens=count(of_input, "cache_write_tokens"),
        completion_tokens=count(given, "output_tokens"),
        reasoning_tokens=count(given.get("output_tokens_details"), "reasoning_tokens"),
        native=Fragment(RESPONSES, given),
    )


PROVIDER = Responses
