"""The time of a step on the kernels, by its number of tokens."""

import argparse
import statistics
import time
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.local import describe_load, load_local
from briskgate.engine.batch import Batch, Span
from briskgate.runners.source import prepare
from briskgate.settings import Settings
from briskgate.settings.schema import DEFAULT_MODEL

HISTORY = 200  # tokens
ROUNDS = 9


def main(model: str, quantization: str, sizes: list[int]) -> None:
    runner = load_local(model, Settings().cache_dir, quantization=quantization)
    folder = prepare(describe_load(model, Settings().cache_dir)).tokenizer_folder
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    # Real text, since it decides which experts a step reads.
    tokens = tokenizer.encode(Path(__file__).with_name("prose.txt").read_text()).ids
    blocks = list(range(len(tokens) // runner.facts.block_tokens + 1))
    state = list(range(len(blocks), len(blocks) + runner.facts.state_blocks))
    runner.forward(Batch([Span(tokens[:HISTORY], 0, blocks, 0, state)]))

    times: dict[int, list[float]] = {size: [] for size in sizes}
    for offset in range(ROUNDS):
        for size in sizes:
            span = Span(tokens[HISTORY + offset :][:size], HISTORY, blocks, 1, state)
            start = time.perf_counter()
            runner.forward(Batch([span]))
            times[size].append(time.perf_counter() - start)
    print(", ".join(f"{size}: {statistics.median(times[size]) * 1e3:.1f} ms" for size in sizes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--quantization", default="auto")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 4, 6, 7, 8, 9, 12, 16, 128])
    main(**vars(parser.parse_args()))
