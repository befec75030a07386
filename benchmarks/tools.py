"""Whether a model calls the right tool under `auto`, leaves tools alone when none is needed, and
uses a result. The questions and their labels are model-written.

`python -m benchmarks.tools [--url OTHER_SERVER] [--thinking] [--settings ...] [SERVE FLAGS]`
"""

import argparse
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from benchmarks.servers import serve

Json = dict[str, Any]

SYSTEM = {"role": "system", "content": "You are the support assistant of an online shop."}
GREETING = [
    {"role": "user", "content": "Hello, I have a question."},
    {"role": "assistant", "content": "Of course. What would you like to know?"},
]
SETTINGS = {"system": [SYSTEM], "bare": [], "greeting": [SYSTEM, *GREETING]}  # before the question
STRING = {"type": "string"}


def _tool(name: str, description: str, **properties: Json) -> Json:
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    _tool("track_order", "Get the delivery status of an order.", order_id=STRING),
    _tool("cancel_order", "Cancel an order.", order_id=STRING, reason=STRING),
    _tool("check_stock", "See how many of a product are in stock.", product=STRING),
    _tool("get_weather", "Get the current weather in a city.", city=STRING),
]


class Verdict(NamedTuple):
    needs_tool: bool
    is_right: bool
    uses_result: bool | None  # None if there was no right call to answer
    transcript: str


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--url", help="of a running server, up to /v1, in place of starting one")
    parser.add_argument("--thinking", action="store_true")
    parser.add_argument("--calls-only", action="store_true", help="send no result back")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    options, flags = parser.parse_known_args()
    cases = list(map(json.loads, Path(__file__).with_suffix(".jsonl").read_text().splitlines()))
    fields = {
        "max_tokens": 1000 if options.thinking else 60,
        "chat_template_kwargs": {"enable_thinking": options.thinking},
    }
    with ExitStack() as stack:
        url = options.url or stack.enter_context(serve(*flags)).http.base_url
        http = stack.enter_context(httpx.Client(base_url=url, timeout=None, trust_env=False))
        pool = stack.enter_context(ThreadPoolExecutor(len(cases)))
        for name in options.settings:
            each = partial(judge, partial(_ask, http, fields), SETTINGS[name], options.calls_only)
            report(name, list(pool.map(each, cases)))


def report(setting: str, verdicts: list[Verdict]) -> None:
    for verdict in verdicts:
        mark = "ok" if verdict.is_right and verdict.uses_result is not False else "WRONG"
        print(f"{mark:5} {verdict.transcript}")
    calls = [each.is_right for each in verdicts if each.needs_tool]
    texts = [each.is_right for each in verdicts if not each.needs_tool]
    uses = [each.uses_result for each in verdicts if each.uses_result is not None]
    print(
        f"{setting}: {sum(calls + texts)} of {len(verdicts)} right.",
        f"{sum(calls)} of {len(calls)} calls, {sum(texts)} of {len(texts)} without one,",
        f"and {sum(uses)} of {len(uses)} answers use their result.",
        flush=True,
    )


def judge(
    ask: Callable[[list[Json]], Json], before: list[Json], calls_only: bool, case: Json
) -> Verdict:
    """A call is right if it is the only one, to the right tool, and has the right argument."""
    messages = [*before, {"role": "user", "content": case["question"]}]
    reply = ask(messages)
    calls = reply.get("tool_calls") or []
    transcript = f"{case['question']} -> {_summary(reply)}"
    if "tool" not in case:
        return Verdict(False, not calls and bool(reply["content"]), None, transcript)
    function: Json = calls[0]["function"] if len(calls) == 1 else {"name": None}
    if function["name"] != case["tool"] or case["argument"] not in function["arguments"].lower():
        return Verdict(True, False, None, transcript)
    if calls_only:
        return Verdict(True, True, None, transcript)
    result = {"role": "tool", "tool_call_id": calls[0]["id"], "content": case["result"]}
    answer = ask([*messages, reply, result])
    uses_result = case["answer_has"] in (answer["content"] or "").lower()
    return Verdict(True, True, uses_result, f"{transcript} -> {_summary(answer)}")


def _ask(http: httpx.Client, fields: Json, messages: list[Json]) -> Json:
    body = {"messages": messages, "tools": TOOLS, "temperature": 0} | fields
    reply: Json = http.post("chat/completions", json=body).raise_for_status().json()
    return dict(reply["choices"][0]["message"])


def _summary(message: Json) -> str:
    calls = [each["function"] for each in message.get("tool_calls") or []]
    return " ".join(c["name"] + c["arguments"] for c in calls) or repr(message["content"])[:110]


if __name__ == "__main__":
    main()
