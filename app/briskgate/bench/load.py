"""Plays chats against a server, by a number of users or at a rate."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from briskgate.bench.client import Client, Target, Turn
from briskgate.bench.guesses import Guesses, read_guesses
from briskgate.bench.scripts import Question, Script
from briskgate.chat.messages import Json
from briskgate.errors import StartupError


@dataclass(frozen=True, kw_only=True)
class Workload:
    users: int = 1  # each starts a chat when its last one ends
    rate: float | None = None  # instead: chats per second, however many are under way
    ramp_seconds: float = 0.0  # over which the users arrive
    max_tokens: int = 64
    has_set_lengths: bool = False  # a reply is as long as the record's. Only Briskgate can
    use_cache: bool = False
    may_remember: bool = False  # the server may guess from its earlier replies

    @property
    def cache_control(self) -> str | None:
        if self.use_cache:
            return None
        return "no-cache" if self.may_remember else "no-cache, no-store"

    def fields(self, question: Question) -> Json:
        fields = question.fields | {"temperature": 0, "max_tokens": self.max_tokens}
        if not self.has_set_lengths:
            return fields
        length = min(question.answer_tokens or self.max_tokens, self.max_tokens)
        return fields | {"max_tokens": length, "min_tokens": length}


class Run(NamedTuple):
    model: str
    turns: list[Turn]
    seconds: float
    guesses: Guesses | None = None  # if the server tells


async def play(
    target: Target, workload: Workload, scripts: list[Script], advance: Callable[[int], object]
) -> Run:
    """`advance` hears how many more turns are over."""
    client = Client(target, workload.cache_control)
    turns = []

    async def chat(script: Script, delay: float = 0) -> None:
        await asyncio.sleep(delay)
        messages: list[Json] = []
        for index, question in enumerate(script):
            turn = await client.ask(messages + question.messages, workload.fields(question))
            turns.append(turn)
            advance(len(script) - index if turn.failure else 1)
            if turn.failure:
                return
            messages += [*question.messages, {"role": "assistant", "content": turn.text}]

    async def user(index: int) -> None:
        await asyncio.sleep(workload.ramp_seconds * index / workload.users)
        for script in scripts[index :: workload.users]:
            await chat(script)

    async with client.http:
        model = await client.find_model()
        await _warm_up(client, target, scripts[0][0])
        before = await read_guesses(client.http) if client.is_briskgate else None
        start = time.perf_counter()
        if workload.rate:
            await asyncio.gather(*map(chat, scripts, _arrivals(len(scripts), workload.rate)))
        else:
            await asyncio.gather(*map(user, range(min(workload.users, len(scripts)))))
        seconds = time.perf_counter() - start
        if before is not None and (after := await read_guesses(client.http)) is not None:
            return Run(model, turns, seconds, after - before)
        return Run(model, turns, seconds)


async def _warm_up(client: Client, target: Target, question: Question) -> None:
    """Loads a lazy model and reads the system prompt, as any earlier user would have."""
    system = [message for message in question.messages if message["role"] == "system"]
    length = {"max_tokens": target.fields.get("min_tokens") or 4}
    turn = await client.ask([*system, {"role": "user", "content": "Hello."}], length)
    if turn.failure:
        raise StartupError(f"A first request to {target.name} failed with {turn.failure}")


def _arrivals(count: int, rate: float) -> list[float]:
    """A Poisson process with exactly this many in its time, and the same for every server."""
    chance = random.Random(0)
    return [0.0, *sorted(chance.uniform(0, count / rate) for _ in range(count - 1))]
