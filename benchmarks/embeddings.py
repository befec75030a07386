"""Embeddings over HTTP, beside sentence-transformers and ONNX Runtime in this process.

pip install sentence-transformers onnxruntime
python -m benchmarks.embeddings
"""

import argparse
import base64
import http.client
import json
import random
import statistics
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.servers import serve
from briskgate.bench.presentation import table
from briskgate.pool.cpus import allowed_cores
from briskgate.settings.schema import DEFAULT_SEMANTIC_MODEL

Embed = Callable[[list[str]], np.ndarray]
ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
WORDS = Path(__file__).with_name("prose.txt").read_text().split()
PEER_BATCH = 32  # sentence-transformers' default
MOST_STEAL = 0.02  # of a round's time


def texts_of(count: int, fewest_words: int, most_words: int, seed: int) -> list[str]:
    draw = random.Random(seed)
    lengths = [draw.randint(fewest_words, most_words) for _ in range(count)]
    starts = [draw.randrange(len(WORDS) - length) for length in lengths]
    spans = enumerate(zip(starts, lengths, strict=True))
    return [" ".join([str(n), *WORDS[at : at + length]]) for n, (at, length) in spans]


def over_http(port: int) -> Embed:
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def embed(texts: list[str]) -> np.ndarray:
        body = json.dumps({"input": texts, "encoding_format": "base64", "truncate": True}).encode()
        connection.request("POST", "/v1/embeddings", body, {"Cache-Control": "no-cache"})
        data = json.loads(connection.getresponse().read())["data"]
        return np.array([np.frombuffer(base64.b64decode(d["embedding"]), "<f4") for d in data])

    return embed


def with_sentence_transformers() -> Embed:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(allowed_cores())
    model = SentenceTransformer(DEFAULT_SEMANTIC_MODEL, device="cpu")
    return lambda texts: np.asarray(model.encode(texts, batch_size=PEER_BATCH))


def with_onnx_runtime(file: str) -> Embed:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = allowed_cores()
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, file), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(DEFAULT_SEMANTIC_MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)

    def embed_batch(texts: list[str]) -> Any:
        encoded = tokenizer.encode_batch(texts)
        ids = np.array([each.ids for each in encoded])
        mask = np.array([each.attention_mask for each in encoded])
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        sums = (session.run(None, inputs)[0] * mask[:, :, None]).sum(axis=1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def embed(texts: list[str]) -> np.ndarray:
        order = np.argsort(list(map(len, texts)))  # as sentence-transformers does, to pad less
        batches = (order[at : at + PEER_BATCH] for at in range(0, len(texts), PEER_BATCH))
        vectors = np.concatenate([embed_batch([texts[i] for i in batch]) for batch in batches])
        return np.asarray(vectors[np.argsort(order)])

    return embed


def seconds(embed: Embed, texts: list[str]) -> float:
    start = time.perf_counter()
    embed(texts)
    return time.perf_counter() - start


def query_ms(embed: Embed, seed: int) -> float:
    return 1e3 * statistics.median(seconds(embed, [text]) for text in texts_of(100, 6, 10, seed))


def measure(embed: Embed, seed: int) -> list[float]:
    time.sleep(0.5)  # the last engine's threads spin for a while
    bulk = (texts_of(512, 6, 24, seed), texts_of(64, 60, 160, seed))
    return [query_ms(embed, seed), *(len(texts) / seconds(embed, texts) for texts in bulk)]


def query_beside_bulk_ms(port: int) -> float:
    bulk = threading.Thread(target=over_http(port), args=[texts_of(2048, 6, 24, 0)])
    bulk.start()
    time.sleep(0.3)
    embed = over_http(port)
    times = []
    while bulk.is_alive():
        times.append(seconds(embed, ["Where is my parcel?"]))
        time.sleep(random.uniform(0, 0.05))
    return 1e3 * statistics.quantiles(times, n=20)[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    with serve("--model", DEFAULT_SEMANTIC_MODEL) as server:
        engines = {
            "sentence-transformers": with_sentence_transformers(),
            "ONNX Runtime, float32": with_onnx_runtime("onnx/model.onnx"),
            "Briskgate, over HTTP": over_http(server.port),
        }
        sample = texts_of(100, 3, 160, 0)
        vectors = [embed(sample) for embed in engines.values()]
        rounds: list[list[list[float]]] = []
        while len(rounds) < flags.rounds:
            start = time.monotonic()
            stolen = getattr(psutil.cpu_times(), "steal", 0)
            figures = [measure(embed, len(rounds)) for embed in engines.values()]
            stolen = getattr(psutil.cpu_times(), "steal", 0) - stolen
            if stolen <= MOST_STEAL * (time.monotonic() - start):
                rounds.append(figures)
        beside_bulk = query_beside_bulk_ms(server.port)

    results = np.array(rounds)  # [round, engine, measure]
    rows = [["Engine", "Query, ms", "Sentences/s", "Passages/s", "Least cosine"]]
    for place, name in enumerate(engines):
        medians = np.median(results[:, place], axis=0)
        ratios = np.median(results[:, place] / results[:, 0], axis=0)
        cells = [
            f"{value:.1f} ({ratio:.2f}x)" for value, ratio in zip(medians, ratios, strict=True)
        ]
        rows.append([name, *cells, f"{(vectors[place] * vectors[0]).sum(axis=1).min():.5f}"])
    print(table(rows))
    print(f"A query beside a bulk job: p95 {beside_bulk:.0f} ms")


if __name__ == "__main__":
    main()
