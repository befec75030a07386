"""What a history can be found by. Like its records, these are stored, and so must not change."""

import msgspec

from briskgate.gateway.history.records import Head
from briskgate.hashing import digest
from briskgate.store.contracts import Labels

CONVERSATIONS = "c"

_head_decoder = msgspec.json.Decoder(Head)


def of_user(user: str) -> str:
    """Every history in which the user has taken a turn."""
    return f"u:{digest(user)}"


def conversations_of(user: str) -> str:
    return f"cu:{digest(user)}"


def conversations_with(key: str, value: str) -> str:
    return f"cm:{digest(key, value)}"


def labels_of(stored_head: bytes) -> Labels | None:
    try:
        return labels_of_head(_head_decoder.decode(stored_head))
    except (ValueError, RecursionError):  # it is damaged
        return None


def labels_of_head(head: Head) -> Labels | None:
    names = set(map(of_user, head.users))
    if not (conversation := head.conversation):
        return Labels("0", frozenset(names)) if names else None
    names |= {CONVERSATIONS, *map(conversations_of, head.users)}
    names |= {conversations_with(*pair) for pair in conversation.metadata.items()}
    return Labels(f"{conversation.created_at:012}{conversation.microseconds:06}", frozenset(names))
