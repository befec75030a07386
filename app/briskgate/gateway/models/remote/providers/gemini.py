"""Google's Gemini API."""

import json
import mimetypes
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import ClassVar
from urllib.parse import quote

import msgspec
import pydantic_core

from briskgate.chat.messages import (
    ANTHROPIC,
    Chat,
    Json,
    Media,
    Message,
    Opaque,
    Part,
    Refusal,
    Text,
    ToolCall,
    fields_in,
)
from briskgate.chat.writing import partial_object, without_blanks
from briskgate.gateway.events import Fragment, PartKind, Piece, StopReason, Usage
from briskgate.gateway.models.remote.adapting import objects_in
from briskgate.gateway.models.remote.errors import AttemptError, read_error_event
from briskgate.gateway.models.remote.listing import Listing, find_entry
from briskgate.gateway.models.remote.logprobs import Logprobs, read_logprobs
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
    to_vector,
    typed,
)
from briskgate.gateway.pooling import Vector
from briskgate.gateway.request import BUDGETS, Need, Request
from briskgate.hashing import digest

GEMINI = "gemini"
SIGNATURE = "thoughtSignature"
FOREIGN_CALL = "skip_thought_signature_validator"  # Google's signature for another model's call
BY_BUDGET = re.compile(r"gemini-[12]\b")  # these take no level of thinking, and demand no signature
MOST_STOP_SEQUENCES = 5
LEAST_BUDGET = 512
EMBEDDING_FIELDS = {"dimensions": "outputDimensionality", "task_type": "taskType", "title": "title"}
REASONS: dict[str, StopReason] = {
    "STOP": "end_token",
    "MAX_TOKENS": "max_tokens",
    **dict.fromkeys(
        ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR"),
        "content_filter",
    ),
    **dict.fromkeys(
        ("IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION"), "content_filter"
    ),
}


class _Embedding(msgspec.Struct):
    values: msgspec.Raw


class _Embeddings(msgspec.Struct):
    embeddings: list[_Embedding]


class Gemini(Provider):
    dialect = GEMINI
    options: ClassVar = {
        "temperature": "temperature",
        "top_p": "topP",
        "top_k": "topK",
        "presence_penalty": "presencePenalty",
        "frequency_penalty": "frequencyPenalty",
        **dict.fromkeys(("logprobs", "seed", "n"), ""),
    }
    count_field = "totalTokens"
    most_inputs = 100
    names_stop_sequence = False

    @property
    def _name(self) -> str:
        return self.model if "/" in self.model else f"models/{self.model}"

    def credentials(self, key: str) -> dict[str, str]:
        return without_blanks({"x-goog-api-key": key})

    def build(self, request: Request, listing: Listing) -> Outgoing:
        chat = request.chat or Chat([])
        contents = _contents(chat.messages)
        if not BY_BUDGET.search(self.model):
            _sign_foreign_calls(contents)
        system = [each for message in chat.system for each in _parts(message.parts)]
        optional = {
            "systemInstruction": system and {"parts": system},
            "generationConfig": self._config(request),
        }
        body = {"contents": contents} | without_blanks(optional) | _tools(request)
        dropped = self.hints_left_out(request)
        dropped += ["name"] if any(message.name for message in chat.messages) else []
        return Outgoing(f"{quote(self._name)}:streamGenerateContent?alt=sse", body, dropped)

    def reader(self, request: Request, issuer: str) -> StreamReader:
        return ResponseReader(issuer, is_parallel=request.output.is_parallel)

    def read_error(self, status: int, headers: Mapping[str, str], body: bytes) -> AttemptError:
        """A wrong key is a 400 here, and the time to wait is in the error's details."""
        error = super().read_error(status, headers, body)
        if b"API_KEY_INVALID" in body:
            error.status = 401
        elif error.status == 429 and (
            delay := re.search(rb'"retryDelay": ?"([0-9]{1,3})[.s]', body)
        ):
            error.cooldown_seconds = int(delay[1]) + 1
        return error

    def adapt(self, outgoing: Outgoing, error: AttemptError) -> list[str] | None:
        """An alias does not show which way its model is asked to think."""
        body = outgoing.body
        config = body.get("generationConfig", {}).get("thinkingConfig", {})
        if "thinkingLevel" in config and re.search(
            r"thinking.?level", error.message, re.IGNORECASE
        ):
            config["thinkingBudget"] = max(
                LEAST_BUDGET, BUDGETS[config.pop("thinkingLevel").lower()]
            )
            return []
        if config and re.search("thinking", error.message, re.IGNORECASE):  # it cannot, or it must
            del body["generationConfig"]["thinkingConfig"]
            return ["thinking"]
        return None

    async def probe(self, get: Get) -> tuple[int, Listing | None]:
        for path in (quote(self._name), "models"):
            status, body = await get(path)
            if model := find_entry(body, "models", "name", self._name):
                return status, Listing(
                    context=count(model, "inputTokenLimit") or None,
                    weights=digest(repr((model["name"], model.get("version")))),
                    most_output=count(model, "outputTokenLimit") or None,
                )
        return status, None

    def counting(self, outgoing: Outgoing) -> tuple[str, Json]:
        body = {"generateContentRequest": outgoing.body | {"model": self._name}}
        return f"{quote(self._name)}:countTokens", body

    def pooling(self, path: str, body: Json) -> tuple[str, Json] | None:
        if path != "embeddings":
            return None
        for name in body.keys() - EMBEDDING_FIELDS.keys() - {"input", "encoding_format", "user"}:
            raise Need(name).refusal("Gemini's API")
        if not all(isinstance(each, str) for each in body["input"]):
            raise Need("input", problem="input: Gemini's API takes text, not token ids.").refusal(
                ""
            )
        options = {theirs: body[ours] for ours, theirs in EMBEDDING_FIELDS.items() if ours in body}
        requests = [
            {"model": self._name, "content": {"parts": [{"text": text}]}, **options}
            for text in body["input"]
        ]
        return f"{quote(self._name)}:batchEmbedContents", {"requests": requests}

    def read_vectors(self, reply: bytes) -> tuple[list[Vector], None]:
        embeddings = msgspec.json.decode(reply, type=_Embeddings).embeddings
        return [to_vector(each.values) for each in embeddings], None

    def _config(self, request: Request) -> Json:
        """Penalties of 0 are left out, since some models refuse even those."""
        config = {
            k: v for k, v in self.sampling(request).items() if v or k in ("temperature", "topP")
        }
        if config.get("topK", 0) < 0:
            del config["topK"]
        # Gemini does not say which it met. A Messages client is told, so the gateway finds them.
        stops = [] if request.dialect == ANTHROPIC else request.stop.sequences
        config |= {
            "maxOutputTokens": request.max_tokens,
            "candidateCount": request.n if request.n > 1 else None,
            "seed": None if request.seed is None else (request.seed + 2**31) % 2**32 - 2**31,
            "stopSequences": stops[:MOST_STOP_SEQUENCES],
            "thinkingConfig": self._thinking(request),
        }
        if (alternatives := request.sampling.logprobs) is not None:
            config |= {"responseLogprobs": True, "logprobs": alternatives or None}
        if schema := request.output.schema:
            config["responseMimeType"] = "application/json"
            config["responseJsonSchema"] = (
                None if schema == '{"type": "object"}' else json.loads(schema)
            )
        return without_blanks(config)

    def _thinking(self, request: Request) -> Json:
        effort = request.reasoning_effort
        if effort == "none":
            return {"thinkingBudget": 0}
        if budget := request.reasoning_budget:
            return {"thinkingBudget": budget, "includeThoughts": True}
        if not effort:
            return {"includeThoughts": True} if request.wants_reasoning else {}
        effort = effort if effort in BUDGETS else "high"
        if BY_BUDGET.search(self.model):
            return {"thinkingBudget": max(LEAST_BUDGET, BUDGETS[effort]), "includeThoughts": True}
        return {"thinkingLevel": effort.upper(), "includeThoughts": True}


def _tools(request: Request) -> Json:
    output = request.output
    tools = request.tools if output.must_call else callable_tools(request)
    if not tools:
        return {}
    functions = [
        without_blanks({"name": tool.name, "description": tool.description})
        | {"parametersJsonSchema": pydantic_core.from_json(tool.parameters)}
        for tool in tools
    ]
    config: Json = {"mode": "VALIDATED" if any(tool.is_strict for tool in tools) else "AUTO"}
    if output.must_call:
        config = {"mode": "ANY", "allowedFunctionNames": output.callable}
    return {
        "tools": [{"functionDeclarations": functions}],
        "toolConfig": {"functionCallingConfig": config},
    }


def _contents(messages: list[Message]) -> list[Json]:
    """All of a step's results are one content, in the order of its calls."""
    contents: list[Json] = []
    calls: dict[str, ToolCall] = {}
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            contents.append({"role": "user", "parts": _results(list(run), calls)})
            continue
        for message in run:
            calls = {call.id: call for call in message.calls} or calls
            if parts := _parts(message.parts):
                contents.append(
                    {"role": "model" if message.role == "assistant" else "user", "parts": parts}
                )
    return contents


def _results(messages: list[Message], calls: dict[str, ToolCall]) -> list[Json]:
    places = {id_: place for place, id_ in enumerate(calls)}
    parts = []
    for message in sorted(messages, key=lambda each: places.get(each.call_id or "", 0)):
        if not (call := calls.get(message.call_id or "")):
            problem = "messages: Gemini's API takes a tool's result only after its call."
            raise Need("messages", problem=problem).refusal("")
        text = "\n".join(part.text for part in message.parts if isinstance(part, Text))
        response = {"error" if message.is_error else "output": text}
        parts.append({"functionResponse": {"id": call.id, "name": call.name, "response": response}})
    return parts + _parts([part for message in messages for part in message.media])


def _parts(given: Sequence[Part]) -> list[Json]:
    """A signature is a part of its own here. It belongs to the call after it, or else to the text
    before it. Reasoning is not sent, since a signature stands for that."""
    parts: list[Json] = []
    signature: Json = {}
    for part in given:
        if isinstance(part, ToolCall):
            call = {"id": part.id, "name": part.name, "args": partial_object(part.arguments)}
            parts.append({"functionCall": call} | signature)
            signature = {}
        elif isinstance(part, Text | Refusal) and part.text:
            parts.append({"text": part.text})
        elif isinstance(part, Media):
            parts.append(_media(part))
        elif isinstance(part, Opaque) and part.kind == SIGNATURE:
            signature = fields_in(GEMINI, part.native)
        elif isinstance(part, Opaque):
            parts.append(fields_in(GEMINI, part.native))
    if signature:
        parts.append((parts.pop() if parts and "text" in parts[-1] else {"text": ""}) | signature)
    return parts


def _media(part: Media) -> Json:
    if inline := part.inline:
        return {"inlineData": {"mimeType": inline[0], "data": inline[1]}}
    if not part.url:
        raise Need("file_id").refusal("Gemini's API")
    usual = "image/jpeg" if part.kind == "image" else "application/pdf"
    guessed, _ = mimetypes.guess_type(part.url.partition("?")[0])
    return {"fileData": {"mimeType": guessed or usual, "fileUri": part.url}}


def _sign_foreign_calls(contents: list[Json]) -> None:
    """The first call of each step since the last question must have a signature."""
    for content in reversed(contents):
        parts = content["parts"]
        if content["role"] == "user" and "functionResponse" not in parts[0]:
            return
        if first := next((part for part in parts if "functionCall" in part), None):
            first.setdefault(SIGNATURE, FOREIGN_CALL)


class ResponseReader(StreamReader):
    """Gemini cannot be told to make one call only, so any others are left out here."""

    def __init__(self, issuer: str, *, is_parallel: bool) -> None:
        self._issuer = issuer
        self._is_parallel = is_parallel
        self._calls: Counter[int] = Counter()  # by choice

    def read(self, data: bytes) -> Chunk:
        fields = parse_event(data)
        if fields.get("error"):
            raise read_error_event(fields)
        steps = list(map(self._read_candidate, take(list, fields, "candidates") or ()))
        if (take(dict, fields, "promptFeedback") or {}).get("blockReason"):
            steps = [Step(reason="content_filter")]
        usage = take(dict, fields, "usageMetadata")
        return Chunk(steps, _read_usage(usage) if usage else None)

    def _read_candidate(self, given: object) -> Step:
        fields = typed(dict, given, "a candidate") or {}
        step = Step(choice=take(int, fields, "index") or 0)
        for part in take(list, take(dict, fields, "content") or {}, "parts") or ():
            step.pieces += self._read_part(step.choice, typed(dict, part, "a part") or {})
        step.logprobs = _read_logprobs(take(dict, fields, "logprobsResult"))
        if reason := take(str, fields, "finishReason"):
            if reason.startswith("MALFORMED_"):
                raise AttemptError("its model wrote a malformed call or response")
            step.reason = REASONS.get(reason, "interrupted")
        return step

    def _read_part(self, choice: int, part: Json) -> Iterator[tuple[Hashable, Piece]]:
        if (
            "functionCall" not in part
            and "text" not in part
            and part.keys() - {SIGNATURE, "thought"}
        ):
            yield self._opaque(next(name for name in part if name != SIGNATURE)[:50], part)
            return
        signature = take(str, part, SIGNATURE)
        call = take(dict, part, "functionCall")
        if call is not None and self._calls[choice] and not self._is_parallel:
            return
        if text := take(str, part, "text"):
            kind: PartKind = "reasoning" if part.get("thought") else "text"
            yield kind, Piece(kind, text)
        if signature:
            yield self._opaque(SIGNATURE, {SIGNATURE: signature})
        if call is not None:
            self._calls[choice] += 1
            arguments = msgspec.json.encode(take(dict, call, "args") or {}).decode()
            name = take(str, call, "name") or ""
            yield object(), Piece("call", arguments, name=name, id=take(str, call, "id"))

    def _opaque(self, kind: str, fields: Json) -> tuple[Hashable, Piece]:
        return object(), Piece(
            "opaque", name=kind, native=Fragment(GEMINI, fields, issuer=self._issuer)
        )


def _read_logprobs(given: Json | None) -> Logprobs | None:
    def entry(candidate: Json) -> Json:
        return {"token": candidate.get("token", ""), "logprob": candidate.get("logProbability", 0)}

    if not given:
        return None
    entries = list(map(entry, objects_in(given.get("chosenCandidates"))))
    for each, top in zip(entries, objects_in(given.get("topCandidates")), strict=False):
        each["top_logprobs"] = list(map(entry, objects_in(top.get("candidates"))))
    return read_logprobs({"content": entries})


def _read_usage(given: Json) -> Usage:
    reasoning = count(given, "thoughtsTokenCount")
    return Usage(
        count(given, "promptTokenCount") + count(given, "toolUsePromptTokenCount"),
        count(given, "cachedContentTokenCount"),
        completion_tokens=count(given, "candidatesTokenCount") + reasoning,
        reasoning_tokens=reasoning,
    )


PROVIDER = Gemini
