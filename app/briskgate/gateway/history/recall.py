"""Puts stored history before a request's new messages.

The work does not grow with the history, since only the last prompt's window of turns is read.
"""

import secrets
import sys
from typing import NamedTuple

from msgspec.structs import replace

from briskgate.chat.messages import Chat, Message, join_items
from briskgate.chat.turns import turn_starts
from briskgate.errors import InvalidRequestError, NotFoundError
from briskgate.gateway.history.conversations import StoredConversation
from briskgate.gateway.history.records import Item, Path
from briskgate.gateway.history.responses import StoredResponse
from briskgate.gateway.history.store import Histories, History
from briskgate.gateway.history.turn import Continuation, Recalled, Turn
from briskgate.gateway.models.backend import Backend
from briskgate.gateway.offload import offload
from briskgate.gateway.prompt.fitting import over_budget
from briskgate.gateway.request import Request
from briskgate.hashing import digest

CHARACTERS_PER_TOKEN = 16  # far more than any chat has, so reading that much fills a context
FRAMING_CHARACTERS = 20
MAX_BYTES = 32 * 2**20  # read for one prompt, however long its turns are
BUDGET_SLACK = 1.25  # a budget that has grown by more than this looks again at dropped turns


class _Window(NamedTuple):
    """The stored turns that a prompt may hold."""

    messages: list[Message]
    turn_starts: list[int]  # positions in the history
    skipped_turns: int  # older ones, which were not read


class _Read(NamedTuple):
    """The newest items of a path, oldest first."""

    items: list[tuple[int, Item]]
    is_whole: bool  # they reach back to its start
    is_cut: bool  # reading stopped at MAX_BYTES, within a turn


async def recall(
    histories: Histories,
    continuation: Continuation | None,
    request: Request,
    backend: Backend,
) -> Turn:
    """The turn's request is whole: it has its history, and a system prompt if one applies."""
    if not continuation:
        return Turn(backend.with_system_prompt(request))
    history, path, earlier_users = await _open(histories, continuation)
    if continuation.is_stored:  # so that a tenant with no room is refused before the work is done
        await history.require_room(await offload(_size, continuation.items))
    stored_system = await _read_system_prompt(history, path)
    system, new_messages, new_items = await offload(_split, stored_system, path, continuation)

    budget = backend.prompt_budget(request)
    room = max(1, budget - await offload(_characters, system) // 4)
    if backend.stated_context == backend.context:
        keeps_window = room <= path.window_budget * BUDGET_SLACK
    else:  # an upstream's refusal set the window, and says nothing of another model
        room = _mark(backend, room)
        keeps_window = room == path.window_budget
    start = path.window_start if keeps_window and request.truncate else 0
    read = await _read_back(history, path, start, backend.context)
    window = await offload(_whole_turns, read, path)
    if read.is_cut and not (window.turn_starts or any(m.role == "user" for m in new_messages)):
        raise _too_long("The last turn")
    if not (system or window.messages or new_items):
        raise InvalidRequestError("There is no input, and no history.", param="input")
    if window.skipped_turns and not request.truncate:
        raise over_budget(budget)

    messages = await offload(join_items, window.messages + new_messages)
    chat = replace(request.chat or Chat([]), messages=messages, system=system)
    request = backend.with_system_prompt(replace(request, prompts=[chat]))
    if continuation.with_history and (window.messages or stored_system):
        request = await offload(continuation.with_history, request)
    birth = history.head.birth if history.head else None
    to_store = continuation._replace(items=new_items, users=continuation.users or earlier_users)
    recalled = Recalled(history, birth, path, to_store, window.turn_starts, room)
    return Turn(request, window.skipped_turns, recalled)


def _mark(backend: Backend, room: int) -> int:
    """Stands for the budget of a model whose context is not known. No true budget is negative."""
    return -int(digest(backend.fingerprint, room)[:8], 16)


async def _open(
    histories: Histories, continuation: Continuation
) -> tuple[History, Path, list[str]]:
    """The last is the users of the response that it follows, who stand if it names none."""
    if continuation.conversation_id:
        conversation = await StoredConversation.open(histories, continuation.conversation_id)
        history = conversation.history
        is_new = continuation.is_chat and not (history.head or history.is_anothers)
        return history, Path() if is_new else conversation.record.path, []
    if continuation.previous_response_id:
        try:
            previous = await StoredResponse.open(histories, continuation.previous_response_id)
        except NotFoundError as error:
            raise InvalidRequestError(
                str(error), param="previous_response_id", code="previous_response_not_found"
            ) from None
        return previous.history, previous.record.path, previous.record.users
    # Nothing is there yet. It is read anyway, so that a store that is down refuses at once.
    return await histories.open(secrets.token_hex(16)), Path(), []


async def _read_system_prompt(history: History, path: Path) -> list[Item]:
    items = []
    size = 0
    async for _, item in history.items(path.system):
        items.append(item)
        size += item.size
        if size > MAX_BYTES:
            raise _too_long("The stored system prompt")
    return items


def _split(
    stored_system: list[Item], path: Path, continuation: Continuation
) -> tuple[list[Message], list[Message], list[Item]]:
    """Returns this turn's system prompt, the new messages after it, and the items to store."""
    items = continuation.items
    new = Chat.of([item.message for item in items])
    stored = [item.message for item in stored_system]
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


async def _read_back(history: History, path: Path, start: int, context: int) -> _Read:
    """Reads back to the position `start`, or until the turns read more than fill the context."""
    items: list[tuple[int, Item]] = []
    characters_left = context * CHARACTERS_PER_TOKEN
    bytes_left = MAX_BYTES
    async for position, item in history.items(
        path.positions(start, sys.maxsize, newest_first=True)
    ):
        bytes_left -= item.size
        if bytes_left < 0:
            return _Read(items[::-1], is_whole=False, is_cut=True)
        if item.is_system_prompt:
            continue
        items.append((position, item))
        characters_left -= item.characters + FRAMING_CHARACTERS
        if characters_left < 0 and item.message.role == "user":
            return _Read(items[::-1], is_whole=False, is_cut=False)
    return _Read(items[::-1], is_whole=start == 0, is_cut=False)


def _whole_turns(read: _Read, path: Path) -> _Window:
    messages = [item.message for _, item in read.items]
    starts = turn_starts(message.role for message in messages)
    start_positions = [read.items[index][0] for index in starts]
    if read.is_whole:
        return _Window(messages, start_positions, skipped_turns=0)
    # What comes before the first turn is an answer whose question was deleted, or was not read.
    whole_turns = messages[starts[0] :] if starts else []
    skipped_turns = max(path.turns - len(starts), int(read.is_cut))
    return _Window(whole_turns, start_positions, skipped_turns)


def _size(items: list[Item]) -> int:
    return sum(item.size for item in items)


def _characters(messages: list[Message]) -> int:
    return sum(len(message.content) for message in messages)


def _too_long(what: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"{what} of this conversation is over {MAX_BYTES // 2**20} MB. Delete some of its items.",
        param="conversation",
        code="context_length_exceeded",
    )
