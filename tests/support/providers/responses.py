"""OpenAI's Responses API, for a model that reasons and a caller that has it store nothing."""

import json
import secrets

from openai.types.responses.input_token_count_params import InputTokenCountParams
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from tests.support.providers import base
from tests.support.providers.base import RefusedError, halves, media_type, require
from tests.support.providers.chat import OpenAiUpstream

MAX_ID = 64


class ResponsesUpstream(OpenAiUpstream):
    api = "responses"
    model = "reasoner-1"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._follows = {}  # the id of the reasoning item that came before each other item

    def other_route(self, path, body):
        if path != "responses/input_tokens":
            return super().other_route(path, body)
        self.check_type(InputTokenCountParams, body)
        return {"object": "response.input_tokens", "input_tokens": base.count_tokens(body)}

    def hear(self, path, heard):
        body = heard.body
        require(path == "responses", "No such route.", status=404)
        self.check_type(ResponseCreateParamsStreaming, body)
        require(body.get("max_output_tokens", 16) >= 16, "Invalid 'max_output_tokens'.")
        require(len(body.get("safety_identifier", "")) <= MAX_ID, "Invalid 'safety_identifier'.")
        heard.system = body.get("instructions", "")
        items = body["input"]
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        ids = {item.get("id") for item in items}
        for item in items:
            before = self._follows.get(item.get("id"))
            require(not before or before in ids, "An item lacks its required 'reasoning' item.")
            require(len(item.get("id") or "") <= MAX_ID, "Invalid 'id': string too long.")
            require(len(item.get("call_id", "")) <= MAX_ID, "Invalid 'call_id': string too long.")
            self._hear_item(item, heard)
        calls, outputs = (
            sorted(each["call_id"] for each in items if each.get("type", "").endswith(ends))
            for ends in (("function_call", "tool_call", "tool_search_call"), "_output")
        )
        require(calls == outputs, "No tool output found for function call.")
        tools = [each for each in body.get("tools", ()) if "name" in each]
        heard.tools = {each["name"]: each.get("parameters") for each in tools}
        heard.must_call = body.get("tool_choice", "auto") not in ("auto", "none")
        heard.schema = body.get("text", {}).get("format", {}).get("schema")
        heard.thinking = body.get("reasoning", {}).get("effort")
        heard.max_tokens = body.get("max_output_tokens")

    def _hear_item(self, item, heard):
        match item.get("type", "message"):
            case "reasoning":
                message = "Item not found. Items are not persisted when `store` is set to false."
                require(item.get("encrypted_content"), message, status=404)
                thought = self.thought_of(item["encrypted_content"])
                message = f"The encrypted content for item {item['id']} could not be verified."
                require(thought is not None, message, code="invalid_encrypted_content")
                heard.signed.append(thought)
            case "function_call":
                heard.calls.append((item["name"], json.loads(item["arguments"])))
            case "custom_tool_call":
                heard.calls.append((item["name"], {"input": item["input"]}))
            case "tool_search_call":
                heard.calls.append(("tool_search", item["arguments"]))
            case "compaction":
                heard.signed.append(self.thought_of(item["encrypted_content"]))
            case "compaction_trigger":
                heard.said.append(("user", "CHECKPOINT COMPACTION"))
            case "function_call_output" | "custom_tool_call_output":
                heard.results.append(_text_of(item["output"], heard))
            case "message" if item["role"] in ("system", "developer"):
                heard.system += "\n" * bool(heard.system) + _text_of(item["content"], heard)
            case "message":
                if text := _text_of(item["content"], heard):
                    heard.said.append((item["role"], text))

    def events(self, plan, heard):
        for number, event in enumerate(self._events(plan, heard)):
            yield event | {"type": f"response.{event['type']}", "sequence_number": number}

    def _events(self, plan, heard):
        response = {
            **{"id": "resp_1", "object": "response", "created_at": 1, "model": self.model},
            **{"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "output": []},
        }
        yield {"type": "created", "response": response | {"status": "in_progress"}}
        output = list(self._items(plan, heard))
        for index, item in enumerate(output):
            if index and output[0]["type"] == "reasoning":
                self._follows[item["id"]] = output[0]["id"]
            yield from _item_events(index, item)
        if plan.breaks:
            error = {"code": "server_error", "message": "It broke."}
            yield {"type": "failed", "response": response | {"status": "failed", "error": error}}
            return
        response["output"] = output
        response["usage"] = {
            "input_tokens": base.PROMPT_TOKENS,
            "input_tokens_details": {"cached_tokens": base.CACHED_TOKENS, "cache_write_tokens": 0},
            "output_tokens": base.OUTPUT_TOKENS,
            "output_tokens_details": {"reasoning_tokens": base.REASONING_TOKENS},
            "total_tokens": base.PROMPT_TOKENS + base.OUTPUT_TOKENS,
        }
        status = "completed"
        if plan.ending == "length":
            status = "incomplete"
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield {"type": status, "response": response | {"status": status}}

    def _items(self, plan, heard):
        def item(kind, prefix, **fields):
            return {"type": kind, "id": f"{prefix}_{secrets.token_hex(25)}", **fields}

        if "compaction_trigger" in str(heard.body.get("input", "")[-1:]):
            yield item("compaction", "cmp", encrypted_content=self.sign(plan.text))
            return
        if plan.thought:
            summary = [{"type": "summary_text", "text": plan.thought}]
            is_wanted = "reasoning.encrypted_content" in heard.body.get("include", ())
            signed = {"encrypted_content": self.sign(plan.thought)} if is_wanted else {}
            yield item("reasoning", "rs", summary=summary, **signed)
        if plan.text:
            part = {"type": "output_text", "text": plan.text, "annotations": []}
            if plan.ending == "refusal":
                part = {"type": "refusal", "refusal": plan.text}
            yield item("message", "msg", role="assistant", status="completed", content=[part])
        for name, arguments in plan.calls:
            namespace, _, name = name.rpartition("__")
            call = {"call_id": f"call_{secrets.token_hex(12)}", "status": "completed"}
            named = call | {"name": name} | ({"namespace": namespace} if namespace else {})
            if name == "tool_search":
                yield item(
                    "tool_search_call", "ts", arguments=arguments, execution="client", **call
                )
            elif list(arguments) == ["input"]:
                yield item("custom_tool_call", "ctc", **arguments, **named)
            else:
                yield item("function_call", "fc", arguments=json.dumps(arguments), **named)

    def overflow(self, tokens):
        message = "Your input exceeds the context window of this model."
        return RefusedError(message, param="input", code="context_length_exceeded")


def _text_of(content, heard):
    if isinstance(content, str):
        return content
    sources = (part.get("image_url") or part.get("file_data") for part in content)
    heard.media += map(media_type, filter(None, sources))
    return "\n".join(part["text"] for part in content if "text" in part)


def _item_events(index, item):
    def event(kind, **fields):
        return {"type": kind, "output_index": index, "item_id": item["id"], **fields}

    blanks = {"summary": [], "content": [], "arguments": "", "status": "in_progress"}
    begun = {k: blanks.get(k, v) for k, v in item.items() if k != "encrypted_content"}
    if item["type"] in ("compaction", "tool_search_call"):
        begun = item
    yield {"type": "output_item.added", "output_index": index, "item": begun}
    if item["type"] == "reasoning":
        (part,) = item["summary"]
        yield event("reasoning_summary_part.added", summary_index=0, part=part | {"text": ""})
        for each in halves(part["text"]):
            yield event("reasoning_summary_text.delta", summary_index=0, delta=each)
        yield event("reasoning_summary_text.done", summary_index=0, text=part["text"])
        yield event("reasoning_summary_part.done", summary_index=0, part=part)
    elif item["type"] == "message":
        (part,) = item["content"]
        name = "text" if "text" in part else "refusal"
        more = {"content_index": 0} | ({"logprobs": []} if name == "text" else {})
        yield event("content_part.added", content_index=0, part=part | {name: ""})
        yield from (
            event(f"{part['type']}.delta", delta=each, **more) for each in halves(part[name])
        )
        yield event(f"{part['type']}.done", **{name: part[name]}, **more)
        yield event("content_part.done", content_index=0, part=part)
    elif item["type"] == "function_call":
        for each in halves(item["arguments"]):
            yield event("function_call_arguments.delta", delta=each)
        yield event("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
    yield {"type": "output_item.done", "output_index": index, "item": item}
