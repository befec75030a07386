"""What a chat format says about itself."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Literal

from briskgate.chat.messages import Json
from briskgate.gateway.prompt.structure.syntax import CallSyntax
from briskgate.gateway.request import Effort
from briskgate.protocol import SectionKind

THOUGHT = "reasoning_content"  # the key of a message's thought

# Each section has its kind, and the section that each heading leads to from it. An empty heading
# is taken when the model writes none of the others. Every format has these sections:
#   unopened   the prompt has not begun the model's turn
#   start      it has
#   thought    and decided, which follows it, or replaces it if there is to be none
#   answer     and calls
#   interrupt  an answer has begun, and a call must come next
Sections = Mapping[str, tuple[SectionKind, Mapping[str, str]]]

# What follows a turn: other turns, nothing, the model's next message, or one that the client began.
Sequel = Literal["turns", "nothing", "reply", "prefill"]


class ChatFormat(ABC):
    """A turn is all of the model's messages and its tools' results, up to the next question.

    The model's template writes the rest of a prompt, and any turn that is just an answer. The
    format writes the other turns, since published templates lose or misplace parts of them, and
    spell them otherwise than the model did, which would cost their KV cache.
    """

    markers: ClassVar[tuple[str, ...]]  # control tokens, which are never part of any text
    ends: ClassVar[tuple[str, ...]]  # those that end a reply, whatever a checkpoint lists
    turn_opening: ClassVar[str]
    turn_closing: ClassVar[str]
    thought_opening: ClassVar[str]
    thought_closing: ClassVar[str]
    answer_opening: ClassVar[str]
    sections: ClassVar[Sections]
    like_thoughts: ClassVar[tuple[str, ...]] = ()  # calls' headings that begin as a thought's does
    prompt_ends: ClassVar[Mapping[str, str]]  # the section that a reply starts in after each
    calls: ClassVar[CallSyntax]
    efforts: ClassVar[tuple[Effort, ...]] = ()  # the levels that the model was trained on

    @abstractmethod
    def write_turn(self, turn: list[Json], sequel: Sequel, variables: Json, cue: str = "") -> str:
        """`cue` is what the template wrote after the turn's opening, when it asked for a reply."""

    @abstractmethod
    def kept_thoughts(self, past: list[Json], variables: Json) -> list[bool]:
        """For each message before the current turn, whether the model is to read its thought."""

    def write_later_system(self, content: str) -> str | None:
        """A system message that follows a turn. None leaves it to the template."""
        return None

    def turn_pattern(self, answer: str) -> re.Pattern[str]:
        """For a turn whose text matches `answer`. Templates that others have edited may write more
        before it, such as an empty thought."""
        opening = re.escape(self.turn_opening)
        closing = re.escape(self.turn_closing)
        return re.compile(rf"{opening}(?:(?!{opening}).)*?{answer}\s*{closing}", re.DOTALL)


def tool_name(named: Json) -> str:
    """A name in history is not validated, and a space or a brace in one would read as syntax."""
    return re.sub(r"[^\w.:-]", "_", named.get("name") or "unknown")
