"""One example from a data file."""

from dataclasses import dataclass, field

from briskgate.chat.messages import Chat, Message, Tool


class BadRecordError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


@dataclass(frozen=True)
class Record:
    """A chat, or if it has no messages, a piece of plain text."""

    line: int = field(compare=False)
    messages: list[Message] = field(default_factory=list)
    tools: list[Tool] = field(default_factory=list)
    text: str = ""
    unwanted: frozenset[int] = frozenset()  # assistant messages that are only context
    ignored: list[str] = field(default_factory=list, compare=False)  # its other columns or keys

    @property
    def answers(self) -> list[int]:
        """The indexes of the messages that a model should learn, or be judged by."""
        roles = [message.role for message in self.messages]
        first_question = roles.index("user") if "user" in roles else len(roles)
        return [
            index
            for index in range(first_question, len(roles))
            if roles[index] == "assistant"
            and self.messages[index].text
            and index not in self.unwanted
        ]

    def until(self, index: int) -> Chat:
        return Chat.of(self.messages[:index], self.tools)
