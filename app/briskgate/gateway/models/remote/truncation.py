"""Fits a chat into an upstream's context, without that upstream's tokenizer.

Whether turns must go is for the upstream to say: in a refusal, or in its count of the same chat
one turn earlier. Lengths in bytes only share out that count among the turns.
"""

import threading
from itertools import accumulate
from typing import NamedTuple

from cachetools import LRUCache
from msgspec.structs import replace

from briskgate.chat.messages import Chat, Message
from briskgate.chat.turns import split_turns
from briskgate.gateway.events import Usage
from briskgate.gateway.models.backend import reply_room
from briskgate.gateway.overflow import Overflow
from briskgate.gateway.prompt.fitting import Window
from briskgate.gateway.request import Request, guess_tokens

REMEMBERED_CHATS = 50_000
RECENT_MESSAGES = 64  # a chat's earlier request is looked for this far back
BLIND_SHARE = 0.75  # of a chat that was refused without a count, the most that is tried next


class Fitted(NamedTuple):
    """A request, and how much of its chat is left out."""

    request: Request  # whole
    dropped_turns: int = 0
    dropped_messages: int = 0
    lower_limit: int | None = None  # on its reply, in place of its own. 0 is whatever is left

    def sent(self) -> Request:
        request = self.request
        if self.lower_limit is not None:
            request = replace(request, max_tokens=self.lower_limit or None)
        if not (self.dropped_messages and (chat := request.chat)):
            return request
        return replace(
            request, prompts=[replace(chat, messages=chat.messages[self.dropped_messages :])]
        )

    def without(self, turns: int) -> "Fitted":
        """With so many more turns left out. The last one always stays."""
        if not (turns and (chat := self.sent().chat)):
            return self
        gone = split_turns(chat.messages)[:-1][:turns]
        messages = self.dropped_messages + sum(map(len, gone))
        return Fitted(self.request, self.dropped_turns + len(gone), messages)

    def cut_to(self, share: float) -> "Fitted":
        """To at most this share of its present length, by the rule that local models follow."""
        if not (self.request.truncate and (chat := self.sent().chat) and chat.messages):
            return self
        sizes = [list(map(_guess, turn)) for turn in split_turns(chat.messages)]
        room = share * guess_tokens(chat) - guess_tokens(replace(chat, messages=[]))
        return self.without(max(1, Window(sizes, room).replay()))


class _Counted(NamedTuple):
    dropped_turns: int
    prompt_tokens: int = 0  # 0 if the upstream gave no count
    reply_tokens: int = 0


class RecentChats:
    """What upstreams counted for the chats that they answered, and where those were cut.

    An upstream takes a prompt that leaves room for one token, so a chat that grew until it was
    refused would first have a reply cut short. With the last count it is cut in time, and stays
    cut at the same turn, which keeps the upstream's prefix cache. Only hashes are held.
    """

    def __init__(self) -> None:
        self._counts: LRUCache[int, _Counted] = LRUCache(REMEMBERED_CHATS)
        self._lock = threading.Lock()  # long chats are fitted on threads

    def fit(self, request: Request, scope: str, budget: int, *, is_cap: bool) -> Fitted:
        """A cap is a budget that no upstream enforces, so it needs a guess for uncounted text."""
        if not (request.truncate and (chat := request.chat)):
            return Fitted(request)
        counted, later = self._find(chat, scope, budget)
        fitted = Fitted(request).without(counted.dropped_turns)
        if tokens := counted.prompt_tokens:
            if later[0].role == "assistant":  # the reply, unless its client has shortened it
                tokens += min(counted.reply_tokens, len(later.pop(0).text.encode()))
            tokens += guess_tokens(Chat(later)) if is_cap else 0
        elif is_cap:
            tokens = fitted.sent().guess_prompt_tokens()
        return fitted.cut_to(budget / tokens) if tokens > budget else fitted

    def note(self, fitted: Fitted, scope: str, budget: int, usage: Usage) -> None:
        """A client sends the whole chat again, and stored history only what was kept of it."""
        reply_tokens = (usage.completion_tokens - usage.reasoning_tokens) // fitted.request.n
        forms = [(fitted.request, fitted.dropped_turns)]
        forms += [(fitted.sent(), 0)] if fitted.dropped_turns else []
        for request, dropped in forms:
            if request.truncate and (chat := request.chat) and (dropped or usage.prompt_tokens):
                key = _prefix_hashes(chat, scope, budget)[-1]
                with self._lock:
                    self._counts[key] = _Counted(dropped, usage.prompt_tokens, reply_tokens)

    def _find(self, chat: Chat, scope: str, budget: int) -> tuple[_Counted, list[Message]]:
        """The latest request that this chat goes on from, and the messages that it adds."""
        hashes = _prefix_hashes(chat, scope, budget)
        with self._lock:
            for length in reversed(range(len(chat.messages))[-RECENT_MESSAGES:]):
                if counted := self._counts.get(hashes[length]):
                    return counted, chat.messages[length:]
        return _Counted(0), []


def make_room(fitted: Fitted, limit: int | None, overflow: Overflow) -> Fitted | None:
    """For a request that was refused as too long, with this limit on its reply.
    None if nothing more can give way.

    As for a local model, the reply's limit gives way first, down to half of the context.
    """
    request = fitted.request
    context, counted = overflow
    guess = fitted.sent().guess_prompt_tokens()
    budget = context - reply_room(request, context) if context else None
    if budget and counted and counted > budget:
        shorter = fitted.cut_to(budget / counted)
    else:  # a text is seldom under half of its guess, so that much is tried first
        shorter = fitted.cut_to(min(BLIND_SHARE, 2 * budget / max(guess, 1) if budget else 1))
    can_drop = shorter.dropped_turns > fitted.dropped_turns

    is_large = (limit or 0) > (context // 2 if context else guess)
    if limit and context and budget and counted:
        if (counted <= budget or not can_drop) and 0 < context - counted < limit:
            return fitted._replace(lower_limit=context - counted)
    elif limit and request.chat and fitted.lower_limit != 0 and (is_large or not can_drop):
        return fitted._replace(lower_limit=0)
    return shorter if can_drop else None  # with its own limit, which has more room now


def _guess(message: Message) -> float:
    return guess_tokens(Chat([message]))


def _prefix_hashes(chat: Chat, scope: str, budget: int) -> list[int]:
    """One for each number of its messages, from none to all."""

    def extend(before: int, message: Message) -> int:
        return hash((before, message.role, message.text, *message.media))

    start = hash((scope, budget, chat.variables, *chat.tools))
    *_, start = accumulate(chat.system, extend, initial=start)
    return list(accumulate(chat.messages, extend, initial=start))
