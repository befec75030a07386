"""GPT-2: LayerNorm, learned positions, and Conv1D projections, which are stored transposed."""

from dataclasses import replace

from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.cpu.layers.attention import Attention
from briskgate.runners.cpu.layers.embedding import Embedding, Head
from briskgate.runners.cpu.layers.mlp import Mlp, activation
from briskgate.runners.cpu.model import Block, Model
from briskgate.runners.cpu.parameters import Linear, Norm

HEAD = "lm_head.weight"


def describe(checkpoint: Checkpoint) -> Model:
    config = checkpoint.config
    hidden = config["n_embd"]
    heads = config["n_head"]
    mlp = config.get("n_inner") or 4 * hidden
    context = config.get("n_positions", 1024)
    root = "transformer." if "transformer.wte.weight" in checkpoint else ""

    def norm(name: str) -> Norm:
        return Norm(*(checkpoint.tensor(f"{name}.{part}", hidden) for part in ("weight", "bias")))

    def conv(name: str, outputs: int, inputs: int) -> Linear:
        weight = checkpoint.tensor(f"{name}.weight", inputs, outputs)
        bias = checkpoint.tensor(f"{name}.bias", outputs)
        linear = Linear.of(checkpoint[f"{name}.weight"], outputs, inputs, lambda: weight().T)
        return replace(
            linear, bias=bias, provenance=None if checkpoint.is_gguf else linear.provenance
        )

    def table(name: str, entries: int) -> Linear:
        return Linear(entries, hidden, checkpoint.tensor(name, entries, hidden))

    def block(index: int) -> Block:
        at = f"{root}h.{index}"
        query, key, value = conv(f"{at}.attn.c_attn", 3 * hidden, hidden).split(*[hidden] * 3)
        score_scale = (hidden // heads) ** -0.5 if config.get("scale_attn_weights", True) else 1.0
        if config.get("scale_attn_by_inverse_layer_idx"):
            score_scale /= index + 1
        return Block(
            Attention(
                norm=norm(f"{at}.ln_1"),
                heads=heads,
                kv_heads=heads,
                head_size=hidden // heads,
                query=query,
                kv=(key, value),
                score_scale=score_scale,
                output=conv(f"{at}.attn.c_proj", hidden, hidden),
            ),
            Mlp(
                norm=norm(f"{at}.ln_2"),
                up=conv(f"{at}.mlp.c_fc", mlp, hidden),
                activation=activation(config.get("activation_function", "gelu_new")),
                down=conv(f"{at}.mlp.c_proj", hidden, mlp),
            ),
        )

    embedding = f"{root}wte.weight"
    is_tied = checkpoint.ties(HEAD, embedding, is_tied=config.get("tie_word_embeddings", True))
    return Model(
        context=context,
        eps=config.get("layer_norm_epsilon", 1e-5),
        embedding=Embedding(
            table=table(embedding, config["vocab_size"]),
            is_tied=is_tied,
            positions=table(f"{root}wpe.weight", context),
        ),
        blocks=[block(index) for index in range(config["n_layer"])],
        head=Head(
            norm=norm(f"{root}ln_f"),
            linear=table(embedding if is_tied else HEAD, config["vocab_size"]),
            is_standardized=True,
        ),
    )
