"""How far a GGUF file on our kernels is from its own weights, run in float32 by transformers.

`python -m benchmarks.gguf_accuracy FILE...`
"""

import inspect
import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer

from benchmarks.local import load_local
from briskgate.engine.batch import Batch, Span
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.gguf.folder import describe_gguf
from briskgate.runners.sampling import log_softmax
from briskgate.settings import Settings

TOKENS = 512
HERE = Path(__file__).parent


def main() -> None:
    cache_dir = Settings().cache_dir
    texts = [(HERE / name).read_text() for name in ("prose.txt", "tools.jsonl")]
    texts.append(inspect.getsource(json))
    for file in map(Path, sys.argv[1:]):
        folder = describe_gguf(file, cache_dir)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        reference = _in_floats(Checkpoint(folder))
        runner = load_local(str(file), cache_dir)
        divergences = []
        for tokens in (each.ids[:TOKENS] for each in tokenizer.encode_batch(texts)):
            with torch.no_grad():
                expected = log_softmax(reference(torch.tensor([tokens])).logits[0].numpy())
            span = Span(tokens, 0, list(range(TOKENS // runner.facts.block_tokens)), len(tokens))
            found = log_softmax(runner.forward(Batch([span])))
            divergences.append((np.exp(expected) * (expected - found)).sum(axis=1).mean())
        share = runner.facts.weight_bytes / file.stat().st_size
        print(f"{file.name}: KL {np.mean(divergences):.4f}, in {share:.3f} of the file's bytes")


def _in_floats(checkpoint: Checkpoint) -> torch.nn.Module:
    """For the families whose tensors have the names of transformers' modules."""
    config = {k: v for k, v in checkpoint.config.items() if k != "quantization_config"}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config)
        )
    weights = {name: torch.tensor(checkpoint[name].read()).float() for name in checkpoint.shapes}
    loaded: torch.nn.Module = type(model).from_pretrained(
        None, config=model.config, state_dict=weights
    )
    return loaded


if __name__ == "__main__":
    main()
