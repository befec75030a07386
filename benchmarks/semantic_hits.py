"""How often the semantic cache hits, and how often wrongly, over many orders of arrival.

python -m benchmarks.semantic_hits QUESTIONS.csv ... [--records N] [--orders N]

Each file has questions and their intents. Give it files that no rule was fitted on. The pairs of
`unseen_opposites.csv` are kept for scoring too: a rule that is changed to suit one spoils them.
"""

import argparse
import csv
import random
import statistics
from pathlib import Path

from briskgate.bench.presentation import table
from briskgate.bench.replay import Hit, Labelled, encode, interval, replay
from briskgate.bench.server import private_server
from briskgate.corpus.reader import read_records
from briskgate.settings.schema import DEFAULT_SEMANTIC_MODEL, DEFAULT_SEMANTIC_THRESHOLD

OPPOSITES = Path(__file__).with_name("unseen_opposites.csv")


def score(url: str, name: str, records: int, orders: int) -> list[str]:
    labelled = [
        Labelled(record.messages[0].content.strip(), record.messages[1].content)
        for record in read_records(name, is_labelled=True)
    ]
    encoded = list(zip(labelled, encode(url, [each.text for each in labelled]), strict=True))
    count = min(records, len(encoded))
    hits = []
    wrong = []
    for seed in range(orders):
        asked, questions = zip(*random.Random(seed).sample(encoded, count), strict=True)
        found = list(replay(asked, questions, DEFAULT_SEMANTIC_THRESHOLD))
        hits.append(len(found))
        wrong.append(sum(hit.is_wrong for hit in found))
    return [Path(name).name, f"{count:,}", *shares(hits, [count] * orders), *shares(wrong, hits)]


def shares(counts: list[int], totals: list[int]) -> list[str]:
    """The orders have the same questions, so the interval is that of one order."""
    low, high = interval(statistics.mean(counts), statistics.mean(totals))
    each = [count / total for count, total in zip(counts, totals, strict=True)]
    mean = sum(counts) / sum(totals)
    return [f"{mean:.1%}", f"{low:.1%} to {high:.1%}", f"{min(each):.1%} to {max(each):.1%}"]


def print_opposites_that_hit(url: str) -> None:
    """Each pair has an empty cache to itself."""
    with OPPOSITES.open(encoding="utf-8") as file:
        pairs = [(row["question"], row["other"]) for row in csv.DictReader(file)]
    hits: list[Hit] = []
    for pair in pairs:
        labelled = [Labelled(text, text) for text in pair]
        hits += replay(labelled, encode(url, pair), DEFAULT_SEMANTIC_THRESHOLD)
    print(f"\n{len(hits)} of {len(pairs)} near opposites hit.")
    for hit in hits:
        print(f"  {hit.similarity:.3f}  {hit.answered.text}  {hit.asked.text}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--records", type=int, default=10_000, help="The most in one order.")
    parser.add_argument("--orders", type=int, default=20)
    flags = parser.parse_args()
    spread = ["95% interval", "Over the orders"]
    rows = [["File", "Questions", "Hits", *spread, "Wrong", *spread]]
    with private_server("--model", DEFAULT_SEMANTIC_MODEL, "--device", "cpu") as server:
        rows += [score(server.url, name, flags.records, flags.orders) for name in flags.files]
        print(table(rows))
        print_opposites_that_hit(server.url)


if __name__ == "__main__":
    main()
