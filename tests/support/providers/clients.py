"""One chat through each of the makers' SDKs. Each sends a reply back as its docs show."""

import json
from abc import ABC, abstractmethod
from typing import NamedTuple

import anthropic
import httpx
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.fake_upstream import KEY

DATA = "AAAA"  # of an image or a document
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


class Got(NamedTuple):
    text: str
    thought: str
    calls: list  # names and arguments
    ending: str  # "", "length" or "refusal", as in a Plan
    usage: tuple  # the tokens of the prompt, the cached, the output and the reasoning


class Client(ABC):
    sdk_errors = (openai.APIError, anthropic.APIError)

    def __init__(self, root, model, *, streams=True, system="", tools=(), **options):
        """`options` are `must_call`, `schema` and `effort`."""
        self.fields = {"model": model}
        self.history = []
        self.call_ids = []  # of the last reply
        self._streams = streams
        self._set_up(root, system, tools, **options)

    @abstractmethod
    def _set_up(self, root, system, tools, must_call=False, schema=None, effort=None): ...

    @abstractmethod
    def ask(self, text, *, with_media=False): ...

    @abstractmethod
    def give(self, *results): ...


def _openai_sdk(root):
    return openai.OpenAI(base_url=f"{root}/v1", api_key=KEY, max_retries=0, http_client=HTTP)


# There is no TLS here, and loading the certificates would take longer than most tests.
HTTP = openai.DefaultHttpxClient(
    verify=False, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0)
)
ANTHROPICS_HTTP = anthropic.DefaultHttpxClient(
    verify=False, trust_env=False, headers={"connection": "close"}
)


class ChatClient(Client):
    api = "openai"

    def _set_up(self, root, system, tools, must_call=False, schema=None, effort=None):
        self.sdk = _openai_sdk(root)
        self.history += [{"role": "system", "content": system}] * bool(system)
        functions = [{"name": name, "parameters": PARAMETERS} for name in tools]
        named = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema}}
        self.fields |= _given(
            tools=[{"type": "function", "function": each} for each in functions],
            tool_choice=must_call and "required",
            response_format=schema and named,
            reasoning_effort=effort,
        )

    def ask(self, text, *, with_media=False):
        file = {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{DATA}"}
        parts = [
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{DATA}"}},
            {"type": "file", "file": file},
            {"type": "text", "text": text},
        ]
        return self._send({"role": "user", "content": parts if with_media else text})

    def give(self, *results):
        pairs = zip(self.call_ids, results, strict=True)
        return self._send(*({"role": "tool", "tool_call_id": a, "content": b} for a, b in pairs))

    def _send(self, *new):
        fields = self.fields | {"messages": [*self.history, *new]}
        if self._streams:
            fields["stream_options"] = {"include_usage": True}
            state = ChatCompletionStreamState()
            for chunk in self.sdk.chat.completions.create(**fields, stream=True):
                state.handle_chunk(chunk)
            self.last = state.current_completion_snapshot
        else:
            self.last = self.sdk.chat.completions.create(**fields)
        (choice,) = self.last.choices
        message = choice.message
        calls = [
            (each.id, each.function.name, each.function.arguments)
            for each in message.tool_calls or ()
        ]
        self.call_ids = [id_ for id_, _, _ in calls]
        # As most programs do, it sends back only the fields that OpenAI documents.
        sent = [
            {"id": a, "type": "function", "function": {"name": b, "arguments": c}}
            for a, b, c in calls
        ]
        said = {"role": "assistant", "content": message.content} | _given(tool_calls=sent)
        self.history += [*new, said]
        endings = {"length": "length", "content_filter": "refusal"}
        usage = self.last.usage
        return Got(
            message.content or message.refusal or "",
            getattr(message, "reasoning_content", ""),
            [(name, json.loads(arguments)) for _, name, arguments in calls],
            "refusal" if message.refusal else endings.get(choice.finish_reason, ""),
            (
                *(usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens),
                *(usage.completion_tokens, usage.completion_tokens_details.reasoning_tokens),
            ),
        )


class ResponsesClient(Client):
    api = "responses"

    def _set_up(self, root, system, tools, must_call=False, schema=None, effort=None):
        self.sdk = _openai_sdk(root)
        function = {"type": "function", "parameters": PARAMETERS, "strict": False}
        self.fields |= {"store": False, "include": ["reasoning.encrypted_content"]} | _given(
            instructions=system,
            tools=[function | {"name": name} for name in tools],
            tool_choice=must_call and "required",
            text=schema and {"format": {"type": "json_schema", "name": "city", "schema": schema}},
            reasoning=effort and {"effort": effort},
        )

    def ask(self, text, *, with_media=False):
        file = {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{DATA}"}
        parts = [
            {"type": "input_image", "image_url": f"data:image/png;base64,{DATA}", "detail": "auto"},
            {"type": "input_file", **file},
            {"type": "input_text", "text": text},
        ]
        return self._send({"role": "user", "content": parts if with_media else text})

    def give(self, *results):
        pairs = zip(self.call_ids, results, strict=True)
        return self._send(
            *({"type": "function_call_output", "call_id": a, "output": b} for a, b in pairs)
        )

    def _send(self, *new):
        fields = self.fields | {"input": [*self.history, *new]}
        if self._streams:
            with self.sdk.responses.stream(**fields) as stream:
                self.events = list(stream)
            self.last = self.events[-1].response
        else:
            self.last = self.sdk.responses.create(**fields)
        parsed = {"parsed_arguments": True, "content": {"__all__": {"parsed"}}}
        output = [
            each.model_dump(exclude_none=True, exclude=parsed, warnings=False)
            for each in self.last.output
        ]
        if self.fields["store"]:
            self.fields["previous_response_id"] = self.last.id
        else:
            self.history += [*new, *output]
        calls = [each for each in output if each["type"] == "function_call"]
        self.call_ids = [each["call_id"] for each in calls]
        parts = [part for each in output for part in each.get("content") or each.get("summary", ())]

        def text_of(*kinds):
            return "".join(p.get("text", p.get("refusal")) for p in parts if p["type"] in kinds)

        endings = {"max_output_tokens": "length", "content_filter": "refusal"}
        details = self.last.incomplete_details
        usage = self.last.usage
        return Got(
            text_of("output_text", "refusal"),
            text_of("reasoning_text", "summary_text"),
            [(each["name"], json.loads(each["arguments"])) for each in calls],
            "refusal" if text_of("refusal") else endings[details.reason] if details else "",
            (
                *(usage.input_tokens, usage.input_tokens_details.cached_tokens),
                *(usage.output_tokens, usage.output_tokens_details.reasoning_tokens),
            ),
        )


class MessagesClient(Client):
    api = "anthropic"

    def _set_up(self, root, system, tools, must_call=False, schema=None, effort=None):
        self.sdk = anthropic.Anthropic(
            base_url=root, api_key=KEY, max_retries=0, http_client=ANTHROPICS_HTTP
        )
        config = _given(effort=effort, format=schema and {"type": "json_schema", "schema": schema})
        self.fields |= {"max_tokens": 4096} | _given(
            system=system,
            tools=[{"name": name, "input_schema": PARAMETERS} for name in tools],
            tool_choice=must_call and {"type": "any"},
            thinking=effort and {"type": "adaptive"},
            output_config=config,
        )

    def ask(self, text, *, with_media=False):
        source = {"type": "base64", "data": DATA}
        blocks = [
            {"type": "image", "source": source | {"media_type": "image/png"}},
            {"type": "document", "source": source | {"media_type": "application/pdf"}},
            {"type": "text", "text": text},
        ]
        return self._send(blocks if with_media else text)

    def give(self, *results):
        pairs = zip(self.call_ids, results, strict=True)
        return self._send(
            [{"type": "tool_result", "tool_use_id": a, "content": b} for a, b in pairs]
        )

    def _send(self, content):
        new = {"role": "user", "content": content}
        fields = self.fields | {"messages": [*self.history, new]}
        if self._streams:
            with self.sdk.messages.stream(**fields) as stream:
                self.events = list(stream)
                self.last = stream.get_final_message()
        else:
            self.last = self.sdk.messages.create(**fields)
        blocks = self.last.content
        self.history += [new, {"role": "assistant", "content": blocks}]
        calls = [each for each in blocks if each.type == "tool_use"]
        self.call_ids = [each.id for each in calls]
        usage = self.last.usage
        cached = usage.cache_read_input_tokens
        return Got(
            "".join(each.text for each in blocks if each.type == "text"),
            "".join(each.thinking for each in blocks if each.type == "thinking"),
            [(each.name, each.input) for each in calls],
            {"max_tokens": "length", "refusal": "refusal"}.get(self.last.stop_reason, ""),
            (
                *(usage.input_tokens + cached + usage.cache_creation_input_tokens, cached),
                usage.output_tokens,
                usage.output_tokens_details and usage.output_tokens_details.thinking_tokens,
            ),
        )


def _given(**fields):
    return {name: value for name, value in fields.items() if value}


CLIENTS = {each.api: each for each in (ChatClient, ResponsesClient, MessagesClient)}
