"""Chats as TRL and Alpaca lay them out, in the form of OpenAI's."""

import json
from collections import deque
from typing import Any

from briskgate.chat.messages import Json, Message


def from_prompt_and_completion(record: Json) -> Json:
    """Each is a list of messages. A model is to learn only the completion."""
    prompt = [each | {"weight": 0} if isinstance(each, dict) else each for each in record["prompt"]]
    completion = record.get("completion") or []
    if isinstance(completion, str):
        completion = [{"role": "assistant", "content": completion}]
    if not isinstance(completion, list):
        raise ValueError("completion should be a list of messages, or text")
    others = {key: value for key, value in record.items() if key not in ("prompt", "completion")}
    return others | {"messages": prompt + completion if completion else record["prompt"]}


def read_history(pairs: object) -> list[Message]:
    """Alpaca's earlier turns."""
    messages = []
    for pair in pairs if isinstance(pairs, list) else [None]:
        match pair:
            case [str(question), str(answer)]:
                messages += [Message.of("user", question), Message.of("assistant", answer)]
            case _:
                raise ValueError("history should be a list of [question, answer] pairs")
    return messages


def complete_calls(messages: list[Any]) -> None:
    """Templates need no ids, so data sets leave them out, and give arguments as objects. Results
    then answer calls in order."""
    unanswered: deque[object] = deque()
    for at, message in enumerate(messages):
        if not isinstance(message, dict):
            continue
        if isinstance(calls := message.get("tool_calls"), list) and calls:
            objects = [each for each in calls if isinstance(each, dict)]
            unanswered = deque(_complete(each, f"call_{at}_{n}") for n, each in enumerate(objects))
        elif message.get("role") == "tool":
            if unanswered and not message.get("tool_call_id"):
                message["tool_call_id"] = unanswered[0]
            if message.get("tool_call_id") in unanswered:
                unanswered.remove(message["tool_call_id"])


def _complete(call: Json, spare_id: str) -> object:
    """Returns its id."""
    function = call.get("function")
    if isinstance(function, dict) and isinstance(function.get("arguments"), dict):
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    call["id"] = call.get("id") or spare_id
    return call["id"]
