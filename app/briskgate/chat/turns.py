"""Where a chat's turns start. Truncation drops whole turns, and history recalls whole turns."""

from collections.abc import Iterable
from itertools import pairwise

from briskgate.chat.messages import Message, Role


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
