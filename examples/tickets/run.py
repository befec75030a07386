"""Routes support tickets twice: by a model with a few-shot prompt, and by a tuned one with none.

The tickets are model-written and model-labelled.
"""

import csv
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx

from briskgate.bench.presentation import table
from briskgate.bench.server import private_server
from briskgate.settings.schema import DEFAULT_MODEL

TRAIN, TEST = (Path(__file__).with_name(name) for name in ("train.csv", "test.csv"))
SHOTS, COLD_STARTS = 25, 5


def read(path: Path) -> list[tuple[str, str]]:
    with path.open() as file:
        return [(row["prompt"], row["response"]) for row in csv.DictReader(file)]


def few_shot_prompt() -> list[dict[str, str]]:
    shots = read(TRAIN)[:SHOTS]
    teams = ", ".join(dict.fromkeys(team for _, team in shots))
    task = f"Name the team that should handle the ticket. Answer with one word: {teams}."
    turns = [pair for shot in shots for pair in zip(("user", "assistant"), shot, strict=True)]
    return [{"role": role, "content": text} for role, text in [("system", task), *turns]]


def ask(url: str, prompt: list[dict[str, str]], ticket: str, max_tokens: int) -> Any:
    body = {"messages": [*prompt, {"role": "user", "content": ticket}], "max_tokens": max_tokens}
    reply = httpx.post(f"{url}/chat/completions", json=body, timeout=60, trust_env=False)
    return reply.raise_for_status()


def measure(model: str, prompt: list[dict[str, str]]) -> list[str]:
    tickets, cold = read(TEST), []
    for ticket, _ in tickets[:COLD_STARTS]:
        with private_server("--model", model) as server:  # so nothing of the prompt is cached
            reply = ask(server.url, prompt, ticket, max_tokens=1)
            cold.append(reply.elapsed.total_seconds() * 1e3)
    with private_server("--model", model) as server:
        replies = [ask(server.url, prompt, ticket, max_tokens=4).json() for ticket, _ in tickets]
    answers = [each["choices"][0]["message"]["content"].strip().lower() for each in replies]
    right = [answer.startswith(team) for answer, (_, team) in zip(answers, tickets, strict=True)]
    tokens = statistics.fmean(each["usage"]["prompt_tokens"] for each in replies)
    return [f"{tokens:.0f}", f"{statistics.median(cold):.0f}", f"{sum(right)} of {len(right)}"]


if __name__ == "__main__":
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        tune = ["briskgate", "tune", DEFAULT_MODEL, "--data", str(TRAIN), "--out", f"{folder}/lora"]
        subprocess.run([sys.executable, "-m", *tune, "--epochs", "6"], check=True)
        rows = [
            ["Model", "Prompt tokens", "Cold first token, ms", "Right"],
            [f"Base, with {SHOTS} examples", *measure(DEFAULT_MODEL, few_shot_prompt())],
            ["Tuned, with none", *measure(f"{folder}/lora", [])],
        ]
    print(f"\n{table(rows)}\n\nAll this took {time.monotonic() - start:.0f} s.")
