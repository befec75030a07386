"""Eight users on eight adapters, against eight on their base, and on a server with no adapters.

The adapters have random weights, of rank 16 on every linear layer. Nothing is guessed.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM

from benchmarks.servers import Replica, serve
from briskgate.settings.schema import DEFAULT_MODEL

USERS = 8
REPLY_TOKENS = 48
REPEATS = 3  # of each order of the loads
QUESTION_WORDS = 30


def write_adapters(model: str, folder: Path) -> dict[str, str]:
    base = AutoModelForCausalLM.from_pretrained(model)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))
    folders = {f"a{number}": str(folder / str(number)) for number in range(USERS)}
    for path in folders.values():
        for name, weight in adapted.named_parameters():
            if "lora_" in name:
                torch.nn.init.normal_(weight, std=0.01)
        adapted.save_pretrained(path)
    return folders


def tokens_per_second(server: Replica, names: list[str], questions: list[str]) -> float:
    def ask(name: str, question: str) -> None:
        server.chat(question, model=name, max_tokens=REPLY_TOKENS, min_tokens=REPLY_TOKENS)

    start = time.perf_counter()
    with ThreadPoolExecutor(USERS) as pool:
        list(pool.map(ask, names, questions))
    return USERS * REPLY_TOKENS / (time.perf_counter() - start)


def main(model: str) -> None:
    words = Path(__file__).with_name("prose.txt").read_text().split()
    chance = random.Random(0)

    def questions() -> list[str]:
        return [" ".join(chance.choices(words, k=QUESTION_WORDS)) for _ in range(USERS)]

    with tempfile.TemporaryDirectory() as folder:
        adapters = write_adapters(model, Path(folder))
        config = Path(folder, "config.yaml")
        config.write_text(json.dumps({"models": [{"model": model, "adapters": adapters}]}))
        with (
            serve("--config", str(config), "--no-speculation") as shared,
            serve("--model", model, "--no-speculation") as plain,
        ):
            loads = [(shared, list(adapters)), (shared, [model] * USERS), (plain, [model] * USERS)]

            def measure(order: tuple[int, ...]) -> dict[int, float]:
                return {place: tokens_per_second(*loads[place], questions()) for place in order}

            orders = list(permutations(range(len(loads))))
            measure(orders[0])  # to warm up
            rounds = [measure(order) for order in orders * REPEATS]
    for name, place in (("On adapters, over the base", 0), ("On the base, over a plain server", 1)):
        ratios = sorted(each[place] / each[place + 1] for each in rounds)
        print(f"{name}: {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    main(**vars(parser.parse_args()))
