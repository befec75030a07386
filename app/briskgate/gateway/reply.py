"""One request's view of a generation: its stream of deltas, and its own ids."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import cached_property
from typing import cast

from msgspec.structs import replace

from briskgate.chat.items import item_fields, split_items
from briskgate.chat.messages import Message, Part, Reasoning, Text, ToolCall
from briskgate.gateway.cache.responses import Source
from briskgate.gateway.events import Delta, PassedOver, Usage
from briskgate.gateway.folding import merge, to_message
from briskgate.gateway.generation import Outcome
from briskgate.gateway.history.records import Item
from briskgate.gateway.history.references import item_id
from briskgate.gateway.history.responses import response_id
from briskgate.gateway.history.turn import Answer, Turn
from briskgate.gateway.limits import Allowance


class Reply:
    """Ends exactly once. Workers never wait for a reader: a slow one gets its deltas merged."""

    def __init__(
        self,
        model: str,
        source: Source,
        turn: Turn,
        allowances: list[Allowance],
        passed_over: Sequence[PassedOver],
    ) -> None:
        self.model = model
        self.source = source
        self.generation = source.generation
        self.allowances = allowances
        self.created_at = int(time.time())
        self.outcome: Outcome | None = None
        self.has_token = False
        self.token_listeners: list[Callable[[int], None]] = []
        self.end_listeners: list[Callable[[Outcome], None]] = []

        self._turn = turn
        self._passed_over = passed_over
        self._ended_at: int | None = None
        self._changed = asyncio.Event()

    def __enter__(self) -> None:
        self.generation.follow(self)

    def __exit__(self, *_: object) -> None:
        """Cancels it, unless it has ended. The generation goes on if another request follows it."""
        if not self.outcome:
            self.generation.leave(self)
            self.on_end("cancelled")

    @property
    def usage(self) -> Usage:
        return self.generation.usage

    @property
    def dropped_turns(self) -> int:
        return self._turn.skipped_turns + self.generation.dropped_turns

    @property
    def passed_over(self) -> list[PassedOver]:
        is_replayed = self.source.result in ("hit", "semantic")
        return [*self._passed_over, *(() if is_replayed else self.generation.passed_over)]

    @property
    def response_id(self) -> str:
        return response_id(self._turn.history_id, self._nonce)

    async def accepted(self, on_wait: "OnWait | None") -> None:
        """Raises RequestError if a worker or upstream refuses it before its first token."""
        generation = self.generation
        while generation.may_be_refused and not (self.has_token or self.outcome):
            await self._changed.wait()
            if not (self.has_token or self.outcome):
                self._changed.clear()
                if on_wait and not generation.due:
                    generation.finalize_prompt()
                    await on_wait(self)
        if generation.error and not self.has_token:
            raise generation.error

    async def stream(self) -> AsyncIterator[list[Delta]]:
        """Yields one delta for each choice that has grown, and none if it was only woken. Raises
        RequestError if the reply fails."""
        deltas = self.generation.deltas
        read = 0
        has_ended = False
        is_first = True
        while not has_ended:
            await self._changed.wait()
            self._changed.clear()
            has_ended = self.outcome is not None
            unread = deltas[read:]
            read += len(unread)
            if unread or not (has_ended or (is_first and self.has_token)):
                yield merge(unread)
            is_first = is_first and not self.has_token
        if self.generation.error:
            raise self.generation.error

    def wake(self) -> None:
        self._changed.set()

    def named(self, call: ToolCall, choice: int, number: int) -> ToolCall:
        """As its client knows it. An upstream's id stands, unless the chat has used that already.
        Replies that share a generation have different ones."""
        tool = next((each for each in self._turn.request.tools if each.name == call.name), None)
        if tool:
            call = replace(call, kind=tool.kind, namespace=tool.namespace)
        if call.id and call.id not in self._earlier_call_ids:
            return call
        return replace(call, id=f"call_{self._nonce}{choice:02x}{number:02x}")

    def message(self, choice: Delta) -> Message:
        message = to_message(choice.pieces)
        places = (at for at, part in enumerate(message.parts) if isinstance(part, ToolCall))
        for number, at in enumerate(places):
            message.parts[at] = self.named(cast(ToolCall, message.parts[at]), choice.index, number)
        return message

    def item_id(self, first: Part, number: int) -> str:
        """Of the output item that starts with this part."""
        nonce = f"{self._nonce}{number:04x}"
        return item_id(first, item_fields(first).get("id"), self._turn.history_id, nonce)

    def answer(self) -> Answer:
        """The reply so far, in the form that history keeps. Only for a reply with one choice."""
        (choice,) = merge(self.generation.deltas) or [Delta(0)]
        message = self.message(choice)
        if all(isinstance(part, Reasoning) for part in message.parts):
            message.parts.append(Text(""))
        items = [
            Item(each, self.item_id(each.parts[0], number))
            for number, each in enumerate(split_items(message))
        ]
        items[-1] = replace(items[-1], is_cut_short=choice.is_cut_short)
        return Answer(
            response_id=self.response_id,
            model=self.model,
            created_at=self.created_at,
            ended_at=self._ended_at,
            choice=choice,
            items=items,
            usage=self.usage,
            dropped_turns=self.dropped_turns,
            cache_key=self.source.key,
        )

    def on_token(self, index: int, *, is_visible: bool) -> None:
        for listener in self.token_listeners:
            listener(index)
        if is_visible or not self.has_token:
            self._changed.set()
        self.has_token = True

    def on_end(self, outcome: Outcome) -> None:
        """Its listeners hear of it now and not when it is left, since a client may read slowly."""
        self.outcome = outcome
        self._ended_at = int(time.time())
        self._changed.set()
        for listener in self.end_listeners:
            listener(outcome)
        # They refer to this reply, and in a cycle the whole request would wait for the collector.
        self.token_listeners = []
        self.end_listeners = []

    @cached_property
    def _nonce(self) -> str:
        return secrets.token_hex(12)

    @cached_property
    def _earlier_call_ids(self) -> set[str]:
        chat = self._turn.request.chat
        return {call.id for each in chat.messages for call in each.calls} if chat else set()


OnWait = Callable[[Reply], Awaitable[None]]
