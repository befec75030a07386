"""Text that a model writes itself, for users who bring none."""

import asyncio
import random

import httpx
import uvloop

from briskgate.bench.server import private_server
from briskgate.chat.messages import Message
from briskgate.corpus.record import Record
from briskgate.errors import StartupError, first_line
from briskgate.optimize.candidate import Candidate
from briskgate.progress import progress

WRITERS, LENGTH, CHAT_SHARE = 32, 192, 0.7
TOPICS = """
    volcanoes, saving money, the Roman Empire, sorting algorithms, sleep, job interviews, jazz,
    fractions, ocean currents, learning a language, elections, baking bread, electric cars, chess,
    friendship, vaccines, the Moon, renting a flat, web servers, football, climate change, poetry,
    probability, gardening, inflation, dogs, air travel, passwords, photography, evolution, stress,
    small businesses, medieval castles, electricity, regular expressions, rivers, film making,
    contracts, nutrition, geometry, birthdays, machine learning, public transport, mythology,
    home repairs, teamwork, chemistry, fashion, the internet, school exams, Japan, video games,
    ethics, bees, taxes, painting, weather forecasts, spreadsheets, first aid, the Cold War
"""
QUESTIONS = (
    "Tell me about {}.",
    "What should a beginner know about {}?",
    "Write a short story that involves {}.",
    "Give me some practical tips on {}.",
    "What do people get wrong about {}, and why?",
    "Write a message to a colleague about {}.",
    "Write a small program that has to do with {}, and explain it.",
    "Make up a math problem about {}, and solve it step by step.",
    "I keep wondering about {}. Where would you start?",
    "Explain {} to a child.",
    "Argue both sides of a debate about {}.",
    "I have a problem with {}. Can you help?",
)
OPENINGS = (
    "The history of {}",
    "When I first became interested in {},",
    "A new report on {}",
    "Most of what we know about {}",
    "She had never cared much for {}, but",
    "Chapter 3: {}\n\n",
)


def write_text(candidate: Candidate, tokens: int, seed: int, *, can_chat: bool) -> list[Record]:
    """About so many tokens of answers and of free prose, through a server for its batching."""
    with private_server(*candidate.serve_flags) as server:
        try:
            return uvloop.run(_write(server.url, tokens, seed, can_chat))
        except httpx.HTTPError as error:
            raise StartupError(
                f"The model wrote no text: {first_line(error)}. Pass --data."
            ) from None


async def _write(url: str, tokens: int, seed: int, can_chat: bool) -> list[Record]:
    topics, chance = [each.strip() for each in TOPICS.split(",")], random.Random(seed)

    async def write_one() -> tuple[Record, int]:
        topic, is_chat = chance.choice(topics), can_chat and chance.random() < CHAT_SHARE
        start = chance.choice(QUESTIONS if is_chat else OPENINGS).format(topic)
        body = {"messages": [{"role": "user", "content": start}]} if is_chat else {"prompt": start}
        sampling = {"temperature": 0.9, "top_p": 0.97, "top_k": 0, "seed": chance.getrandbits(32)}
        lengths = {"min_tokens": 16, "max_tokens": LENGTH}
        route = "chat/completions" if is_chat else "completions"
        reply = (
            (await http.post(route, json={**body, **sampling, **lengths})).raise_for_status().json()
        )
        choice, used = reply["choices"][0], reply["usage"]["total_tokens"]
        bar.update(min(used, tokens - bar.n))
        if not is_chat:
            return Record(0, text=start + choice["text"]), used
        answer = Message.of("assistant", choice["message"]["content"])
        return Record(0, [Message.of("user", start), answer]), used

    # In waves, so that the same seed gives the same text however the replies interleave.
    written, limits = list[tuple[Record, int]](), httpx.Limits(max_connections=WRITERS)
    async with httpx.AsyncClient(
        base_url=url, timeout=None, limits=limits, trust_env=False
    ) as http:
        with progress("Writing calibration text", tokens, "token") as bar:
            while (missing := tokens - sum(used for _, used in written)) > 0:
                wave = min(8 * WRITERS, missing // LENGTH + 2)
                written += await asyncio.gather(*(write_one() for _ in range(wave)))
    return [record for record, _ in written]
