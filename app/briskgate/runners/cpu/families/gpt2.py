"""GPT-2: LayerNorm, learned positions, and Conv1D projections, which are stored transposed."""

import numpy as np

from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.cpu.decoder import Decoder, Layer, Linear, Norm


def describe(checkpoint: Checkpoint) -> Decoder:
    config = checkpoint.config
    vocab, hidden, heads = config["vocab_size"], config["n_embd"], config["n_head"]
    mlp, context = config.get("n_inner") or 4 * hidden, config.get("n_positions", 1024)
    root = "transformer." if "transformer.wte.weight" in checkpoint else ""

    def norm(name: str) -> Norm:
        return Norm(*(checkpoint.tensor(f"{name}.{part}", hidden) for part in ("weight", "bias")))

    def conv(name: str, outputs: int, inputs: int, part: int = 0, parts: int = 1) -> Linear:
        weight = checkpoint.tensor(f"{name}.weight", inputs, parts * outputs)
        bias = checkpoint.tensor(f"{name}.bias", parts * outputs)
        return Linear(
            lambda: np.split(weight().T, parts)[part], lambda: np.split(bias(), parts)[part]
        )

    def layer(index: int) -> Layer:
        at = f"{root}h.{index}"
        query, key, value = (conv(f"{at}.attn.c_attn", hidden, hidden, i, 3) for i in range(3))
        score_scale = (hidden // heads) ** -0.5 if config.get("scale_attn_weights", True) else 1.0
        if config.get("scale_attn_by_inverse_layer_idx"):
            score_scale /= index + 1
        return Layer(
            attention_norm=norm(f"{at}.ln_1"),
            query=query,
            key=key,
            value=value,
            score_scale=score_scale,
            output=conv(f"{at}.attn.c_proj", hidden, hidden),
            mlp_norm=norm(f"{at}.ln_2"),
            up=conv(f"{at}.mlp.c_fc", mlp, hidden),
            down=conv(f"{at}.mlp.c_proj", hidden, mlp),
        )

    tied = config.get("tie_word_embeddings", True)
    return Decoder(
        vocab_size=vocab,
        context=context,
        hidden_size=hidden,
        mlp_size=mlp,
        heads=heads,
        kv_heads=heads,
        head_size=hidden // heads,
        activation=config.get("activation_function", "gelu_new"),
        eps=config.get("layer_norm_epsilon", 1e-5),
        embedding=checkpoint.tensor(f"{root}wte.weight", vocab, hidden),
        positions=checkpoint.tensor(f"{root}wpe.weight", context, hidden),
        layers=[layer(index) for index in range(config["n_layer"])],
        final_norm=norm(f"{root}ln_f"),
        head=checkpoint.head(f"{root}wte.weight", vocab, hidden, is_tied=tied),
        standardize_head=True,
    )
