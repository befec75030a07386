"""How a model writes its thoughts, and how its template is told how much to think."""

import re
from collections.abc import Collection
from typing import Literal, NamedTuple, get_args

from briskgate.chat.messages import Json
from briskgate.gateway.prompt.formats.chat_format import THOUGHT, ChatFormat
from briskgate.gateway.prompt.jinja import JinjaTemplate
from briskgate.gateway.request import BUDGETS, Effort

# Where a reply starts: before any thought, in one that the template opened, or in the client's own.
ThoughtStart = Literal["possible", "open", "begun"]

MARKERS = {"<think>": "</think>", "[THINK]": "[/THINK]"}
FIELDS = (THOUGHT, "reasoning", "thinking")
SWITCHES = ("enable_thinking", "thinking")
EFFORTS: tuple[Effort, ...] = get_args(Effort)
QUESTION = {"role": "user", "content": "Hello"}


class ThoughtSyntax(NamedTuple):
    """opening THOUGHT lead closing gap ANSWER"""

    opening: str
    closing: str
    lead: str = "\n"
    gap: str = "\n\n"

    def unfinished_in(self, content: str) -> str | None:
        """The thought that a message's text opens, unless it closes it too."""
        content = content.lstrip()
        if content.startswith(self.opening) and self.closing not in content:
            return content.removeprefix(self.opening).lstrip()
        return None

    def start_after(self, prompt_end: str) -> ThoughtStart | None:
        """None if the prompt has closed a thought itself, which is how templates turn them off."""
        if prompt_end.rstrip().endswith(self.opening):
            return "open"
        return None if prompt_end.rstrip().endswith(self.closing) else "possible"


class Thoughts:
    def __init__(
        self,
        template: JinjaTemplate,
        source: str,
        added_tokens: Collection[str],
        format_: ChatFormat | None,
    ) -> None:
        """A model that has a format writes its thoughts as that says."""
        self.field = THOUGHT  # under which the template takes a message's thought
        self.syntax: ThoughtSyntax | None = None  # None unless it thinks between MARKERS
        self._switches = [name for name in SWITCHES if name in template.variables]
        self._levels: list[Effort] = []
        if "reasoning_effort" in template.variables:
            self._levels = list(format_.efforts if format_ else ()) or _offered_levels(template)
        if not format_:
            self._learn_syntax(template, source, added_tokens)

    def _learn_syntax(
        self, template: JinjaTemplate, source: str, added_tokens: Collection[str]
    ) -> None:
        answer = ""
        for field in FIELDS:
            reply = {"role": "assistant", "content": "probe_answer", field: "probe_thought"}
            if "probe_thought" in (answer := template.try_out([QUESTION, reply])):
                self.field = field
                break
        for opening, closing in MARKERS.items():
            if opening in source or closing in source or closing in added_tokens:
                spaces = re.search(rf"probe_thought(\s*){re.escape(closing)}(\s*)", answer)
                self.syntax = ThoughtSyntax(opening, closing, *(spaces.groups() if spaces else ()))

    def variables_for(self, effort: Effort | None) -> Json:
        """A level that the template refuses becomes the nearest that it takes, the higher first."""
        if not effort:
            return {}
        variables: Json = dict.fromkeys(self._switches, effort != "none")
        if levels := [each for each in self._levels if each != "none" or effort == "none"]:
            wanted = EFFORTS.index(effort) + 0.1
            variables["reasoning_effort"] = min(
                levels, key=lambda e: abs(EFFORTS.index(e) - wanted)
            )
        return variables

    def budget_for(self, effort: Effort | None) -> int | None:
        return BUDGETS.get(effort) if effort == "none" or (effort and not self._levels) else None


def _offered_levels(template: JinjaTemplate) -> list[Effort]:
    """Some templates turn any level that they do not know into their highest."""
    for_unknown = template.try_out([QUESTION], {"reasoning_effort": "probe_level"})
    levels = []
    for effort in EFFORTS:
        prompt = template.try_out([QUESTION], {"reasoning_effort": effort})
        if prompt and (prompt != for_unknown or re.search(rf"\b{effort}\b", prompt, re.I)):
            levels.append(effort)
    return levels
