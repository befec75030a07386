"""Anthropic's Messages API."""

import json
import re
import secrets

from anthropic.types.beta import message_count_tokens_params as beta_count
from anthropic.types.beta import message_create_params as beta_create
from anthropic.types.message_count_tokens_params import MessageCountTokensParams
from anthropic.types.message_create_params import MessageCreateParamsStreaming

from tests.support.providers import base
from tests.support.providers.base import RefusedError, ScriptedUpstream, halves, require

THINKING = ("thinking", "redacted_thinking")
SAMPLING = ("temperature", "top_p", "top_k")  # the SDK has dropped them, and older models take them
ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class MessagesUpstream(ScriptedUpstream):
    api = "anthropic"
    model = "claude-scripted"
    key_headers = ("x-api-key", "authorization")

    def describe(self, path):
        require(path == f"models/{self.model}", "No such model.", status=404)
        return {
            **{"type": "model", "id": self.model, "display_name": "Scripted"},
            "created_at": "2026-01-01T00:00:00Z",
            "max_input_tokens": self.context,
            "max_tokens": base.MOST_OUTPUT,
        }

    def other_route(self, path, body):
        if path != "messages/count_tokens":
            return None
        self.check_type(MessageCountTokensParams | beta_count.MessageCountTokensParams, body)
        return {"input_tokens": base.count_tokens(body)}

    def hear(self, path, heard):
        body = heard.body
        require(path == "messages", "No such route.", status=404)
        require("anthropic-version" in heard.headers, "anthropic-version: header is required")
        is_beta = "anthropic-beta" in heard.headers
        kind = beta_create.MessageCreateParamsStreaming if is_beta else MessageCreateParamsStreaming
        self.check_type(kind, {k: v for k, v in body.items() if k not in SAMPLING})
        require(body["max_tokens"] <= base.MOST_OUTPUT, "max_tokens: over the model's maximum")
        breakpoints = json.dumps(body).count('"cache_control": {')
        require(breakpoints <= 4, "A maximum of 4 blocks with cache_control may be provided.")
        heard.system = _text_of(_blocks(body.get("system", [])), heard)
        unanswered = set()
        for message in body["messages"]:
            blocks = _blocks(message["content"])
            require(
                blocks or "output_config" in message,
                "messages: all messages must have non-empty content",
            )
            answers = [each.get("tool_use_id") for each in blocks[: len(unanswered)]]
            require(set(answers) == unanswered, "`tool_use` ids were found without `tool_result`")
            unanswered = {each["id"] for each in blocks if each["type"] == "tool_use"}
            for block in blocks:
                self._hear_block(block, heard)
            if text := _text_of(blocks, heard):
                heard.said.append((message["role"], text))
        heard.tools = {each["name"]: each.get("input_schema") for each in body.get("tools", ())}
        heard.must_call = body.get("tool_choice", {}).get("type") in ("any", "tool")
        config = body.get("output_config", {})
        heard.schema = config.get("format", {}).get("schema")
        heard.thinking = body.get("thinking", {}).get("budget_tokens") or config.get("effort")
        heard.max_tokens = body["max_tokens"]
        if body.get("thinking", {}).get("type") == "enabled":
            _check_thinking(heard)

    def _hear_block(self, block, heard):
        match block["type"]:
            case "thinking" | "redacted_thinking":
                thought = self.thought_of(block.get("signature", block.get("data")))
                is_same = thought is not None and thought == block.get("thinking", thought)
                require(is_same, "messages.1.content.0: Invalid `signature` in `thinking` block")
                heard.signed.append(thought)
            case "tool_use":
                require(re.fullmatch("[a-zA-Z0-9_-]+", block["id"]), "id: should match pattern")
                heard.calls.append((block["name"], block["input"]))
            case "tool_result":
                heard.results.append(_text_of(_blocks(block.get("content") or []), heard))

    def events(self, plan, heard):
        usage = {
            "input_tokens": base.PROMPT_TOKENS - base.CACHED_TOKENS - base.WRITTEN_TOKENS,
            "cache_read_input_tokens": base.CACHED_TOKENS,
            "cache_creation_input_tokens": base.WRITTEN_TOKENS,
            "output_tokens": 1,
        }
        message = {"id": "msg_1", "type": "message", "role": "assistant", "model": self.model}
        yield {"type": "message_start", "message": message | {"content": [], "usage": usage}}
        for index, (block, deltas) in enumerate(self._planned_blocks(plan)):
            yield from block_events(index, block, deltas)
        if plan.breaks:
            yield self.error_body(RefusedError("It broke.", 529))
            return
        usual = "tool_use" if plan.calls else "end_turn"
        reason = {"length": "max_tokens", "refusal": "refusal"}.get(plan.ending, usual)
        usage = {"output_tokens": base.OUTPUT_TOKENS}
        usage["output_tokens_details"] = {"thinking_tokens": base.REASONING_TOKENS}
        ending = {"stop_reason": reason, "stop_sequence": None}
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}

    def _planned_blocks(self, plan):
        if plan.thought:
            deltas = [{"type": "thinking_delta", "thinking": each} for each in halves(plan.thought)]
            deltas.append({"type": "signature_delta", "signature": self.sign(plan.thought)})
            yield {"type": "thinking", "thinking": "", "signature": ""}, deltas
        if plan.text:
            deltas = [{"type": "text_delta", "text": each} for each in halves(plan.text)]
            yield {"type": "text", "text": ""}, deltas
        for name, arguments in plan.calls:
            block = {"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": name}
            pieces = halves(json.dumps(arguments))
            deltas = [{"type": "input_json_delta", "partial_json": each} for each in pieces]
            yield block | {"input": {}}, deltas

    def overflow(self, tokens):
        return RefusedError(f"prompt is too long: {tokens} tokens > {self.context} maximum")

    def error_body(self, error):
        kind = ERROR_TYPES.get(error.status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": str(error)}}


def block_events(index, block, deltas=()):
    yield {"type": "content_block_start", "index": index, "content_block": block}
    yield from ({"type": "content_block_delta", "index": index, "delta": each} for each in deltas)
    yield {"type": "content_block_stop", "index": index}


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _text_of(blocks, heard):
    sources = [each["source"] for each in blocks if each["type"] in ("image", "document")]
    heard.media += [each.get("media_type") or each.get("url") for each in sources]
    texts = [each["text"] for each in blocks if each["type"] == "text"]
    require(all(texts), "messages: text content blocks must be non-empty")
    return "\n".join(texts)


def _check_thinking(heard):
    body = heard.body
    require(1024 <= heard.thinking < body["max_tokens"], "budget_tokens: out of range")
    require(body.get("temperature", 1) == 1, "`temperature` may only be 1 with thinking")
    require(not heard.must_call, "Thinking may not be enabled when tool_choice forces tool use.")
    turn = []  # the kinds of the assistant's blocks since the last question
    for message in body["messages"]:
        kinds = [each["type"] for each in _blocks(message["content"])]
        if message["role"] == "assistant":
            turn += kinds
        elif message["role"] == "user" and "tool_result" not in kinds:
            turn = []
    require(not turn or turn[0] in THINKING, "Expected `thinking` or `redacted_thinking`.")
