"""A Markdown table of size, speed and accuracy for models at each precision, on the CPU."""

import argparse
import statistics
import time
from pathlib import Path

from benchmarks import accuracy
from benchmarks.local import load_local
from briskgate.engine.batch import Batch, Span
from briskgate.runners.runner import Runner
from briskgate.settings import DEFAULT_MODEL, MEGABYTE, Settings

PRECISIONS = {  # (dtype, quantization)
    "float32": ("float32", "none"),
    "bfloat16": ("bfloat16", "none"),
    "8bit": ("auto", "8bit"),
    "4bit": ("auto", "4bit"),
}
PROMPT, REPLY, ROUNDS = 128, 16, 5


def speeds(runner: Runner) -> tuple[float, float]:
    """Tokens/s in reading a prompt, and then in decoding alone."""
    blocks = list(range((PROMPT + REPLY) // runner.facts.block_tokens))
    start = time.perf_counter()
    runner.forward(Batch([Span(list(range(100, 100 + PROMPT)), 0, blocks, 1)]))
    read = time.perf_counter()
    for position in range(PROMPT, PROMPT + REPLY):
        runner.forward(Batch([Span([position], position, blocks, 1)]))
    return PROMPT / (read - start), REPLY / (time.perf_counter() - read)


def print_rows(model: str, text: str, cache_dir: Path) -> None:
    runners = [
        load_local(model, cache_dir, dtype=dtype, quantization=quantization)
        for dtype, quantization in PRECISIONS.values()
    ]
    rounds = [[speeds(runner) for runner in runners] for _ in range(ROUNDS)]  # in turn
    reference = accuracy.reference(model, text)
    for name, runner, runs in zip(PRECISIONS, runners, zip(*rounds, strict=True), strict=True):
        prefill, decode = (statistics.median(each) for each in zip(*runs, strict=True))
        size, (kl, same) = runner.facts.weight_bytes / MEGABYTE, accuracy.measure(runner, reference)
        cells = f"{size:.0f} | {prefill:.0f} | {decode:.0f} | {kl:.4f} | {same:.1%}"
        print(f"| {model.rpartition('/')[2]} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[DEFAULT_MODEL])
    parser.add_argument("--text", type=Path, default=accuracy.PROSE)
    options = parser.parse_args()
    print("| Model | Precision | Weights, MB | Prefill | Decode | Mean KL | Same top token |")
    print("|---|---|---|---|---|---|---|")
    for each in options.models:
        print_rows(each, options.text.read_text(), Settings().cache_dir)
