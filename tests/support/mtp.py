"""Gives a tiny Qwen3.5 an MTP head, and computes that head in plain NumPy."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")


def add_mtp(folder, attention_layer=1):
    """Its block has the names and shapes of one of the model's, and weights of its own."""
    rng = np.random.default_rng(1)
    tensors = load_file(folder / "model.safetensors")
    size = len(tensors["model.norm.weight"])
    shapes = {"fc.weight": (size, 2 * size)} | {f"{name}.weight": (size,) for name in NORMS}
    for name, tensor in tensors.items():
        if name.startswith(layer := f"model.layers.{attention_layer}."):
            shapes["layers.0." + name.removeprefix(layer)] = tensor.shape
    for name, shape in shapes.items():
        drawn = rng.integers(-1, 2, shape) / 8 if len(shape) > 1 else rng.normal(0, 0.3, shape)
        tensors[f"mtp.{name}"] = drawn.astype(np.float32)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


class ReferenceMtp:
    def __init__(self, folder):
        self.tensors = load_file(folder / "model.safetensors")
        self.config = json.loads((folder / "config.json").read_text())

    def __call__(self, hidden, tokens):
        """Row i has the hidden state at position i, and the token after it. Returns each row's
        logits and its own hidden state."""
        embedded = self.norm(
            "pre_fc_norm_embedding", self.tensors["model.embed_tokens.weight"][tokens]
        )
        x = self.linear("fc", np.hstack([embedded, self.norm("pre_fc_norm_hidden", hidden)]))
        x += self.attend(self.norm("layers.0.input_layernorm", x))
        x += self.feed_forward(self.norm("layers.0.post_attention_layernorm", x))
        x = self.norm("norm", x)
        return x @ self.tensors["lm_head.weight"].T, x

    def norm(self, name, x):
        scale = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self.config["rms_norm_eps"])
        return x / scale * (1 + self.tensors[f"mtp.{name}.weight"])

    def linear(self, name, x):
        return x @ self.tensors[f"mtp.{name}.weight"].T + self.tensors.get(f"mtp.{name}.bias", 0)

    def rotate(self, x):
        """[rows, heads, size], of which the first channels turn."""
        rope = self.config["rope_parameters"]
        half = int(x.shape[-1] * rope["partial_rotary_factor"]) // 2
        angles = np.arange(len(x))[:, None, None] / rope["rope_theta"] ** (np.arange(half) / half)
        u, v, still = np.split(x, [half, 2 * half], axis=-1)
        cos, sin = np.cos(angles), np.sin(angles)
        return np.concatenate([u * cos - v * sin, v * cos + u * sin, still], axis=-1)

    def attend(self, x):
        at = "layers.0.self_attn"
        rows, size = len(x), self.config["head_dim"]
        query, gate = np.split(self.linear(f"{at}.q_proj", x).reshape(rows, -1, 2 * size), 2, -1)
        key, value = (self.linear(f"{at}.{n}_proj", x).reshape(rows, -1, size) for n in "kv")
        group = query.shape[1] // key.shape[1]
        query = self.rotate(self.norm(f"{at}.q_norm", query))
        key = self.rotate(self.norm(f"{at}.k_norm", key)).repeat(group, axis=1)
        scores = np.einsum("qhc,khc->hqk", query, key) / size**0.5
        weights = softmax(np.where(np.tri(rows, dtype=bool), scores, -np.inf))
        mixed = np.einsum("hqk,khc->qhc", weights, value.repeat(group, axis=1))
        return self.linear(f"{at}.o_proj", (mixed * sigmoid(gate)).reshape(rows, -1))

    def mlp(self, at, x):
        gate = self.linear(f"{at}.gate_proj", x)
        return self.linear(
            f"{at}.down_proj", gate * sigmoid(gate) * self.linear(f"{at}.up_proj", x)
        )

    def feed_forward(self, x):
        at = "layers.0.mlp"
        if "num_experts" not in self.config:
            return self.mlp(at, x)
        weights = softmax(self.linear(f"{at}.gate", x))
        weights *= weights >= np.sort(weights)[:, [-self.config["num_experts_per_tok"]]]
        weights /= weights.sum(axis=1, keepdims=True)
        total = self.mlp(f"{at}.shared_expert", x) * sigmoid(
            self.linear(f"{at}.shared_expert_gate", x)
        )
        for index, column in enumerate(weights.T):
            total += column[:, None] * self.mlp(f"{at}.experts.{index}", x)
        return total
