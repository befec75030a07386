"""ShareGPT's form of a chat, as a chat in OpenAI's."""

import json
from typing import Any

from briskgate.chat.messages import Json
from briskgate.corpus.columns import tidy

ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bard", "bing"), "assistant"),
    **dict.fromkeys(("observation", "tool"), "tool"),
}


def from_sharegpt(record: Json) -> Json:
    """Raises ValueError. Tools and their calls are JSON text, as LLaMA-Factory has them."""
    turns = record["conversations"]
    if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        raise ValueError("conversations should be a list of objects with from and value")
    others = {key: value for key, value in record.items() if key != "conversations"}
    if tools := _parsed(others.pop("tools", None), "tools"):
        others["tools"] = [
            t if "function" in t else {"function": t} for t in _objects(tools, "tools")
        ]
    return others | {"messages": [_message(index, turn) for index, turn in enumerate(turns)]}


def _message(index: int, given: Json) -> Json:
    where = f"conversations[{index}]"
    turn = {key.strip().lower(): value for key, value in given.items()}
    if "role" in turn:
        return turn
    speaker = turn.get("from")
    if not (isinstance(speaker, str) and isinstance(turn.get("value"), str)):
        raise ValueError(f"{where} should have text in from and value")
    weight = {"weight": turn.get("weight")}
    if speaker == "function_call":
        calls = _objects(_parsed(turn["value"], where), where)
        return {"role": "assistant", "tool_calls": [_call(index, each) for each in calls]} | weight
    if not (role := ROLES.get(tidy(speaker))):
        raise ValueError(f"{where} is from {speaker[:50]!r}, not from system, human or gpt")
    return {"role": role, "content": turn["value"], "tool_call_id": str(index - 1)} | weight


def _call(index: int, call: Json) -> Json:
    arguments = call.get("arguments", {})
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return {"id": str(index), "function": {"name": call.get("name"), "arguments": arguments}}


def _parsed(value: object, where: str) -> object:
    try:
        return json.loads(value) if value and isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError(f"{where} should hold JSON") from None


def _objects(value: object, where: str) -> list[Json]:
    values: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(each, dict) for each in values):
        raise ValueError(f"{where} should hold an object, or a list of them")
    return values
