"""The ways in which a request's body can be large, each up to the first limit that it meets."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from briskgate.api.body import MAX_KEYS

Json = dict[str, Any]
Body = Callable[[int], Json]  # from a count of its repeated element

BYTES = 4_150_000  # just under the default limit
HI = {"role": "user", "content": "hi"}
_seeds = itertools.count()


class Shape(NamedTuple):
    path: str  # {} is a conversation's id, as is CONVERSATION in the body
    body: Body
    most: int
    is_stored: bool = False  # then the conversation is also listed, continued and deleted


def prose(size: int) -> str:
    return ("Some words, and more. " * (size // 22 + 1))[:size]


def messages(count: int) -> Json:
    roles = itertools.cycle(("assistant", "user"))
    return {
        "messages": [{"role": next(roles), "content": f"{n} {prose(460)}"} for n in range(count)]
    }


def parts(count: int, kind: str = "text") -> list[Json]:
    return [{"role": "user", "content": [{"type": kind, "text": "a"}] * count}]


def calls(count: int) -> Json:
    made = [{"id": str(n), "function": {"name": "f"}} for n in range(128)]
    return {"messages": [HI, *[{"role": "assistant", "tool_calls": made}] * count, HI]}


def results(count: int) -> Json:
    result = {"role": "tool", "tool_call_id": "a", "content": prose(440)}
    return {"messages": [HI, *[result] * count]}


def functions(count: int) -> list[Json]:
    properties = {f"property_{n}": {"type": "string"} for n in range(750)}
    schema = {"type": "object", "properties": properties}
    return [{"type": "function", "name": f"f{n}", "parameters": schema} for n in range(count)]


def call_items(count: int) -> list[Json]:
    call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": prose(420)}
    return [HI, *[call] * count]


def keys(count: int) -> Json:
    """In as few objects as the limit allows."""
    starts = range(0, count, MAX_KEYS)
    return {f"{at}": {f"{n:x}": 0 for n in range(at, min(count, at + MAX_KEYS))} for at in starts}


CHATS: dict[str, tuple[Body, int]] = {
    "one text": (lambda n: {"messages": [HI | {"content": prose(n)}]}, BYTES),
    "control tokens": (lambda n: {"messages": [HI | {"content": "<|end|>" * n}]}, BYTES // 7),
    "messages": (messages, 8192),
    "parts": (lambda n: {"messages": parts(n)}, BYTES // 27),
    "calls": (calls, 768),
    "results": (results, 8191),
    "tools": (lambda n: {"messages": [HI], "tools": [{"function": f} for f in functions(n)]}, 128),
    "keys": (lambda n: {"messages": [HI]} | keys(n), BYTES // 10),
    "fields": (lambda n: {"messages": [HI]} | keys(n)["0"], MAX_KEYS - 9),
    "numbers": (lambda n: {"messages": [HI], "unknown": [0.5] * n}, BYTES // 4),
    "prediction": (
        lambda n: {"messages": [HI], "prediction": {"type": "content", "content": prose(n)}},
        BYTES,
    ),
    "stop strings, n 128": (
        lambda n: {"messages": [HI], "n": 128, "stop": [f"{'h' * 250}{s}" for s in range(n)]},
        32,
    ),
    "biases, n 128": (
        lambda n: {
            "messages": [HI],
            "n": 128,
            "logit_bias": {f"{b % 200:0{3 + b // 500}}": 0 for b in range(n)},
        },
        4096,
    ),
    "long prompt, n 128": (lambda n: {"messages": [HI | {"content": prose(n)}], "n": 128}, 8000),
}
COMPLETIONS: dict[str, tuple[Body, int]] = {
    "one text": (lambda n: {"prompt": prose(n), "echo": True}, BYTES),
    "token ids": (lambda n: {"prompt": [9] * n}, BYTES // 2),
    "128 prompts": (lambda n: {"prompt": [f"{p} {prose(8000)}" for p in range(n)]}, 128),
}
ITEMS: dict[str, tuple[Callable[[int], list[Json]], int]] = {
    "messages": (lambda n: list(messages(n)["messages"]), 8192),
    "parts": (lambda n: parts(n, "input_text"), BYTES // 33),
    "calls": (call_items, 8191),
}
RESPONSES: dict[str, tuple[Body, int]] = {
    "instructions": (lambda n: {"input": "hi", "instructions": prose(n), "stream": True}, BYTES),
    "tools": (lambda n: {"input": "hi", "tools": functions(n), "stream": True}, 128),
}


def _with(body: Body, **fields: object) -> Body:
    """A new seed each time, so that the cache computes a key and finds nothing."""
    return lambda count: body(count) | fields | {"max_tokens": 1, "seed": next(_seeds)}


def _under(field: str, items: Callable[[int], list[Json]]) -> Body:
    return lambda count: {field: items(count)}


def _shapes() -> dict[str, Shape]:
    shapes = {}
    for model in ("local", "remote"):
        for path, bodies in (
            ("chat/completions", CHATS),
            ("completions", COMPLETIONS),
            ("responses", RESPONSES),
        ):
            for name, (body, most) in bodies.items():
                if model == "local" or "128" not in name:  # the fake upstream gives one choice
                    shapes[f"{path}, {model}: {name}"] = Shape(path, _with(body, model=model), most)
    stored = {"model": "remote", "conversation": "CONVERSATION", "truncation": "auto"}
    for name in ("one text", "messages", "parts", "calls"):
        body, most = CHATS[name]
        shapes[f"prefill: {name}"] = Shape("prefill", _with(body, model="local"), most)
        shapes[f"chat/completions, stored: {name}"] = Shape(
            "chat/completions", _with(body, **stored), most, is_stored=True
        )
    for name, (items, most) in ITEMS.items():
        shapes[f"responses, stored: {name}"] = Shape(
            "responses", _with(_under("input", items), **stored), most, is_stored=True
        )
        shapes[f"conversations: {name}"] = Shape("conversations", _under("items", items), most)
        shapes[f"conversations/ID/items: {name}"] = Shape(
            "conversations/{}/items", _under("items", items), most, is_stored=True
        )
    return shapes


SHAPES = _shapes()
