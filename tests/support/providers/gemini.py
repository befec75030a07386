"""Google's Gemini API, for a model that demands its signatures back."""

import json

import pydantic
from google.genai import types

from tests.support.providers import base
from tests.support.providers.base import RefusedError, ScriptedUpstream, halves, require

FOREIGN_CALL = "skip_thought_signature_validator"
STATUSES = {400: "INVALID_ARGUMENT", 404: "NOT_FOUND", 429: "RESOURCE_EXHAUSTED"}


class _Body(pydantic.BaseModel, extra="forbid", alias_generator=pydantic.alias_generators.to_camel):
    """The SDK has a type for each member of a request, and none for the whole."""

    model: str = ""
    contents: list[types.Content]
    system_instruction: types.Content | None = None
    generation_config: types.GenerationConfig | None = None
    tools: list[types.Tool] = []
    tool_config: types.ToolConfig | None = None


class GeminiUpstream(ScriptedUpstream):
    api = "gemini"
    model = "gemini-3-scripted"
    key_headers = ("x-goog-api-key",)
    names_events = False

    def wrong_key(self):
        return RefusedError("API key not valid.", details=[{"reason": "API_KEY_INVALID"}])

    def describe(self, path):
        require(path == f"models/{self.model}", "No such model.", status=404)
        limits = {"inputTokenLimit": self.context, "outputTokenLimit": base.MOST_OUTPUT}
        return {"name": path, "version": "1"} | limits

    def other_route(self, path, body):
        if path == f"models/{self.model}:countTokens":
            _validate(body.get("generateContentRequest", body))
            return {"totalTokens": base.count_tokens(body)}
        if path != f"models/{self.model}:batchEmbedContents":
            return None
        require(len(body["requests"]) <= 100, "At most 100 requests can be in one batch.")
        contents = [types.Content.model_validate(each["content"]) for each in body["requests"]]
        return {"embeddings": [{"values": [len(each.parts[0].text), 1.0]} for each in contents]}

    def hear(self, path, heard):
        require(
            path == f"models/{self.model}:streamGenerateContent",
            f"No such route: {path}",
            status=404,
        )
        body = _validate(heard.body)
        if body.system_instruction:
            heard.system = "\n".join(part.text for part in body.system_instruction.parts)
        unanswered = []
        has_unsigned_step = False  # in the turn under way
        for content in heard.body["contents"]:
            parts = content["parts"]
            require(parts, "contents.parts must not be empty.")
            answers = [p["functionResponse"]["name"] for p in parts if "functionResponse" in p]
            require(answers == unanswered, "Each function call needs its response, in order.")
            calls = [part for part in parts if "functionCall" in part]
            unanswered = [part["functionCall"]["name"] for part in calls]
            has_unsigned_step &= bool(content["role"] == "model" or answers)
            has_unsigned_step |= bool(calls) and "thoughtSignature" not in calls[0]
            for part in parts:
                self._hear_part(part, heard)
            if text := "\n".join(p["text"] for p in parts if p.get("text") and "thought" not in p):
                heard.said.append(("assistant" if content["role"] == "model" else "user", text))
        require(not has_unsigned_step, "Function call is missing a thought_signature.")
        functions = [each for tool in body.tools for each in tool.function_declarations]
        heard.tools = {each.name: each.parameters_json_schema for each in functions}
        heard.must_call = (
            bool(body.tool_config) and body.tool_config.function_calling_config.mode == "ANY"
        )
        config = body.generation_config or types.GenerationConfig()
        heard.schema = config.response_json_schema
        heard.max_tokens = config.max_output_tokens
        if thinking := config.thinking_config:
            level = thinking.thinking_level
            heard.thinking = level.value.lower() if level else thinking.thinking_budget

    def _hear_part(self, part, heard):
        if (signature := part.get("thoughtSignature", FOREIGN_CALL)) != FOREIGN_CALL:
            thought = self.thought_of(signature)
            require(thought is not None, "Corrupted thought signature.")
            heard.signed.append(thought)
        if call := part.get("functionCall"):
            heard.calls.append((call["name"], call["args"]))
        elif result := part.get("functionResponse"):
            heard.results += result["response"].values()
        elif media := part.get("inlineData", part.get("fileData")):
            heard.media.append(media.get("fileUri") or media["mimeType"])

    def events(self, plan, heard):
        def response(parts, **ending):
            candidate = {"content": {"role": "model", "parts": parts}, "index": 0} | ending
            return {"candidates": [candidate], "modelVersion": self.model, "responseId": "1"}

        yield from (response([{"text": each, "thought": True}]) for each in halves(plan.thought))
        yield from (response([{"text": each}]) for each in halves(plan.text))
        if plan.breaks:
            yield self.error_body(RefusedError("It broke.", 503))
            return
        parts = [{"functionCall": {"name": name, "args": args}} for name, args in plan.calls]
        parts = parts or [{"text": ""}]
        if plan.thought or plan.calls:
            parts[0]["thoughtSignature"] = self.sign(plan.thought)
        reason = {"length": "MAX_TOKENS", "refusal": "SAFETY"}.get(plan.ending, "STOP")
        usage = {
            "promptTokenCount": base.PROMPT_TOKENS,
            "cachedContentTokenCount": base.CACHED_TOKENS,
            "candidatesTokenCount": base.OUTPUT_TOKENS - base.REASONING_TOKENS,
            "thoughtsTokenCount": base.REASONING_TOKENS,
            "totalTokenCount": base.PROMPT_TOKENS + base.OUTPUT_TOKENS,
        }
        yield response(parts, finishReason=reason) | {"usageMetadata": usage}

    def overflow(self, tokens):
        return RefusedError(
            f"The input token count ({tokens}) exceeds the maximum number of tokens allowed "
            f"({self.context})."
        )

    def error_body(self, error):
        status = STATUSES.get(error.status, "UNAVAILABLE")
        fields = {"code": error.status, "message": str(error), "status": status}
        return {"error": fields | error.details}


def _validate(body):
    try:
        return _Body.model_validate_json(json.dumps(body))
    except pydantic.ValidationError as error:
        raise RefusedError(f"Invalid JSON payload received. {error}") from None
