"""What stored conversations, shared KV, prefill and truncation save."""

import argparse
import random
import re
import secrets
import time
from pathlib import Path
from statistics import mean, median

from benchmarks.servers import Replica, Timing, serve

PROSE = Path(__file__).with_name("prose.txt").read_text("utf-8")
SENTENCES = re.split(r"(?<=\.)\s+", PROSE.strip())
ROUNDS = 7
PAUSE_SECONDS = 1.0  # a user reading or typing

_random = random.Random(0)


def words(count: int) -> str:
    """Shuffled sentences behind a number, so that no two texts share a prefix."""
    text = " ".join(_random.choices(SENTENCES, k=count))
    return " ".join([str(_random.randrange(10**4)), *text.split()[:count]])


def report(name: str, fast: list[Timing], slow: list[Timing]) -> None:
    ratios = [a.first_token / b.first_token for a, b in zip(fast, slow, strict=True)]
    fast_ms, slow_ms = (median(t.first_token for t in each) * 1e3 for each in (fast, slow))
    print(
        f"{name}: {fast_ms:.0f} ms for {median(t.prompt_tokens for t in fast)} tokens, against "
        f"{slow_ms:.0f} ms for {median(t.prompt_tokens for t in slow)}: "
        f"{median(ratios):.3f}x, at worst {max(ratios):.3f}x"
    )


def returning_user(home: Replica, flags: list[str]) -> None:
    cold, warm, moved = [], [], []
    for _ in range(ROUNDS):
        items = [{"role": role, "content": words(76)} for role in ("user", "assistant") * 5]
        turn = {"conversation": home.http.post("conversations", json={"items": items}).json()["id"]}
        cold.append(home.chat(words(10), max_tokens=8, **turn))
        time.sleep(PAUSE_SECONDS)
        warm.append(home.chat(words(10), max_tokens=8, **turn))
        with serve(*flags) as fresh:
            moved.append(fresh.chat(words(10), max_tokens=8, **turn))
    report("Same worker", warm, cold)
    report("Fresh replica", moved, cold)


def typing_user(home: Replica) -> None:
    ahead, plain = [], []
    for _ in range(ROUNDS):
        plain.append(home.chat(words(176), max_tokens=8))
        typed = (message := words(176)).rsplit(" ", 4)[0]
        home.http.post("prefill", json={"messages": [{"role": "user", "content": typed}]})
        time.sleep(PAUSE_SECONDS)
        ahead.append(home.chat(message, max_tokens=8))
    report("After prefill", ahead, plain)


def long_chat(home: Replica) -> None:
    turns = [home.chat(words(25), conversation="long", max_tokens=64) for _ in range(100)]
    reused = sum(t.cached_tokens for t in turns) / sum(t.prompt_tokens for t in turns)
    print(
        f"100 turns: {reused:.1%} reused, in prompts of up to {max(t.prompt_tokens for t in turns)}"
    )


def endless_chat(store: str, flags: list[str]) -> None:
    """Against a young conversation, in alternation, since the machine's speed drifts."""
    # Small budgets, so that the KV cache is full, and its memory level, within the first turns.
    with serve(*flags, "--max-prompt-tokens", "256", "--kv-cache-mb", "32") as home:

        def talk(conversation: str, turns: int) -> float:
            fields = {"conversation": conversation, "max_tokens": 4}
            return sum(home.chat(words(10), **fields).whole for _ in range(turns)) / turns

        talk("old", 100)
        early = home.megabytes()
        talk("old", 900)
        late = home.megabytes()
        talk("young", 20)
        pairs = [(talk("old", 10), talk("young", 10)) for _ in range(10)]
        old, young = (mean(each) * 1e3 for each in zip(*pairs, strict=True))
    print(
        f"{store}: {old:.1f} ms a turn past 1,000 turns, {young:.1f} ms in turns 21 to 120; "
        f"{early:.1f} MB after 100 turns, {late:.1f} MB after 1,000"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("redis_url", help="of a running Redis")
    redis = ["--redis-url", parser.parse_args().redis_url, "--conversation-ttl", "3600"]
    redis += ["--redis-prefix", f"benchmark-{secrets.token_hex(4)}:"]
    with serve(*redis) as replica:
        replica.http.headers["Cache-Control"] = "no-cache"  # so that its KV is stored
        returning_user(replica, redis)
        typing_user(replica)
    with serve(*redis, "--max-prompt-tokens", "1024") as replica:
        long_chat(replica)
    endless_chat("Redis", redis)
    endless_chat("SQLite", [])
