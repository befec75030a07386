import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from briskgate.errors import StartupError, UnsupportedModelError
from briskgate.model_files import read_json
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.cpu import families, preparation
from briskgate.runners.cpu.compiler import load_kernels
from briskgate.runners.cpu.kernels.groups import PAIRS, QUADS
from tests.support.tiny_models import (
    all_logits,
    edit_config,
    load_runner,
    random_tokens,
    reference_logits,
    write_model,
)

WINDOWS = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 64}
MIXED = ["sliding_attention", "full_attention"]
GEMMA = {"head_dim": 20, "query_pre_attn_scalar": 90, "sliding_window": 21, "layer_types": MIXED}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


MODELS = {
    "llama": ("llama", {}),
    "llama tied": ("llama", {"tie_word_embeddings": True}),
    "llama biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama bf16 shards": ("llama", {"dtype": torch.bfloat16, "shard": "50KB"}),
    "llama fp16": ("llama", {"dtype": torch.float16}),
    "wide heads": ("llama", {"head_dim": 80, "num_key_value_heads": 6}),
    "seven to a KV head": (
        "llama",
        {"hidden_size": 70, "num_attention_heads": 7, "num_key_value_heads": 1},
    ),
    "no padding": ("llama", {"hidden_size": 192, "intermediate_size": 128, "vocab_size": 320}),
    "linear rope": ("llama", rope("linear", factor=3.0)),
    "dynamic rope": ("llama", rope("dynamic", factor=2.0)),
    "llama3 rope": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **STRETCH)),
    "yarn": ("qwen2", rope("yarn", **STRETCH)),
    "yarn options": (
        "qwen2",
        rope("yarn", beta_fast=4.0, truncate=False, mscale=3.0, mscale_all_dim=0.5, **STRETCH),
    ),
    "longrope": (
        "llama",
        rope(
            "longrope",
            factor=2.0,
            original_max_position_embeddings=128,
            short_factor=[1.0, 1.5, 2.0, 2.5, 3.0, 3.5],
            long_factor=[9.0] * 6,
        ),
    ),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral window": ("mistral", {"sliding_window": 21}),
    "mistral by layer": (
        "ministral",
        {"sliding_window": 21, "head_dim": 12, "layer_types": MIXED},
    ),
    "gemma3": ("gemma3_text", GEMMA),
    "phi3": ("phi3", {"sliding_window": 21}),
    "phi4 mini": (
        "phi3",
        {"tie_word_embeddings": True, "original_max_position_embeddings": 128}
        | rope(
            "longrope",
            partial_rotary_factor=0.5,
            short_factor=[1.0, 1.5, 2.0],
            long_factor=[9.0] * 3,
        ),
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "smollm3 windows": ("smollm3", {"no_rope_layer_interval": 2, **WINDOWS}),
    "granite": (
        "granite",
        {
            "tie_word_embeddings": True,
            "attention_bias": True,
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.25,
            "logits_scaling": 8.0,
        },
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2 windows": ("qwen2", WINDOWS),
    "qwen3": ("qwen3", {"head_dim": 20}),
    "qwen3 biased windows": ("qwen3", {"head_dim": 32, "attention_bias": True, **WINDOWS}),
    "gpt2": ("gpt2", {}),
    "gpt2 untied gelu": ("gpt2", {"tie_word_embeddings": False, "activation_function": "gelu"}),
    "gpt2 odd heads": ("gpt2", {"n_embd": 51, "n_inner": 37, "activation_function": "relu"}),
    "gpt2 layer scale": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
}


def assert_matches_transformers(folder, cache_dir):
    tokens = random_tokens(100)
    expected = reference_logits(folder, tokens)
    runner = load_runner(folder, cache_dir, activations="int16")
    assert runner.facts.runner == "cpu"
    error = all_logits(runner, tokens) - expected
    rounds_head = "n_embd" in (folder / "config.json").read_text()  # GPT-2's is standardized first
    assert np.sqrt(np.mean(error**2)) / expected.std() < (0.01 if rounds_head else 0.001)


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers(name, tmp_path, cache_dir):
    family, config = MODELS[name]
    assert_matches_transformers(write_model(tmp_path, family, **config), cache_dir)


def test_configs_from_before_rope_parameters_and_layer_types(tmp_path, cache_dir):
    write_model(tmp_path, "qwen2", **WINDOWS)
    scaling = {"type": "yarn", **STRETCH}
    edit_config(
        tmp_path, ["rope_parameters", "layer_types"], rope_theta=300.0, rope_scaling=scaling
    )
    assert_matches_transformers(tmp_path, cache_dir)


def test_mistral_with_layer_types(tmp_path, cache_dir):
    edit_config(write_model(tmp_path, "mistral", sliding_window=21, head_dim=12), layer_types=MIXED)
    assert_matches_transformers(tmp_path, cache_dir)


def test_gemma3_as_its_published_configs_have_it(tmp_path, cache_dir):
    edit_config(
        write_model(tmp_path / "text", "gemma3_text", **GEMMA),
        ["rope_parameters", "layer_types"],
        sliding_window_pattern=2,
        rope_theta=900.0,
        rope_local_base_freq=50.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    )
    assert_matches_transformers(tmp_path / "text", cache_dir)

    # From 4B up, the text model is one part of the checkpoint.
    whole = shutil.copytree(tmp_path / "text", tmp_path / "whole")
    config = {"model_type": "gemma3", "text_config": read_json(whole / "config.json")}
    (whole / "config.json").write_text(json.dumps(config))
    tensors = load_file(whole / "model.safetensors")
    save_file({f"language_model.{k}": v for k, v in tensors.items()}, whole / "model.safetensors")
    text, found = (
        all_logits(load_runner(tmp_path / name, cache_dir, activations="int16"), random_tokens(40))
        for name in ("text", "whole")
    )
    assert np.array_equal(text, found)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_stored_head_counts_though_the_config_says_tied(family, tmp_path, cache_dir):
    edit_config(write_model(tmp_path, family, tie_word_embeddings=False), tie_word_embeddings=True)
    assert_matches_transformers(tmp_path, cache_dir)

    tensors = load_file(tmp_path / "model.safetensors")
    (embedding,) = (v for k, v in tensors.items() if k.endswith(("wte.weight", "tokens.weight")))
    save_file(tensors | {"lm_head.weight": embedding.copy()}, tmp_path / "model.safetensors")
    assert families.describe(Checkpoint(tmp_path)).head is None


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_every_matrix_is_int8_and_nothing_else_is_large(family, tmp_path, cache_dir):
    runner = load_runner(write_model(tmp_path, family, tie_word_embeddings=True), cache_dir)
    matrices = {name for name, array in runner.weights.items() if array.dtype in (PAIRS, QUADS)}
    projections = {f"{n}.{name}" for n in (0, 1) for name in ("qkv", "output", "up", "down")}
    assert matrices - {"positions"} == projections | {"embedding"}
    assert all(runner.weights[name]["weights"].dtype == np.int8 for name in matrices)
    assert max(a.size for name, a in runner.weights.items() if name not in matrices) < 400


@pytest.mark.parametrize(
    "name",
    [
        "llama tied",
        "llama biased",
        "seven to a KV head",
        "qwen3",
        "gemma3",
        "gpt2",
        "gpt2 odd heads",
    ],
)
@pytest.mark.parametrize(
    ("settings", "weight_type", "tolerance"),
    [({"activations": "int8"}, "int8", 0.06), ({"quantization": "4bit"}, "int4", 0.4)],
    ids=["8bit", "4bit"],
)
def test_int8_activations_follow_transformers(
    name, settings, weight_type, tolerance, tmp_path, cache_dir
):
    """Rotated weights are rounded like any others, and a random model amplifies that. A wrong
    factor or rotation would leave the logits unrelated, at 1.4."""
    family, config = MODELS[name]
    tokens = random_tokens(60)
    runner = load_runner(write_model(tmp_path, family, **config), cache_dir, **settings)
    expected = reference_logits(tmp_path, tokens)
    assert runner.facts.activations == "int8"
    assert weight_type in runner.facts.weight_types
    assert np.std(all_logits(runner, tokens) - expected) / expected.std() < tolerance


@pytest.mark.parametrize(
    ("has_byte_dot", "most_divergence", "layout"),
    [(True, 1.0, QUADS), (True, 0.0, PAIRS), (False, 1.0, PAIRS)],
    ids=["faster", "too lossy", "no faster"],
)
def test_auto_takes_int8_activations_only_if_they_are_faster_and_sound(
    has_byte_dot, most_divergence, layout, tmp_path, cache_dir, monkeypatch, caplog
):
    caplog.set_level("INFO")
    load_kernels(cache_dir)
    monkeypatch.setattr(preparation.jit, "has_byte_dot", lambda: has_byte_dot)
    monkeypatch.setattr(preparation, "MOST_INT8_DIVERGENCE", most_divergence)
    runner = load_runner(write_model(tmp_path, seed=7 + int(most_divergence)), cache_dir)
    assert runner.weights["1.down"].dtype == layout
    assert (f"will use {runner.facts.activations}" in caplog.text) == has_byte_dot


def test_calibration_is_repeatable_and_shows_progress(tmp_path, own_cache_dir, caplog):
    caplog.set_level("INFO")
    write_model(tmp_path, seed=9)
    first = load_runner(tmp_path, own_cache_dir, quantization="4bit", threads=1)
    assert "Calibrating on the model's own text: 100%" in caplog.text
    assert len(set(np.abs(first.weights["0.up.factors"]))) > 50
    (packed,) = own_cache_dir.glob("weights/*.packed")
    packed.unlink()
    again = load_runner(tmp_path, own_cache_dir, quantization="4bit", threads=3)
    assert again.facts.fingerprint == first.facts.fingerprint


@pytest.mark.parametrize(
    ("edit", "lack"),
    [
        ({"model_type": "bloom"}, "the bloom architecture"),
        ({"remove": ["hidden_size"]}, "a config without 'hidden_size'"),
        ({"hidden_act": "mish"}, "the activation 'mish'"),
        (rope("proportional"), "RoPE of type 'proportional'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "gptq"}}, "already quantized"),
    ],
)
def test_what_the_kernels_lack_is_named(edit, lack, tmp_path):
    edit_config(write_model(tmp_path), **edit)
    with pytest.raises(UnsupportedModelError, match=lack):
        families.describe(Checkpoint(tmp_path))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"intermediate_size": 99}, r"has shape \(100, 72\), but config.json implies \(99, 72\)"),
        ({"num_hidden_layers": 3}, "lack the tensor model.layers.2"),
    ],
)
def test_what_cannot_run_is_refused_with_the_cause(edit, message, tmp_path, cache_dir):
    edit_config(write_model(tmp_path), **edit)
    with pytest.raises(StartupError, match=message):
        load_runner(tmp_path, cache_dir)


def test_damaged_checkpoints_are_refused(tmp_path, cache_dir):
    file = write_model(tmp_path) / "model.safetensors"
    tensors = load_file(file)
    tensors["lm_head.weight"][3, 3] = np.nan
    save_file(tensors, file)
    with pytest.raises(StartupError, match="NaN or infinite weights"):
        load_runner(tmp_path, cache_dir)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(StartupError, match="Download it again"):
        load_runner(tmp_path, cache_dir)
    file.unlink()
    with pytest.raises(StartupError, match=r"no model\.safetensors or"):
        load_runner(tmp_path, cache_dir)
