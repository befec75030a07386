"""OpenAI's chat completions, as strict as any server is with them."""

import json
import secrets

from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.embedding_create_params import EmbeddingCreateParams

from tests.support.providers import base
from tests.support.providers.base import RefusedError, ScriptedUpstream, halves, media_type, require

MAX_USER = 64
MAX_CALL_ID = 40


class OpenAiUpstream(ScriptedUpstream):
    """What OpenAI's two APIs share."""

    def describe(self, path):
        model = {"id": self.model, "object": "model", "created": 1, "owned_by": "system"}
        return {"object": "list", "data": [model]}

    def other_route(self, path, body):
        if path != "embeddings":
            return None
        self.check_type(EmbeddingCreateParams, body)
        data = [
            {"object": "embedding", "index": at, "embedding": [len(text), 1.0]}
            for at, text in enumerate(body["input"])
        ]
        usage = {"prompt_tokens": 7, "total_tokens": 7}
        return {"object": "list", "model": self.model, "data": data, "usage": usage}

    def error_body(self, error):
        kind = "invalid_request_error" if error.status < 500 else "server_error"
        fields = {"message": str(error), "type": kind, "param": None, "code": None}
        return {"error": fields | error.details}


class ChatUpstream(OpenAiUpstream):
    api = "openai"
    model = "chat-1"
    names_events = False
    takes_effort = True

    def hear(self, path, heard):
        body = heard.body
        require(path == "chat/completions", "No such route.", status=404)
        self.check_type(CompletionCreateParamsStreaming, body)
        message = f"Invalid 'user': string too long. Expected a maximum length of {MAX_USER}."
        is_short = len(body.get("user", "")) <= MAX_USER
        require(is_short, message, param="user", code="string_above_max_length")
        require(
            self.takes_effort or "reasoning_effort" not in body,
            "Unsupported parameter: 'reasoning_effort' is not supported with this model.",
            param="reasoning_effort",
            code="unsupported_parameter",
        )
        unanswered = set()
        for each in body["messages"]:
            if each["role"] == "tool":
                require(each["tool_call_id"] in unanswered, "A tool's message must answer a call.")
                unanswered.remove(each["tool_call_id"])
            else:
                require(not unanswered, "Each of tool_calls must be followed by its message.")
                unanswered = {call["id"] for call in each.get("tool_calls", ())}
            self._hear_message(each, heard)
        require(not unanswered, "Each of tool_calls must be followed by its message.")
        functions = [each["function"] for each in body.get("tools", ())]
        heard.tools = {each["name"]: each.get("parameters") for each in functions}
        heard.must_call = body.get("tool_choice", "auto") not in ("auto", "none")
        heard.schema = body.get("response_format", {}).get("json_schema", {}).get("schema")
        heard.thinking = body.get("reasoning_effort")
        heard.max_tokens = body.get("max_tokens")

    def _hear_message(self, message, heard):
        content = message.get("content") or []
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        text = "\n".join(part["text"] for part in parts if part["type"] == "text")
        for part in parts:
            if part["type"] == "image_url":
                heard.media.append(media_type(part["image_url"]["url"]))
            elif part["type"] == "file":
                heard.media.append(media_type(part["file"]["file_data"]))
        for call in message.get("tool_calls", ()):
            require(len(call["id"]) <= MAX_CALL_ID, "Invalid 'id': string too long.")
            heard.calls.append(
                (call["function"]["name"], json.loads(call["function"]["arguments"]))
            )
        if message["role"] in ("system", "developer"):
            require(not heard.said, "System message must be at the beginning.")
            heard.system = "\n".join(filter(None, (heard.system, text)))
        elif message["role"] == "tool":
            heard.results.append(text)
        elif text:
            heard.said.append((message["role"], text))

    def events(self, plan, heard):
        head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1}
        head["model"] = self.model

        def chunk(finish_reason=None, **delta):
            return head | {
                "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
            }

        yield chunk(role="assistant", content="")
        yield from (chunk(reasoning_content=each) for each in halves(plan.thought))
        name = "refusal" if plan.ending == "refusal" else "content"
        yield from (chunk(**{name: each}) for each in halves(plan.text))
        if plan.breaks:
            yield self.error_body(RefusedError("It broke.", 500))
            return
        for index, (name, arguments) in enumerate(plan.calls):
            call = {"index": index, "id": f"call_{secrets.token_hex(12)}", "type": "function"}
            yield chunk(tool_calls=[call | {"function": {"name": name, "arguments": ""}}])
            for each in halves(json.dumps(arguments)):
                yield chunk(tool_calls=[{"index": index, "function": {"arguments": each}}])
        yield chunk("length" if plan.ending == "length" else "tool_calls" if plan.calls else "stop")
        usage = {
            "prompt_tokens": base.PROMPT_TOKENS,
            "completion_tokens": base.OUTPUT_TOKENS,
            "total_tokens": base.PROMPT_TOKENS + base.OUTPUT_TOKENS,
            "prompt_tokens_details": {"cached_tokens": base.CACHED_TOKENS},
            "completion_tokens_details": {"reasoning_tokens": base.REASONING_TOKENS},
        }
        yield head | {"choices": [], "usage": usage}
        yield "[DONE]"

    def overflow(self, tokens):
        message = (
            f"This model's maximum context length is {self.context} tokens. However, your "
            f"messages resulted in {tokens} tokens."
        )
        return RefusedError(message, param="messages", code="context_length_exceeded")
