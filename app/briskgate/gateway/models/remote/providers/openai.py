"""OpenAI's chat and text completions, which most servers speak, each in its own way."""

import contextlib
import json
import re
from collections.abc import Hashable, Iterator
from itertools import groupby
from typing import Any, ClassVar, NamedTuple, get_args

import aiohttp
import msgspec
from msgspec.structs import replace

from briskgate.chat.messages import ANTHROPIC, OPENAI, RESPONSES, Chat, Json, Media, Message
from briskgate.chat.reading import SIGNED_FIELDS
from briskgate.chat.writing import strict_tool_json, whole_message_json, without_blanks
from briskgate.gateway.events import Fragment, Level, Piece, StopReason, Usage
from briskgate.gateway.models.remote.adapting import fit_effort, unknown_names
from briskgate.gateway.models.remote.errors import AttemptError, read_error_event
from briskgate.gateway.models.remote.listing import Listing, read_loaded_context
from briskgate.gateway.models.remote.logprobs import read_logprobs
from briskgate.gateway.models.remote.provider import (
    Chunk,
    Get,
    Outgoing,
    Provider,
    Step,
    StreamReader,
    callable_tools,
    count,
    parse_event,
    take,
    typed,
    without_nulls,
)
from briskgate.gateway.request import Need, Output, Request
from briskgate.hashing import digest
from briskgate.settings.sampling import SamplingFields
from briskgate.sse import DONE

CONTENT = re.compile(rb'"content": ?("(?:[^"\\]++|\\.)*+")')
STRING = msgspec.json.Decoder(str)
ANY_OBJECT = {"type": "object"}
OWN_FORMAT_FIELDS = ("response_format", "text.format", "output_config.format")
# Responses is a sibling of this API, so its other fields are passed on, but for these.
ONLY_RESPONSES = ("background", "context_management", "moderation", "prompt", "tool_choice")
SHARED_WITH_RESPONSES = (
    *("user", "safety_identifier", "structured_outputs", "json_schema", "grammar"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
NO_USE_IN_CHAT = ("client_metadata",)
MAX_USER_CHARACTERS = 64
ONLY_ANTHROPIC = ("container", "mcp_servers", "tool_choice")  # its other fields are left out
# The gateway writes these itself. `obfuscation` is padding, which is new in each chunk.
ENVELOPE = ("id", "object", "created", "model", "obfuscation")
REASONS: dict[str, StopReason] = {
    **{reason: reason for reason in get_args(StopReason)},
    **dict.fromkeys(("stop", "eos", "eos_token", "end_turn"), "end_token"),
    "length": "max_tokens",
    "model_length": "context_length",
    "function_call": "tool_calls",
}


class OpenAi(Provider):
    dialect = OPENAI
    options: ClassVar = {name: name for name in SamplingFields.model_fields} | dict.fromkeys(
        ("chat_template_kwargs", "min_tokens", "logprobs", "logit_bias"), ""
    )

    def unmet(self, request: Request) -> Iterator[Need]:
        refused = {ANTHROPIC: ONLY_ANTHROPIC, RESPONSES: ONLY_RESPONSES}.get(
            request.dialect or "", ()
        )
        if refused and request.origin:
            yield from (need for need in request.origin.needs if need.param in refused)

    def build(self, request: Request, listing: Listing) -> Outgoing:
        dropped: list[str] = []
        if (body := self.own_fields(request)) is None:
            body = self._translated(request, dropped)
        if request.max_tokens is not None:
            body["max_tokens"] = request.max_tokens
        body |= {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        if not (chat := request.chat):
            prompts = request.prompts
            body.setdefault("prompt", prompts if prompts[1:] else prompts[0])
            return Outgoing("completions", body, dropped)
        if body.get("continue_final_message"):
            body.setdefault("add_generation_prompt", False)  # vLLM refuses its own default
        if chat.variables:
            body["chat_template_kwargs"] = json.loads(chat.variables)
        if not request.truncate and listing.server == "briskgate":
            body["truncation"] = "disabled"
        messages = chat.system + chat.messages
        if request.dialect != OPENAI:
            messages = list(_with_media_after_results(_with_one_system_message(chat)))
        body["messages"] = list(map(whole_message_json, messages))
        return Outgoing("chat/completions", body, dropped)

    def reader(self, request: Request, issuer: str) -> StreamReader:
        return ChunkReader(issuer)

    def adapt(self, outgoing: Outgoing, error: AttemptError) -> list[str] | None:
        """OpenAI's reasoning models want a newer name for the limit. Other servers ignore that one,
        so it is never tried first."""
        body = outgoing.body
        is_named = "max_completion_tokens" in error.message or error.param == "max_tokens"
        is_refused = error.code == "unsupported_parameter" or unknown_names(error)
        if is_named and is_refused and body.keys() >= {"max_tokens", "messages"}:
            body["max_completion_tokens"] = body.pop("max_tokens")
            return []
        if outgoing.is_translated and fit_effort(body, "reasoning_effort", error):
            return ["reasoning_effort"]
        return super().adapt(outgoing, error)

    async def probe(self, get: Get) -> tuple[int, Listing | None]:
        """A proxy before Ollama may not pass its own path on, which is no sign of ill health."""
        status, listing = await super().probe(get)
        if listing and listing.server == "ollama":
            with contextlib.suppress(aiohttp.ClientError, OSError):
                _, loaded = await get("../api/ps")
                listing = listing._replace(context=read_loaded_context(loaded, self.model))
        return status, listing

    def _translated(self, request: Request, dropped: list[str]) -> Json:
        sampling = request.sampling
        origin = request.origin
        optional = {
            "stop": request.stop.sequences,
            "seed": request.seed,
            "min_tokens": sampling.min_tokens,
            "reasoning_effort": request.nearest_effort,
            "logit_bias": {str(token): bias for token, bias in (sampling.logit_bias or {}).items()},
            "response_format": _response_format(request.output),
        }
        body = self.sampling(request) | without_blanks(optional) | _tools(request)
        if sampling.logprobs is not None:
            body |= {"logprobs": True, "top_logprobs": sampling.logprobs}
        if chat := request.chat:
            body |= _ending(chat)
        if origin and request.dialect == RESPONSES:
            fields = origin.native.fields
            fields.setdefault("verbosity", fields.get("text", {}).get("verbosity"))
            names = {*origin.other_fields, *SHARED_WITH_RESPONSES} & fields.keys()
            body |= {k: fields[k] for k in sorted(names.difference(ONLY_RESPONSES, NO_USE_IN_CHAT))}
            dropped += names.intersection(NO_USE_IN_CHAT)
        elif origin:
            if user := origin.user:
                body["user"] = user if len(user) <= MAX_USER_CHARACTERS else digest(user)
            dropped += self.hints_left_out(request)
        return body


def _with_one_system_message(chat: Chat) -> list[Message]:
    """Many servers' templates refuse any other, or leave it out. A later one joins the question or
    the result before it, so that it starts no turn."""
    parts = [part for message in chat.system for part in message.parts]
    messages = [Message("system", parts)] if parts else []
    for message in chat.messages:
        if message.role != "system":
            messages.append(message)
        elif messages and messages[-1].role in ("user", "tool"):
            messages[-1] = replace(messages[-1], parts=messages[-1].parts + message.parts)
        else:
            messages.append(Message("user", message.parts))
    return messages


def _with_media_after_results(messages: list[Message]) -> Iterator[Message]:
    """A tool's message holds only text here, and all of a turn's must come together."""
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        media = [part for each in run for part in each.media] if is_result else []
        if not media:
            yield from run
            continue
        for each in run:
            yield replace(each, parts=[part for part in each.parts if not isinstance(part, Media)])
        yield Message("user", list(media))


def _ending(chat: Chat) -> Json:
    if chat.open_message:
        return {"continue_final_message": True, "add_generation_prompt": False}
    return {} if chat.opens_reply else {"add_generation_prompt": False}


def _response_format(output: Output) -> Json | None:
    if not output.schema or output.schema_field not in OWN_FORMAT_FIELDS:
        return None
    if (schema := json.loads(output.schema)) == ANY_OBJECT:
        return {"type": "json_object"}
    named = {
        "name": output.schema_name,
        "description": output.schema_description,
        "strict": output.is_strict,
    }
    return {"type": "json_schema", "json_schema": without_nulls(named) | {"schema": schema}}


def _tools(request: Request) -> Json:
    """A client of Responses has all its tools sent, since they are part of the prompt. Any other
    has only those that may be called, under a `tool_choice` that every server takes."""
    output = request.output
    tools = request.tools if request.dialect == RESPONSES else callable_tools(request)
    if not tools:
        return {}
    mode = "required" if output.must_call else "auto"
    named = [{"type": "function", "function": {"name": name}} for name in output.callable]
    choice: object = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": named}}
    if len(named) == 1 and output.must_call and request.dialect == RESPONSES:
        choice = named[0]
    elif len(named) in (0, len(tools)):
        choice = mode if named else "none"
    fields = {"tools": list(map(strict_tool_json, tools)), "tool_choice": choice}
    return fields if output.is_parallel else fields | {"parallel_tool_calls": False}


class _Mould(NamedTuple):
    """Most chunks are the same bytes as the last but for their text, so only that is parsed."""

    before: bytes
    after: bytes
    choice: int
    fields: list[tuple[Hashable, Piece]]  # of the reply

    @classmethod
    def of(cls, data: bytes, chunk: Chunk) -> "_Mould | None":
        match chunk:
            case Chunk(
                steps=[Step(pieces=[*fields, ("text", Piece(native=None) as last)]) as step],
                usage=None,
            ) if not (step.reason or step.logprobs) and all(p.kind == "reply" for _, p in fields):
                found = CONTENT.search(data) if data.count(b'"content"') == 1 else None
                if found and _json_string(found[1]) == last.text:
                    return cls(data[: found.start(1)], data[found.end(1) :], step.choice, fields)
        return None

    def fill(self, data: bytes) -> Chunk | None:
        before, after, choice, fields = self
        if not (data.startswith(before) and data.endswith(after)):
            return None
        text = _json_string(data[len(before) : -len(after)])
        step = Step(pieces=[*fields, ("text", Piece("text", text))], choice=choice)
        return Chunk([step]) if text else None


def _json_string(data: bytes) -> str:
    """Empty if it is anything else."""
    try:
        return STRING.decode(data)
    except ValueError:
        return ""


class ChunkReader(StreamReader):
    """Each level's known fields are taken out of its object, and what is left over is passed on."""

    def __init__(self, issuer: str) -> None:
        self._issuer = issuer
        self._unfinished: set[int] = set()  # choices
        self._call_keys: dict[tuple[int, object], Hashable] = {}  # by choice, and index or id
        self._mould: _Mould | None = None

    def read(self, data: bytes) -> Chunk:
        if self._mould and (chunk := self._mould.fill(data)):
            return chunk
        chunk = self._read_whole(data)
        self._mould = _Mould.of(data, chunk)
        return chunk

    def _read_whole(self, data: bytes) -> Chunk:
        if data == DONE:  # some servers give no finish reason before it
            self.is_done = True
            return Chunk([Step(choice=each, reason="end_token") for each in self._unfinished])
        fields = parse_event(data)
        if fields.get("error") or fields.get("object") == "error":
            raise read_error_event(fields)
        choices = take(list, fields, "choices")
        usage = take(dict, fields, "usage")
        for name in ENVELOPE:
            fields.pop(name, None)
        steps = list(map(self._read_choice, choices or ()))
        if fields := without_nulls(fields):
            steps = steps or [Step()]
            for step in steps:
                step.pieces.insert(0, self._left_over("reply", fields))
        return Chunk(steps, _read_usage(usage) if usage else None)

    def _read_choice(self, given: object) -> Step:
        fields = typed(dict, given, "a choice") or {}
        if fields.get("error"):
            raise read_error_event(fields)
        step = Step(choice=take(int, fields, "index") or 0)
        message = take(dict, fields, "delta") or {}
        text = take(str, fields, "text") or ""
        step.logprobs = read_logprobs(fields.pop("logprobs", None))
        matched = fields.get("stop_reason") or fields.get("matched_stop")  # vLLM's and SGLang's
        step.reason = reason = _read_reason(fields)
        if (
            isinstance(matched, str)
            and matched != reason
            and reason in ("end_token", "stop_sequence")
        ):
            step.stop_sequence = matched

        message.pop("role", None)
        content = message.pop("content", None)
        reasoning = ""
        if isinstance(content, list):
            content, reasoning = _read_parts(content, message)
        text = text or typed(str, content, "content") or ""
        if message or reasoning:
            step.pieces += self._read_message(step.choice, text, reasoning, message)
        elif text:
            step.pieces.append(("text", Piece("text", text)))
        if fields := without_nulls(fields):
            step.pieces.append(self._left_over("choice", fields))
        if reason:
            self._unfinished.discard(step.choice)
        elif text or (step.choice not in self._unfinished and step.has_output):
            self._unfinished.add(step.choice)
        return step

    def _read_message(
        self, choice: int, text: str, reasoning: str, given: Json
    ) -> Iterator[tuple[Hashable, Piece]]:
        message = {name: value for name, value in given.items() if value not in (None, "", [])}
        calls = take(list, message, "tool_calls") or ()
        refusal = take(str, message, "refusal")
        reasoning = (take(str, message, "reasoning_content") or "") + reasoning
        own: Json = {
            name: message.pop(name)
            for name in ("reasoning", "reasoning_details")
            if name in message
        }
        if isinstance(other := own.get("reasoning"), str):  # which is passed on as well
            reasoning = reasoning or other
        if reasoning or own:
            yield "reasoning", Piece("reasoning", reasoning, native=self._fragment(own))
        if message:
            yield self._left_over("message", message)
        if text:
            yield "text", Piece("text", text)
        if refusal:
            yield "refusal", Piece("refusal", refusal)
        for call in calls:
            yield from self._read_call(choice, call)

    def _read_call(self, choice: int, given: object) -> Iterator[tuple[Hashable, Piece]]:
        fields = typed(dict, given, "a tool call") or {}
        index = take(int, fields, "index")
        id_ = take(str, fields, "id")
        function = take(dict, fields, "function") or {}
        name = take(str, function, "name")
        arguments = function.pop("arguments", None)
        if isinstance(arguments, dict):
            arguments = msgspec.json.encode(arguments).decode()
        if fields.get("type") == "function":
            del fields["type"]
        if custom := typed(dict, fields.get("custom"), "custom"):
            name = typed(str, custom.get("name"), "name")
        native = self._fragment(
            without_nulls(fields | {"function": without_nulls(function) or None})
        )
        text = typed(str, arguments, "arguments") or ""
        if text or name or native:
            key = self._call_key(choice, index, id_, has_name=bool(name))
            yield key, Piece("call", text, name=name or "", id=id_, native=native)

    def _call_key(
        self, choice: int, index: int | None, id_: str | None, *, has_name: bool
    ) -> Hashable:
        """Servers give each call an index, or all the same one, or none and an id in each piece."""
        keys = self._call_keys
        by_id = keys.get((choice, (index, id_))) if id_ else None
        key = by_id or (None if id_ and has_name else keys.get((choice, index))) or object()
        keys[choice, index] = key
        if id_ and has_name:
            keys[choice, (index, id_)] = key
        return key

    def _left_over(self, level: Level, fields: Json) -> tuple[Hashable, Piece]:
        return None, Piece(level, native=self._fragment(fields))

    def _fragment(self, fields: Json) -> Fragment | None:
        issuer = None if fields.keys().isdisjoint(SIGNED_FIELDS) else self._issuer
        return Fragment(OPENAI, fields, issuer=issuer) if fields else None


def _read_reason(choice: Json) -> StopReason | None:
    """One that has no name of ours is left in the choice, for the client to see."""
    own = choice.pop("stop_reason", None)  # Briskgate's, or vLLM's: the stop sequence or token
    if not (given := take(str, choice, "finish_reason")):
        return None
    if given in ("abort", "error"):
        raise AttemptError(f"it ended the reply with {given}")
    reason = REASONS.get(given.lower(), "interrupted")
    if reason == "interrupted" or given == "function_call":
        choice["finish_reason"] = given
    elif isinstance(own, str) and own in get_args(StopReason):
        return REASONS[own]
    return "stop_sequence" if reason == "end_token" and isinstance(own, str) else reason


def _read_parts(parts: list[Any], message: Json) -> tuple[str, str]:
    """Returns their text and their reasoning. Other kinds are left in the message, as `parts`."""
    texts = []
    thoughts = []
    for given in parts:
        part = {"type": "text", "text": given} if isinstance(given, str) else given
        part = typed(dict, part, "a part") or {}
        if part.get("type") in ("text", "output_text"):
            texts.append(take(str, part, "text") or "")
        elif part.get("type") == "thinking":  # Mistral's holds parts in turn
            thinking = part.get("thinking")
            inner = thinking if isinstance(thinking, list) else [thinking]
            thoughts.append(_read_parts(inner, {})[0])
        elif part.get("type") == "refusal":
            message["refusal"] = part.get("refusal")
        elif part:
            message["parts"] = [*(typed(list, message.get("parts"), "parts") or ()), part]
    return "".join(texts), "".join(thoughts)


def _read_usage(given: Json) -> Usage:
    """The prompt should include cached tokens, and the completion reasoning. Gemini and xAI count
    reasoning apart, which shows in a larger total or a larger detail."""
    of_prompt = given.get("prompt_tokens_details")
    of_completion = given.get("completion_tokens_details")
    total = count(given, "total_tokens")
    completion = count(given, "completion_tokens")
    prompt = count(given, "prompt_tokens") or (max(0, total - completion) if completion else 0)
    cached = count(of_prompt, "cached_tokens") or count(given, "prompt_cache_hit_tokens")
    reasoning = count(of_completion, "reasoning_tokens") or count(given, "reasoning_tokens")
    if prompt and cached > prompt:
        prompt += cached
    apart = max(0, total - prompt - completion) if prompt else 0
    if reasoning > completion + apart:
        apart = reasoning
    if completion:
        reasoning = reasoning or apart

    own = ("prompt_tokens", "completion_tokens", "total_tokens")
    others = {name: _others(value) for name, value in given.items() if value and name not in own}
    return Usage(
        prompt,
        cached,
        cache_write_tokens=count(of_prompt, "cache_write_tokens"),
        completion_tokens=completion + apart,
        reasoning_tokens=reasoning,
        native=Fragment(OPENAI, others),
    )


def _others(details: object) -> object:
    """Less nulls, and less the count of reasoning, which would be laid over ours."""
    if not isinstance(details, dict):
        return details
    return {k: v for k, v in details.items() if v is not None and k != "reasoning_tokens"}


PROVIDER = OpenAi
