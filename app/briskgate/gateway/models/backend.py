"""What answering needs from a model, whether workers run it or upstreams."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from briskgate.gateway.generation import Generation
from briskgate.gateway.request import CachePolicy, Chat, Message, Request
from briskgate.settings import ModelEntry

REPLY_ROOM = 1024  # for a reply of no stated length; at most a quarter of the context


class Order(NamedTuple):
    """A request that is to be generated."""

    request: Request
    scope: str
    policy: CachePolicy
    due: float | None
    priority: int
    may_wait: bool  # for a worker that is being replaced


class Backend(ABC):
    def __init__(self, entry: ModelEntry, fingerprint: str, context: int) -> None:
        self.entry, self.name = entry, entry.served_name
        self.fingerprint, self.context = fingerprint, context

    @property
    def date(self) -> str | None:
        """What, besides the request, decides a reply."""
        return None

    @abstractmethod
    def is_greedy(self, request: Request) -> bool: ...

    @abstractmethod
    async def prepare(self, order: Order) -> Callable[[], Generation]:
        """Does all that takes time, and returns what admits and starts it. Either may refuse."""

    async def prefill(self, request: Request, scope: str) -> "Prefill":
        return Prefill(self.name)

    def with_system_prompt(self, request: Request) -> Request:
        """The configured one, for a chat that has none."""
        chat, text = request.prompts[0], self.entry.system_prompt
        if text and isinstance(chat, Chat) and not chat.system:
            return replace(request, prompts=[replace(chat, system=[Message("system", text)])])
        return request

    def prompt_budget(self, request: Request) -> int:
        """Room for the reply is made only by dropping history, never by refusing a request."""
        room = min(request.max_tokens or min(REPLY_ROOM, self.context // 4), self.context // 2)
        budget = self.context - (max(room, 1) if request.truncate else 1)
        return min(budget, self.entry.max_prompt_tokens or budget)


class Prefill(NamedTuple):
    model: str
    is_complete: bool = False
    prompt_tokens: int = 0
    cached_tokens: int = 0
    dropped_turns: int = 0
