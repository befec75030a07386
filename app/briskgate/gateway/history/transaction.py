"""Changes to one history, gathered to be written all or none."""

from collections.abc import Sequence
from itertools import takewhile

from msgspec.structs import replace

from briskgate.errors import InvalidRequestError
from briskgate.gateway.history.records import (
    FORMAT,
    Conversation,
    Head,
    Item,
    Path,
    Response,
    response_field,
)

MAX_SYSTEM_ITEMS = 8192  # the head lists them, and every call reads the head


class Transaction:
    """A head of None deletes the history."""

    def __init__(self, head: Head | None) -> None:
        self.head = head
        self.fields: dict[str, object] = {}
        self.cache_keys: list[str] = []  # copies of what is being deleted
        self.has_unknown_copies = False  # a damaged record cannot say where its copies are

    @property
    def deletes(self) -> bool:
        return self.head is None or None in self.fields.values()

    def append(self, path: Path, items: Sequence[Item], *, new_system: bool = False) -> Path:
        """System items that come before any turn join the system prompt, and with `new_system`
        those that lead `items` replace it."""
        head = self.head or Head()
        start = head.length
        stop = head.length + len(items)
        leading = len(list(takewhile(lambda item: item.message.role == "system", items)))
        pinned = list(range(start, start + leading)) if new_system or not path.turns else []
        system = pinned if new_system and pinned else path.system + pinned
        if pinned and len(system) > MAX_SYSTEM_ITEMS:
            raise InvalidRequestError(f"A system prompt may have {MAX_SYSTEM_ITEMS:,} items.")
        for position, item in enumerate(items, start):
            self.fields[str(position)] = replace(
                item, is_system_prompt=position < start + len(pinned)
            )
            self.fields[f"at:{item.id}"] = position
        self.head = replace(head, length=stop, format=FORMAT if items else head.format)

        spans = list(path.spans)
        if items:
            spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, stop))
        return replace(
            path,
            spans=spans,
            turns=path.turns + sum(item.message.role == "user" for item in items),
            system=system,
        )

    def set_conversation(self, conversation: Conversation) -> None:
        self.head = replace(self.head or Head(), conversation=conversation)

    def add_response(self, id_: str, response: Response) -> None:
        head = self.head or Head()
        self.fields[id_] = response
        users = dict(head.users)
        for user in response.users if not head.conversation else ():
            self.fields[response_field(user, users[user])] = id_
            users[user] += 1
        self.head = replace(head, responses=head.responses + 1, users=users)

    def add_users(self, users: Sequence[str]) -> None:
        head = self.head or Head()
        if new := [user for user in users if user not in head.users]:
            users_now = head.users | dict.fromkeys(new, 0)
            self.head = replace(head, users=users_now, format=max(head.format, 2))

    def remove(self, position: int, item: Item | None) -> None:
        """`item` is None if it is damaged."""
        self.fields[str(position)] = None  # its id stays, for listings that go on after it
        self.note_copy_of(item)

    def note_copy_of(self, item: Item | None) -> None:
        if not item:
            self.has_unknown_copies = True
        elif item.cache_key:
            self.cache_keys.append(item.cache_key)
