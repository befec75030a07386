"""Gives a GGUF file's tensors transformers' names, and notes what the converter did to each."""

import math
import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from briskgate.errors import UnsupportedModelError
from briskgate.runners.gguf.header import Header
from briskgate.runners.gguf.index import Entry

Named = Iterator[tuple[str, Entry]]
Names = dict[str, str]

BLOCK = re.compile(r"blk\.(\d+)\.(.+)")
IN_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
# A key is a whole name, or one less its .weight or .bias. A star is each expert's number.
LLAMA: Names = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
}


def _mlp(suffix: str, at: str, names: str = "gate_proj up_proj down_proj") -> Names:
    pairs = zip(("gate", "up", "down"), names.split(), strict=True)
    return {f"ffn_{theirs}{suffix}": f"{at}.{ours}" for theirs, ours in pairs}


EXPERTS = _mlp("_exps", "mlp.experts.*")
GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
GEMMA4 = {
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    **_mlp("_exps", "experts.*"),
}
GRANITE_MOE = {
    "ffn_gate_inp": "block_sparse_moe.router",
    "ssm_in": "mamba.in_proj",
    "ssm_conv1d": "mamba.conv1d",
    "ssm_dt.bias": "mamba.dt_bias",
    "ssm_a": "mamba.A_log",
    "ssm_d": "mamba.D",
    "ssm_norm": "mamba.norm",
    "ssm_out": "mamba.out_proj",
    **_mlp("", "shared_mlp"),
    **_mlp("_shexp", "shared_mlp"),
    **_mlp("_exps", "block_sparse_moe.experts.*"),
}
QWEN35 = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_a": "linear_attn.A_log",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
    **_mlp("_shexp", "mlp.shared_expert"),
}
LFM2 = {
    "token_embd_norm": "embedding_norm",
    "output_norm": "embedding_norm",
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    "shortconv.conv": "conv.conv",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.out_proj": "conv.out_proj",
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b.bias": "feed_forward.expert_bias",
    **_mlp("", "feed_forward", "w1 w3 w2"),
    **_mlp("_exps", "feed_forward.experts.*", "w1 w3 w2"),
}
GPT2 = {
    "token_embd": "wte",
    "position_embd": "wpe",
    "output_norm": "ln_f",
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
# By `model_type`, over LLAMA and EXPERTS.
OWN_NAMES: dict[str, Names] = {
    "gemma3_text": GEMMA,
    "gemma4_text": GEMMA | GEMMA4,
    "glm4_moe": {"exp_probs_b.bias": "mlp.gate.e_score_correction_bias"}
    | _mlp("_shexp", "mlp.shared_experts"),
    "gpt2": GPT2,
    "gpt_oss": {"attn_sinks.weight": "self_attn.sinks", "ffn_gate_inp": "mlp.router"},
    "granitemoe": GRANITE_MOE,
    "granitemoehybrid": GRANITE_MOE,
    "lfm2": LFM2,
    "lfm2_moe": LFM2,
    "mixtral": _mlp("_exps", "mlp.experts.*", "w1 w3 w2"),
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "qwen3_5_text": QWEN35,
    "qwen3_5_moe_text": QWEN35,
}
INTERLEAVED = ("llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid")
SHIFTED_NORMS = ("gemma3", "qwen35", "qwen35moe")


def name_tensors(header: Header, config: dict[str, Any]) -> dict[str, Entry]:
    """Raises UnsupportedModelError for one that it does not know, since that may change a reply."""
    family = config["model_type"]
    names = LLAMA | EXPERTS | OWN_NAMES.get(family, {})
    root, blocks = ("transformer.", "h") if family == "gpt2" else ("model.", "layers")
    named = {}
    for whole, stored in header.tensors.items():
        at, tensor = root, whole
        if match := BLOCK.fullmatch(whole):
            tensor = match[2]
            at = f"{root}{blocks}.{match[1]}."
            if (past := int(match[1]) - config["num_hidden_layers"]) >= 0:
                if past or not family.startswith("qwen3_5"):  # an MTP head that is not run
                    continue
                at = "mtp." if tensor.startswith("nextn.") else "mtp.layers.0."
        elif whole in IN_CONFIG:
            continue
        for part, entry in _unmerged(tensor, stored, config):
            stem, dot, kind = part.rpartition(".")
            if stem == "output":
                named[f"lm_head.{kind}"] = entry
            elif stem == "ffn_gate_up_exps":
                halves = at + names["ffn_gate_exps"], at + names["ffn_up_exps"]
                for index in range(entry.shape[0]):
                    gate, up = (each.replace("*", str(index)) for each in halves)
                    named |= dict(_split(entry.at(index), gate, up, entry.shape[1] // 2))
            elif part in names or stem in names:
                name = at + (names.get(part) or f"{names[stem]}{dot}{kind}")
                named |= _by_expert(name, _restored(part, entry, header, config))
            elif not at.startswith("mtp."):
                raise UnsupportedModelError(f"the tensor {whole}")
    return named


def _unmerged(tensor: str, entry: Entry, config: dict[str, Any]) -> Named:
    if tensor == "attn_qkv_gate.weight":
        gates = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        yield from _split(entry, "attn_qkv", "attn_gate", entry.shape[0] - gates)
    elif tensor == "ssm_beta_alpha.weight":
        yield from _split(entry, "ssm_beta", "ssm_alpha", entry.shape[0] // 2)
    else:
        yield tensor, entry


def _split(entry: Entry, first: str, second: str, rows: int) -> Named:
    yield f"{first}.weight", entry.rows(0, rows)
    yield f"{second}.weight", entry.rows(rows, entry.shape[0] - rows)


def _restored(tensor: str, entry: Entry, header: Header, config: dict[str, Any]) -> Entry:
    stem = tensor.removesuffix(".weight").removesuffix(".bias")
    architecture = header.architecture
    if stem in ("attn_q", "attn_k") and architecture in INTERLEAVED:
        return replace(entry, interleaved_heads=entry.shape[0] // config["head_dim"])
    if stem.endswith("norm") and stem != "ssm_norm" and architecture in SHIFTED_NORMS:
        return replace(entry, undo="subtract_one")
    if architecture == "gpt2" and stem.startswith(("attn", "ffn")) and entry.shape[1:]:
        return replace(entry, undo="transpose")
    if tensor in ("ssm_conv1d.weight", "shortconv.conv.weight"):
        return entry.reshaped(entry.shape[0], 1, entry.shape[-1])
    if stem in ("ssm_a", "ssm_d", "ssm_norm"):
        flat = entry.reshaped(math.prod(entry.shape))
        return replace(flat, undo="log_of_negative") if stem == "ssm_a" else flat
    if stem == "ffn_gate_inp_shexp":
        return entry.reshaped(1, entry.shape[-1])
    return entry


def _by_expert(name: str, entry: Entry) -> dict[str, Entry]:
    if "*" not in name:
        return {name: entry}
    return {name.replace("*", str(index)): entry.at(index) for index in range(entry.shape[0])}
