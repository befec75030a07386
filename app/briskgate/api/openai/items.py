"""Reads the items of conversations and responses. An item's other fields stay on its parts."""

import json
from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import ConfigDict, Field, PlainValidator

from briskgate.api.common_fields import MAX_MESSAGES
from briskgate.api.openai.chat_fields import ReasoningOptions
from briskgate.api.openai.client_tools import ToolList
from briskgate.api.openai.compaction import read_compaction
from briskgate.chat.envelopes import unseal
from briskgate.chat.items import BUILT_IN, CALL_TYPES, ITEM, STRUCTURED_RESULTS, qualified
from briskgate.chat.messages import (
    RESPONSES,
    UNKNOWN_ISSUER,
    Json,
    Media,
    Message,
    Native,
    Opaque,
    Part,
    Reasoning,
    Refusal,
    Text,
    ToolCall,
    fields_in,
)
from briskgate.chat.reading import (
    ROLES,
    SIGNED_FIELDS,
    CallId,
    ToolName,
    native_of,
    read_part,
    text_parts,
)
from briskgate.chat.writing import definitions
from briskgate.gateway.history.records import Item
from briskgate.gateway.history.references import upstreams_id
from briskgate.gateway.request import Effort
from briskgate.validation import Schema

RESULT_TYPES = {
    f"{type_}_output": kind for type_, kind in CALL_TYPES.items() if kind != "tool_search"
}
# By how their types end.
MODELS_ITEMS = ("_call", "mcp_list_tools", "mcp_approval_request", "tool_search_output")


def _read_part(given: object) -> Part:
    if not (isinstance(given, dict) and isinstance(kind := given.get("type"), str)):
        raise ValueError("a part should be an object with a type")
    fields = {name: value for name, value in given.items() if value not in (None, [])}
    del fields["type"]

    def take(*names: str) -> str:
        found = [fields.pop(name) for name in names if isinstance(fields.get(name), str)]
        return found[0] if found else ""

    part: Part
    match kind:
        case "input_text" | "output_text" | "text":
            if not isinstance(fields.get("text"), str):
                raise ValueError("a text part needs a string in `text`")
            part = Text(take("text"))
        case "refusal":
            part = Refusal(take("refusal"))
        case "input_image":
            part = Media("image", take("image_url"), take("file_id"), detail=take("detail"))
        case "input_file":
            part = Media(
                "document", take("file_data", "file_url"), take("file_id"), take("filename")
            )
        case "input_audio" if isinstance(audio := read_part(given), Media):
            return audio
        case _:
            return Opaque(kind[:50], native=Native.of(RESPONSES, given))
    return replace(part, native=Native.of(RESPONSES, fields))


class Content(list[Part]):
    is_list = False


def _read_content(given: object) -> Content:
    if isinstance(given, str):
        return Content([Text(given)])
    if not isinstance(given, list):
        raise ValueError("Input should be a valid string, or a list of text parts")
    content = Content(map(_read_part, given))
    content.is_list = True
    return content


InputContent = Annotated[
    Any, PlainValidator(_read_content, json_schema_input_type=str | list[Json])
]


class _Item(Schema):
    model_config = ConfigDict(extra="allow")

    id: Any = None
    status: Any = None

    def own_fields(self) -> Json:
        """An id and a status matter only to the upstream that gave them."""
        fields = dict(self.model_extra or {})
        if id_ := upstreams_id(self.id):
            fields |= {"id": id_} | ({"status": self.status} if self.status else {})
        return fields


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: InputContent

    def to_message(self) -> Message:
        parts = list(self.content)
        fields = self.own_fields()
        if self.role == "assistant" and fields:
            parts = [replace(part, native=_within(fields, part)) for part in parts]
        return Message(
            ROLES[self.role],
            parts,
            is_developers=self.role == "developer",
            is_list=self.content.is_list,
            native=None if self.role == "assistant" else Native.of(RESPONSES, fields),
        )


def _within(item: Json, part: Part) -> Native | None:
    return Native.of(RESPONSES, fields_in(RESPONSES, part.native) | {ITEM: item})


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: Annotated[list[str], text_parts("reasoning_text", "text")] = Field(default=[])
    summary: Annotated[list[str], text_parts("summary_text")] = Field(default=[])
    encrypted_content: str = ""

    def to_message(self, given: Json) -> Message:
        if sealed := unseal(self.encrypted_content):
            return Message("assistant", list(sealed))
        native = None
        if self.encrypted_content or upstreams_id(self.id):
            fields = {k: v for k, v in given.items() if k != "id" and v is not None}
            native = Native.of(RESPONSES, fields | self.own_fields(), UNKNOWN_ISSUER)
        text = "\n\n".join(self.content or self.summary)
        return Message("assistant", [Reasoning(text, native=native)])


class CallItem(_Item):
    type: Literal["function_call", "custom_tool_call"]
    call_id: CallId
    name: ToolName
    namespace: ToolName | None = None
    arguments: str | None = None
    input: str | None = None

    def to_message(self) -> Message:
        fields = self.own_fields()
        kind = CALL_TYPES[self.type]
        field = "arguments" if kind == "function" else "input"
        if (text := getattr(self, field)) is None:
            raise ValueError(f"a {self.type} needs a string in `{field}`")
        native = Native.of(RESPONSES, fields)
        if signed := {name: fields[name] for name in SIGNED_FIELDS if name in fields}:
            native = native_of(signed)  # a chat upstream's, which we put on the item
        arguments = text if kind == "function" else _dump({"input": text})
        name = qualified(self.namespace, self.name)
        call = ToolCall(self.call_id, name, arguments, kind, self.namespace, native=native)
        return Message("assistant", [call])


class BuiltInCallItem(_Item):
    type: Literal["local_shell_call", "shell_call", "apply_patch_call", "tool_search_call"]
    call_id: CallId

    def to_message(self) -> Message:
        kind = CALL_TYPES[self.type]
        fields = self.own_fields()
        arguments = _dump(fields.pop(BUILT_IN[kind].field, {}))
        call = ToolCall(self.call_id, kind, arguments, kind, native=Native.of(RESPONSES, fields))
        return Message("assistant", [call])


class ResultItem(_Item):
    type: str = Field(json_schema_extra={"enum": list(RESULT_TYPES)})
    call_id: CallId
    output: Any = None

    def to_message(self) -> Message:
        kind = RESULT_TYPES[self.type]
        fields = dict(self.model_extra or {})
        output = self.output
        if kind in STRUCTURED_RESULTS:
            said = {"status": self.status, "output": output}
            output = _dump({name: value for name, value in said.items() if value is not None})
        content = _read_content(output)
        return Message(
            "tool",
            list(content),
            call_id=self.call_id,
            call_kind=kind,
            is_list=content.is_list,
            native=Native.of(RESPONSES, fields),
        )


class SearchResultItem(ToolList):
    call_id: CallId

    def to_message(self, given: Json) -> Message:
        tools = self.to_tools()
        text = Text(definitions(tools) if tools else "No tool was found.")
        native = Native.of(RESPONSES, _without_our_id(given))
        return Message("tool", [text], call_id=self.call_id, call_kind="tool_search", native=native)


class EffortUpdate(Schema):
    reasoning: ReasoningOptions = ReasoningOptions()


def latest_effort(messages: list[Message]) -> Effort | None:
    """That of the last item which changes it."""
    for message in reversed(messages):
        match message.parts:
            case [Opaque("configuration_update", is_optional=True, native=Native() as native)]:
                if effort := EffortUpdate.model_validate(native.fields).reasoning.effort:
                    return effort
    return None


class ItemReference(Schema):
    type: Literal["item_reference"] = "item_reference"
    id: str = Field(max_length=256)


def _read_item(given: object) -> Message | ItemReference:
    """A union would put its own branch names into the paths of errors."""
    fields = given if isinstance(given, dict) else {}
    kind = fields.get("type")
    if kind == "item_reference" or (kind is None and "id" in fields and "role" not in fields):
        return ItemReference.model_validate(given)
    if kind == "message" or not isinstance(kind, str):
        return MessageItem.model_validate(given).to_message()
    if kind == "reasoning":
        return ReasoningItem.model_validate(given).to_message(fields)
    is_of_effort = kind == "configuration_update" and fields.keys() <= {"type", "id", "reasoning"}
    if is_of_effort or kind == "additional_tools":  # the request reads what these bring
        (EffortUpdate if is_of_effort else ToolList).model_validate(given)
        native = Native.of(RESPONSES, _without_our_id(fields))
        return Message("system", [Opaque(kind, is_optional=True, native=native)])
    if message := read_compaction(kind, fields):
        return message
    if kind.startswith("tool_search") and not fields.get("call_id"):  # OpenAI ran it
        return _read_unknown(kind, fields)
    if kind == "tool_search_output":
        return SearchResultItem.model_validate(given).to_message(fields)
    if kind in CALL_TYPES:
        schema = BuiltInCallItem if CALL_TYPES[kind] in BUILT_IN else CallItem
        return schema.model_validate(given).to_message()
    if kind in RESULT_TYPES:
        if kind == "local_shell_call_output":  # which may give its call's id as its own
            fields = {"call_id": fields.get("id")} | fields
        return ResultItem.model_validate(fields).to_message()
    return _read_unknown(kind, fields)


def _read_unknown(kind: str, given: Json) -> Message:
    """What one of OpenAI's own tools did is OpenAI's to read. Anything else may be an answer to the
    model, and so cannot be left out."""
    fields = _without_our_id(given)
    is_models = kind.endswith(MODELS_ITEMS)
    is_signed = is_models or "encrypted_content" in fields
    native = Native.of(RESPONSES, fields, UNKNOWN_ISSUER if is_signed else None)
    return Message(
        "assistant" if is_models else "tool", [Opaque(kind[:50], is_models, native=native)]
    )


def _without_our_id(given: Json) -> Json:
    fields = given | {"id": upstreams_id(given.get("id"))}
    return {name: value for name, value in fields.items() if value is not None}


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


AnyItem = Message | ItemReference
ItemForms = MessageItem | ReasoningItem | ItemReference | CallItem | BuiltInCallItem | ResultItem
InputItem = Annotated[Any, PlainValidator(_read_item, json_schema_input_type=ItemForms)]
InputItems = Annotated[list[InputItem], Field(max_length=MAX_MESSAGES, fail_fast=True)]


def referred_ids(given: list[AnyItem]) -> list[str]:
    return [each.id for each in given if isinstance(each, ItemReference)]


def to_items(given: list[AnyItem], referred: list[Item]) -> list[Item]:
    """`referred` has the item for each of `referred_ids`."""
    found = iter(referred)
    return [next(found) if isinstance(each, ItemReference) else Item.of(each) for each in given]
