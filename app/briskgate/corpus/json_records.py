"""JSON Lines, or a JSON array, of chats in OpenAI's form or ShareGPT's."""

import json
import re
from collections.abc import Iterator
from typing import Any

import pydantic

from briskgate.chat.messages import Message
from briskgate.chat.reading import ChatMessage, ChatTool, text_refusal
from briskgate.corpus.chat_forms import complete_calls, from_prompt_and_completion, read_history
from briskgate.corpus.columns import Columns, tidy
from briskgate.corpus.record import BadRecordError, Record
from briskgate.corpus.sharegpt import from_sharegpt
from briskgate.errors import RequestError
from briskgate.validation import field_path

BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")  # files that were joined keep their BOMs
FORMS = "messages, or conversations, or prompt and response, or turns, or text"


class _Chat(pydantic.BaseModel):
    messages: list[ChatMessage] = pydantic.Field(min_length=1)
    tools: list[ChatTool] | None = None


def read_json_records(text: str, is_labelled: bool) -> Iterator[Record]:
    for line, value in _records(text):
        try:
            json.dumps(value, ensure_ascii=False).encode()
            yield _to_record(line, value, is_labelled)
        except UnicodeEncodeError:
            raise BadRecordError(line, "it holds half of a surrogate pair") from None
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise BadRecordError(line, f"{field_path(first['loc'])}: {first['msg']}") from None
        except (RequestError, ValueError) as error:
            raise BadRecordError(line, str(error).rstrip(".")) from None


def _records(text: str) -> Iterator[tuple[int, Any]]:
    """Each with the line that it starts on. An array is a chat if it holds messages."""
    line = 1
    counted = 0
    for start, value in _values(text, 0):
        is_list_of_records = isinstance(value, list) and not _is_chat(value)
        for at, record in _values(text, start + 1) if is_list_of_records else [(start, value)]:
            line = line + text.count("\n", counted, at)
            counted = at
            yield line, record


def _values(text: str, start: int) -> Iterator[tuple[int, Any]]:
    """Up to the end of the text or, from within an array, of that."""
    decoder = json.JSONDecoder()
    is_in_array = start > 0
    while gap := BETWEEN_VALUES.match(text, start):
        if (start := gap.end()) == len(text) or (is_in_array and text[start] == "]"):
            return
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise _not_json(text, start, error) from None
        yield start, value
        start = end


def _not_json(text: str, start: int, error: Exception) -> BadRecordError:
    line = text.count("\n", 0, start) + 1
    if not isinstance(error, json.JSONDecodeError):
        return BadRecordError(line, "it is nested too deeply, or holds too long a number")
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    if error.lineno == line:
        return BadRecordError(line, f"it is not JSON: {cause} at column {error.colno}")
    if text[start] == "[":
        return BadRecordError(error.lineno, f"it is not JSON: {cause} at column {error.colno}")
    return BadRecordError(line, f"it is not JSON: {cause} by line {error.lineno}")


def _is_chat(value: list[Any]) -> bool:
    return bool(value) and isinstance(value[0], dict) and "role" in _tidy_keys(value[0])


def _tidy_keys(value: Any) -> Any:
    is_object = isinstance(value, dict)
    return {key.strip().lower(): each for key, each in value.items()} if is_object else value


def _to_record(line: int, value: Any, is_labelled: bool) -> Record:
    value = _tidy_keys({"messages": value} if isinstance(value, list) else value)
    if not isinstance(value, dict):
        raise ValueError(f"a record should be an object with {FORMS}")
    if "messages" in value:
        return _to_chat(line, value)
    if "conversations" in value:
        return _to_chat(line, from_sharegpt(value))
    if isinstance(prompt := value.get("prompt"), list) and _is_chat(prompt):
        return _to_chat(line, from_prompt_and_completion(value))
    if "turns" in value:  # a user's side of a chat, as in MT-Bench
        turns = value["turns"]
        if not (isinstance(turns, list) and turns and all(isinstance(t, str) for t in turns)):
            raise ValueError("turns should be a list of strings")
        return Record(line, [Message.of("user", turn) for turn in turns])
    earlier = read_history(value.pop("history", None) or [])
    keys = list(value)
    values = list(value.values())
    columns = Columns(keys, is_labelled=is_labelled)
    if not columns.has_response and isinstance(text := value.get("text"), str) and text.strip():
        return Record(line, text=text, ignored=[key for key in keys if key != "text"])
    if not columns.has_prompt:
        raise ValueError(f"a record should have {FORMS}")
    for index in columns.used:
        if isinstance(values[index], list | dict):
            raise ValueError(f"{keys[index]} should be text")
    cells = [v if isinstance(v, str) else "" if v is None else json.dumps(v) for v in values]
    return columns.to_record(line, cells, earlier)


def _to_chat(line: int, value: dict[str, Any]) -> Record:
    if isinstance(given := value["messages"], list):
        system = [{"role": "system", "content": value["system"]}] if value.get("system") else []
        given = system + list(map(_tidy_keys, given))
        for each in given:
            if isinstance(each, dict) and isinstance(each.get("role"), str):
                each["role"] = tidy(each["role"])
        complete_calls(given)
    chat = _Chat(messages=given, tools=value.get("tools"))
    messages = [each.to_message(index, given[index]) for index, each in enumerate(chat.messages)]
    for index, message in enumerate(messages):
        if refusal := text_refusal([message], f"messages[{index}].content"):
            raise refusal
    messages = [message.neutral() for message in messages]
    if not any(message.role == "user" for message in messages):
        raise ValueError("it has no user message")
    tools = [each.function.to_tool() for each in chat.tools or ()]
    unwanted = frozenset(index for index, each in enumerate(given) if each.get("weight") == 0)
    ignored = [key for key in value if key not in ("messages", "tools", "system")]
    return Record(line, messages, tools, unwanted=unwanted, ignored=ignored)
