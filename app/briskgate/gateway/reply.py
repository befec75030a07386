"""One request's view of a generation: its stream of deltas, and its own ids."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from msgspec.structs import replace

from briskgate.chat.messages import to_json
from briskgate.gateway.accounts.book import Bill, Owed
from briskgate.gateway.cache.responses import Source
from briskgate.gateway.events import CallPiece, Completion, Delta, Usage, merge
from briskgate.gateway.generation import Outcome
from briskgate.gateway.history.continuation import Answer
from briskgate.gateway.history.records import Item, StoredCall, with_written
from briskgate.gateway.history.references import item_id
from briskgate.gateway.history.responses import response_id
from briskgate.gateway.history.turn import Turn
from briskgate.gateway.limits import Charge
from briskgate.gateway.meter import Meter

FIRST_TICK_SECONDS = 1
TICK_SECONDS = 5
UNTAKEN_SECONDS = 10


class Reply:
    """Ends exactly once. Workers never wait for a reader: a slow one gets its deltas merged."""

    def __init__(
        self, model: str, source: Source, turn: Turn, charge: Charge, bill: Bill, meter: Meter
    ) -> None:
        generation = source.generation
        self.model = model
        self.cache = source.result
        self.similarity = source.similarity
        self.choices = generation.choices
        self.usage = generation.usage
        self.allowances = charge.allowances
        self.created_at = int(time.time())
        self.outcome: Outcome | None = None

        self._generation = generation
        self._cache_key = source.key
        self._turn = turn
        self._charge = charge
        self._bill = bill
        self._meter = meter
        self._nonce = secrets.token_hex(12)
        self._has_token = False
        self._has_spoken_since_tick = False
        self._ended_at: int | None = None
        self._changed = asyncio.Event()
        self._ticker: asyncio.TimerHandle | None = None
        generation.payer = generation.payer or self
        bill.read = self._owed
        generation.follow(self)
        if generation.is_relayed and not self.outcome:
            self._ticker = asyncio.get_running_loop().call_later(FIRST_TICK_SECONDS, self._tick, 1)

    @property
    def dropped_turns(self) -> int:
        return self._turn.skipped_turns + self._generation.dropped_turns

    @property
    def dropped_fields(self) -> list[str]:
        return self._generation.dropped_fields

    @property
    def response_id(self) -> str:
        return response_id(self._turn.history_id, self._nonce)

    def call_id(self, choice: int, piece: CallPiece) -> str:
        """An upstream's own stands. Else replies that share a generation have different ids."""
        return piece.id or f"call_{self._nonce}{choice:02x}{piece.index:02x}"

    async def accepted(self, on_wait: "OnWait | None" = None) -> None:
        """Raises RequestError if a worker or upstream refuses it before its first token."""
        while self._generation.may_be_refused and not (self._has_token or self.outcome):
            await self._changed.wait()
            if not (self._has_token or self.outcome):  # then it was a tick
                self._changed.clear()
                if on_wait and not self._generation.due:
                    self._generation.has_sent_headers = True
                    await on_wait(self)
        if self._generation.error and not self._has_token:
            raise self._generation.error

    async def stream(self) -> AsyncIterator[list[Delta]]:
        """Yields one delta for each choice that has grown. Raises RequestError if the reply fails.

        It yields none every few seconds, while an upstream is silent.
        The turn is stored before the last deltas, so a client that has them can rely on it.
        """
        deltas = self._generation.deltas
        read = 0
        has_ended = False
        while not has_ended:
            await self._changed.wait()
            self._changed.clear()
            has_ended = self.outcome is not None
            if self.outcome == "completed" and self._turn.is_stored:
                await self._turn.store(self.answer())
            unread = deltas[read:]
            read += len(unread)
            if unread or (self._ticker and not has_ended):
                yield merge(unread)
        if self._generation.error:
            raise self._generation.error

    async def completion(self) -> Completion:
        return await self._generation.whole_completion()

    def answer(self) -> Answer:
        """The reply so far, in the form that history keeps. Only for a reply with one choice."""
        (choice,) = self._generation.completion().choices or [Delta(0, "")]
        return Answer(
            response_id=self.response_id,
            model=self.model,
            created_at=self.created_at,
            ended_at=self._ended_at,
            choice=choice,
            items=self._items(choice),
            usage=self.usage,
            dropped_turns=self.dropped_turns,
            cache_key=self._cache_key,
        )

    def close(self) -> None:
        """Cancels it, unless it has ended. The generation goes on if another request follows it."""
        if not self.outcome:
            self._generation.leave(self)
            self.on_end("cancelled")

    def on_token(self, index: int, *, is_visible: bool) -> None:
        self._meter.on_token(index)
        if is_visible or not self._has_token:
            self._changed.set()
        self._has_token = True
        self._has_spoken_since_tick |= is_visible

    def on_end(self, outcome: Outcome) -> None:
        """It is measured and charged now and not when it is closed, since a client may read slowly.

        One that is dropped before its first token pays for its prompt, which was being computed.
        One that failed by then leaves the charge open for the fallback model's reply.
        """
        self.outcome = outcome
        self._ended_at = int(time.time())
        self._changed.set()
        if self._ticker:
            self._ticker.cancel()
        self._meter.end(outcome)
        generation = self._generation
        has_tokens = self.usage.prompt_tokens + self.usage.completion_tokens
        if outcome == "failed" and not (has_tokens or generation.has_expired):
            self._bill.settle(None)
            return
        usage, saved = self._owed()
        self._charge.settle(usage.prompt_tokens + usage.completion_tokens)
        self._bill.settle((usage, saved))
        if generation.payer is self:
            generation.payer = None
            generation.paid = replace(usage)

    def _owed(self) -> Owed:
        generation = self._generation
        usage = self.usage
        if not usage.prompt_tokens + usage.completion_tokens:
            usage = Usage(prompt_tokens=generation.prompt_tokens)
        generation.payer = generation.payer or self
        return usage, generation.paid if generation.payer is self else usage

    def _tick(self, count: int) -> None:
        """Wakes the reader, to show its client a sign of life. The first sign gives up the chance
        of an error status, so it waits longer if no upstream has taken the request."""
        is_due = self._generation.is_admitted or count * FIRST_TICK_SECONDS >= UNTAKEN_SECONDS
        if is_due and not self._has_spoken_since_tick:
            self._changed.set()
        self._has_spoken_since_tick = False
        seconds = TICK_SECONDS if is_due else FIRST_TICK_SECONDS
        self._ticker = asyncio.get_running_loop().call_later(seconds, self._tick, count + 1)

    def _items(self, choice: Delta) -> list[Item]:
        """Any thought; the message, unless there are only calls; and an item for each call."""
        items = []
        if choice.reasoning:
            items.append(Item.of_thought(self._item_id("rs"), choice.reasoning))
        written = choice.extras.message if choice.extras else {}
        if choice.text or written.get("refusal") or not choice.calls:
            items.append(Item(id=self._item_id("msg"), role="assistant", parts=[choice.text]))
        items += map(self._call_item, choice.calls)
        items = with_written(items, written)
        items[-1] = replace(items[-1], is_cut_short=choice.is_cut_short)
        return items

    def _call_item(self, piece: CallPiece) -> Item:
        tool = next((each for each in self._turn.request.tools if each.name == piece.name), None)
        namespace = tool.namespace if tool else None
        return Item(
            id=self._item_id("fc", piece.index),
            role="assistant",
            parts=[],
            call=StoredCall(
                self.call_id(0, piece),
                piece.name or "",
                piece.arguments,
                namespace,
                to_json(piece.extra or {}),
            ),
            tool_kind=tool.kind if tool else "function",
        )

    def _item_id(self, prefix: str, *place: int) -> str:
        return item_id(prefix, self._turn.history_id, self._nonce + bytes(place).hex())


OnWait = Callable[[Reply], Awaitable[None]]
