"""Tool calls and their results as items on the wire, for each kind of tool."""

import contextlib
import json
from typing import Any, Literal, get_args

import pydantic_core
from pydantic import ConfigDict

from briskgate.api.openai.client_tools import BUILT_IN, qualified
from briskgate.api.openai.content import Content, InputContent, content_json
from briskgate.api.wire import Json
from briskgate.chat.messages import ToolKind, to_json
from briskgate.chat.reading import CallId, ToolName
from briskgate.gateway.history.records import Item, StoredCall, new_id
from briskgate.validation import Schema

CALL_TYPES: dict[str, ToolKind] = {f"{kind}_call": kind for kind in get_args(ToolKind)}
RESULT_TYPES = {f"{type_}_output": kind for type_, kind in CALL_TYPES.items()}
STRUCTURED_RESULTS = ("shell", "apply_patch")  # their fields are given to the model as JSON


class FunctionCallItem(Schema):
    model_config = ConfigDict(extra="allow")  # some upstreams sign a call, and need that back

    id: Any = None
    status: Any = None
    type: Literal["function_call"]
    call_id: CallId
    name: ToolName
    namespace: ToolName | None = None
    arguments: str

    def to_item(self) -> Item:
        written = to_json(self.model_extra or {})
        return _call_item(
            self.type, self.call_id, self.name, self.arguments, self.namespace, written
        )


class CustomCallItem(Schema):
    type: Literal["custom_tool_call"]
    call_id: CallId
    name: ToolName
    namespace: ToolName | None = None
    input: str

    def to_item(self) -> Item:
        arguments = _dump({"input": self.input})
        return _call_item(self.type, self.call_id, self.name, arguments, self.namespace)


class BuiltInCallItem(Schema):
    model_config = ConfigDict(extra="allow")

    type: Literal["local_shell_call", "shell_call", "apply_patch_call"]
    call_id: CallId

    def to_item(self) -> Item:
        kind = CALL_TYPES[self.type]
        arguments = (self.model_extra or {}).get(BUILT_IN[kind].field, {})
        return _call_item(self.type, self.call_id, kind, _dump(arguments), None)


class ResultItem(Schema):
    type: Literal["function_call_output", "custom_tool_call_output", "local_shell_call_output"]
    call_id: CallId
    output: InputContent

    def to_item(self) -> Item:
        return _result_item(self.type, self.call_id, self.output)


class StructuredResultItem(Schema):
    type: Literal["shell_call_output", "apply_patch_call_output"]
    call_id: CallId
    status: str | None = None
    output: Any = None

    def to_item(self) -> Item:
        fields = self.model_dump(include={"status", "output"}, exclude_none=True)
        return _result_item(self.type, self.call_id, Content([_dump(fields)], [], None))


AnyCallItem = (
    FunctionCallItem | CustomCallItem | BuiltInCallItem | ResultItem | StructuredResultItem
)


def read_call_item(given: Json) -> AnyCallItem:
    """Its type is one of CALL_TYPES or RESULT_TYPES."""
    kind = CALL_TYPES.get(given["type"])
    if kind == "function":
        return FunctionCallItem.model_validate(given)
    if kind == "custom_tool":
        return CustomCallItem.model_validate(given)
    if kind:
        return BuiltInCallItem.model_validate(given)
    if RESULT_TYPES[given["type"]] in STRUCTURED_RESULTS:
        return StructuredResultItem.model_validate(given)
    if given["type"] == "local_shell_call_output":  # which may give its call's id as its own
        given = {"call_id": given.get("id")} | given
    return ResultItem.model_validate(given)


def call_json(call: StoredCall, kind: ToolKind) -> Json:
    fields: Json = {"type": f"{kind}_call", "call_id": call.id}
    if built_in := BUILT_IN.get(kind):
        return fields | {built_in.field: built_in.defaults | _load(call.arguments)}
    fields["name"] = call.name.removeprefix(qualified(call.namespace, ""))
    if call.namespace:
        fields["namespace"] = call.namespace
    if kind == "custom_tool":
        return fields | {"input": str(_load(call.arguments).get("input", ""))}
    return _load(call.written or "{}") | fields | {"arguments": call.arguments}


def result_json(item: Item) -> Json:
    text = item.message.content
    fields = _load(text) if item.tool_kind in STRUCTURED_RESULTS else {"output": text}
    if item.media:
        fields = {"output": content_json(item)}
    return {"type": f"{item.tool_kind}_call_output", "call_id": item.call_id, **fields}


def _call_item(
    type_: str,
    id_: str,
    name: str,
    arguments: str,
    namespace: str | None,
    written: str | None = None,
) -> Item:
    call = StoredCall(id_, qualified(namespace, name), arguments, namespace, written)
    return Item(id=new_id("fc"), role="assistant", parts=[], call=call, tool_kind=CALL_TYPES[type_])


def _result_item(type_: str, call_id: str, content: Content) -> Item:
    kind = RESULT_TYPES[type_]
    return content.to_item(id=new_id("fco"), role="tool", call_id=call_id, tool_kind=kind)


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _load(text: str) -> Json:
    """As much of an object as there is, since its reply may have been cut short."""
    with contextlib.suppress(ValueError):
        value = pydantic_core.from_json(text, allow_partial="trailing-strings", allow_inf_nan=False)
        if isinstance(value, dict):
            return value
    return {}
