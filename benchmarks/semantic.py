"""The time that the semantic cache adds to a miss, as it fills.

python -m benchmarks.semantic QUESTIONS.csv [--redis-url URL]

The store is filled with the file's questions, each many times over with noise in its vector, which
makes it more crowded than a real one. The questions that are timed are others from the file.
"""

import argparse
import asyncio
import random
import re
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from pydantic import SecretStr

from benchmarks.servers import Replica, serve
from briskgate.bench.presentation import table
from briskgate.bench.replay import encode
from briskgate.bench.server import private_server
from briskgate.corpus.reader import read_records
from briskgate.gateway.cache.semantic.question import Question
from briskgate.gateway.cache.stored import StoredValues
from briskgate.gateway.history.labels import labels_of
from briskgate.settings import Settings
from briskgate.settings.schema import DEFAULT_SEMANTIC_MODEL
from briskgate.store.stores import Stores
from briskgate.telemetry.metrics import Metrics

SIZES = (10_000, 100_000)
DISTINCT = 5000
TIMED = 400
NOISE = 0.012  # in each dimension: a cosine of about 0.97


async def fill(settings: Settings, questions: list[Question], places: range) -> None:
    """Under the context of the one question that the server has stored itself."""
    stores = Stores(settings, labels_of, keeps_questions=True)
    assert stores.questions
    stored = StoredValues(stores.questions, Question, "semantic cache", Metrics())
    ((key, own),) = (await stored.scan(0, 1)).values.items()
    draw = np.random.default_rng(places.start)
    for place in places:
        question = questions[place % len(questions)]
        vector = np.frombuffer(question.vector, "<f2") + draw.normal(0, NOISE, len(question.values))
        packed = (vector / np.linalg.norm(vector)).astype("<f2").tobytes()
        await stored.put(f"{key}{place}", replace(question, context=own.context, vector=packed))
    await stores.close()


def ask(server: Replica, text: str, control: str) -> float:
    """The milliseconds of its `match` stage. The made-up entries have no replies, so all miss."""
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
    response = server.http.post("chat/completions", json=body, headers={"Cache-Control": control})
    stages = dict(re.findall(r"(\w+);dur=([\d.]+)", response.headers["server-timing"]))
    return float(stages["match"])


def count_entries(server: Replica) -> float:
    metrics = server.http.get(server.http.base_url.join("/metrics")).text
    return float(re.findall(r"^briskgate_semantic_cache_entries (.*)", metrics, re.MULTILINE)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions")
    parser.add_argument("--redis-url", help="Of an empty Redis. By default SQLite.")
    flags = parser.parse_args()
    texts = [each.messages[0].content for each in read_records(flags.questions, is_labelled=True)]
    random.Random(0).shuffle(texts)
    with private_server("--model", DEFAULT_SEMANTIC_MODEL) as encoder:
        questions = list(filter(None, encode(encoder.url, texts[TIMED : TIMED + DISTINCT])))

    rows = [["Entries", "Median, ms", "p95, ms", "Memory, MB"]]
    redis = ["--redis-url", flags.redis_url] if flags.redis_url else []
    with (
        tempfile.TemporaryDirectory() as folder,
        serve("--cache-matching", "semantic", "--data-dir", folder, *redis) as server,
    ):
        url = SecretStr(flags.redis_url) if flags.redis_url else None
        settings = Settings(data_dir=Path(folder), redis_url=url)
        ask(server, "What is the first question?", "no-cache")
        time.sleep(1)
        for start, size in zip((1, *SIZES), SIZES, strict=False):
            asyncio.run(fill(settings, questions, range(start, size)))
            while count_entries(server) < size:
                time.sleep(1)
            times = [ask(server, text, "no-store") for text in texts[:TIMED]]
            figures = (statistics.median(times), statistics.quantiles(times, n=20)[-1])
            rows.append(
                [f"{size:,}", *(f"{ms:.1f}" for ms in figures), f"{server.megabytes():.0f}"]
            )
    print(table(rows))


if __name__ == "__main__":
    main()
