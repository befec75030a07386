"""gpt-oss's format: a turn is a row of messages, each on a channel."""

import json
from collections.abc import Iterator, Mapping
from typing import ClassVar

from briskgate.chat.messages import Json
from briskgate.gateway.prompt.formats.chat_format import (
    THOUGHT,
    ChatFormat,
    Sections,
    Sequel,
    tool_name,
)
from briskgate.gateway.prompt.roles import with_one_call_each
from briskgate.gateway.prompt.structure.syntax import CallSyntax

START = "<|start|>assistant"
END = "<|end|>"
PRIVATE = "<|channel|>analysis"
ANALYSIS = f"{PRIVATE}<|message|>"
FINAL = "<|channel|>final<|message|>"
COMMENTARY = "<|channel|>commentary"
PREAMBLE = f"{COMMENTARY}<|message|>"  # what it tells the user before a call
# A call's recipient may come after its channel or before it, and its content type is optional.
# The model also calls functions on the channel of its thoughts, as it does its built-in tools.
CALLS = {f"{COMMENTARY} to": "calls", f"{PRIVATE} to": "calls", " to": "calls"}
TYPES = (" <|constrain|>json<|message|>", " json<|message|>", "<|message|>")


class Harmony(ChatFormat):
    markers = ("<|start|>", END, "<|channel|>", "<|constrain|>", "<|message|>")
    ends = ("<|return|>", "<|call|>")
    turn_opening = START
    turn_closing = END
    thought_opening = ANALYSIS
    thought_closing = END + START
    answer_opening = FINAL
    sections: ClassVar[Sections] = {
        "unopened": ("heading", {START: "start"}),
        "start": ("heading", {ANALYSIS: "thought", FINAL: "answer", PREAMBLE: "preamble", **CALLS}),
        "thought": ("thought", {END + START: "decided"}),
        "decided": ("heading", {FINAL: "answer", PREAMBLE: "preamble", **CALLS}),
        "preamble": ("text", {END + START: "announced"}),
        "announced": ("heading", {FINAL: "answer", **CALLS}),
        "answer": ("text", {}),
        "interrupt": ("heading", {END + START: "announced"}),
        "calls": ("calls", {}),
    }
    like_thoughts = (f"{PRIVATE} to",)
    prompt_ends: ClassVar[Mapping[str, str]] = {
        START: "start",
        ANALYSIS: "thought",
        FINAL: "answer",
    }
    calls = CallSyntax(
        opening=f"{COMMENTARY} to=functions.",
        middle=TYPES[0],
        closing="",
        separator=None,
        variants=(
            *((f"{COMMENTARY} to=functions.", each) for each in TYPES[1:]),
            *((f"{PRIVATE} to=functions.", each) for each in TYPES),
            *((" to=functions.", COMMENTARY + each) for each in TYPES),
        ),
    )
    efforts = ("low", "medium", "high")

    def write_turn(self, turn: list[Json], sequel: Sequel, variables: Json, cue: str = "") -> str:
        text = "".join(part for each in with_one_call_each(turn) for part in self._write(each))
        if sequel in ("reply", "prefill"):
            return text + START
        if sequel == "nothing" and _is_answer(turn[-1]):
            return text.removesuffix(END) + "<|return|>"
        return text

    def kept_thoughts(self, past: list[Json], variables: Json) -> list[bool]:
        """An answer ends the need for all thoughts up to it."""
        last = max((at for at, each in enumerate(past) if _is_answer(each)), default=-1)
        return [at > last for at in range(len(past))]

    def write_later_system(self, content: str) -> str:
        return f"<|start|>developer<|message|># Instructions\n\n{content}{END}"

    def _write(self, message: Json) -> Iterator[str]:
        content = message["content"]
        if message["role"] == "tool":
            yield f"<|start|>functions.{tool_name(message)} to=assistant{PREAMBLE}{content}{END}"
            return
        if thought := message.get(THOUGHT):
            yield START + ANALYSIS + thought + END
        if _is_answer(message):
            yield START + FINAL + content + END
        elif content:
            yield START + PREAMBLE + content + END
        for call in message.get("tool_calls", ()):
            heading = self.calls.opening + tool_name(call["function"]) + self.calls.middle
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            yield f"{START}{heading}{arguments}<|call|>"


def _is_answer(message: Json) -> bool:
    return message["role"] == "assistant" and not message.get("tool_calls")
