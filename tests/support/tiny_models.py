"""Tiny random-weight models, built and run by stock transformers."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file

from benchmarks.local import load_local
from briskgate.engine.batch import Batch, Span
from tests.support.tokenizers import write_byte_level

VOCAB, CONTEXT = 301, 256
LEARNT_BUFFERS = ("layer_scalar", "e_score_correction_bias", "expert_bias")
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


def write_model(
    folder,
    family="llama",
    *,
    dtype=torch.float32,
    shard="1GB",
    seed=0,
    as_published=True,
    mxfp4=False,
    **config,
):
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
    model.to(dtype).save_pretrained(folder, max_shard_size=shard, save_original_format=as_published)
    if mxfp4:
        _draw_mxfp4_experts(folder)
    write_byte_level(folder)
    return folder


def _draw_mxfp4_experts(folder):
    """As gpt-oss is published: any codes, with exponents that differ from run to run."""
    rng = np.random.default_rng(0)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        runs = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = rng.integers(0, 256, (*runs, 16), np.uint8)
        tensors[f"{name}_scales"] = rng.integers(120, 124, runs, np.uint8)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})


def randomize(model):
    """Matrices take three values, which int8 holds exactly, so that rounding cannot hide a bug.
    Biases and gains are random too: transformers would leave them 0 and 1."""
    with torch.no_grad():
        buffers = [each for each in model.named_buffers() if each[0].endswith(LEARNT_BUFFERS)]
        for name, weight in (*model.named_parameters(), *buffers):
            if weight.ndim >= 2:
                weight.random_(-1, 2).mul_(0.125)
            else:
                weight.normal_(0 if name.endswith("bias") else 1, 0.3)
            # Gemma 4 does not scale its scores, and gains near 1 would make its attention chaotic.
            if model.config.model_type.startswith("gemma4") and "q_norm" in name:
                weight.mul_(0.25)
            if name.endswith("A_log"):  # from heads that forget at once to those that hardly do
                weight.uniform_(-5, 1)
            if name.endswith(("conv1d.weight", "conv.conv.weight")):
                weight.normal_(0, 0.5)


def edit_config(folder, remove=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if key not in remove}
    (folder / "config.json").write_text(json.dumps(kept))


def reference_model(model):
    options = {"dtype": torch.float32}
    config = Path(model, "config.json").read_text()
    if "mxfp4" in config:
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    is_multimodal = "vision_config" in json.loads(config)
    auto = (
        transformers.AutoModelForImageTextToText
        if is_multimodal
        else transformers.AutoModelForCausalLM
    )
    return auto.from_pretrained(model, **options).float()


def reference_logits(model, tokens):
    with torch.no_grad():
        return reference_model(model)(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def relative_error(runner, tokens, expected):
    """The root mean square. With experts it leaves out the worst two tokens, since any rounding
    can tip a close choice between two of them."""
    by_token = np.sort(np.mean((all_logits(runner, tokens) - expected) ** 2, axis=1))
    counted = by_token[:-2] if runner.facts.experts else by_token
    return np.sqrt(counted.mean()) / expected.std()


def load_runner(folder, cache_dir, **changes):
    return load_local(str(folder), cache_dir, **{"kv_bytes": 2**25} | changes)


def last_state(runner, index=0):
    """Blocks for a recurrent state, from the end of the cache."""
    stop = runner.facts.kv_blocks - index * runner.facts.state_blocks
    return list(range(stop - runner.facts.state_blocks, stop))


def all_logits(runner, tokens):
    """Of every position, in one step."""
    blocks = list(range(-(-len(tokens) // runner.facts.block_tokens)))
    state = last_state(runner)
    spans = [Span([token], position, blocks, 1, state) for position, token in enumerate(tokens)]
    return runner.forward(Batch(spans)).copy()


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(5, VOCAB, count).tolist()
