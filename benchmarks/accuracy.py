"""How far the CPU runner's next-token distributions are from transformers' in float32."""

import argparse
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from briskgate.engine.batch import Batch, Span
from briskgate.protocol import Load
from briskgate.runners.cpu.runner import CpuRunner
from briskgate.runners.download import find_model
from briskgate.settings import DEFAULT_MODEL, Settings

TOKENS = 512


class Accuracy(NamedTuple):
    tokens: int
    mean_kl: float
    same_top_token: float


def measure(model: str, text: str, cache_dir: Path) -> Accuracy:
    folder = find_model(model)
    tokens = AutoTokenizer.from_pretrained(folder)(text).input_ids[:TOKENS]
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        expected = reference(torch.tensor([tokens])).logits[0].double().log_softmax(-1)

    load = Load(
        model=model,
        cache_dir=str(cache_dir),
        threads=2,
        max_context=TOKENS,
        kv_bytes=2**29,
        step_tokens=TOKENS,
        max_batch=1,
    )
    runner = CpuRunner(folder, load)
    blocks = list(range(TOKENS // runner.facts.block_tokens))
    spans = [Span([token], position, blocks, True) for position, token in enumerate(tokens)]
    found = torch.tensor(runner.forward(Batch(spans))).double().log_softmax(-1)
    return Accuracy(
        len(tokens),
        (expected.exp() * (expected - found)).sum(-1).mean().item(),
        (expected.argmax(-1) == found.argmax(-1)).double().mean().item(),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[DEFAULT_MODEL])
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("prose.txt"))
    options = parser.parse_args()
    for name in options.models:
        tokens, kl, same = measure(name, options.text.read_text(), Settings().cache_dir)
        print(f"{name}: mean KL {kl:.4f}, same top token {same:.1%}, over {tokens} tokens")
