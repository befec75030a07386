"""How far a runner's next-token distributions are from transformers' in float32."""

from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from briskgate.engine.batch import Batch, Span
from briskgate.runners.download import find_model
from briskgate.runners.runner import Runner

PROSE = Path(__file__).parents[2] / "benchmarks/prose.txt"
TOKENS = 512


class Reference(NamedTuple):
    tokens: list[int]
    logprobs: torch.Tensor


def reference(model: str, text: str) -> Reference:
    folder = find_model(model)
    tokens = AutoTokenizer.from_pretrained(folder)(text).input_ids[:TOKENS]
    with torch.no_grad():
        stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return Reference(tokens, stock(torch.tensor([tokens])).logits[0].double().log_softmax(-1))


def measure(runner: Runner, reference: Reference) -> tuple[float, float]:
    """The mean KL divergence, and the share of positions with the same top token."""
    tokens, expected = reference
    blocks = list(range(TOKENS // runner.facts.block_tokens))
    spans = [Span(tokens[n : n + 32], n, blocks, 32) for n in range(0, TOKENS, 32)]
    steps = [torch.tensor(runner.forward(Batch([span]))) for span in spans]
    found = torch.cat(steps).double().log_softmax(-1)
    return (
        (expected.exp() * (expected - found)).sum(-1).mean().item(),
        (expected.argmax(-1) == found.argmax(-1)).double().mean().item(),
    )
