"""A request as an upstream takes it: as its client wrote it, as far as it can be."""

import json

import pydantic_core

from briskgate.chat.messages import Chat, Tool
from briskgate.chat.writing import Json, as_written, strict_tool_json
from briskgate.gateway.request import Output, Request
from briskgate.settings.sampling import SamplingFields

ANY_OBJECT = {"type": "object"}
DEFAULTS = frozenset(SamplingFields.model_fields)
OWN_FORMAT_FIELDS = ("response_format", "text.format", "output_config.format")


def request_body(request: Request) -> tuple[str, Json]:
    """Returns its path, and its body less the model."""
    written = request.written
    if written and written.is_whole:  # then only the model's defaults are ours to add
        body = {k: v for k, v in request.sampling.given().items() if k in DEFAULTS}
    else:
        body = _translated(request)
    if written:
        body |= pydantic_core.from_json(written.fields)
    if request.max_tokens is not None:
        body["max_tokens"] = request.max_tokens
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    if not (chat := request.chat):
        body.setdefault("prompt", request.prompts if request.prompts[1:] else request.prompts[0])
        return "completions", body
    if body.get("continue_final_message"):
        body.setdefault("add_generation_prompt", False)  # vLLM refuses its own default
    if chat.variables:
        body["chat_template_kwargs"] = json.loads(chat.variables)
    body["messages"] = list(map(as_written, chat.system + chat.messages))
    return "chat/completions", body


def _translated(request: Request) -> Json:
    body = request.sampling.given()
    logprobs = body.pop("logprobs", None)
    biases = body.pop("logit_bias", {})
    optional = {
        "n": request.n if request.n > 1 else None,
        "stop": request.stop.sequences or None,
        "seed": request.seed,
        "reasoning_effort": request.reasoning_effort,
        "logit_bias": {str(token): bias for token, bias in biases.items()} or None,
        "response_format": _response_format(request.output),
        "echo": request.echo or None,
    }
    body |= {name: value for name, value in optional.items() if value is not None}
    if not (chat := request.chat):
        return body if logprobs is None else body | {"logprobs": logprobs}
    if logprobs is not None:
        body |= {"logprobs": True, "top_logprobs": logprobs}
    return body | _ending(chat) | _callable_tools(chat.tools, request.output)


def _ending(chat: Chat) -> Json:
    if chat.open_message:
        return {"continue_final_message": True, "add_generation_prompt": False}
    return {} if chat.opens_reply else {"add_generation_prompt": False}


def _response_format(output: Output) -> Json | None:
    if not output.schema or output.schema_field not in OWN_FORMAT_FIELDS:
        return None
    if (schema := json.loads(output.schema)) == ANY_OBJECT:
        return {"type": "json_object"}
    named = {"name": "response", "schema": schema, "strict": output.is_strict}
    return {"type": "json_schema", "json_schema": named}


def _callable_tools(tools: list[Tool], output: Output) -> Json:
    """Only those that may be called, under a `tool_choice` that every server takes."""
    offered = [strict_tool_json(tool) for tool in tools if tool.name in output.callable]
    if not offered:
        return {}
    fields: Json = {"tools": offered, "tool_choice": "required" if output.must_call else "auto"}
    if not output.is_parallel:
        fields["parallel_tool_calls"] = False
    return fields
