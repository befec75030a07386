"""Cuts a format's sections down to those that one reply may have, in tokens."""

from collections.abc import Callable, Mapping

from briskgate.chat.messages import Chat
from briskgate.gateway.prompt.formats.chat_format import ChatFormat
from briskgate.gateway.request import Output
from briskgate.protocol import Heading, Outline, Section


class Outliner:
    def __init__(
        self,
        format_: ChatFormat,
        tokens_of: Callable[[str], list[int]],
        added_tokens: Mapping[str, int],
    ) -> None:
        self._format = format_
        headings = {text for _, leads in format_.sections.values() for text in leads}
        self._tokens = {text: tuple(tokens_of(text)) if text else () for text in headings}
        self._markers = frozenset(added_tokens[each] for each in format_.markers)
        self._thought_closing = tokens_of(format_.thought_closing)

    def first_section(self, chat: Chat, prompt_end: str) -> str:
        if (last := chat.open_message) and last.content.strip():
            return "answer"
        if last and last.reasoning:
            return "thought"
        ends = self._format.prompt_ends
        return next((ends[end] for end in ends if prompt_end.endswith(end)), "unopened")

    def outline(self, output: Output, first: str, budget: int | None, due: float | None) -> Outline:
        may_go_to = {
            "thought": budget != 0,
            "answer": not output.must_call,
            "preamble": bool(output.callable) and not output.is_constrained,
            "calls": bool(output.callable),
        }
        sections = {}
        for name, (kind, leads) in self._format.sections.items():
            allowed = {text: to for text, to in leads.items() if may_go_to.get(to, True)}
            if budget is not None and "thought" not in allowed.values():
                # A model that is kept from thinking would begin these, and then have to call.
                for text in self._format.like_thoughts:
                    allowed.pop(text, None)
            headings = [Heading(self._tokens[text], to) for text, to in allowed.items()]
            sections[name] = Section(kind, headings)
        if output.has_format:
            sections["answer"] = Section("format", [])
        return Outline(
            sections=sections,
            first="interrupt" if first == "answer" and output.must_call else first,
            markers=self._markers,
            # A model may draft a call in its thought, and then stop as if it had made that call.
            may_end_in_thought=not (output.is_constrained or output.callable),
            thought_closing=self._thought_closing,
            budget=budget,
            due=due,
        )
