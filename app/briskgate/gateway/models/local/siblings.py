"""Small models that are known to share a larger one's vocabulary, and so can draft for it."""

import re

# The sibling is at most a quarter of the size, below which drafting pays.
SIBLINGS = {
    r"SmolLM2-1\.7B": "HuggingFaceTB/SmolLM2-135M-Instruct",
    r"Qwen2\.5-Coder-(3|7|14|32)B": "Qwen/Qwen2.5-Coder-0.5B-Instruct",
    r"Qwen2\.5-(3|7|14|32|72)B": "Qwen/Qwen2.5-0.5B-Instruct",
    r"Qwen3-(4|8|14|32)B": "Qwen/Qwen3-0.6B",
    r"Llama-3(\.[13])?-(8|70)B": "meta-llama/Llama-3.2-1B-Instruct",
    r"gpt2-(medium|large|xl)": "distilbert/distilgpt2",
}


def small_sibling(model: str) -> str | None:
    """`model` is a name on the Hub, or a folder."""
    matches = (small for large, small in SIBLINGS.items() if re.search(large, model, re.IGNORECASE))
    return next(matches, None)
