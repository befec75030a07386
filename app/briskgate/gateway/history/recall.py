"""Puts stored history before a request's new messages.

The work does not grow with the history, since only the last prompt's window of turns is read.
"""

import secrets
import sys
from typing import NamedTuple

from msgspec.structs import replace

from briskgate.chat.messages import Chat, Message, join_calls
from briskgate.chat.turns import turn_starts
from briskgate.errors import InvalidRequestError, NotFoundError
from briskgate.gateway.history.continuation import Continuation
from briskgate.gateway.history.conversations import StoredConversation
from briskgate.gateway.history.records import Item, Path
from briskgate.gateway.history.responses import StoredResponse
from briskgate.gateway.history.store import History, HistoryStore
from briskgate.gateway.history.turn import Recalled, Turn
from briskgate.gateway.models.backend import Backend
from briskgate.gateway.prompt.fitting import over_budget
from briskgate.gateway.request import Request

CHARACTERS_PER_TOKEN = 16  # far more than any chat has, so reading that much fills a context
FRAMING_CHARACTERS = 20
BUDGET_SLACK = 1.25  # a budget that has grown by more than this looks again at dropped turns


class _Window(NamedTuple):
    """The stored turns that a prompt may hold."""

    messages: list[Message]
    turn_starts: list[int]  # positions in the history
    skipped_turns: int  # older ones, which were not read


async def recall(
    histories: HistoryStore,
    tenant: str,
    continuation: Continuation | None,
    request: Request,
    backend: Backend,
) -> Turn:
    """The turn's request is whole: it has its history, and a system prompt if one applies."""
    if not continuation:
        return Turn(backend.with_system_prompt(request))
    history, path = await _open(histories, tenant, continuation)
    system, new_messages, new_items = await _system_prompt(history, path, continuation)

    budget = backend.prompt_budget(request)
    room = max(1, budget - sum(len(message.content) for message in system) // 4)
    keeps_window = request.truncate and room <= path.window_budget * BUDGET_SLACK
    start = path.window_start if keeps_window else 0
    window = await _read_window(history, path, start, backend.context)
    if not (system or window.messages or new_items):
        raise InvalidRequestError("There is no input, and no history.", param="input")
    if window.skipped_turns and not request.truncate:
        raise over_budget(budget)

    chat = Chat(join_calls(window.messages + new_messages), system, request.tools)
    request = backend.with_system_prompt(replace(request, prompts=[chat]))
    birth = history.head.birth if history.head else None
    to_store = continuation._replace(items=new_items)
    recalled = Recalled(history, birth, path, to_store, window.turn_starts, room)
    return Turn(request, window.skipped_turns, recalled)


async def _open(
    histories: HistoryStore, tenant: str, continuation: Continuation
) -> tuple[History, Path]:
    if continuation.conversation_id:
        conversation = await StoredConversation.open(
            histories, tenant, continuation.conversation_id
        )
        is_new = continuation.is_chat and not conversation.history.head
        return conversation.history, Path() if is_new else conversation.record.path
    if continuation.previous_response_id:
        try:
            previous = await StoredResponse.open(
                histories, tenant, continuation.previous_response_id
            )
        except NotFoundError as error:
            raise InvalidRequestError(
                str(error), param="previous_response_id", code="previous_response_not_found"
            ) from None
        return previous.history, previous.record.path
    # Nothing is there yet. It is read anyway, so that a store that is down refuses at once.
    return await histories.open(tenant, secrets.token_hex(16)), Path()


async def _system_prompt(
    history: History, path: Path, continuation: Continuation
) -> tuple[list[Message], list[Message], list[Item]]:
    """Returns this turn's system prompt, the new messages after it, and the items to store."""
    items = continuation.items
    new = Chat.of([item.message for item in items])
    stored = [item.message async for _, item in history.items(path.system)]
    if new.system and continuation.is_chat:
        if new.system == stored:  # clients that send it with every turn store it once
            items = items[len(stored) :]
        system = new.system
        messages = new.messages
    elif not path.turns:
        system = stored + new.system
        messages = new.messages
    else:
        system = stored
        messages = new.system + new.messages
    if continuation.instructions:
        system = [Message.of("system", continuation.instructions), *system]
    return system, messages, items


async def _read_window(history: History, path: Path, start: int, context: int) -> _Window:
    """Reads back to the position `start`, or until the turns read more than fill the context."""
    positions: list[int] = []
    messages: list[Message] = []
    characters_left = context * CHARACTERS_PER_TOKEN
    is_whole = start == 0
    newest_first = path.positions(start, sys.maxsize, newest_first=True)
    async for position, item in history.items(newest_first):
        if item.is_system_prompt:
            continue
        positions.append(position)
        messages.append(item.message)
        characters_left -= len(messages[-1].text) + FRAMING_CHARACTERS
        if characters_left < 0 and item.role == "user":
            is_whole = False
            break
    positions.reverse()
    messages.reverse()

    starts = turn_starts(message.role for message in messages)
    start_positions = [positions[index] for index in starts]
    if is_whole:
        return _Window(messages, start_positions, skipped_turns=0)
    # What comes before the first turn is an answer whose question has been deleted.
    whole_turns = messages[starts[0] :] if starts else []
    return _Window(whole_turns, start_positions, path.turns - len(starts))
