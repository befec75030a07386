"""A message's content as Responses has it, to and from the chat form that upstreams take."""

import json
from typing import Annotated, Any, NamedTuple

from pydantic import PlainValidator

from briskgate.api.wire import Json
from briskgate.chat.messages import to_json
from briskgate.gateway.history.records import Item

TEXT_TYPES = ("input_text", "output_text", "text")
OUTPUT_FIELDS = ("annotations", "logprobs")  # which a client sends back with an earlier answer
CHAT_TYPES = {
    "input_image": "image_url",
    "input_file": "file",
    "input_audio": "input_audio",
    "refusal": "refusal",
}
FILE_FIELDS = ("file_id", "file_data", "filename", "file_url")


class Content(NamedTuple):
    texts: list[str]
    media: list[str]
    written: str | None

    def to_item(self, **fields: Any) -> Item:
        return Item(parts=self.texts, media=self.media, written=self.written, **fields)


def _read_content(given: object) -> Content:
    if isinstance(given, str):
        return Content([given], [], None)
    if not isinstance(given, list):
        raise ValueError("Input should be a valid string, or a list of text parts")
    parts = list(map(_as_chat_part, given))
    texts = [part["text"] for part in parts if part["type"] == "text"]
    media = [part["type"] for part in parts if part["type"] not in ("text", "refusal")]
    written: Json = {}
    if refusals := [str(part.get("refusal")) for part in parts if part["type"] == "refusal"]:
        written["refusal"] = "".join(refusals)
    elif media or any(len(part) > 2 for part in parts):
        written["content"] = parts
    return Content(texts, media, to_json(written))


def _as_chat_part(part: object) -> Json:
    kind = part.get("type") if isinstance(part, dict) else None
    if not isinstance(part, dict) or kind not in (*TEXT_TYPES, *CHAT_TYPES):
        raise ValueError(
            f"only text, image, file and audio parts are supported, not {str(kind)[:50]}"
        )
    rest = {k: v for k, v in part.items() if k not in ("type", *OUTPUT_FIELDS) and v is not None}
    if kind in TEXT_TYPES:
        if not isinstance(part.get("text"), str):
            raise ValueError("a text part needs a string in `text`")
        return {"type": "text", **rest}
    if kind == "input_image":
        rest["url"] = rest.pop("image_url", None)
        rest["image_url"] = _take(rest, "url", "detail", "file_id")
    elif kind == "input_file":
        rest["file"] = _take(rest, *FILE_FIELDS)
    return {"type": CHAT_TYPES[str(kind)], **rest}


def _take(fields: Json, *names: str) -> Json:
    taken = {name: fields.pop(name, None) for name in names}
    return {name: value for name, value in taken.items() if value is not None}


InputContent = Annotated[
    Content, PlainValidator(_read_content, json_schema_input_type=str | list[dict[str, Any]])
]


def output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def content_json(item: Item) -> list[Json]:
    written = json.loads(item.written or "{}")
    if isinstance(written.get("content"), list):
        return [_from_chat_part(part, item.role) for part in written["content"]]
    parts = [_from_chat_part({"type": "text", "text": text}, item.role) for text in item.parts]
    if parts and isinstance(annotations := written.get("annotations"), list):
        parts[0]["annotations"] = [_flat(each) for each in annotations if isinstance(each, dict)]
    if refusal := written.get("refusal"):
        parts = [*(part for part in parts if part["text"]), {"type": "refusal", "refusal": refusal}]
    return parts


def _from_chat_part(part: Json, role: str) -> Json:
    if part["type"] == "text":
        return part | (output_text(part["text"]) if role == "assistant" else {"type": "input_text"})
    if part["type"] == "image_url" and isinstance(image := part.get("image_url"), dict):
        detail = image.get("detail", "auto")
        return {"type": "input_image", "image_url": image.get("url"), "detail": detail}
    return _flat(part) | {"type": "input_file"} if part["type"] == "file" else part


def _flat(nested: Json) -> Json:
    """Chat nests a thing's fields under its type."""
    inner = nested.get(str(nested.get("type")))
    return {"type": nested.get("type"), **inner} if isinstance(inner, dict) else nested
