"""Writes messages as the items of OpenAI's Responses API, for its clients and upstreams.

Each content part of an assistant's message keeps its item's own fields under ITEM.
"""

from typing import NamedTuple, get_args

from msgspec.structs import replace

from briskgate.chat.messages import (
    NAMESPACE_MARK,
    RESPONSES,
    Json,
    Media,
    Message,
    Opaque,
    Part,
    Reasoning,
    Refusal,
    Text,
    ToolCall,
    ToolKind,
    fields_in,
)
from briskgate.chat.writing import part_json, partial_object, without_blanks

ITEM = "item"
CALL_TYPES: dict[str, ToolKind] = {f"{kind}_call": kind for kind in get_args(ToolKind)}
STRUCTURED_RESULTS = ("shell", "apply_patch")  # their fields are given to the model as JSON
STRING = {"type": "string"}
STRINGS = {"type": "array", "items": STRING}


class BuiltIn(NamedTuple):
    """A tool whose arguments OpenAI defines. Its name is its type."""

    description: str
    properties: Json
    required: list[str]
    field: str  # of a call's item, which holds the arguments
    defaults: Json  # for that field


BUILT_IN: dict[ToolKind, BuiltIn] = {
    "tool_search": BuiltIn("Find more tools.", {"query": STRING}, ["query"], "arguments", {}),
    "local_shell": BuiltIn(
        "Run a program. `command` is its name and then its arguments.",
        {"command": STRINGS, "working_directory": STRING},
        ["command"],
        "action",
        {"type": "exec", "command": [], "env": {}},
    ),
    "shell": BuiltIn(
        "Run shell commands, one after another.",
        {"commands": STRINGS},
        ["commands"],
        "action",
        {"commands": []},
    ),
    "apply_patch": BuiltIn(
        "Create, update or delete a file. In `diff`, each hunk opens with a line of @@, and each "
        "other line with +, - or a space.",
        {
            "type": {"enum": ["create_file", "update_file", "delete_file"]},
            "path": STRING,
            "diff": STRING,
        },
        ["type", "path"],
        "operation",
        {"type": "update_file", "path": "", "diff": ""},
    ),
}


def qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}{NAMESPACE_MARK}{name}" if namespace else name


def split_items(message: Message) -> list[Message]:
    """One for each of its items, which `join_items` undoes. The first that has no reasoning keeps
    the message's own fields."""
    if message.role != "assistant" or len(message.parts) < 2:
        return [message]
    groups = [[message.parts[0]]]
    for part in message.parts[1:]:
        if shares_item(groups[-1][-1], part):
            groups[-1].append(part)
        else:
            groups.append([part])
    items = [Message("assistant", parts) for parts in groups]
    main = next(
        (at for at, (first, *_) in enumerate(groups) if not isinstance(first, Reasoning)), 0
    )
    items[main] = replace(message, parts=groups[main], is_open=False)
    items[-1] = replace(items[-1], is_open=message.is_open)
    return items


def is_content(part: Part) -> bool:
    """Whether an assistant's part lies within a message's item, and is not an item itself."""
    if isinstance(part, Opaque):
        return not part.is_optional or ITEM in fields_in(RESPONSES, part.native)
    return isinstance(part, Text | Refusal | Media)


def shares_item(one: Part, other: Part) -> bool:
    both_are_content = is_content(one) and is_content(other)
    return both_are_content and item_fields(one).get("id") == item_fields(other).get("id")


def item_fields(part: Part) -> Json:
    """Those that its item has in this dialect."""
    fields = fields_in(RESPONSES, part.native)
    of_item = fields.get(ITEM) if is_content(part) else fields
    return of_item if isinstance(of_item, dict) else {}


def content_json(part: Part, role: str) -> Json:
    own = {name: value for name, value in fields_in(RESPONSES, part.native).items() if name != ITEM}
    match part:
        case Text(text) if role == "assistant":
            return {"type": "output_text", "text": text, "annotations": []} | own
        case Text(text):
            return {"type": "input_text", "text": text} | own
        case Media("image"):
            image = without_blanks({"image_url": part.url, "file_id": part.file_id})
            return {"type": "input_image", **image, "detail": part.detail or "auto"} | own
        case Media("document"):
            return {"type": "input_file", **part_json(part)["file"]} | own
        case Opaque(kind) if not own:
            return {"type": kind}
    return part_json(part) | own


def call_item_json(call: ToolCall) -> Json:
    fields = item_fields(call) | {"type": f"{call.kind}_call", "call_id": call.id}
    if call.kind == "tool_search":
        fields["execution"] = "client"
    if built_in := BUILT_IN.get(call.kind):
        return fields | {built_in.field: built_in.defaults | partial_object(call.arguments)}
    fields["name"] = call.name.removeprefix(qualified(call.namespace, ""))
    if call.namespace:
        fields["namespace"] = call.namespace
    if call.kind == "custom_tool":
        return fields | {"input": str(partial_object(call.arguments).get("input", ""))}
    return fields | {"arguments": call.arguments}


def result_item_json(message: Message) -> Json:
    if message.call_kind == "tool_search":  # its text is only for other APIs
        return fields_in(RESPONSES, message.native) | {"call_id": message.call_id}
    fields: Json = {"output": message.content}
    if message.call_kind in STRUCTURED_RESULTS:
        fields = partial_object(message.content)
    elif message.media or (message.is_list and not message.is_error):
        fields = {"output": [content_json(part, "tool") for part in message.parts]}
    kind = f"{message.call_kind}_call_output"
    return (
        fields_in(RESPONSES, message.native) | {"type": kind, "call_id": message.call_id} | fields
    )
