"""A request as an upstream takes it. Only what the client gave is sent."""

import json
from typing import Any

from briskgate.gateway.request import Chat, Message, Output, Request, Tool

Json = dict[str, Any]
ANY_OBJECT = {"type": "object"}


def request_body(request: Request) -> tuple[str, Json]:
    """Its path and its body, less the model."""
    sampling = dict(request.sampling)
    logprobs, biases = sampling.pop("logprobs", None), sampling.pop("logit_bias", {})
    optional = {
        "n": request.n if request.n > 1 else None,
        "max_tokens": request.max_tokens,
        "min_tokens": sampling.pop("min_tokens", 0) or None,
        "stop": request.stop or None,
        "seed": request.seed,
        "logit_bias": {str(token): bias for token, bias in biases.items()} or None,
        "response_format": _response_format(request.output),
    }
    body = sampling | {name: value for name, value in optional.items() if value is not None}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    if not isinstance(chat := request.prompts[0], Chat):
        body["prompt"] = request.prompts if request.prompts[1:] else request.prompts[0]
        body |= {"logprobs": logprobs} if logprobs is not None else {}
        return "completions", body | ({"echo": True} if request.echo else {})
    body["messages"] = list(map(_message, chat.system + chat.messages))
    body |= {"logprobs": True, "top_logprobs": logprobs} if logprobs is not None else {}
    return "chat/completions", body | _tools(chat.tools, request.output)


def _message(message: Message) -> Json:
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in message.calls
    ]
    optional = {"name": message.name, "tool_calls": calls, "tool_call_id": message.call_id}
    return {"role": message.role, "content": message.content} | {
        k: v for k, v in optional.items() if v
    }


def _response_format(output: Output) -> Json | None:
    if not output.schema:
        return None
    if (schema := json.loads(output.schema)) == ANY_OBJECT:
        return {"type": "json_object"}
    named = {"name": "response", "schema": schema, "strict": output.is_strict}
    return {"type": "json_schema", "json_schema": named}


def _tools(tools: list[Tool], output: Output) -> Json:
    functions = [
        {
            "name": tool.name,
            "description": tool.description,
            "parameters": json.loads(tool.parameters),
        }
        | ({"strict": True} if tool.is_strict else {})
        for tool in tools
        if tool.name in output.callable
    ]
    if not functions:
        return {}
    return {
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": "required" if output.must_call else "auto",
    } | ({} if output.is_parallel else {"parallel_tool_calls": False})
