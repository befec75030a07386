"""transformers' config for a GGUF file. Where the file is silent, it has what llama.cpp assumes."""

from collections.abc import Callable
from typing import Any

from briskgate.runners.gguf.header import Header

Config = dict[str, Any]
LOCAL = "sliding_attention"
GLOBAL = "full_attention"
YARN_KEYS = {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
    "yarn_attn_factor": "attention_factor",
}
GEMMA3_27B_BLOCKS = 62  # whose scores have another scale, which the file does not state


def read_config(header: Header) -> Config:
    model_type, read_own = ARCHITECTURES[header.architecture]
    if header["block_count"] > len(header.tensors):
        raise ValueError(f"it states {header['block_count']:,} blocks")
    vocab, hidden = header.tensors["token_embd.weight"].shape
    heads = max(header.by_block("attention.head_count"))
    head_size = header.get("attention.key_length") or hidden // heads
    experts = header.get("expert_count", 0)
    config = {
        "model_type": model_type,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "num_hidden_layers": header["block_count"] - header.get("nextn_predict_layers", 0),
        "max_position_embeddings": header["context_length"],
        "num_attention_heads": heads,
        "num_key_value_heads": max(header.by_block("attention.head_count_kv", heads)),
        "head_dim": head_size,
        "intermediate_size": header.by_block("feed_forward_length")[0],
        "rms_norm_eps": header.get("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": bool(header.shape("attn_q.bias")),
        "mlp_bias": bool(header.shape("ffn_up.bias")),
        "rope_parameters": _rope(header, head_size),
        "num_experts": experts,
        "num_local_experts": experts,
        "num_experts_per_tok": header.get("expert_used_count"),
        "moe_intermediate_size": header.get("expert_feed_forward_length"),
        "norm_topk_prob": header.get("expert_weights_norm", True),
        "routed_scaling_factor": header.get("expert_weights_scale", 1.0),
    }
    return config | read_own(header, config)


def _rope(header: Header, head_size: int) -> Config:
    """Llama 3's scaling is stored as a divisor for each frequency, which is what longrope has."""
    kind = header.get("rope.scaling.type", "none")
    rope = {
        "rope_type": "default" if kind == "none" else kind,
        "rope_theta": header.get("rope.freq_base", 10_000.0),
        "partial_rotary_factor": header.get("rope.dimension_count", head_size) / head_size,
        "factor": header.get("rope.scaling.factor"),
        "original_max_position_embeddings": header.get("rope.scaling.original_context_length"),
    }
    rope |= {ours: header.get(f"rope.scaling.{key}") for key, ours in YARN_KEYS.items()}
    for name in header.tensors.keys() & {"rope_freqs.weight", "rope_factors_short.weight"}:
        rope["rope_type"] = "longrope"
        rope["short_factor"] = header.floats(name)
        rope["attention_factor"] = header.get("rope.scaling.attn_factor", 1.0)
    return {name: value for name, value in rope.items() if value is not None}


def _nothing(header: Header, config: Config) -> Config:
    return {}


def _llama(header: Header, config: Config) -> Config:
    return {"model_type": "mixtral"} if config["num_experts"] else {}


def _mistral3(header: Header, config: Config) -> Config:
    """Its YaRN has the same mscale on both sides of the fraction, unless that is 0."""
    rope = config["rope_parameters"]
    if not (growth := header.get("attention.temperature_scale")):
        return _llama(header, config)
    mscale = {"mscale": 1.0, "mscale_all_dim": header.get("rope.scaling.yarn_log_multiplier")}
    return {
        "model_type": "ministral3",
        "rope_parameters": rope | mscale | {"llama_4_scaling_beta": growth},
    }


def _smollm3(header: Header, config: Config) -> Config:
    return {"no_rope_layers": header.get("attention.rope_pattern")}


def _windowed(header: Header, config: Config) -> Config:
    return {"sliding_window": header.get("attention.sliding_window") or None}


def _phi3(header: Header, config: Config) -> Config:
    trained = header.get("rope.scaling.original_context_length")
    return _windowed(header, config) | {"original_max_position_embeddings": trained}


def _gpt_oss(header: Header, config: Config) -> Config:
    rope = {"truncate": False} | config["rope_parameters"]
    return _windowed(header, config) | {"rope_parameters": rope}


def _gpt2(header: Header, config: Config) -> Config:
    return {
        "n_embd": config["hidden_size"],
        "n_head": config["num_attention_heads"],
        "n_layer": config["num_hidden_layers"],
        "n_inner": header.shape("ffn_up.weight")[0],
        "n_positions": config["max_position_embeddings"],
        "layer_norm_epsilon": header["attention.layer_norm_epsilon"],
    }


def _local_rope(header: Header) -> Config:
    return {"rope_theta": header.get("rope.freq_base_swa", 10_000.0)}


def _gemma3(header: Header, config: Config) -> Config:
    window = header.get("attention.sliding_window")
    pattern = header.get("attention.sliding_window_pattern", 6 if window else 1)
    is_27b = config["num_hidden_layers"] == GEMMA3_27B_BLOCKS
    by_head = config["hidden_size"] // config["num_attention_heads"]
    return {
        "sliding_window": window,
        "sliding_window_pattern": pattern,
        "layer_types": _layer_types(pattern, LOCAL, GLOBAL) if isinstance(pattern, list) else None,
        "query_pre_attn_scalar": by_head if is_27b else config["head_dim"],
        "final_logit_softcapping": header.get("final_logit_softcapping"),
        "rope_parameters": {GLOBAL: config["rope_parameters"], LOCAL: _local_rope(header)},
    }


def _gemma4(header: Header, config: Config) -> Config:
    """The frequencies that do not turn have a huge divisor."""
    kinds = _layer_types(header["attention.sliding_window_pattern"], LOCAL, GLOBAL)
    kv_heads = header.by_block("attention.head_count_kv")
    divisors = header.floats("rope_freqs.weight")
    rope = {
        "rope_type": "proportional",
        "rope_theta": header["rope.freq_base"],
        "partial_rotary_factor": (divisors.count(1) + 0.25) / len(divisors),  # it is rounded down
    }
    table = header.tensors.get("per_layer_token_embd.weight")
    sizes = {LOCAL: header["attention.key_length_swa"], GLOBAL: config["head_dim"]}
    return {
        "layer_types": kinds,
        "per_layer_config": {
            index: {"head_dim": sizes[kind], "num_key_value_heads": kv_heads[index]}
            for index, kind in enumerate(kinds)
        },
        "sliding_window": header["attention.sliding_window"],
        "rope_parameters": {GLOBAL: rope, LOCAL: _local_rope(header)},
        "num_kv_shared_layers": header.get("attention.shared_kv_layers", 0),
        "attention_k_eq_v": f"blk.{kinds.index(GLOBAL)}.attn_v.weight" not in header.tensors,
        "use_double_wide_mlp": len(set(header.by_block("feed_forward_length"))) > 1,
        "hidden_size_per_layer_input": header.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": table.shape[0] if table else 0,
        "final_logit_softcapping": header.get("final_logit_softcapping"),
        "enable_moe_block": bool(config["num_experts"]),
        "top_k_experts": config["num_experts_per_tok"],
    }


def _qwen3_moe(header: Header, config: Config) -> Config:
    blocks = range(config["num_hidden_layers"])
    return {"mlp_only_layers": [n for n in blocks if f"blk.{n}.ffn_up.weight" in header.tensors]}


def _qwen35(header: Header, config: Config) -> Config:
    heads = header["ssm.time_step_rank"]
    return {
        "layer_types": _having(header, "ssm_out", "linear_attention"),
        "linear_conv_kernel_dim": header["ssm.conv_kernel"],
        "linear_key_head_dim": header["ssm.state_size"],
        "linear_value_head_dim": header["ssm.inner_size"] // heads,
        "linear_num_key_heads": header["ssm.group_count"],
        "linear_num_value_heads": heads,
        "linear_key_heads_cycle": heads > header["ssm.group_count"],
        "shared_expert_intermediate_size": header.get("expert_shared_feed_forward_length"),
    }


def _lfm2(header: Header, config: Config) -> Config:
    return {
        "layer_types": _having(header, "shortconv.conv", "conv"),
        "norm_eps": config["rms_norm_eps"],
        "conv_L_cache": header["shortconv.l_cache"],
        "conv_bias": bool(header.shape("shortconv.conv.bias")),
        "block_auto_adjust_ff_dim": False,
        "num_dense_layers": header.get("leading_dense_block_count", 0),
        "use_expert_bias": bool(header.shape("exp_probs_b.bias")),
    }


def _granite(header: Header, config: Config) -> Config:
    dense = header.shape("ffn_up.weight")
    shared = dense or header.shape("ffn_up_shexp.weight")
    return {
        "attention_multiplier": header.get("attention.scale") or config["head_dim"] ** -0.5,
        "embedding_multiplier": header.get("embedding_scale", 1.0),
        "residual_multiplier": header.get("residual_scale", 1.0),
        "logits_scaling": header.get("logit_scale", 1.0),
        "intermediate_size": dense[0] if dense else config["intermediate_size"],
        "shared_intermediate_size": shared[0] if shared else 0,
    }


def _granite_hybrid(header: Header, config: Config) -> Config:
    return _granite(header, config) | {
        "layer_types": _having(header, "ssm_out", "mamba"),
        "position_embedding_type": "rope" if header.get("rope.scaling.finetuned", True) else "nope",
        "mamba_n_heads": header["ssm.time_step_rank"],
        "mamba_n_groups": header["ssm.group_count"],
        "mamba_d_state": header["ssm.state_size"],
        "mamba_d_conv": header["ssm.conv_kernel"],
        "mamba_expand": header["ssm.inner_size"] / config["hidden_size"],
        "mamba_conv_bias": bool(header.shape("ssm_conv1d.bias")),
        "mamba_proj_bias": bool(header.shape("ssm_in.bias")),
    }


def _glm4_moe(header: Header, config: Config) -> Config:
    return {
        "use_qk_norm": bool(header.shape("attn_q_norm.weight")),
        "first_k_dense_replace": header.get("leading_dense_block_count", 0),
        "n_routed_experts": config["num_experts"],
        "n_shared_experts": header.get("expert_shared_count", 0),
        "n_group": header.get("expert_group_count", 1),
    }


def _layer_types(flags: list[bool], flagged: str, other: str) -> list[str]:
    return [flagged if flag else other for flag in flags]


def _having(header: Header, tensor: str, kind: str) -> list[str]:
    flags = [f"blk.{n}.{tensor}.weight" in header.tensors for n in range(header["block_count"])]
    return _layer_types(flags, kind, GLOBAL)


# By llama.cpp's name: the `model_type`, and what reads its own keys.
ARCHITECTURES: dict[str, tuple[str, Callable[[Header, Config], Config]]] = {
    "gemma3": ("gemma3_text", _gemma3),
    "gemma4": ("gemma4_text", _gemma4),
    "glm4moe": ("glm4_moe", _glm4_moe),
    "gpt-oss": ("gpt_oss", _gpt_oss),
    "gpt2": ("gpt2", _gpt2),
    "granite": ("granite", _granite),
    "granitehybrid": ("granitemoehybrid", _granite_hybrid),
    "granitemoe": ("granitemoe", _granite),
    "lfm2": ("lfm2", _lfm2),
    "lfm2moe": ("lfm2_moe", _lfm2),
    "llama": ("llama", _llama),
    "mistral3": ("llama", _mistral3),
    "phi3": ("phi3", _phi3),
    "qwen2": ("qwen2", _nothing),
    "qwen2vl": ("qwen2", _nothing),
    "qwen3": ("qwen3", _nothing),
    "qwen35": ("qwen3_5_text", _qwen35),
    "qwen35moe": ("qwen3_5_moe_text", _qwen35),
    "qwen3moe": ("qwen3_moe", _qwen3_moe),
    "qwen3vl": ("qwen3", _nothing),
    "qwen3vlmoe": ("qwen3_moe", _qwen3_moe),
    "smollm3": ("smollm3", _smollm3),
}
