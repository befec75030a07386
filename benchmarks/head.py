"""What the head's coarse copy saves on real text, and what a pass of an MTP head costs."""

import argparse
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import cast

import numpy as np
from tokenizers import Tokenizer

from benchmarks.local import load_local
from briskgate.engine.batch import Batch, Span
from briskgate.runners.download import find_model
from briskgate.runners.runner import MtpRunner
from briskgate.settings import Settings
from briskgate.settings.schema import DEFAULT_MODEL

DRAFT_VOCAB = 32_768


def main(model: str, steps: int, wanted: list[int]) -> None:
    runner = cast(MtpRunner, load_local(model, Settings().cache_dir, speculation=True))
    tokenizer = Tokenizer.from_file(str(find_model(model) / "tokenizer.json"))
    tokens = tokenizer.encode(Path(__file__).with_name("prose.txt").read_text()).ids[:steps]
    blocks = list(range(len(tokens) // runner.facts.block_tokens + 2))
    size = runner.facts.state_blocks
    states = [list(range(start, start + size)) for start in (len(blocks), len(blocks) + size)]

    times = defaultdict(list)
    scored = defaultdict(list)
    wrong = 0
    for position, token in enumerate(tokens):
        states.reverse()
        span = Span([token], position, blocks, 1, states[0], {position + 1: states[1]})
        for count in (0, *wanted):
            start = time.perf_counter()
            (logits,) = runner.forward(Batch([span], top_logits=count))
            times[count].append(time.perf_counter() - start)
            if not count:
                whole = logits.copy()
                continue
            scored[count].append(np.mean(logits == whole))
            best = np.argpartition(whole, -count)[-count:]
            wrong += not np.array_equal(logits[best], whole[best])
        if runner.facts.has_mtp:
            start = time.perf_counter()
            batch = Batch([Span([token], position + 1, blocks, 1)], vocab_size=DRAFT_VOCAB)
            runner.draft(batch, runner.last_hidden(states[1])[None])
            times[-1].append(time.perf_counter() - start)

    def share_of_step(count: int) -> float:
        return float(np.median(np.divide(times[count], times[0])))

    print(f"A step with the whole head: {statistics.median(times[0]) * 1e3:.1f} ms")
    for count in wanted:
        print(
            f"Best {count}: {share_of_step(count):.2f} of that, {np.mean(scored[count]):.1%} scored"
        )
    print(f"Steps whose best logits differed: {wrong} of {len(tokens) * len(wanted)}")
    if runner.facts.has_mtp:
        print(
            f"A pass of the MTP head, over {DRAFT_VOCAB} tokens: {share_of_step(-1):.3f} of a step"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--wanted", type=int, nargs="+", default=[1, 20, 64])
    main(**vars(parser.parse_args()))
