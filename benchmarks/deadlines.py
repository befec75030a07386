"""How often deadlines are met, and at a sentence end."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from benchmarks.servers import Replica, serve

MAX_TOKENS = 512
DEADLINES_MS = (300, 500, 1000, 2000)
PROMPTS = [
    "Why do cats purr?",
    "How do I get a coffee stain out of a shirt?",
    "Explain inflation to a teenager.",
    "What should I see in Lisbon in two days?",
    "Write a poem about the sea.",
    "My laptop will not turn on. What can I try?",
    "What is the difference between a virus and a bacterium?",
    "Write an email that asks my landlord to fix the heating.",
    "Give me ideas for a six-year-old's birthday party.",
    "How does a hash table work?",
    "Tell me a story about a dragon.",
    "What caused the First World War?",
    "How can I sleep better?",
    "Write a Python function that reverses a string.",
    "Is it better to rent or to buy a home?",
    "Suggest a vegetarian dinner.",
    "How do I prepare for a job interview?",
    "Write a song about summer.",
    "What is a black hole?",
    "I want to cancel my subscription.",
    "List some good habits for students.",
    "Compare trains and planes for a 500 km trip.",
    "How do plants make food?",
    "Describe a sunset.",
]


class Result(NamedTuple):
    seconds: float
    stop_reason: str
    text: str


def ask(server: Replica, prompt: str, rules: dict[str, Any]) -> Result:
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": MAX_TOKENS}
    start = time.perf_counter()
    response = server.http.post("chat/completions", json=body | {"early_stop": rules})
    seconds, reply = time.perf_counter() - start, response.json()
    if response.status_code == 503:
        return Result(seconds, "refused", "")
    (choice,) = reply["choices"]
    return Result(seconds, choice["stop_reason"], choice["message"]["content"])


def deadlines(users: int) -> None:
    """A refusal counts as a miss."""
    with serve() as server, ThreadPoolExecutor(users) as pool:
        for ms in DEADLINES_MS:
            prompts = [f"{n}{ms}. {prompt}" for n in range(2) for prompt in PROMPTS]  # none cached
            rules = [{"deadline_ms": ms}] * len(prompts)
            results = list(pool.map(ask, [server] * len(prompts), prompts, rules))
            served = [each for each in results if each.stop_reason != "refused"]
            cut = [each for each in served if each.stop_reason == "deadline"]
            whole = sum(bool(re.search(r"[.!?][\"')*]*\s*$", each.text)) for each in cut)
            in_time, near = (
                sum(r.seconds * 1e3 <= ms * slack for r in served) for slack in (1, 1.1)
            )
            print(
                f"{users} users, {ms} ms: of {len(results)}, {in_time} in time, {near} within 10%, "
                f"{len(results) - len(served)} refused; {whole} of {len(cut)} cut at a sentence end"
            )


if __name__ == "__main__":
    deadlines(users=1)
    deadlines(users=8)
