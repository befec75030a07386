"""Tool calls for a template that lists tools, and cannot write a call itself."""

import json
import re
from collections.abc import Collection
from typing import NamedTuple, Self

from briskgate.chat.messages import Json
from briskgate.gateway.prompt.structure.syntax import (
    NAME,
    CallSyntax,
    KeywordSyntax,
    Render,
    with_probe_tool,
)

TAG = r"<[^<>\s]+>"
# An example, as SmolLM3 is given one, and a description, as Granite 3 is.
EXAMPLE = re.compile(
    rf'({TAG}\s*)\{{"name": [^,\n]+, "(arguments|parameters)": [^\n]+\}}(\s*{TAG})'
)
LIST = re.compile(rf"({TAG}) followed by a JSON list")
SENTENCE_OF_TOOLS = re.compile(r"[A-Z][^.\n]*\btools?\b[^.\n]*\.")
# LFM2 is told nothing, and is known by its tokens.
PYTHONIC = CallSyntax(
    opening="<|tool_call_start|>[",
    middle="(",
    closing=")]<|tool_call_end|>",
    separator="), ",
    keywords=KeywordSyntax("", "=", "", ", ", '"'),
)
# Nor is Phi-4-mini, which takes its tools as a field of the system message.
PHI = CallSyntax(
    '<|tool_call|>[{"name": "', '", "arguments": ', "}]<|/tool_call|>", '}, {"name": "'
)
QUESTION = {"role": "user", "content": "Hello"}


class ToldCalls(NamedTuple):
    syntax: CallSyntax
    instructions: str  # that the template leaves out of a chat which has a system prompt
    shows_results: bool
    lists_in_system: bool = False
    has_example: bool = False

    @classmethod
    def learn(cls, render: Render, added_tokens: Collection[str]) -> Self | None:
        listing = {"role": "system", "content": "Hello", "tools": "probe_list"}
        if PHI.marker in added_tokens and "probe_list" in with_probe_tool(render, [listing]):
            return cls(PHI, "", shows_results=True, lists_in_system=True)
        prompt = with_probe_tool(render, [QUESTION])
        if NAME not in prompt or not (syntax := _syntax_in(prompt, added_tokens)):
            return None
        with_system = with_probe_tool(render, [{"role": "system", "content": "Hello"}, QUESTION])
        lost = [each for each in SENTENCE_OF_TOOLS.findall(prompt) if each not in with_system]
        answered = [QUESTION, {"role": "assistant", "content": "Hello"}]
        answered.append({"role": "tool", "content": "probe_result"})
        shows_results = "probe_result" in with_probe_tool(render, answered)
        return cls(syntax, " ".join(lost), shows_results, has_example=bool(EXAMPLE.search(prompt)))

    def spelled(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        """With each call in its message's text, as the model wrote it."""
        written = list(map(self._spell, messages))
        has_system = bool(written) and written[0]["role"] == "system"
        if tools and self.lists_in_system:
            system = written.pop(0) if has_system else {"role": "system", "content": ""}
            listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
            written.insert(0, system | {"tools": listed})
        elif tools and self.instructions and has_system:
            written[0] = written[0] | {"content": f"{written[0]['content']} {self.instructions}"}
        return written

    def _spell(self, message: Json) -> Json:
        if message["role"] == "tool" and not self.shows_results:
            return message | {"role": "user"}
        if not (calls := message.get("tool_calls")):
            return message
        syntax = self.syntax
        functions = [call["function"] for call in calls]
        spelled = (f["name"] + syntax.middle + self._arguments(f["arguments"]) for f in functions)
        text = syntax.opening + (syntax.separator or "").join(spelled) + syntax.closing
        return {k: v for k, v in message.items() if k != "tool_calls"} | {
            "content": message["content"] + text
        }

    def _arguments(self, arguments: Json) -> str:
        if not (keywords := self.syntax.keywords):
            return json.dumps(arguments, ensure_ascii=False)
        values = {key: json.dumps(each, ensure_ascii=False) for key, each in arguments.items()}
        return keywords.joiner.join(key + keywords.assign + each for key, each in values.items())


def _syntax_in(prompt: str, added_tokens: Collection[str]) -> CallSyntax | None:
    if example := EXAMPLE.search(prompt):
        opening = example[1] + '{"name": "'
        closing = "}" + example[3]
        return CallSyntax(opening, f'", "{example[2]}": ', closing, f"{closing}\n{opening}")
    if listed := LIST.search(prompt):
        syntax = CallSyntax(listed[1] + '[{"name": "', '", "arguments": ', "}]", '}, {"name": "')
        # Granite 3.1 is told of a control token, and spells its name without the bars.
        return syntax._replace(other_marker=listed[1].replace("|", ""))
    return PYTHONIC if PYTHONIC.marker in added_tokens else None
