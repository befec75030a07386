"""Tiny random-weight models, built and run by stock transformers."""

import numpy as np
import torch
import transformers

from briskgate.engine.batch import Batch, Span
from briskgate.protocol import Load
from briskgate.runners.cpu.runner import CpuRunner
from tests.support.tokenizers import write_byte_level

VOCAB, CONTEXT = 301, 256
LLAMA_SIZES = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
}
GPT2_SIZES = {"n_embd": 72, "n_layer": 2, "n_head": 3, "n_positions": CONTEXT}


def write_model(folder, family="llama", *, dtype=torch.float32, shard="1GB", seed=0, **config):
    """Matrices take three values, which int8 holds exactly, so that rounding cannot hide a bug.
    Biases and gains are random too: transformers would leave them 0 and 1."""
    sizes = GPT2_SIZES if family == "gpt2" else LLAMA_SIZES
    options = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 0, **sizes, **config}
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **options)
    )
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 2:
                weight.random_(-1, 2).mul_(0.125)
            else:
                weight.normal_(0 if name.endswith("bias") else 1, 0.3)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    write_byte_level(folder)
    return folder


def reference_logits(model, tokens):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        return loaded(torch.tensor([tokens])).logits[0].numpy()


def load_runner(folder, cache_dir, **changes):
    settings = {"threads": 2, "max_context": None, "kv_bytes": 2**25, "step_tokens": 512}
    load = Load(model=str(folder), cache_dir=str(cache_dir), max_batch=64, **settings | changes)
    return CpuRunner(folder, load)


def all_logits(runner, tokens):
    """Of every position, in one step."""
    blocks = list(range(-(-len(tokens) // runner.facts.block_tokens)))
    spans = [Span([token], position, blocks, True) for position, token in enumerate(tokens)]
    return runner.forward(Batch(spans)).copy()


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(5, VOCAB, count).tolist()
