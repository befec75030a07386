"""Gemma 4's format: one turn holds the model's thoughts, calls, their results and its answer."""

from collections.abc import Mapping
from typing import ClassVar

from briskgate.chat.messages import Json
from briskgate.gateway.prompt.formats.chat_format import (
    THOUGHT,
    ChatFormat,
    Sections,
    Sequel,
    tool_name,
)
from briskgate.gateway.prompt.structure.brace_rules import in_braces
from briskgate.gateway.prompt.structure.syntax import CallSyntax

TURN = "<|turn>model\n"
OPEN = "<|channel>thought\n"
CLOSE = "<channel|>"
CALL = "<|tool_call>"
RESULT = "<|tool_response>"
QUOTE = '<|"|>'


class Gemma4(ChatFormat):
    markers = ("<|turn>", "<|channel>", CLOSE, CALL, "<tool_call|>", "<tool_response|>", QUOTE)
    ends = ("<turn|>", RESULT)
    turn_opening = TURN
    turn_closing = "<turn|>\n"
    thought_opening = OPEN
    thought_closing = f"\n{CLOSE}"
    answer_opening = ""
    sections: ClassVar[Sections] = {
        "unopened": ("heading", {TURN: "start"}),
        # The larger models write an empty thought when they are not to think. Where a thought is
        # allowed, its opening is whole first, and the longer heading is never reached.
        "start": (
            "heading",
            {OPEN: "thought", OPEN + CLOSE: "decided", CALL: "calls", "": "answer"},
        ),
        "thought": ("thought", {CLOSE: "decided", CALL: "calls"}),  # it may forget to close it
        "decided": ("heading", {CALL: "calls", "": "answer"}),
        "answer": ("text", {CALL: "calls"}),
        "interrupt": ("heading", {CALL: "calls"}),
        "calls": ("calls", {}),
    }
    prompt_ends: ClassVar[Mapping[str, str]] = {
        TURN: "start",
        "<tool_response|>": "start",
        OPEN: "thought",
        CLOSE: "decided",
    }
    calls = CallSyntax(
        opening=f"{CALL}call:",
        middle="",
        closing="<tool_call|>",
        separator=f"<tool_call|>{CALL}call:",
        quote=QUOTE,
    )

    def write_turn(self, turn: list[Json], sequel: Sequel, variables: Json, cue: str = "") -> str:
        """The larger models' cue is an empty thought, which stays for as long as the turn lasts."""
        parts = [TURN, cue]
        follows_answer = False
        for message in turn:
            # Two answers that touched could spell a control token between them.
            parts += ["\n\n" * follows_answer, self._write(message)]
            follows_answer = message["role"] == "assistant" and not message.get("tool_calls")
        if sequel == "prefill":
            parts.append("\n\n" * follows_answer)
        elif sequel == "reply":
            parts.append(OPEN if turn and variables.get("enable_thinking") else "")
        elif sequel == "nothing" and turn[-1].get("tool_calls"):
            parts.append(RESULT)
        elif sequel == "turns" or follows_answer:
            parts.append(self.turn_closing)
        return "".join(parts)

    def kept_thoughts(self, past: list[Json], variables: Json) -> list[bool]:
        is_asked = bool(variables.get("preserve_thinking"))
        return [is_asked and "tool_calls" in each for each in past]

    def _write(self, message: Json) -> str:
        content = message["content"]
        if message["role"] == "tool":
            result = in_braces({"value": content}, QUOTE)
            return f"{RESULT}response:{tool_name(message)}{result}<tool_response|>"
        calls = [each["function"] for each in message.get("tool_calls", ())]
        parts = [OPEN, thought, self.thought_closing] if (thought := message.get(THOUGHT)) else []
        parts.append(content if calls else content.strip())
        for call in calls:
            arguments = in_braces(call["arguments"], QUOTE)
            parts += [self.calls.opening, tool_name(call), arguments, self.calls.closing]
        return "".join(parts)
