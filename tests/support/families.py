"""Each family of the CPU kernels, and its options, as a tiny model of odd sizes."""

import torch
import transformers

from tests.support.tiny_models import LLAMA_SIZES, VOCAB, randomize, write_model
from tests.support.tokenizers import write_byte_level

WINDOWS = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 64}
MIXED = ["sliding_attention", "full_attention"]
GEMMA = {"head_dim": 20, "query_pre_attn_scalar": 90, "sliding_window": 21, "layer_types": MIXED}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
SMALL_EXPERTS = {"moe_intermediate_size": 36, "num_experts_per_tok": 3, "num_hidden_layers": 3}
GRANITE = {
    "tie_word_embeddings": True,
    "attention_bias": True,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.25,
    "logits_scaling": 8.0,
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": MIXED * 2,
    "sliding_window": 21,
    "head_dim": 20,
    "global_head_dim": 40,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
}
GPT_OSS = EXPERTS | {"head_dim": 20, "sliding_window": 21, "swiglu_limit": 1.0}
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 20,
}
GATED_SHARED = SMALL_EXPERTS | {"num_experts": 5, "shared_expert_intermediate_size": 44}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
MAMBA2 = GRANITE | {
    "num_hidden_layers": 3,
    "layer_types": DELTA_NET["layer_types"],
    "shared_intermediate_size": 44,
    "mamba_n_heads": 18,
    "mamba_d_state": 10,
}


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
    "granite": ("granite", GRANITE),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2 windows": ("qwen2", WINDOWS),
    "qwen3": ("qwen3", {"head_dim": 20}),
    "qwen3 biased windows": ("qwen3", {"head_dim": 32, "attention_bias": True, **WINDOWS}),
    "gpt2": ("gpt2", {}),
    "gpt2 untied gelu": ("gpt2", {"tie_word_embeddings": False, "activation_function": "gelu"}),
    "gpt2 odd heads": ("gpt2", {"n_embd": 51, "n_inner": 37, "activation_function": "relu"}),
    "gpt2 layer scale": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "ministral3": (
        "ministral3",
        {"head_dim": 20} | rope("yarn", llama_4_scaling_beta=0.5, **STRETCH),
    ),
    "mixtral": ("mixtral", EXPERTS | {"sliding_window": 21}),
    "mixtral stacked": ("mixtral", EXPERTS | {"as_published": False}),
    "granitemoe": ("granitemoe", GRANITE | EXPERTS),
    "granitemoe shared": (
        "granitemoeshared",
        GRANITE | EXPERTS | {"shared_intermediate_size": 44, "as_published": False},
    ),
    "qwen3_moe": ("qwen3_moe", SMALL_EXPERTS | {"num_experts": 19, "norm_topk_prob": True}),
    "qwen3_moe among dense": (
        "qwen3_moe",
        SMALL_EXPERTS | {"num_experts": 4, "mlp_only_layers": [1], "dtype": torch.bfloat16},
    ),
    "glm4_moe": (
        "glm4_moe",
        SMALL_EXPERTS
        | {"n_routed_experts": 7, "routed_scaling_factor": 2.5, "n_shared_experts": 2}
        | {"head_dim": 20, "use_qk_norm": True, "attention_bias": True},
    ),
    "gpt_oss": ("gpt_oss", GPT_OSS | rope("yarn", truncate=False, **STRETCH)),
    "gpt_oss mxfp4": (
        "gpt_oss",
        GPT_OSS | rope("default") | {"hidden_size": 96, "intermediate_size": 160, "mxfp4": True},
    ),
    "qwen3_5": ("qwen3_5_text", DELTA_NET | {"attention_bias": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_NET | GATED_SHARED | {"linear_conv_kernel_dim": 2}),
    "lfm2": ("lfm2", LFM2 | {"block_multiple_of": 12, "block_ffn_dim_multiplier": 1.5}),
    "lfm2 biased": ("lfm2", LFM2 | {"conv_bias": True, "block_auto_adjust_ff_dim": False}),
    "lfm2_moe": (
        "lfm2_moe",
        LFM2 | SMALL_EXPERTS | {"num_experts": 7, "num_dense_layers": 1, "conv_L_cache": 5},
    ),
    "granite4": ("granitemoehybrid", MAMBA2 | EXPERTS),
    "granite4 dense": (
        "granitemoehybrid",
        MAMBA2
        | {"num_local_experts": 0, "position_embedding_type": "rope"}
        | {"mamba_n_groups": 3, "mamba_proj_bias": True, "mamba_conv_bias": False},
    ),
    "granite4 without attention": ("granitemoehybrid", MAMBA2 | EXPERTS | {"layer_types": None}),
    "gemma4 small": (
        "gemma4_text",
        GEMMA4
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": VOCAB},
    ),
    "gemma4 experts": (
        "gemma4_text",
        GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 36},
    ),
    "gemma4 unified": (  # its global layers have 16 queries to one KV head, as the real one's do
        "gemma4_unified_text",
        {key: value for key, value in GEMMA4.items() if key != "hidden_size_per_layer_input"}
        | {"num_attention_heads": 16, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
}


def write_family(folder, name, **changes):
    family, config = MODELS[name]
    return write_model(folder, family, **config | changes)


def mrope(**options):
    return rope("default", mrope_section=[4, 3, 3], **options) | {"head_dim": 20}


SMALL_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
PIXTRAL = SMALL_VISION | {"num_attention_heads": 2, "head_dim": 8}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "out_hidden_size": 72}
QWEN3_VISION = QWEN_VISION | {"num_heads": 2, "deepstack_visual_indexes": [0], "patch_size": 2}
MULTIMODAL = {  # each one's type, its text config and its vision config
    "mistral3": ("mistral3", {"model_type": "mistral", "head_dim": 20}, PIXTRAL),
    "ministral3": ("mistral3", {"model_type": "ministral3", **MODELS["ministral3"][1]}, PIXTRAL),
    "qwen2_5_vl": (
        "qwen2_5_vl",
        rope("default", mrope_section=[2, 2, 2]),
        QWEN_VISION | {"num_heads": 2},
    ),
    "qwen3_vl": ("qwen3_vl", mrope(mrope_interleaved=True), QWEN3_VISION),
    "qwen3_vl_moe": (
        "qwen3_vl_moe",
        mrope() | SMALL_EXPERTS | {"num_experts": 5, "moe_intermediate_size": 44},
        QWEN3_VISION,
    ),
    "qwen3_5": ("qwen3_5", DELTA_NET | rope("default", mrope_section=[1, 1, 1]), QWEN3_VISION),
    "qwen3_5_moe": (
        "qwen3_5_moe",
        DELTA_NET | GATED_SHARED | rope("default", mrope_section=[1, 1, 1]),
        QWEN3_VISION,
    ),
    "gemma4": (
        "gemma4",
        MODELS["gemma4 small"][1],
        PIXTRAL | {"num_key_value_heads": 2, "position_embedding_size": 16},
    ),
    "gemma4_unified": (
        "gemma4_unified",
        MODELS["gemma4 unified"][1],
        {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 16, "output_proj_dims": 16},
    ),
}


def write_multimodal(folder, name):
    kind, text, vision = MULTIMODAL[name]
    ids = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1}
    config = transformers.AutoConfig.for_model(
        kind, text_config=LLAMA_SIZES | ids | text, vision_config=vision
    )
    if kind == "mistral3":
        config.tie_word_embeddings = name == "ministral3"
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    randomize(model)
    model.save_pretrained(folder)
    write_byte_level(folder)
    return folder
