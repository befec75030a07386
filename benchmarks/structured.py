"""Whether JSON output is valid, and its speed against free text of the same length."""

import time
from statistics import median
from typing import Any

import jsonschema
import msgspec

from benchmarks.schemas import CASES
from benchmarks.servers import Replica, serve

MAX_TOKENS = 200
ROUNDS = 3


def timed(server: Replica, prompt: str, **fields: Any) -> tuple[float, dict[str, Any]]:
    body = {"messages": [{"role": "user", "content": prompt}], **fields}
    start = time.perf_counter()
    reply = server.http.post("chat/completions", json=body).raise_for_status().json()
    return time.perf_counter() - start, reply


def one_round() -> float:
    """On a new server, so that every schema is compiled within its timing."""
    valid = cut = tokens = 0
    constrained = free = 0.0
    with serve() as server:
        for prompt, schema in CASES:
            timed(server, prompt, max_tokens=1)  # both find the prompt cached
            form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
            seconds, reply = timed(server, prompt, response_format=form, max_tokens=MAX_TOKENS)
            (choice,), length = reply["choices"], reply["usage"]["completion_tokens"]
            constrained, tokens = constrained + seconds, tokens + length
            free += timed(server, prompt, min_tokens=length, max_tokens=length)[0]
            if choice["finish_reason"] == "length":
                cut += 1
            else:
                value = msgspec.json.decode(choice["message"]["content"])
                jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())
                valid += 1
    print(
        f"{valid} valid, {cut} cut at {MAX_TOKENS} tokens; {tokens / constrained:.0f} tokens/s "
        f"against {tokens / free:.0f} free"
    )
    return free / constrained


if __name__ == "__main__":
    print(f"Median ratio: {median(one_round() for _ in range(ROUNDS)):.2f}")
