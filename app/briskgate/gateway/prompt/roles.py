"""Merges messages into an order of roles that the template takes without losing any text."""

from collections import deque
from itertools import groupby
from typing import NamedTuple, Self

from briskgate.chat.messages import Json
from briskgate.gateway.prompt.jinja import JinjaTemplate

FILLER = "..."  # for a turn that a template demands and the chat lacks


class Roles(NamedTuple):
    """Which orders a template takes: it neither refuses them nor leaves a message out."""

    system_first: bool
    system_twice: bool
    system_later: bool
    system_alone: bool
    system_without_question: bool  # some write it only into a last message that is the user's
    repeats: bool
    assistant_first: bool
    user_after_result: bool
    text_with_call: bool
    calls_together: bool

    @classmethod
    def learn(cls, template: JinjaTemplate) -> Self:
        def takes(roles: str) -> bool:
            messages = [_probe(role, f"probe_{at}") for at, role in enumerate(roles.split())]
            text = template.try_out(messages)
            return all(message["content"] in text for message in messages)

        call = _probe("call", "")
        asked = _probe("user", "probe_question")
        with_text = template.try_out([asked, call | {"content": "probe_text"}])
        with_two = template.try_out([asked, call | {"tool_calls": call["tool_calls"] * 2}])
        takes_calls = takes("user call tool")
        return cls(
            system_first=takes("system user"),
            system_twice=takes("system system user"),
            system_later=takes("system user assistant system user") and takes("user system user"),
            system_alone=takes("system"),
            system_without_question=takes("system user assistant"),
            repeats=takes("user user assistant assistant user"),
            assistant_first=takes("assistant user") and takes("system assistant user"),
            user_after_result=takes("user call tool user") or not takes_calls,
            text_with_call="probe_text" in with_text or not takes_calls,
            calls_together=bool(with_two) or not takes_calls,
        )

    def arrange(self, messages: list[Json]) -> list[Json]:
        if all(self):
            return messages
        count = next((at for at, m in enumerate(messages) if m["role"] != "system"), len(messages))
        system = messages[:count]
        turns = messages[count:]
        if system and not self.system_twice:
            system = [_merged(system)]
        if not self.system_later:
            turns = _without_system(turns)
        if system and not self._takes_system_before(turns):
            first = [_as_user(_merged(system))]
            if turns and turns[0]["role"] == "user":
                first = [_merged([*first, turns.pop(0)])]
            system = []
            turns = first + turns
        if turns and turns[0]["role"] == "assistant" and not self.assistant_first:
            turns.insert(0, {"role": "user", "content": FILLER})
        if not self.repeats:
            turns = _without_repeats(turns)
        if not self.calls_together:
            turns = with_one_call_each(turns)
        if self.repeats and not self.text_with_call:
            turns = [part for turn in turns for part in _text_then_calls(turn)]
        return system + (turns if self.user_after_result else _with_results_answered(turns))

    def _takes_system_before(self, turns: list[Json]) -> bool:
        if not any(turn["role"] == "user" for turn in turns):
            return self.system_alone
        return self.system_first and (turns[-1]["role"] == "user" or self.system_without_question)


def _probe(role: str, content: str) -> Json:
    if role == "call":
        call = {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": {}}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}
    return {"role": role, "content": content, "tool_call_id": "call00000", "name": "f"}


def _as_user(message: Json) -> Json:
    return message | {"role": "user"}


def _without_system(turns: list[Json]) -> list[Json]:
    """One that follows a result joins it. As the user's it would start a turn, and templates drop
    the thoughts of earlier turns."""
    kept: list[Json] = []
    for turn in turns:
        if turn["role"] != "system":
            kept.append(turn)
        elif kept and kept[-1]["role"] == "tool":
            kept[-1] = kept[-1] | {"content": f"{kept[-1]['content']}\n\n{turn['content']}"}
        else:
            kept.append(_as_user(turn))
    return kept


def _merged(messages: list[Json]) -> Json:
    merged: Json = {}
    for message in messages:
        merged |= message
    merged["content"] = "\n\n".join(filter(None, (each["content"] for each in messages)))
    if calls := [call for each in messages for call in each.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged


def _without_repeats(messages: list[Json]) -> list[Json]:
    kept: list[Json] = []
    for role, run in groupby(messages, lambda message: message["role"]):
        alike = list(run)
        kept += alike if role == "tool" else [_merged(alike)]
    return kept


def _with_results_answered(messages: list[Json]) -> list[Json]:
    answered: list[Json] = []
    for message in messages:
        if message["role"] == "user" and answered and answered[-1]["role"] == "tool":
            answered.append({"role": "assistant", "content": FILLER})
        answered.append(message)
    return answered


def with_one_call_each(messages: list[Json]) -> list[Json]:
    """Each call gets a turn of its own, just before its result."""
    spread: list[Json] = []
    waiting: dict[int, Json] = {}  # turns by the place of their call
    places: dict[str, deque[int]] = {}  # by the id of the call, which some clients repeat
    for message in messages:
        if message["role"] != "tool":
            spread += waiting.values()
            waiting = {}
            places = {}
        elif unanswered := places.get(message.get("tool_call_id", "")):
            spread.append(waiting.pop(unanswered.popleft()))
        if len(calls := message.get("tool_calls", [])) > 1:
            bare = {"role": "assistant", "content": ""}
            for at, call in enumerate(calls):
                waiting[at] = (bare if at else message) | {"tool_calls": [call]}
                places.setdefault(call["id"], deque()).append(at)
        else:
            spread.append(message)
    return spread + list(waiting.values())


def _text_then_calls(message: Json) -> list[Json]:
    if not (message["content"] and message.get("tool_calls")):
        return [message]
    return [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]
