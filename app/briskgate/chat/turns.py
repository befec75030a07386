"""The order of a chat: where its turns start, and which result answers which call.

Truncation drops whole turns, and history recalls whole turns.
"""

from collections.abc import Iterable
from itertools import pairwise

from msgspec.structs import replace

from briskgate.chat.messages import Chat, Message, Part, Role, ToolCall


def turn_starts(roles: Iterable[Role]) -> list[int]:
    """A turn is a user's message, the system messages just before it, and all that follows."""
    starts = []
    start = 0  # where a turn would start if the next message were the user's
    for index, role in enumerate(roles):
        if role == "user":
            starts.append(start)
        if role != "system":
            start = index + 1
    return starts


def split_turns(messages: list[Message]) -> list[list[Message]]:
    """Messages before the first turn, such as a greeting, count as part of it."""
    later_starts = turn_starts(message.role for message in messages)[1:]
    return [messages[start:stop] for start, stop in pairwise([0, *later_starts, len(messages)])]


def with_numbered_calls(chat: Chat) -> Chat:
    """Ids only pair calls with results, and differ between equal replies. With numbers in their
    place, equal chats have one prompt and one cache key."""
    numbers: dict[str, str] = {}

    def number(id_: str) -> str:
        return numbers.setdefault(id_, f"call{len(numbers):05}")  # Mistral demands nine characters

    def numbered(part: Part) -> Part:
        return replace(part, id=number(part.id)) if isinstance(part, ToolCall) else part

    messages = list(chat.messages)
    for at, message in enumerate(messages):
        if message.call_id:
            messages[at] = replace(message, call_id=number(message.call_id))
        elif message.role == "assistant" and message.calls:
            messages[at] = replace(message, parts=list(map(numbered, message.parts)))
    return replace(chat, messages=messages) if numbers else chat
