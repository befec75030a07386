"""Tiny random-weight models, built and run by stock transformers."""

import json

import numpy as np
import torch
import transformers

from benchmarks.local import load_local
from briskgate.engine.batch import Batch, Span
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
OWN_SIZES = {
    "gpt2": GPT2_SIZES,
    "gpt_bigcode": GPT2_SIZES,
    "gptj": GPT2_SIZES | {"rotary_dim": 8},
    "gpt_neo": {"hidden_size": 72, "num_layers": 2, "num_heads": 3},
    "bloom": {"hidden_size": 72, "n_layer": 2, "n_head": 3},
    "mpt": {"d_model": 72, "n_layers": 2, "n_heads": 3, "max_seq_len": CONTEXT},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2},
}


def write_model(folder, family="llama", *, dtype=torch.float32, shard="1GB", seed=0, **config):
    sizes = OWN_SIZES.get(family, LLAMA_SIZES)
    options = {
        "vocab_size": VOCAB,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "pad_token_id": None,
        **sizes,
        **config,
    }
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **options)
    )
    randomize(model)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    write_byte_level(folder)
    return folder


def randomize(model):
    """Matrices take three values, which int8 holds exactly, so that rounding cannot hide a bug.
    Biases and gains are random too: transformers would leave them 0 and 1."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim >= 2:
                weight.random_(-1, 2).mul_(0.125)
            else:
                weight.normal_(0 if name.endswith("bias") else 1, 0.3)


def edit_config(folder, remove=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if key not in remove}
    (folder / "config.json").write_text(json.dumps(kept))


def reference_logits(model, tokens):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        return loaded(torch.tensor([tokens])).logits[0].numpy()


def load_runner(folder, cache_dir, **changes):
    return load_local(str(folder), cache_dir, **{"kv_bytes": 2**25} | changes)


def all_logits(runner, tokens):
    """Of every position, in one step."""
    blocks = list(range(-(-len(tokens) // runner.facts.block_tokens)))
    spans = [Span([token], position, blocks, 1) for position, token in enumerate(tokens)]
    return runner.forward(Batch(spans)).copy()


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(5, VOCAB, count).tolist()
