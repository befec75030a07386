"""Writes a prompt with a model's template, and the model's own turns in it with their format."""

import secrets
from collections.abc import Callable
from itertools import groupby

from briskgate.chat.messages import Json
from briskgate.gateway.prompt.formats.chat_format import THOUGHT, ChatFormat, Sequel

SLOT = f"{secrets.randbits(96):029}"  # digits pass through any template filter unchanged

Render = Callable[[list[Json], bool], str]  # messages, and whether to open a reply


def render_chat(
    format_: ChatFormat,
    render: Render,
    messages: list[Json],
    variables: Json,
    *,
    opens_reply: bool,
    is_open: bool,
) -> str:
    """The messages are escaped. If `is_open`, the reply continues the last one."""
    start = len(messages)
    if is_open or not opens_reply or (messages and messages[-1]["role"] == "tool"):
        while start and _is_in_turn(messages[start - 1]):
            start -= 1
    turn = messages[start:]
    text = _render_past(format_, render, messages[:start], variables, opens_reply or bool(turn))
    if not turn:
        return text

    before, _, cue = text.rpartition(format_.turn_opening)
    if turn[0].get(THOUGHT) or format_.thought_closing not in cue:  # only a whole thought can stay
        cue = ""
    if not is_open:
        sequel: Sequel = "reply" if opens_reply else "nothing"
        return before + format_.write_turn(turn, sequel, variables, cue)
    last = turn.pop()
    thought = last.get(THOUGHT)
    answer = last["content"] if last["content"].strip() else ""
    if not (thought or answer):
        return before + format_.write_turn(turn, "reply", variables, cue)
    parts = [before, format_.write_turn(turn, "prefill", variables, cue)]
    if thought:
        parts += [format_.thought_opening, thought, format_.thought_closing if answer else ""]
    if answer:
        parts += [format_.answer_opening, answer]
    return "".join(parts)


def _render_past(
    format_: ChatFormat, render: Render, past: list[Json], variables: Json, opens_reply: bool
) -> str:
    """What the format writes goes to the template as an answer that holds its place."""
    kept = zip(past, format_.kept_thoughts(past, variables), strict=True)
    read = [each if is_kept else _without_thought(each) for each, is_kept in kept]
    given: list[Json] = []
    written: list[str] = []

    def slot_for(text: str) -> Json:
        written.append(text)
        return {"role": "assistant", "content": f"{SLOT}{len(written) - 1}."}

    has_turns = False
    for is_turn, run in groupby(read, _is_in_turn):
        alike = list(run)
        if is_turn and not _is_one_answer(alike):
            given.append(slot_for(format_.write_turn(alike, "turns", variables)))
            has_turns = True
            continue
        for each in alike:
            is_system = each["role"] == "system"
            has_turns = has_turns or not is_system
            own = format_.write_later_system(each["content"]) if is_system and has_turns else None
            given.append(slot_for(own) if own else each)
    text = render(given, opens_reply)
    if written:
        slots = format_.turn_pattern(rf"{SLOT}(\d+)\.")
        text = slots.sub(lambda match: written[int(match[1])], text)
    if SLOT in text:
        raise ValueError("it writes the model's turns otherwise than their format does")
    return text


def _is_in_turn(message: Json) -> bool:
    return message["role"] in ("assistant", "tool")


def _is_one_answer(turn: list[Json]) -> bool:
    first = turn[0]
    is_answer = first["role"] == "assistant" and not first.keys() & {"tool_calls", THOUGHT}
    return is_answer and len(turn) == 1


def _without_thought(message: Json) -> Json:
    return {key: value for key, value in message.items() if key != THOUGHT}
