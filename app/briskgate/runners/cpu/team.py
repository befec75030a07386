"""The threads that run a forward pass together."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

Work = Callable[[int], None]


class Team:
    """The calling thread and its helpers, which sleep between passes and leave their cores free."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._inboxes = [SimpleQueue[Work | None]() for _ in range(size - 1)]
        for member, inbox in enumerate(self._inboxes, start=1):
            threading.Thread(target=_help, args=(member, inbox), daemon=True).start()

    def run(self, work: Work) -> None:
        """Call `work(member)` on every thread, and return when member 0, this one, does."""
        for inbox in self._inboxes:
            inbox.put(work)
        work(0)

    def __del__(self) -> None:
        for inbox in self._inboxes:
            inbox.put(None)


def _help(member: int, inbox: SimpleQueue[Work | None]) -> None:
    while work := inbox.get():
        work(member)
        del work  # it refers to the team's owner, which could then never be collected
