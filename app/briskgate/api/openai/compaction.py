"""Compaction, for any model: it is asked for a summary, which then stands for the chat so far.

An upstream of this API gets the client's own trigger instead, and its item comes back as it is.
"""

import time

from briskgate.api.openai.listed_items import item_json
from briskgate.api.openai.response_events import ResponseFormat
from briskgate.chat.envelopes import seal, unseal
from briskgate.chat.messages import RESPONSES, Json, Message, Native, Opaque, Reasoning, Text
from briskgate.errors import GenerationError
from briskgate.gateway.events import Delta
from briskgate.gateway.history.records import Item
from briskgate.gateway.reply import Reply

TRIGGER = "compaction_trigger"
ASK = (
    "This conversation is about to be replaced by your summary of it. Write that summary now, for "
    "an assistant who will carry on from it alone. Give what the user wants, what has been done "
    "and learnt, with the exact names, paths and values that still matter, and what remains to do. "
    "Call no tool."
)
INTRODUCTION = "This is a summary of the conversation so far:"
SUMMARY = Native("summary", "{}")
QUIET_SECONDS = 5


def read_compaction(kind: str, given: Json) -> Message | None:
    """None unless the item is a trigger, or holds a summary of ours."""
    if kind == TRIGGER:
        return trigger(given)
    match unseal(given.get("encrypted_content")) if kind == "compaction" else None:
        case [Reasoning(summary)]:
            return Message.of("user", f"{INTRODUCTION}\n\n{summary}")
    return None


def trigger(given: Json) -> Message:
    return Message("user", [Opaque(TRIGGER, True, native=Native.of(RESPONSES, given)), Text(ASK)])


def asks_to_compact(items: list[Item]) -> bool:
    match items[-1].message.parts if items else None:
        case [Opaque(kind), *_]:
            return kind == TRIGGER
    return False


class CompactionFormat(ResponseFormat):
    """A response whose one item is the compaction."""

    _sent_at = 0.0

    def whole(self, deltas: list[Delta]) -> Json:
        response = super().whole(deltas)
        own = [item for item in response["output"] if item.get("type") == "compaction"]
        return response | {"output": own or [self._summary()]}

    def chunks(self, deltas: list[Delta]) -> list[Json]:
        if time.monotonic() < self._sent_at + QUIET_SECONDS:
            return []
        self._sent_at = time.monotonic()
        return [self._progress("in_progress")]

    def closing_chunks(self) -> list[Json]:
        response = self.whole([])
        events = [
            {"type": f"response.output_item.{stage}", "output_index": index, "item": item}
            for index, item in enumerate(response["output"])
            for stage in ("added", "done")
        ]
        return [*events, {"type": f"response.{response['status']}", "response": response}]

    def _summary(self) -> Json:
        choice = self.reply.answer().choice
        if choice.is_cut_short or not choice.text.strip():
            message = f"The model gave no whole summary: it stopped with {choice.stop_reason}."
            raise GenerationError(message, code="compaction_failed")
        part = Reasoning(choice.text, native=SUMMARY)
        return {
            "type": "compaction",
            "id": self.reply.item_id(part, 0),
            "encrypted_content": seal([part]),
        }


class CompactedFormat(CompactionFormat):
    """The answer of /v1/responses/compact, which keeps what the user said."""

    def __init__(self, reply: Reply, given: list[Item]) -> None:
        super().__init__(reply, {})
        self._given = given

    def whole(self, deltas: list[Delta]) -> Json:
        response = super().whole(deltas)
        asked = (item for item in self._given if item.message.role == "user")
        kept = [item for item in asked if not item.message.content.startswith(INTRODUCTION)]
        ids = (self.reply.item_id(Text(""), number) for number in range(1, len(kept) + 1))
        output = [item_json(Item(item.message, id_)) for item, id_ in zip(kept, ids, strict=True)]
        output += response["output"]
        head = {name: response[name] for name in ("id", "created_at", "usage")}
        return head | {"object": "response.compaction", "output": output}
