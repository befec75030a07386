"""A reply as a response object, and as its stream of events."""

import itertools

from briskgate.api.openai.content import output_text
from briskgate.api.openai.items import item_json, reasoning_text
from briskgate.api.openai.logprobs import spell_logprobs
from briskgate.api.wire import Json, WireFormat, named_event
from briskgate.gateway.events import Delta
from briskgate.gateway.history.continuation import Answer
from briskgate.gateway.reply import Reply

DETAILS = {"prompt": "input_tokens_details", "completion": "output_tokens_details"}
INCOMPLETE_REASONS = {"content_filter": "content_filter", "interrupted": None}
BLANKS: dict[str, Json] = {  # an item as it is announced
    "message": {"content": []},
    "reasoning": {"content": []},
    "function_call": {"arguments": ""},
    "custom_tool_call": {"input": ""},
}
BLANK_PARTS = {
    "output_text": output_text(""),
    "reasoning_text": reasoning_text(""),
    "refusal": {"type": "refusal", "refusal": ""},
}


def describe_response(echo: Json, answer: Answer) -> Json:
    """The response object once its generation has ended, less its output."""
    choice = answer.choice
    usage = answer.usage
    ending: Json = {"status": "completed", "completed_at": answer.ended_at}
    if choice.is_cut_short:
        reason = INCOMPLETE_REASONS.get(str(choice.stop_reason), "max_output_tokens")
        ending = {"status": "incomplete", "incomplete_details": {"reason": reason}}
    counts: Json = {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
    for details in ("prompt", "completion"):
        if isinstance(more := usage.extra.get(f"{details}_tokens_details"), dict):
            counts[DETAILS[details]] |= more
    counts |= {name: value for name, value in usage.extra.items() if not name.endswith("_details")}
    return (
        _in_progress(echo, answer) | ending | {"stop_reason": choice.stop_reason, "usage": counts}
    )


def _in_progress(echo: Json, reply: Reply | Answer) -> Json:
    return echo | {
        "id": reply.response_id,
        "object": "response",
        "created_at": reply.created_at,
        "model": reply.model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
    }


def _output(answer: Answer) -> list[Json]:
    output = list(map(item_json, answer.items))
    for item in output:
        if item["type"] == "message" and item["content"][0]["type"] == "output_text":
            item["content"][0]["logprobs"] = spell_logprobs(answer.choice)
    return output


class ResponseFormat(WireFormat):
    def __init__(self, reply: Reply, echo: Json) -> None:
        """`echo` is what the response repeats of its request."""
        super().__init__(reply)
        self._echo = echo
        self._begun = _in_progress(echo, reply)
        self._announced: list[str] = []  # the ids of output items. The last is being streamed
        self._item = Json()
        self._sequence = itertools.count()

    def whole(self, deltas: list[Delta]) -> Json:
        answer = self.reply.answer()
        return describe_response(self._echo, answer) | {"output": self._in_order(answer)}

    def opening_chunks(self) -> list[Json]:
        response: Json = self._begun | {"output": []}
        return [{"type": f"response.{k}", "response": response} for k in ("created", "in_progress")]

    def chunks(self, deltas: list[Delta]) -> list[Json]:
        (delta,) = deltas
        events = []
        if delta.reasoning:
            events += self._open("reasoning")
            if self._item["type"] == "reasoning":
                events.append(self._part_event("reasoning_text.delta", delta=delta.reasoning))
        # Logprobs alone show that a message has begun, unless they may be a call's.
        has_message = delta.text or (delta.logprobs and not self._begun["tools"])
        if has_message:
            events += self._open("message")
        if self._item.get("type") == "message" and (delta.text or delta.logprobs):
            logprobs = spell_logprobs(delta)
            events.append(
                self._part_event("output_text.delta", delta=delta.text, logprobs=logprobs)
            )
        for piece in delta.calls:
            if piece.name:
                events += self._open("call")
            if piece.arguments and self._item["type"] == "function_call":
                events.append(self._event("function_call_arguments.delta", delta=piece.arguments))
        return events

    def closing_chunks(self) -> list[Json]:
        response = self.whole([])
        events = []
        while len(self._announced) < len(response["output"]):
            events += self._open("")
        ending = {"type": f"response.{response['status']}", "response": response}
        return [*events, *self._end_item(response["output"]), ending]

    def failure_chunks(self, status: int, error: Json) -> list[Json]:
        """The SDK raises only on an event that has an `error` key, and reads no further."""
        cause = error["error"]
        failure = {"code": "server_error", "message": cause["message"]}
        response = self._begun | {"status": "failed", "error": failure, "output": []}
        return [
            {"type": "response.failed", "response": response},
            cause | error | {"type": "error"},
        ]

    def events(self, chunks: list[Json]) -> bytes:
        numbered = (chunk | {"sequence_number": next(self._sequence)} for chunk in chunks)
        return b"".join(map(named_event, numbered))

    @property
    def _index(self) -> int:
        return len(self._announced) - 1

    def _in_order(self, answer: Answer) -> list[Json]:
        """Items keep the places in which they were announced, which for an upstream can be any."""
        places = {id_: at for at, id_ in enumerate(self._announced)}
        return sorted(_output(answer), key=lambda item: places.get(item["id"], len(places)))

    def _open(self, kind: str) -> list[Json]:
        """Announces the first new item whose type ends like this, if there is one."""
        if self._item.get("type") == kind:
            return []
        output = self._in_order(self.reply.answer())  # which may be further than it has been sent
        new = (each for each in output[len(self._announced) :] if each["type"].endswith(kind))
        if not (item := next(new, None)):
            return []
        events = self._end_item(output) if self._item else []
        self._announced.append(item["id"])
        self._item = item | BLANKS.get(item["type"], {}) | {"status": "in_progress"}
        events.append(self._item_event("added", self._item))
        if content := item.get("content"):
            events.append(
                self._part_event("content_part.added", part=BLANK_PARTS[content[0]["type"]])
            )
        return events

    def _end_item(self, output: list[Json]) -> list[Json]:
        item = output[self._index]
        events = []
        if item["type"] == "reasoning":
            (part,) = item["content"]
            events = [
                self._part_event("reasoning_text.done", text=part["text"]),
                self._part_event("content_part.done", part=part),
            ]
        elif item["type"] == "custom_tool_call":  # its text is within JSON until it is whole
            events = [
                self._event("custom_tool_call_input.delta", delta=item["input"]),
                self._event("custom_tool_call_input.done", input=item["input"]),
            ]
        elif item["type"] == "message":
            for at, part in enumerate(item["content"]):
                events += [each | {"content_index": at} for each in self._end_part(at, part)]
        elif item["type"] == "function_call":
            call = {"name": item["name"], "arguments": item["arguments"]}
            events = [self._event("function_call_arguments.done", **call)]
        return [*events, self._item_event("done", item)]

    def _end_part(self, index: int, part: Json) -> list[Json]:
        """Annotations and a refusal go out once they are whole."""
        events = []
        if part["type"] == "refusal":
            if index:
                events.append(self._part_event("content_part.added", part=part | {"refusal": ""}))
            events.append(self._part_event("refusal.delta", delta=part["refusal"]))
            events.append(self._part_event("refusal.done", refusal=part["refusal"]))
        else:
            for at, each in enumerate(part["annotations"]):
                added = {"annotation_index": at, "annotation": each}
                events.append(self._part_event("output_text.annotation.added", **added))
            whole = {"text": part["text"], "logprobs": part["logprobs"]}
            events.append(self._part_event("output_text.done", **whole))
        return [*events, self._part_event("content_part.done", part=part)]

    def _item_event(self, kind: str, item: Json) -> Json:
        return {"type": f"response.output_item.{kind}", "output_index": self._index, "item": item}

    def _part_event(self, kind: str, **fields: object) -> Json:
        return self._event(kind, content_index=0, **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        place = {"item_id": self._item["id"], "output_index": self._index}
        return {"type": f"response.{kind}", **place, **fields}
