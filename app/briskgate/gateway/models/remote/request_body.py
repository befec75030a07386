"""A request as an upstream takes it. Only what the client gave is sent."""

import json

import msgspec

from briskgate.chat.messages import Chat, Tool
from briskgate.chat.writing import Json, message_json, tool_json
from briskgate.gateway.request import Output, Request

ANY_OBJECT = {"type": "object"}


class EncodedBody:
    """Encoded once, though each upstream may know the model by another name."""

    def __init__(self, body: Json) -> None:
        self._fields = {key: msgspec.Raw(msgspec.json.encode(each)) for key, each in body.items()}

    def for_model(self, model: str) -> bytes:
        return msgspec.json.encode({**self._fields, "model": model})


def request_body(request: Request) -> tuple[str, Json]:
    """Returns its path, and its body less the model."""
    body = request.sampling.given()
    logprobs = body.pop("logprobs", None)
    biases = body.pop("logit_bias", {})
    optional = {
        "n": request.n if request.n > 1 else None,
        "max_tokens": request.max_tokens,
        "stop": request.stop.sequences or None,
        "seed": request.seed,
        "reasoning_effort": request.reasoning_effort,
        "logit_bias": {str(token): bias for token, bias in biases.items()} or None,
        "response_format": _response_format(request.output),
    }
    body |= {name: value for name, value in optional.items() if value is not None}
    body |= _grammar(request.output)
    body |= {"stream": True, "stream_options": {"include_usage": True}}

    if chat := request.chat:
        body["messages"] = list(map(message_json, chat.system + chat.messages))
        body |= _template_fields(chat)
        if logprobs is not None:
            body |= {"logprobs": True, "top_logprobs": logprobs}
        return "chat/completions", body | _tools(chat.tools, request.output)
    body["prompt"] = request.prompts if len(request.prompts) > 1 else request.prompts[0]
    if logprobs is not None:
        body["logprobs"] = logprobs
    if request.echo:
        body["echo"] = True
    return "completions", body


def _template_fields(chat: Chat) -> Json:
    fields: Json = {"chat_template_kwargs": json.loads(chat.variables)} if chat.variables else {}
    if chat.messages and chat.messages[-1].is_open:
        return fields | {"continue_final_message": True, "add_generation_prompt": False}
    return fields if chat.opens_reply else fields | {"add_generation_prompt": False}


def _grammar(output: Output) -> Json:
    """In the field that the client used, since servers differ."""
    if not output.grammar:
        return {}
    field, _, inner = output.schema_field.partition(".")
    value = json.loads(output.grammar.source)
    return {field: {inner: value} if inner else value}


def _response_format(output: Output) -> Json | None:
    if not output.schema:
        return None
    if (schema := json.loads(output.schema)) == ANY_OBJECT:
        return {"type": "json_object"}
    named = {"name": "response", "schema": schema, "strict": output.is_strict}
    return {"type": "json_schema", "json_schema": named}


def _tools(tools: list[Tool], output: Output) -> Json:
    offered = [_tool(tool) for tool in tools if tool.name in output.callable]
    if not offered:
        return {}
    fields: Json = {"tools": offered, "tool_choice": "required" if output.must_call else "auto"}
    if not output.is_parallel:
        fields["parallel_tool_calls"] = False
    return fields


def _tool(tool: Tool) -> Json:
    written = tool_json(tool)
    if tool.is_strict:
        written["function"]["strict"] = True
    return written
